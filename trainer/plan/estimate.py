"""Take one step as rank 0 would, and note what it needs."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from trainer.base import BaseTrainer
from trainer.config import Recipe
from trainer.dry_run import DryRun
from trainer.errors import UserError
from trainer.export.write import export_dtype, tensors_to_store
from trainer.forward import CausalForward
from trainer.forward.experts import expert_layers
from trainer.forward.mixers import is_mixer
from trainer.generation.transformers_engine import TransformersEngine
from trainer.model.dropout import switch_off_attention_dropout
from trainer.model.quantize import count_parameters
from trainer.optim.gradients import Gradients
from trainer.plan.cuda_kernels import with_the_devices_norm
from trainer.plan.devices import WITHOUT_FP8, Device
from trainer.plan.generation import HeaviestBatch
from trainer.plan.global_batch import with_whole_batch
from trainer.plan.memory import Memory, bytes_of
from trainer.plan.stand_ins import StandIns
from trainer.plan.workload import Workload, count_tokens, find_workload
from trainer.run.processes import run_apart
from trainer.step.buffers import persistent_buffers
from trainer.step.micro_batches import Step


@dataclass
class Estimate:
    parameters: int
    trained_parameters: int
    world_size: int
    layout: dict[str, int]
    precision: str
    weight_bytes_per_rank: int
    gradient_bytes_per_rank: int
    optimizer_bytes_per_rank: int
    ema_bytes_per_rank: int
    activation_bytes_per_rank: int
    generation_bytes_per_rank: int
    """What a rollout's generation holds at its peak, beyond what training holds between steps."""
    peak_bytes_per_rank: int
    peak_phase: str
    host_bytes_per_rank: int
    """The pinned memory that `train.offload` takes."""
    steps: int | None
    unit: str
    """What `tokens` and `tokens_per_pass` count: "tokens", or "examples" where there is no text."""
    tokens: int | None
    max_seq_len: int
    passes_per_step: int
    tokens_per_pass: int
    examples_per_pass: int
    prompts_per_generation: int
    answers_per_generation: int
    """Of the heaviest batch that a rank writes. 0 if no generation was planned."""
    checkpoint_bytes: int
    export_bytes: int
    assumed: list[str]
    not_modelled: list[str]

    @property
    def state_bytes(self) -> int:
        """What no smaller batch would save."""
        training = self.gradient_bytes_per_rank + self.optimizer_bytes_per_rank + self.ema_bytes_per_rank
        return self.weight_bytes_per_rank + training


def estimate(args: Recipe, ranks: int, device: Device) -> Estimate:
    """In a process of its own, which keeps the fake process group to itself."""
    if args.train.precision == "fp8" and device.name in WITHOUT_FP8:
        raise args.error("train.precision", f"is fp8, but the {device.name} has no fp8. Set train.precision=bf16.")
    return run_apart(lambda: _dry_run(args, ranks, device), environment={"CUDA_VISIBLE_DEVICES": ""})


