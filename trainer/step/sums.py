"""Losses and metrics added up on the device, and over all ranks with a single wait."""

from collections.abc import Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.loss import Loss
from trainer.parallel.dims import ParallelDims

Number = TypeVar("Number", float, Tensor)

COUNT = "count of "
"""Before a metric's name, it names the sum of that metric's own counts."""


class Sums:
    def __init__(self, dims: ParallelDims) -> None:
        self.dims = dims
        self.values: dict[str, Tensor] = {}

    def add_loss(self, loss: Loss, weight: float) -> None:
        is_counted = weight and self.dims.world.rank % self.dims.sharing == 0  # the other ranks have the same loss
        counts = {COUNT + name: count for name, count in loss.counts.items()}
        for name, value in {"loss": loss.total, **loss.penalties, **loss.metrics, **counts}.items():
            if not isinstance(value, Tensor):
                value = torch.full((), float(value), dtype=torch.float64, device=loss.total.device)
            self.add(name, value if is_counted else torch.zeros_like(value))

    def add(self, name: str, value: Tensor) -> None:
        value = value.detach().double()
        self.values[name] = self.values[name] + value if name in self.values else value

    def all_reduce(self) -> dict[str, Tensor]:
        """The sums over all ranks, on the CPU."""
        flat = self.flatten()
        if self.dims.world.size > 1:
            dist.all_reduce(flat)
        return self.unflatten(flat.cpu())

    def flatten(self) -> Tensor:
        return torch.cat([self.values[name].flatten().to(self.dims.world.device) for name in sorted(self.values)])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        names = sorted(self.values)
        parts = flat.split([self.values[name].numel() for name in names])
        return {name: part.view(self.values[name].shape) for name, part in zip(names, parts, strict=True)}


class OrderedSums(Sums):
    """Rank 0 adds up the ranks' losses, in their order. All ranks call `add_loss` together."""

    _total: Tensor | None = None

    def add_loss(self, loss: Loss, weight: float) -> None:
        world, own = self.dims.world, Sums(self.dims)
        own.add_loss(loss, weight)
        flat = own.flatten()
        by_rank = [flat]
        if world.size > 1:
            by_rank = list(flat.new_empty(world.size, len(flat)))
            dist.all_gather(by_rank, flat)
        if self._total is None:
            self._total = torch.zeros_like(flat)
            self.values |= own.unflatten(self._total)  # views, which follow the total
        for term in by_rank[:: self.dims.sharing] if world.rank == 0 else ():
            self._total += term


def as_loss(result: Tensor | Loss) -> Loss:
    loss = result if isinstance(result, Loss) else Loss(result)
    if not isinstance(loss.total, Tensor) or loss.total.ndim:
        found = f"the shape {tuple(loss.total.shape)}" if isinstance(loss.total, Tensor) else type(loss.total).__name__
        raise TypeError(f"compute_loss must return one number, the loss summed over the batch, but gave {found}.")
    if unknown := loss.counts.keys() - loss.metrics.keys():
        raise ValueError(f"A Loss has a count for {min(unknown)!r}, which is not among its metrics.")
    return loss


def with_counts(sums: Mapping[str, Number], targets: int) -> dict[str, tuple[Number, Number | int]]:
    """Each sum, with what it is to be divided by."""
    return {name: (x, sums.get(COUNT + name, targets)) for name, x in sums.items() if not name.startswith(COUNT)}
