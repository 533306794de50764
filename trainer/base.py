"""`BaseTrainer`: what it builds, what a model family overrides, and the loop."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from callbacks import Callback
from trainer import data
from trainer.build_options import BuildOptions, Stage
from trainer.checkpoint.changes import explaining_new_refusals
from trainer.checkpoint.contents import LayoutAware, Stateful
from trainer.checkpoint.loop_state import CallbackStates, DataState, ProgressState, RngState
from trainer.checkpoint.manager import CheckpointManager
from trainer.checkpoint.model_state import AverageState, ModelState
from trainer.checkpoint.optimizer_state import OptimizerState, SchedulerState
from trainer.checkpoint.origin import agree_on_origin
from trainer.checkpoint.provenance import Provenance
from trainer.checkpoint.record_state import RecordState
from trainer.checkpoint.sources import Sources, digest_code, source_folders
from trainer.config import Recipe, parse_section
from trainer.config.data import DataSource
from trainer.config.schema import ModelConfig
from trainer.console import set_up_logging
from trainer.data import IGNORE, Example, Row, StepLoader
from trainer.data.datasets import Dataset, check_same_data
from trainer.data.loader import MicroBatch
from trainer.data.prompts import encode_prompt, open_prompts
from trainer.data.steps import IndexedSteps
from trainer.data.tokenizer import Tokenizer
from trainer.delegate import delegate
from trainer.device import device_kind
from trainer.errors import UserError
from trainer.export.target import ExportTarget
from trainer.export.write import export_model
from trainer.forward import Batch, CausalForward, FlopCounter, collate_tokens
from trainer.generation import Answers, Engine, Scorers, Scores, TextGenerator
from trainer.generation.evaluation import PromptSet, join_metrics, mean_scores, score_set
from trainer.generation.text import Prompt, count_positions
from trainer.generation.transformers_engine import TransformersEngine
from trainer.loss import Loss, Rows
from trainer.model.config import (
    AutoClass,
    choose_max_seq_len,
    empty_model,
    is_causal,
    load_model_config,
    load_other_config,
)
from trainer.model.lora import Lora
from trainer.model.parallel_model import ModelForward, ParallelModel
from trainer.model.precision import choose_dtype
from trainer.model.stop_tokens import learn_stop_tokens
from trainer.optim.optimizer import build_optimizer, find_optimizer
from trainer.optim.schedule import build_scheduler
from trainer.parallel.blocks import transformer_blocks
from trainer.parallel.dims import ParallelDims
from trainer.parallel.distributed import DistContext, init_distributed
from trainer.rng import preserved_rng, seed_all, seed_host, seed_rank, seeded
from trainer.run.bucket_folder import open_run_folder
from trainer.run.folder import RunFolder
from trainer.run.hooks import CallbackSpec, Hooks, plan_callbacks
from trainer.run.lifecycle import Run
from trainer.run.requests import Requests
from trainer.run.results import Results
from trainer.run.step_log import StepLog
from trainer.run.watchdog import Watchdog
from trainer.state import TrainerState
from trainer.step.batch_edits import keep_padded_copy, refuse_late_edits, repack_if_edited
from trainer.step.collate import MICRO_BATCH_COST, as_language_example, pad_examples, split_by_length
from trainer.step.determinism import use_deterministic_algorithms
from trainer.step.evaluation import add_up, name_metrics, sum_over_set
from trainer.step.exactness import use_exact_arithmetic
from trainer.step.example_rng import ExampleRng
from trainer.step.global_loss import GlobalLossModule
from trainer.step.micro_batches import Step, group_examples, micro_batch_tokens
from trainer.step.next_token import NextTokenLoss
from trainer.step.record import Record
from trainer.step.rollout import cut_groups, hold_prompts, roll_out
from trainer.step.train_module import TrainModule
from trainer.storage.bucket.upload import export_place

logger = logging.getLogger("surefoot")


class BaseTrainer:
    """Trains a causal language model. A subclass overrides only what differs for its family, never the step."""

    Task: ClassVar[type | None] = None
    """A dataclass for the recipe's `task:` section. Its values are in `self.task`."""

    build_options = BuildOptions()
    """A whole run, unless a command that needs less has set this before `__init__`."""
    args: Recipe
    task: Any
    state: TrainerState

    # The ranks
    world: DistContext
    layout: ParallelDims
    rank: int
    world_size: int
    device: torch.device

    # The models
    tokenizer: Tokenizer | None = delegate("provenance", "tokenizer")
    model_config: PreTrainedConfig | None
    max_seq_len: int
    model: nn.Module
    parallel_model: ParallelModel
    """Holds `model`, and knows which of its weights are live. The next four are its own."""
    blocks: list[nn.Module]
    lora: Lora | None
    forward: ModelForward | None = None
    """The fast path of a transformers model: for a language model, a `CausalForward`."""
    dtype: torch.dtype
    frozen: dict[str, ParallelModel]
    one_at_a_time: bool = False
    """Whether one of the models can take only a single example in a call."""
    flop_counter: FlopCounter
    provenance: Provenance
    """What checkpoints and exports say about where the weights come from."""
    data_fingerprint: str | None = delegate("provenance", "data_fingerprint")

    # The step
    train_module: TrainModule
    optimizer: Optimizer = delegate("train_module", "optimizer")
    lr_scheduler: LRScheduler = delegate("train_module", "scheduler")
    example_rng: ExampleRng
    """Knows which examples `example_generators` is asked for."""
    train_dataloader: StepLoader
    eval_dataloaders: dict[str, StepLoader]
    max_eval_steps: int | None = None
    """Cuts each evaluation set short, where an evaluation is only being tried."""
    step: Step | Any = None
    """The one that is under way, or the last one. None before the first, which a step's hooks need not check for."""
    record: Record
    """The figures for the next `on_log`."""

    # The run
    callbacks: list[Callback]
    hooks: Hooks
    """Calls a hook of each callback, in order."""
    requests: Requests
    """Any one rank may `ask`. After all ranks have called `agree`, each can `take` the request, once."""
    watchdog: Watchdog
    """Ends all ranks when one fails, or when none makes progress."""
    run_folder: RunFolder
    run_results: Results
    """The exports in `hf/` and `best/`."""
    step_log: StepLog
    """`steps.jsonl`."""
    checkpoint_manager: CheckpointManager
    run: Run
    """How the run begins and ends, when it saves, and what becomes of a bad step."""
    resume_from: Path | None = None
    """The checkpoint that `train` will load. The checkpoint callback picks it in `on_init_end`."""
    _built = False
    """Whether `on_init_end` is over, so that `resume_from` is settled."""

    def __init__(self, args: Recipe, callbacks: Iterable[CallbackSpec] | None = None) -> None:
        set_up_logging()
        if type(self) is BaseTrainer and args.trainer.rpartition(":")[2] not in ("causal_lm", "BaseTrainer"):
            raise args.error("trainer", f"is {args.trainer}, but BaseTrainer was built. Call build_trainer instead.")
        if self.Task is None and args.task:
            raise args.error("task", f"is set, but {type(self).__name__} has no settings of its own.")
        self.args = args
        self.task = parse_section(self.Task, args.task, "task", args) if self.Task else None
        self.state = TrainerState()
        self.record = Record()
        self.example_rng = ExampleRng()
        self._next_token_loss = NextTokenLoss()
        self._last_predictions: dict[str, Rows] = {}
        self.frozen = {}
        self.eval_dataloaders = {}
        self._config_dtypes: dict[nn.Module, torch.dtype | None] = {}  # `empty_model` builds all in fp32.
        stage, dry_run = self.build_options.stage, self.build_options.dry_run
        if args.debug.deterministic:
            use_deterministic_algorithms()
        if args.train.exact and not dry_run:
            use_exact_arithmetic(args)

        self.world = DistContext(dry_run) if dry_run else init_distributed()
        self.rank, self.world_size, self.device = self.world.rank, self.world.size, self.world.device
        self.layout = ParallelDims(args, self.world, trains=stage >= Stage.STEP)
        self.watchdog = Watchdog(self.world, self.state)
        self.requests = Requests(self.world)

        # The run's newest checkpoint says which hub commit it began with, and whether release 1 began it (`legacy`).
        # `export` and `eval` have taken that from the folder that they open.
        if stage in (Stage.TOKENIZER, Stage.STEP, Stage.RUN):
            args.origin = agree_on_origin(args, self.world)
        seed_all(args.train.seed)  # The same on all ranks, until the model is built.
        self.tokenizer = self.build_tokenizer()
        self.model_config = self.build_config()
        self.max_seq_len = choose_max_seq_len(args, self.model_config)
        if stage == Stage.RUN:
            self._set_up_run(callbacks or ())
        elif stage == Stage.STEP:
            self._set_up_step()
        elif stage >= Stage.TRAINED_MODEL:
            self._set_up_models()

    # The wiring

    def _set_up_run(self, callbacks: Iterable[CallbackSpec]) -> None:
        """All that the user could have got wrong comes before the model, which is slow to load."""
        args = self.args
        planned = plan_callbacks(args, callbacks)
        find_optimizer(args)
        code_digests = digest_code(args)  # Now, since the user's files may be edited during a long start.
        self.run_folder = open_run_folder(args, self.world)
        self._set_up_step()
        if is_causal(self.model) and self.tokenizer is not None:
            taught_by = None if self.has_rollout else self.train_dataloader.examples
            learn_stop_tokens(self.model, self.tokenizer, taught_by, args)
        seed_rank(args.train.seed, 0, 0 if args.train.exact else self.layout.data_rank)

        self.hooks = Hooks(self.state, self.parallel_model, attach=lambda callback: setattr(callback, "trainer", self))
        self.callbacks = self.hooks.callbacks
        storage = self.run_folder.checkpoint_storage()
        sources = Sources(self.provenance, code_digests)
        manager = self.checkpoint_manager = CheckpointManager(self._states(), storage, sources, self.run_folder.event)
        loaders = self.train_dataloader, self.eval_dataloaders
        self.run = Run(self.run_folder, manager, *loaders, self.hooks, self.requests, self.watchdog)
        self.run_results = self.run.results
        self.step_log = self.run.step_log
        for name, make_callback in planned:
            self.hooks.add(name, make_callback(self._with_initial_weights))
        if self.hooks.users_override("on_init_end"):
            self._with_initial_weights()
        self.hooks.call("on_init_end")
        self._built = True

    def _with_initial_weights(self) -> "BaseTrainer":
        """For the user's code that runs before a checkpoint is loaded, and so sees the weights of step 0."""
        self.parallel_model.load_skipped_weights()
        return self

    @property
    def _may_skip_initial_weights(self) -> bool:
        """Whether a checkpoint will replace them before a script, a family or an optimizer of the user's sees them."""
        early = ("__init__", "build_optimizer", "build_scheduler", "train")
        is_seen = ":" in self.args.optimizer.name or any(
            getattr(type(self), name) is not getattr(BaseTrainer, name) for name in early
        )
        return self.args.origin.restoring and self.build_options.trains_at_once and not is_seen

    def _states(self) -> dict[str, Stateful | LayoutAware]:
        """All that a checkpoint holds, in the order of loading. The names are part of the format."""
        return {
            "buffers": ModelState(self.parallel_model),  # The whole model. A rank's own file has only its buffers.
            "ema": AverageState(self.parallel_model),
            "state": ProgressState(self.state),
            "record": RecordState(self.record, self.world),
            "requests": self.requests,
            "optimizer": OptimizerState(self.train_module, self.state),
            "scheduler": SchedulerState(self.train_module, self.state, self.build_scheduler),
            "callbacks": CallbackStates(self.hooks, self.parallel_model),
            "data": DataState(self.train_dataloader, self.state, self.world),
            "rng": RngState(self.args, self.layout),
        }

    def _set_up_step(self) -> None:
        args = self.args
        self.train_dataloader = self.build_dataloader(args.data.train, train=True)
        if self.build_options.stage == Stage.RUN:
            self.eval_dataloaders = self.build_eval_dataloaders()
        loaders = [self.train_dataloader, *self.eval_dataloaders.values()]
        check_same_data([getattr(loader, "examples", None) for loader in loaders], self.world.all_gather_object)
        epochs = args.train.num_epochs or 1
        self.state.max_steps = args.train.max_steps or self.train_dataloader.count_steps(epochs) or 0
        self._set_up_models()
        self.data_fingerprint = self.train_dataloader.fingerprint
        self.optimizer = self.build_optimizer()
        self.train_module.reduction.check_optimizer(self.optimizer)
        self.lr_scheduler = self.build_scheduler()

    def _set_up_models(self) -> None:
        """Each is built without weights, and gets its shards of them in `parallelize`."""
        args = self.args
        seed_all(args.train.seed)
        self.model = self.build_model()
        if self.eval_dataloaders:
            self._check_metrics()
        trained = self.parallel_model = self._wrap(self.model, trained=True)
        trained.choose_trainable(self.model_config, self.tokenizer, self._initial_model)
        self.blocks, self.lora = trained.blocks, trained.lora
        self.forward = trained.forward = self.build_forward()
        self.dtype = choose_dtype(args.train.precision, self.model, self.world)
        self.flop_counter = FlopCounter(self.model)
        self._micro_batch_tokens = micro_batch_tokens(self.model, self.world, args.train.exact)

        others = self.build_frozen_models() if self.build_options.stage >= Stage.FROZEN_MODELS else {}
        for name, module in others.items():
            frozen = self.frozen[name] = self._wrap(module, trained=False)
            frozen.forward = self._causal_forward(module)
            frozen.parallelize(self.dtype)
        trained.weights.skips_stored = self._may_skip_initial_weights
        trained.parallelize(self.dtype)

        forwards = [model.forward for model in (trained, *self.frozen.values())]
        self.one_at_a_time = any(forward and forward.one_at_a_time for forward in forwards)
        if self._has_global_loss:
            self.train_module = GlobalLossModule(trained, args, self.example_rng, self.represent_examples)
        else:
            self.train_module = TrainModule(trained, args, self.example_rng)
        self.provenance = Provenance(
            args, type(self), self.state, trained, self.frozen, self.model_config, self.tokenizer
        )

    def _check_metrics(self) -> None:
        if self.args.eval.metrics and not (isinstance(self.model, PreTrainedModel) and self.model.can_generate()):
            raise self.args.error("eval.metrics", f"scores answers, but a {type(self.model).__name__} writes none.")
        for prompts in self._prompt_sets.values():
            self._answer_metrics.check(prompts)

    def _wrap(self, module: nn.Module, trained: bool) -> ParallelModel:
        return ParallelModel(
            module,
            self.find_blocks(module) if type(module) is type(self.model) else transformer_blocks(module),
            self.args,
            self.layout,
            trained=trained,
            text_only=self.passes_only_text() and is_causal(module) and not self.args.origin.legacy,
            config_dtype=self._config_dtypes.get(module),
        )

    def _causal_forward(self, module: nn.Module) -> CausalForward | None:
        if not is_causal(module):
            return None
        return CausalForward(module, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)

    @property
    def _has_global_loss(self) -> bool:
        return type(self).represent_examples is not BaseTrainer.represent_examples

    @property
    def has_rollout(self) -> bool:
        return type(self).roll_out_prompts is not BaseTrainer.roll_out_prompts

    @functools.cached_property
    def _answer_metrics(self) -> Scorers:
        return Scorers(self.args.eval.metrics, "eval.metrics", self.args, self.state, self.world)

    @functools.cached_property
    def _prompt_sets(self) -> dict[str, PromptSet]:
        """The evaluation sets, if their prompts are to be answered."""
        if self.has_rollout:
            return {name: PromptSet.of(loader) for name, loader in self.eval_dataloaders.items()}
        return self.open_prompt_sets() if self._answer_metrics.functions else {}

    def open_prompt_sets(self) -> dict[str, PromptSet]:
        if type(self).build_dataset is not BaseTrainer.build_dataset:
            problem = f"takes its prompts from rows, but {type(self).__name__} builds its own data sets"
            raise self.args.error("eval.metrics", f"{problem}. Call trainer.generate in a callback's on_evaluate.")
        sets = self.args.data.named_eval_sets().items()
        found = {name: open_prompts(self.args, each, self._row_encoding(), self.encode_prompt) for name, each in sets}
        return {name: PromptSet(dataset.__getitem__, numbers) for name, (dataset, numbers) in found.items()}

    def _row_encoding(self) -> data.Encoding:
        code = [kind for kind in type(self).__mro__ if kind not in BaseTrainer.__mro__]
        settings = {"trainer": self.encoding_settings(), **self.args.data.chat_settings()}
        return data.Encoding(self.encode, self.tokenizer, self.max_seq_len, settings, code)

    @property
    def _initial_model(self) -> ModelConfig:
        return self.build_options.initial_model or self.args.model

    # What a model family may override

    def build_tokenizer(self) -> Tokenizer | None:
        """Anything with `save_pretrained`, or None."""
        named = self.args.model.tokenizer or self.args.model.name_or_path or self.args.model.config.get("model_type")
        return data.build_tokenizer(self.args) if named else None

    def build_config(self) -> PreTrainedConfig | None:
        """The transformers config that the recipe describes, or None. It becomes `self.model_config`."""
        return load_model_config(self.args, self.tokenizer, self._initial_model)

    def build_model(self) -> nn.Module:
        """Any module with its weights, or one from `empty_model`, which no rank will hold whole."""
        return self.empty_model(AutoModelForCausalLM)

    def empty_model(
        self, auto_class: AutoClass, other: ModelConfig | None = None, key: str = "model"
    ) -> PreTrainedModel:
        """`self.model_config`, or the `other` model that the recipe names at `key`. Weights come once it is sharded."""
        config = self.model_config
        if other is not None:
            config = load_other_config(self.args, other, key, self.tokenizer, self.max_seq_len, self._initial_model)
        if config is None:
            raise self.args.error(key, "needs a name_or_path or, to train from scratch, a config with a model_type.")
        model = empty_model(auto_class, config, self.args, key)
        self._config_dtypes[model] = cast(torch.dtype | None, config.dtype)
        return model

    def empty_initial_model(self, auto_class: AutoClass) -> PreTrainedModel:
        """A second model that is the trained one as the run began, also when an export is being evaluated."""
        return self.empty_model(auto_class, self._initial_model)

    def build_forward(self) -> ModelForward | None:
        """The fast path for `self.model`, which is not sharded yet. It becomes `self.forward`."""
        return self._causal_forward(self.model)

    def passes_only_text(self) -> bool:
        """Whether an image-text model's towers are never run, and so are frozen. A loss of your own may run them."""
        return type(self).compute_loss is BaseTrainer.compute_loss

    def build_frozen_models(self) -> dict[str, nn.Module]:
        """Models that are only consulted, such as a teacher. They are made ready as `self.frozen[name]`."""
        return {}

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        """The units of FSDP, activation checkpointing and compilation. Each must run in every forward pass."""
        return transformer_blocks(model)

    def encode(self, row: Row) -> Example | list[Example]:
        """A row of the user's data as examples. The result is cached."""
        config = self.model_config
        tokenizer = cast(PreTrainedTokenizerBase, self.tokenizer)
        vocabulary = config.get_text_config().vocab_size if config else len(tokenizer)
        chats = self.args.data.chat_settings()
        return data.encode_text(row, tokenizer, self.max_seq_len, vocabulary, **chats)

    def encoding_settings(self) -> dict[str, object]:
        """What `encode` depends on besides the row, the tokenizer, `max_seq_len` and its own code."""
        vocabulary = getattr(self.model_config and self.model_config.get_text_config(), "vocab_size", None)
        return {"task": self.args.task, "vocabulary": vocabulary}

    def build_dataset(self, source: DataSource, train: bool) -> Dataset:
        """The cached examples of `data.train` or of one evaluation set; or any indexable dataset."""
        if source is None:
            raise self.args.error("data.train", "is missing. Name a file, or override `build_dataset`.")
        with explaining_new_refusals(self.args):
            return data.open_dataset(self.args, source, self._row_encoding(), train=train)

    def transform(self, example: Example) -> Example:
        """Runs each time an example is loaded: for what is too big to cache, such as an image.

        The global generators are seeded for the example, so what it draws is the same in any layout.
        """
        return example

    def collate(self, examples: list[Example]) -> Batch:
        """Each field stacked and padded. For `self.forward`, `packed` holds the tokens without padding."""
        causal = isinstance(self.forward, CausalForward)
        if causal or type(self).compute_loss is BaseTrainer.compute_loss:
            examples = [as_language_example(example) for example in examples]
        batch = pad_examples(examples, getattr(self.tokenizer, "pad_token_id", None) or 0)
        if causal and "input_ids" in batch:
            batch["packed"] = collate_tokens(examples)
            if (type(self).collate, type(self).compute_loss) != (BaseTrainer.collate, BaseTrainer.compute_loss):
                keep_padded_copy(batch)  # To notice a subclass's edits, which must reach `packed`.
        return batch

    def finish_batch(self, batch: Batch) -> None:
        """Derive fields from the batch as every subclass's `collate` has left it. This one keeps `packed` in step."""
        repack_if_edited(batch)

    def count_targets(self, batch: Batch) -> int:
        """How many terms `compute_loss` will add up: the labels that are not -100, or else the examples."""
        labels = batch.get("packed", batch).get("labels")
        return len(next(iter(batch.values()))) if labels is None else int((labels != IGNORE).sum())

    def represent_examples(self, batch: Batch) -> Rows:
        """For a loss over the whole global batch: what it needs of a micro-batch, with a row for each example.

        If a family has this, its `compute_loss` is given all the step's rows, in their order, in place of a batch.
        """
        raise NotImplementedError

    def compute_loss(self, batch: Batch) -> Tensor | Loss:
        """The loss *summed* over the batch's targets. The step divides by their count over all ranks."""
        if self.forward is not None and not self.state.global_step:
            refuse_late_edits(batch)  # Edits made after `finish_batch`. The check waits for the device.
        return self._next_token_loss(self.model, cast(CausalForward | None, self.forward), batch)

    def eval_step(self, batch: Batch) -> Tensor | Loss:
        """`compute_loss` for an evaluation, in eval mode and without gradients."""
        return self.compute_loss(batch)

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, float]:
        """An evaluation's figures, from each sum in `Loss` divided by the set's count of targets, or by its own."""
        metrics = {name: float(value) for name, value in means.items() if value.ndim == 0}
        if (type(self).compute_loss, type(self).eval_step) == (BaseTrainer.compute_loss, BaseTrainer.eval_step):
            metrics["perplexity"] = float(means["loss"].exp())
        return metrics

    def score_predictions(self, predictions: Rows) -> dict[str, float]:
        """More figures, from the `Loss.predictions` of a whole set, in its order and on the CPU."""
        return {}

    def encode_prompt(self, row: Row) -> Example:
        """For generation: the `input_ids` of what the row asks, and any fields that `prompt_inputs` needs."""
        config, tokenizer = self.model_config, cast(PreTrainedTokenizerBase, self.tokenizer)
        vocabulary = config.get_text_config().vocab_size if config else len(tokenizer)
        positions = count_positions(config, self.max_seq_len)
        return encode_prompt(row, tokenizer, positions, vocabulary, self.args.data.chat_template_kwargs)

    def prompt_inputs(self, prompts: list[Example]) -> Batch:
        """Arguments for the model beside the tokens, such as images. Prompts with further fields are of one length."""
        return {}

    def score_answers(self, answers: list[Answers]) -> list[Scores]:
        """Of this rank's greedy answers to an evaluation set. Each score's mean is recorded as `eval/<name>`."""
        return self._answer_metrics(answers)

    def roll_out_prompts(self, prompts: list[Example]) -> list[list[Example]]:
        """For a family that trains on what the model writes: the examples that each of this rank's prompts becomes.

        If a family has this, its `encode` makes prompts. All ranks call it together, before `on_step_begin`.
        """
        raise NotImplementedError

    def largest_rollout(self, prompt: Example) -> list[Example]:
        """For `surefoot plan`, which generates nothing: the most that a rollout can make of this prompt."""
        raise UserError(f"A plan of a rollout needs the method `largest_rollout`, which {type(self).__name__} lacks.")

    def build_engine(self) -> Engine:
        """What writes the answers."""
        return TransformersEngine(self.parallel_model, self.prompt_inputs, self.requests.interruption_point)

    def export_files(self) -> dict[str, str]:
        """Further text files for each export, by their paths in it."""
        return {}

    def export_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The state-dict adapter: one block's whole tensors, as the export is to store them. Runs on rank 0."""
        return weights

    def count_flops(self, step: Step) -> tuple[float, float]:
        """The FLOPs of this rank's examples in a step: as each alone needs, and by the 6N convention."""
        return self.flop_counter(step.lengths, step.own_targets), self.flop_counter.six_n(sum(step.lengths))

    def largest_example(self) -> Example | None:
        """For `surefoot plan` on a machine that lacks the data."""
        return None

    def build_optimizer(self) -> Optimizer:
        return build_optimizer(self.model, self.args, self.blocks, self.dtype)

    def build_scheduler(self) -> LRScheduler:
        return build_scheduler(self.optimizer, self.args.scheduler, self.state.max_steps)

    def example_generators(self, device: torch.device | str = "cpu") -> list[torch.Generator]:
        """In `collate` and `compute_loss`: one for each example, for masks and noise that no layout changes."""
        return self.example_rng.generators(torch.device(device))

    @property
    def speed_unit(self) -> str:
        """What the records count: "examples" where there is no text and each has the length 1, or else "tokens"."""
        has_text = hasattr(self.tokenizer, "decode") or self.args.model.tokenizer
        if has_text:
            return "tokens"
        if self.step is not None:
            return "examples" if self.step.tokens == self.step.examples else "tokens"
        steps = self.train_dataloader.steps
        return "examples" if isinstance(steps, IndexedSteps) and steps.example(0, 0).length == 1 else "tokens"

    # From examples to micro-batches

    @functools.cached_property
    def num_workers(self) -> int:
        """Loader processes for each rank."""
        return self.args.data.num_workers

    def build_dataloader(self, source: DataSource, train: bool) -> StepLoader:
        # Both sides of a split must come from the same items, also if `build_dataset` draws or shuffles them.
        with seeded("split", self.args.train.seed) if self.args.data.eval_fraction else nullcontext():
            dataset = self.build_dataset(source, train)
        cut = list if self.has_rollout else self.split_into_micro_batches
        if self.has_rollout and self.args.data.packing:
            raise self.args.error("data.packing", "is true, but each prompt is answered alone. Set it to false.")
        return StepLoader(
            dataset,
            self.args,
            max_seq_len=self.max_seq_len,
            rank=self.layout.data_rank,
            ranks=self.layout.data_ranks,
            prepare=hold_prompts if self.has_rollout else self.prepare,
            train=train,
            num_workers=self.num_workers,
            cut=cut if self.args.train.exact else None,
            gather=self.world.all_gather_object,
        )

    def build_eval_dataloaders(self) -> dict[str, StepLoader]:
        sets = self.args.data.named_eval_sets()
        return {name: self.build_dataloader(source, train=False) for name, source in sets.items()}

    def prepare(self, sequences: list[list[Example]]) -> list[MicroBatch]:
        """This rank's sequences of one step, as micro-batches. Runs in the loader's workers, if there are any."""
        groups = sequences if self.args.train.exact else self.split_into_micro_batches(sequences)  # or the loader has
        return [self.make_micro_batch(group) for group in groups]

    def make_micro_batch(self, examples: list[Example]) -> MicroBatch:
        seeds = tuple(example.seed for example in examples)
        places = tuple(example.place for example in examples)
        with preserved_rng(gpu=False), self.example_rng.drawing_for(seeds, "collate"):
            transformed = []
            for example in examples:
                seed_host("transform", example.seed)
                with self.example_rng.drawing_for([example.seed], "transform"):
                    transformed.append(self.transform(example))
            seed_host("collate", *seeds)
            batch = self.collate(transformed)
            self.finish_batch(batch)
            return MicroBatch(batch, self.count_targets(batch), seeds, places)

    def split_into_micro_batches(self, sequences: list[list[Example]]) -> list[list[Example]]:
        """Of this rank's sequences or, with `train.exact`, of the global batch."""
        size, device, exact = self.args.train.micro_batch_size, device_kind(self.world), self.args.train.exact
        if self.one_at_a_time:
            sequences, size = [[example] for sequence in sequences for example in sequence], 1
        packed = bool(self.forward and self.forward.packed)
        # A loss over the batch invites a large one. Among its many micro-batches, chance would make one heavy.
        evenly = size is not None and packed and self._has_global_loss
        groups = group_examples(sequences, size, self._micro_batch_tokens, for_any_ranks=exact or evenly)
        if size is None and not packed:
            groups = [part for group in groups for part in split_by_length(group, MICRO_BATCH_COST[device])]
        return groups

    def split_groups(self, groups: list[list[Example]]) -> list[list[Example]]:
        """`split_into_micro_batches` for a rollout's examples, of which those of one prompt stay together."""
        size = 1 if self.one_at_a_time else self.args.train.micro_batch_size
        shares = isinstance(self.forward, CausalForward) and self.forward.computes_prefixes_once
        return cut_groups(groups, size, self._micro_batch_tokens, shares)

    # The loop

    def train(self) -> None:
        """Train to the end, going on from the newest valid checkpoint. After SIGTERM it saves and exits with 143."""
        with self.run.supervised():  # Locks the folder, turns signals into requests, and ends all ranks if one fails.
            self._resume()
            micro_batch_size = 1 if self.one_at_a_time else self.args.train.micro_batch_size
            if not self.run.begin(micro_batch_size, self._micro_batch_tokens, self.speed_unit, self.has_rollout):
                return  # It had ended already.
            self._train_epoch()
            while not self.run.reason_to_end():
                self._train_epoch()
            self.run.end()

    def _train_epoch(self) -> None:
        """To the epoch's end, or to the run's if that comes first."""
        state = self.state
        self._begin_epoch()
        while state.epoch_phase == "during" and not self.run.reason_to_end():
            self._train_step()
            if self.run.bad_steps.wants_rollback():  # Asked for before the update, or in `on_step_end`.
                self._load(self.run.bad_steps.begin_rollback(self.step), rollback=True)
                self._begin_epoch()
            else:
                self._after_step()
        completed = state.epoch_phase == "after"
        self.hooks.call("on_epoch_end", completed=completed)
        if completed:
            state.epoch += 1
            state.epoch_phase = "before"
            self.train_dataloader.start_epoch(state.epoch)
            self.train_dataloader.commit()

    def _begin_epoch(self) -> None:
        """Also where a resume or a rollback lands within an epoch."""
        state = self.state
        self.hooks.begin_epoch()
        if state.evaluation_deferred:  # SIGTERM came between the checkpoint's step and its evaluation.
            self.step = Step.without_data(state.global_step, state.epoch_phase == "after", self.layout)
            self._after_step()

    def _train_step(self) -> None:
        state, loader, module = self.state, self.train_dataloader, self.train_module
        local_batch = loader.next()
        if self.has_rollout:
            cut, exact = self.split_groups, self.args.train.exact
            local_batch = roll_out(local_batch, self.roll_out_prompts, cut, self.make_micro_batch, self.layout, exact)
        step = self.step = Step(local_batch, state.global_step + 1, self.layout, self.prepare)
        module.begin_step()
        self.hooks.call("on_step_begin")

        result = module.forward_backward(step, self.compute_loss, lambda: self.hooks.call("on_substep_end"))
        self.hooks.call("on_pre_optimizer_step", loss=result.loss, grad_norm=result.grad_norm)
        self.requests.agree()

        self.log({"grad_norm": result.grad_norm, "lr": self.optimizer.param_groups[0]["lr"]})
        self.log({self.speed_unit: step.tokens})
        verdict = self.run.bad_steps.judge(step, result)  # "update", "skip" or "rollback", as the ranks have agreed
        if verdict == "update":
            module.update()
        else:
            module.discard()
        if verdict == "rollback":
            return

        module.scheduler.step()
        loader.commit()
        state.count_step(step.tokens, step.ends_epoch)
        self.record.add_step(result.sums, step.targets, updated=verdict == "update")
        self.hooks.call("on_step_end", loss=result.loss, grad_norm=result.grad_norm)
        self.requests.agree()

    def _after_step(self) -> None:
        """Evaluate, log and save, as far as each is due."""
        state, requests = self.state, self.requests
        log_due = state.global_step % self.args.logging.log_steps == 0 or state.global_step == state.max_steps
        was_deferred = state.evaluation_deferred
        if (was_deferred or requests.take("evaluate")) and self.eval_dataloaders:
            metrics = requests.unless_terminated(self.evaluate)
            if metrics is None:  # SIGTERM leaves time only for the checkpoint. The resume evaluates and logs.
                state.evaluation_deferred = True
                self.run.save_if_due()
                return
            log_due = True
            self.log(metrics)
            self.log(self.hooks.call_on_evaluate(metrics, self._last_predictions))
            requests.agree()
        state.evaluation_deferred = False
        state.finished_early = requests.ending() == "finish"

        if log_due or state.finished_early:
            for callback in self.callbacks:
                self.log(callback.record_metrics())
            state.log_history.append(self.record.finish(state.global_step, state.epoch, self.world))
            self.hooks.call("on_log", metrics=state.log_history[-1], samples=self.record.samples)
        self.run.save_if_due(replace=was_deferred)

    def _resume(self) -> None:
        """Before `train`, the run's weights are those of its checkpoint, not the initial ones."""
        if self._built and self.resume_from is not None:
            self._load(Path(self.resume_from))
        self.parallel_model.load_skipped_weights()

    def _load(self, path: Path, rollback: bool = False) -> None:
        self.run.load(path, rollback)
        self.resume_from = None
        self.step = None
        with preserved_rng():
            self.hooks.call("on_load", checkpoint_dir=path, rollback=rollback, changes=self.run.changes)

    # For all ranks to call together

    def refresh_weights(self) -> None:
        """Make the next forward pass see the master weights as they are now."""
        self.parallel_model.refresh()

    def averaged_weights(self) -> AbstractContextManager[None]:
        """Inside, the model has the weights that are evaluated and exported: with `ema`, their moving average."""
        return self.parallel_model.averaged()

    def evaluate(self) -> dict[str, float]:
        """The figures of each evaluation set. The run goes on as if this had not happened."""
        if not self.eval_dataloaders:
            raise self.args.error("data.eval", "is not set, so there is nothing to evaluate.")
        self._resume()
        with preserved_rng(), self.averaged_weights():
            losses = {} if self.has_rollout else self._evaluate_losses()
            return join_metrics(losses, self._evaluate_answers(), self.args)

    def _evaluate_losses(self) -> dict[str, float]:
        module, before_step = self.train_module, self.requests.interruption_point
        eval_step = self._next_token_loss.noting_cross_entropy(self.eval_step)
        each_set = {
            name: sum_over_set(module, loader, eval_step, self.max_eval_steps, before_step)
            for name, loader in self.eval_dataloaders.items()
        }
        sets = add_up(each_set)
        self._last_predictions = {name: totals.predictions for name, totals in sets.items()}
        return name_metrics(sets, self.compute_metrics, self.score_predictions)

    def _evaluate_answers(self) -> dict[str, float]:
        most = self.max_eval_steps and self.max_eval_steps * self.args.train.global_batch_size
        sets = {
            name: score_set(prompts[:most], self.text_generator, self.score_answers, self.layout, self.args)
            for name, prompts in self._prompt_sets.items()
        }
        for name, scored in sets.items():
            self.log_samples(f"eval/{name}" if name else "eval", scored.samples)
        return mean_scores(sets)

    def generate(self, prompts: Sequence[Prompt], **settings: float) -> list[str]:
        """An answer to each of this rank's prompts, of which there may be none. `settings` replace the recipe's."""
        self._resume()
        return self.text_generator.generate(prompts, **settings)

    @functools.cached_property
    def text_generator(self) -> TextGenerator:
        engine, tokenizer = self.build_engine(), cast(Tokenizer, self.tokenizer)
        config, length = self.model_config, self.max_seq_len
        return TextGenerator(engine, tokenizer, self.encode_prompt, config, length, self.args, self.state, self.world)

    def save_checkpoint(self) -> Path:
        """Save now, and wait until it is committed."""
        if self._current_step() > self.state.global_step:
            raise RuntimeError("A checkpoint from the middle of a step could not be resumed. Call request_save().")
        self._resume()
        self.run.saves.save(background=False)
        return self.checkpoint_manager.path(self.state.global_step)

    def load_checkpoint(self, path: str | Path) -> None:
        """Verify and load a checkpoint. `train` then goes on from it."""
        self._load(self.checkpoint_manager.open(path, "The checkpoint"))

    def export(self, path: str | Path) -> Path:
        """Write a folder that transformers, or for an adapter peft, loads alone."""
        self._resume()
        in_a_run = self.build_options.stage == Stage.RUN
        sources = source_folders(self.provenance, has_frozen_models=self.build_options.stage >= Stage.FROZEN_MODELS)
        run_path = self.run_folder.path if in_a_run else None
        lineage, frozen_digest = self.provenance.lineage, self.parallel_model.digest
        with export_place(path, run_path, self.world) as folder, self.averaged_weights():
            target = ExportTarget(folder, self.state.global_step, lineage, sources, frozen_digest, run_path)
            is_adapted = getattr(self.export_weights, "__func__", None) is not BaseTrainer.export_weights
            export_model(self.provenance, target, self.export_weights if is_adapted else None, self.export_files())
        logger.info(f"Exported {path}.")
        if in_a_run:
            self.run_folder.event("export", self.state.global_step, path=path)
        return folder

    # For any one rank to call: all ranks agree on a request before the loop acts on it

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add to the next record."""
        self.record.update(values)

    def log_samples(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Add rows of text to the next record, in place of those that this rank has given it under `name`."""
        self.record.set_samples(name, rows)

    def request_stop(self, reason: str = "a callback asked for it", *, finished: bool = False) -> None:
        """Save and stop. The same command goes on from there, unless the run is `finished`."""
        self.requests.ask("finish" if finished else "stop", str(reason))

    def request_save(self) -> None:
        self.requests.ask("save")

    def request_evaluate(self) -> None:
        self.requests.ask("evaluate")

    def request_skip_step(self, reason: str = "") -> None:
        """Leave out the update. The batch and the schedule's step are used up all the same."""
        self.requests.ask("skip", reason or "a callback asked for it")

    def request_rollback(self, reason: str = "") -> None:
        """Go back to the last checkpoint before this step, and take the same steps again with this one skipped."""
        self.requests.ask("rollback", (self._current_step(), reason or "a callback asked for it"))

    def _current_step(self) -> int:
        return self.state.global_step if self.step is None else self.step.number
