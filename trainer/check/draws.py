"""Changes to what a trial gets from the global generators. `transform` and the examples' own keep their numbers."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.base import BaseTrainer
from trainer.data import Example
from trainer.forward import Batch
from trainer.rng import derive_seed, hash_seed, seed_all, seed_host, seeded
from trainer.step.global_loss import GlobalLossModule

Change = Callable[[BaseTrainer], None]


def redraw(number: int, trainer: BaseTrainer) -> None:
    """Other numbers in `collate`, in the loss and in callbacks."""
    collate = trainer.collate

    def reseeded(examples: list[Example]) -> Batch:
        seed_host("redraw", number, random.getrandbits(64))
        return collate(examples)

    trainer.collate = reseeded  # type: ignore[method-assign]
    seed_all(derive_seed("redraw", number))
    if isinstance(module := trainer.train_module, GlobalLossModule):  # It seeds the generators for each micro-batch.
        _surround(trainer, module, "represent", lambda seeds: seeded("redraw", number, *seeds, gpu=True))


def redraw_in_callbacks(number: int, trainer: BaseTrainer) -> None:
    """As `seed_by_micro_batch`, with other numbers wherever that has no say."""
    seed_by_micro_batch(trainer)
    seed_all(derive_seed("redraw", number))


def seed_by_micro_batch(trainer: BaseTrainer) -> None:
    """The loss draws the same numbers for a micro-batch on whichever rank it runs, as `collate` always does."""
    _surround(trainer, trainer, "compute_loss", lambda seeds: seeded("micro-batch", *seeds, gpu=True))


def draw_by_example(trainer: BaseTrainer) -> None:
    """An example gets the same numbers in whichever micro-batch it is, as far as `RowsByExample` can arrange it."""
    _surround(trainer, trainer, "collate", RowsByExample)
    if isinstance(module := trainer.train_module, GlobalLossModule):  # Its `compute_loss` sees no micro-batch.
        _surround(trainer, module, "represent", RowsByExample)
    else:
        _surround(trainer, trainer, "compute_loss", RowsByExample)


def _surround(
    trainer: BaseTrainer, owner: object, name: str, context: Callable[[list[int]], AbstractContextManager[object]]
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def surrounded(argument: object) -> object:
        with context([generator.initial_seed() for generator in trainer.example_generators()]):
            return method(argument)

    setattr(owner, name, surrounded)


class RowsByExample(TorchDispatchMode):
    """Where torch's global generator fills a tensor with a row for each example, the example's seed fills the row.

    The distribution stays what it was, and a row begins with the same numbers however far it is padded. So if two
    micro-batch sizes agree under this, the loss is a sum over examples. If they do not, nothing follows: a draw may
    have had another shape, or the rows another order.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__()
        self.seeds = seeds
        self.draws = 0

    def __torch_dispatch__(
        self, function: OpOverload, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        result = function(*args, **(kwargs or {}))
        quantile = QUANTILES.get(function.overloadpacket.__name__.removesuffix("_like").removesuffix("_"))
        if quantile is None or result.shape[:1] != (len(self.seeds),):
            return result
        defaults = {argument.name: argument.default_value for argument in function._schema.arguments}
        arguments = defaults | dict(zip(defaults, args, strict=False)) | (kwargs or {})
        if arguments.get("generator") is not None:
            return result
        self.draws += 1
        generators = [torch.Generator().manual_seed(hash_seed(seed, self.draws)) for seed in self.seeds]
        rows = [torch.rand(result.shape[1:], dtype=torch.float64, generator=each) for each in generators]
        numbers = {
            name: torch.as_tensor(value).cpu().double()
            for name, value in arguments.items()
            if isinstance(value, (int, float, Tensor))
        }
        return result.copy_(quantile(torch.stack(rows), numbers))


Arguments = Mapping[str, Tensor | float]


def _uniform(unit: Tensor, given: Arguments) -> Tensor:
    low, high = given.get("from", 0.0), given.get("to", 1.0)
    return low + unit * (high - low)


def _normal(unit: Tensor, given: Arguments) -> Tensor:
    return given.get("mean", 0.0) + given.get("std", 1.0) * torch.special.ndtri(unit)


def _integer(unit: Tensor, given: Arguments) -> Tensor:
    low = given.get("low", 0.0)
    return (low + unit * (given["high"] - low)).floor()


def _bernoulli(unit: Tensor, given: Arguments) -> Tensor:
    return unit < given["p" if "p" in given else "self"]


QUANTILES: dict[str, Callable[[Tensor, Arguments], Tensor]] = {
    "rand": _uniform,
    "uniform": _uniform,
    "randn": _normal,
    "normal": _normal,
    "randint": _integer,
    "bernoulli": _bernoulli,
}
"""For each of torch's operations, its distribution from a uniform one. Its own `randn` changes with the padding."""
