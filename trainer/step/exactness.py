"""What `train.exact` needs of the process, and what it refuses because no order of adding could make it exact."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.config import Recipe
from trainer.forward.agreement import first_line
from trainer.forward.cpu.openblas import prefers_openblas
from trainer.optim.adamw_8bit import EagerAdamW8bit
from trainer.optim.muon import Muon
from trainer.parallel.dtensor import to_local
from trainer.rng import preserved_rng
from trainer.step.buffers import persistent_buffers
from trainer.step.determinism import use_deterministic_algorithms

PROBE_SHAPE = (96, 67)
"""An odd width, so that each row alone ends in the tail of a vectorised loop."""


def use_exact_arithmetic(args: Recipe) -> None:
    """For the rest of this process. One thread, since a CPU's sums depend on how many threads share them."""
    from threadpoolctl import threadpool_limits

    use_deterministic_algorithms()
    torch.backends.cudnn.benchmark = False
    torch.utils.deterministic.fill_uninitialized_memory = args.debug.deterministic  # type: ignore[attr-defined]
    torch.set_num_threads(1)
    threadpool_limits(1)  # for numpy's OpenBLAS
    os.environ["OMP_NUM_THREADS"] = "1"  # as torchrun sets it for several ranks
    prefers_openblas.cache_clear()


def refuse_batch_norm(model: nn.Module, args: Recipe) -> None:
    for name, module in model.named_modules():
        has_statistics = isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
        if module.training and (has_statistics or isinstance(module, nn.SyncBatchNorm)):
            problem = f"{name} is a {type(module).__name__}, whose statistics depend on the micro-batches of each rank"
            advice = "Use GroupNorm or LayerNorm, keep it in eval mode, or set train.exact=false."
            raise args.error("train.exact", f"is true, but {problem}. {advice}")


class BufferWatch:
    """Any buffer that a forward pass updates has BatchNorm's fault, whatever the layer is called."""

    def __init__(self, model: nn.Module, args: Recipe) -> None:
        self.args = args
        self.places = persistent_buffers(model)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        buffers = [getattr(module, key) for module, key in self.places.values()]
        before = [(buffer, buffer._version, buffer.clone()) for buffer in buffers]
        yield
        for (name, (module, key)), (buffer, version, value) in zip(self.places.items(), before, strict=True):
            now = getattr(module, key)
            # Edits through `.data` leave the version alone, but comparing values would make a GPU wait.
            may_differ = now.device.type == "cpu" or now is not buffer or now._version != version
            if may_differ and type(now) is Tensor and not _same_bits(now, value):
                problem = f"the forward pass changes the buffer {name} of a {type(module).__name__}"
                advice = "Each rank would have a value of its own. Stop that, or set train.exact=false."
                raise self.args.error("train.exact", f"is true, but {problem}. {advice}")


class FrozenWeightWatch:
    """An average that the forward pass updates has that fault too. Looking waits for the device, so it looks twice."""

    def __init__(self, weights: Mapping[str, Tensor], args: Recipe) -> None:
        self.weights = weights
        self.args = args
        self._sums: dict[str, int] = {}
        self._steps_left = 2  # In the first, the average may equal what it follows.

    def before_step(self) -> None:
        if self._steps_left > 0:
            self._sums = {name: _sum_bits(each) for name, each in self.weights.items() if not each.requires_grad}

    def after_step(self) -> None:
        sums, self._sums = self._sums, {}
        self._steps_left -= 1
        for name, before in sums.items():
            if _sum_bits(self.weights[name]) != before:
                problem = f"the forward pass changes the frozen weight {name}, once for each of a rank's micro-batches"
                advice = "Update it in a callback's on_step_end, or set train.exact=false."
                raise self.args.error("train.exact", f"is true, but {problem}. {advice}")


def refuse_inexact_optimizer(optimizer: Optimizer, device: torch.device, args: Recipe) -> None:
    """Try it on a matrix, whole and in rows.

    Muon's own groups gather each matrix. AdamW8bit asks a shard where it lies, which these rows could not tell it.
    """
    name = type(optimizer).__name__
    for group in optimizer.param_groups:
        if type(optimizer) is EagerAdamW8bit or (isinstance(optimizer, Muon) and group["muon"]):
            continue
        try:
            whole, in_rows = (_try_steps(optimizer, group, rows, device) for rows in (PROBE_SHAPE[0], 1))
        except Exception as error:
            problem = f"{name} could not be tried on shards ({first_line(error)})"
            raise args.error("train.exact", f"is true, but {problem}. Use adamw, adamw_8bit, sgd or muon.") from None
        if not _same_bits(whole, in_rows):
            problem = f"the update of {name} depends on where a weight's shards end"
            advice = "Leave out fused=True, or use" if group.get("fused") else "Use"
            raise args.error(
                "train.exact", f"is true, but {problem}. {advice} optimizer.name adamw, adamw_8bit, sgd or muon."
            )


def _try_steps(optimizer: Optimizer, group: dict[str, object], rows: int, device: torch.device) -> Tensor:
    """The weights after three steps of a new optimizer like this one, on shards of so many rows."""
    generator = torch.Generator().manual_seed(0)
    weight, *gradients = torch.randn(4, *PROBE_SHAPE, generator=generator).to(device)
    shards = [nn.Parameter(part.clone()) for part in weight.split(rows)]
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    with preserved_rng():
        # At a usual rate, most of the update's last bits would be lost in the weight's rounding.
        probe = type(optimizer)([{**group, "params": shards, "lr": 0.7}], **options)
        for gradient in gradients:
            for shard, part in zip(shards, gradient.split(rows), strict=True):
                shard.grad = part.clone()
            probe.step()
    return torch.cat([shard.detach() for shard in shards])


def _sum_bits(weight: Tensor) -> int:
    return int(to_local(weight).detach().flatten().view(torch.int32).sum())


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