def _dry_run(args: Recipe, ranks: int, device: Device) -> Estimate:
    dry_run = DryRun(device.target, device.memory or 0)
    if ranks > 1:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    if device.target != "cpu":
        switch_off_attention_dropout()  # A GPU keeps no scores even with it. A CPU does that only without.
    not_modelled, pretrained = list(_not_modelled(args, device)), args.model.name_or_path or args.model.lora
    memory = Memory(dry_run, deterministic=args.debug.deterministic or args.train.exact)
    args.train.compile = args.debug.deterministic = False
    stand_ins = StandIns(args, dry_run)
    trainer = stand_ins.trainer
    try:
        work = find_workload(trainer)
        generation = _heaviest_generation(trainer, work)
        step = _MeasuredStep(trainer, work, generation, memory)
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        problem = f"{error.func} needs the values in a tensor, and a plan has only shapes."
        way = "Measure a few real steps with memory_monitor.enabled=true."
        raise UserError(f"This step cannot be planned: {problem} {way}") from None
    except (KeyError, IndexError) as error:
        if not stand_ins.no_data:
            raise
        problem = f"made-up tokens do not suit this trainer ({traceback.format_exception_only(error)[-1].strip()})"
        way = "Set data.train to a sample of the data, or give the trainer a method `largest_example`."
        raise UserError(f"{stand_ins.no_data}, and {problem}. {way}") from None

    parameters = list(trainer.model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    states = [value for state in trainer.optimizer.state.values() for value in state.values()]
    models = [trainer.model, *(frozen.model for frozen in trainer.frozen.values())]
    weights = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    averages = list(trainer.parallel_model.average.values.values())
    saved = [*(trained if pretrained else parameters), *(x for x in states if isinstance(x, Tensor)), *averages]
    buffers = [getattr(*place) for place in persistent_buffers(trainer.model).values()]
    steps, tokens, assumed = _run_length(stand_ins, work)
    is_language_model = getattr(trainer.model, "main_input_name", None) == "input_ids"  # It runs wholly in bf16.
    if expert_layers(trainer.model):
        assumed.append("Every expert gets as many tokens.")
    if device.target != "cpu" and any(map(is_mixer, trainer.model.modules())):
        assumed.append("Convolutions and scans run in transformers' plain form, not in the kernels of a package.")
    if device.target != "cpu" and trainer.dtype == torch.bfloat16 and not is_language_model:
        not_modelled.insert(1, "the operations that autocast runs in fp32 on CUDA and in bf16 on a CPU, such as norms")
    if trainer.has_rollout:
        assumed.append("Answers are as long as makes a pass heaviest, and share a prompt only within their group.")
        not_modelled.append("the rewards' own passes" if generation else "generation by your engine, and the rewards")
    if step.memory.guessed & {"representing", "forward", "backward"}:
        assumed.append("The step branches on values, which a plan lacks: each number is taken as 1, each mask as true.")
    return Estimate(
        parameters=count_parameters(trainer.model),
        trained_parameters=sum(parameter.numel() for parameter in trained),
        world_size=ranks,
        layout=trainer.layout.degrees,
        precision="fp8" if args.train.precision == "fp8" else "bf16" if trainer.dtype == torch.bfloat16 else "fp32",
        weight_bytes_per_rank=bytes_of([*weights, *trainer.parallel_model.compute_copies.copies]),
        gradient_bytes_per_rank=bytes_of(trained),
        optimizer_bytes_per_rank=bytes_of(states),
        ema_bytes_per_rank=bytes_of(averages),
        activation_bytes_per_rank=step.activations,
        generation_bytes_per_rank=step.generation,
        peak_bytes_per_rank=step.memory.peak,
        peak_phase=step.memory.peak_phase,
        host_bytes_per_rank=step.memory.pinned_peak,
        steps=steps,
        unit=trainer.speed_unit,
        tokens=tokens,
        max_seq_len=trainer.max_seq_len,
        passes_per_step=work.num_micro_batches,
        tokens_per_pass=work.tokens_per_pass,
        examples_per_pass=work.examples_per_pass,
        prompts_per_generation=generation.prompts if generation else 0,
        answers_per_generation=generation.answers if generation else 0,
        checkpoint_bytes=sum(tensor.numel() * tensor.element_size() for tensor in saved) + ranks * bytes_of(buffers),
        export_bytes=_export_bytes(trainer),
        assumed=[*stand_ins.notes, *assumed],
        not_modelled=not_modelled,
    )


def _heaviest_generation(trainer: BaseTrainer, work: Workload) -> HeaviestBatch | None:
    """A family's own engine is not built, since it may start a server."""
    if work.longest_prompt is None or type(trainer).build_engine is not BaseTrainer.build_engine:
        return None
    engine = trainer.build_engine()
    assert isinstance(engine, TransformersEngine)
    return HeaviestBatch(trainer, engine, work.longest_prompt)


class _MeasuredStep:
    """One step of the trainer's `TrainModule`. No callback is built, since one may write files or open a tracker."""

    def __init__(self, trainer: BaseTrainer, work: Workload, generation: HeaviestBatch | None, memory: Memory) -> None:
        self.memory = memory
        self.activations = self.generation = 0
        self._before_forward = 0
        module = trainer.train_module
        module.on_phase = self._enter_phase
        for model in (trainer.parallel_model, *trainer.frozen.values()):
            for forward in CausalForward.within(model.module):
                # A plan must hold for the batch in which nothing is shared. A rollout always shares its prompts.
                forward.shares_prefixes &= trainer.has_rollout
        with self.memory.counting(), with_the_devices_norm(memory.dry_run):
            Gradients(module.optimizer, trainer.world)  # Zeros, for the update in which an optimizer makes its state.
            module.update()
            if generation:
                between_steps = memory.live
                self.generation = generation.measure(memory) - between_steps
            step = trainer.step = Step(work.local_batch, 1, trainer.layout, trainer.prepare)
            with with_whole_batch(module, work.examples_per_step, memory.dry_run):
                module.forward_backward(step, trainer.compute_loss, after_micro_batch=lambda: None)
            module.update()

    def _enter_phase(self, phase: str) -> None:
        self.memory.begin_phase(phase)
        if phase == "forward":
            self._before_forward = self.memory.own_bytes()
        elif phase == "backward":
            self.activations = max(self.activations, self.memory.own_bytes() - self._before_forward)


def _run_length(stand_ins: StandIns, work: Workload) -> tuple[int | None, int | None, list[str]]:
    """The steps and the tokens, as far as they are known, and what was assumed."""
    trainer, train = stand_ins.trainer, stand_ins.args.train
    if stand_ins.no_data:
        longest = trainer.largest_rollout(work.longest_prompt) if work.longest_prompt else []
        length = sum(example.length for example in longest or [work.local_batch.dummy_example])
        return train.max_steps, train.max_steps and train.max_steps * train.global_batch_size * length, []
    steps, tokens, notes = trainer.state.max_steps, count_tokens(trainer), []
    if work.steps_seen < steps and trainer.speed_unit == "tokens":
        notes.append(f"No later step is heavier than the heaviest of the first {work.steps_seen:,}.")
    if tokens is None:
        notes.append(
            f"The run's {trainer.speed_unit} are scaled up from those of rank 0 in {work.steps_seen:,} step(s)."
        )
    return steps, round(work.tokens_per_step * steps) if tokens is None else tokens, notes


def _export_bytes(trainer: BaseTrainer) -> int:
    tensors = set(tensors_to_store(trainer.parallel_model).values())
    weights = {tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
    item_size = export_dtype(trainer.parallel_model).itemsize
    return sum(weight.numel() for weight in weights) * item_size + bytes_of(tensors - weights)


def _not_modelled(args: Recipe, device: Device) -> Iterator[str]:
    if device.target == "cpu":
        yield "Python, the libraries, the data and the scratch space of kernels"
    else:
        yield "CUDA's context, NCCL's buffers, scratch space other than attention's, and gaps between allocations"
    yield "loading, evaluating, saving and exporting"
    if args.eval.metrics:
        yield "the generation for eval.metrics, with its key-value cache and gathered weights"
    if args.callbacks:
        yield f"what your callbacks hold ({', '.join(args.callbacks)})"
    if args.train.compile:
        yield "train.compile, which tends to lower the activations"
    if args.checkpoint.save_async:
        yield "the copy of each rank's part of a checkpoint that checkpoint.save_async holds in host memory"
