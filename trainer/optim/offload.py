"""The optimizer's state in pinned host memory. It visits the device a bucket at a time, for the usual update."""

import logging
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.config.schema import Recipe
from trainer.device import device_kind, pinned_like, pinned_size
from trainer.optim.optimizer import Group, check_can_offload
from trainer.parallel.distributed import DistContext
from trainer.parallel.dtensor import count_shards, sharded_like, to_local
from trainer.transfer import CopyStream, Transfer

logger = logging.getLogger("surefoot")

BUCKET = 2**24
"""Elements of a rank's weights. Three buckets' state is on the device at once: arriving, in use, and leaving."""
FEWEST_BUCKETS = 32


class _Visit(NamedTuple):
    """A bucket's state on its way to the device."""

    tensors: dict[Tensor, dict[str, Tensor]]
    transfer: Transfer


class StateOffload:
    """It takes the place of the optimizer's `step`. Outside that, state with the shape of its weight is on the host."""

    def __init__(self, optimizer: Optimizer, world: DistContext) -> None:
        self.optimizer = optimizer
        self.world = world
        self._homes: dict[Tensor, dict[str, Tensor]] = {}
        self._pool = _PinnedPool()
        self._inward, self._outward = CopyStream(world.device), CopyStream(world.device)  # PCIe carries both at once.

        def step(_optimizer: Optimizer, closure: Callable[[], object] | None = None) -> object:
            with torch.enable_grad():
                loss = closure and closure()
            self._step()
            return loss

        # A bound method, for torch's schedulers. Its hooks run once, and see all the groups.
        optimizer.step = types.MethodType(Optimizer.profile_hook_step(step), optimizer)  # type: ignore[method-assign]

    def home(self, weight: Tensor, key: str, dtype: torch.dtype) -> Tensor:
        """The host tensor for this state of `weight`, sharded as that is. Its values are unset the first time."""
        homes = self._homes.setdefault(weight, {})
        if key not in homes or homes[key].dtype != dtype:
            groups = self.optimizer.param_groups
            to_come = (each for group in groups for each in group["params"] if each not in self._homes)
            part = self._pool.take(to_local(weight).detach(), dtype, sum(to_local(each).numel() for each in to_come))
            homes[key] = sharded_like(weight, part)
        return homes[key]

    @torch.no_grad()
    def _step(self) -> None:
        buckets = list(self._buckets())
        visits = map(self._fetch, buckets)
        arriving, leaving = next(visits, None), None
        for bucket in buckets:
            assert arriving is not None
            visit, arriving = arriving, next(visits, None)
            self._update(bucket, visit)
            if leaving:
                leaving.wait()
            leaving = self._store(bucket)
        if leaving:
            leaving.wait()
        self._outward.synchronize()  # A callback or a checkpoint may read the state next.

    def _buckets(self) -> Iterator[Group]:
        """Parts of groups. They are the same on all ranks, since an update may take collectives."""
        groups = self.optimizer.param_groups
        total = sum(each.numel() // count_shards(each) for group in groups for each in group["params"])
        limit = min(BUCKET, total // FEWEST_BUCKETS)
        for group in groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            fewest = 1
            if group.get("muon"):  # Each rank orthogonalises one matrix at a time.
                weights, fewest = sorted(weights, key=lambda weight: weight.shape), self.world.size
            bucket: list[Tensor] = []
            filled = 0
            for weight in weights:
                size = weight.numel() // count_shards(weight)
                if len(bucket) >= fewest and filled + size > limit:
                    yield {**group, "params": bucket}
                    bucket, filled = [], 0
                bucket.append(weight)
                filled += size
            if bucket:
                yield {**group, "params": bucket}

    def _fetch(self, bucket: Group) -> _Visit:
        tensors: dict[Tensor, dict[str, Tensor]] = {}
        targets, sources = [], []
        for weight in bucket["params"]:
            for key, home in self._homes.get(weight, {}).items():
                if self.optimizer.state.get(weight, {}).get(key) is home:  # or it has been cleared or replaced
                    targets.append(torch.empty_like(to_local(weight), dtype=home.dtype))
                    sources.append(to_local(home))
                    tensors.setdefault(weight, {})[key] = sharded_like(weight, targets[-1])
        return _Visit(tensors, self._inward.copy(targets, sources))

    def _update(self, bucket: Group, visit: _Visit) -> None:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        visit.transfer.wait()
        for weight, tensors in visit.tensors.items():
            optimizer.state[weight].update(tensors)
        visit.tensors.clear()
        optimizer.param_groups = [bucket]
        try:
            type(optimizer).step.__wrapped__(optimizer)  # type: ignore[attr-defined]  # without the hooks
        finally:
            optimizer.param_groups = groups

    def _store(self, bucket: Group) -> Transfer:
        targets, sources = [], []
        for weight in bucket["params"]:
            state = self.optimizer.state.get(weight, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and is_offloaded(value.shape, weight):
                    state[key] = self.home(weight, key, value.dtype)
                    targets.append(to_local(state[key]))
                    sources.append(to_local(value))
        return self._outward.copy(targets, sources)


def is_offloaded(shape: torch.Size, weight: Tensor) -> bool:
    """Whether a tensor of the state of `weight` is. Step counts and the like stay where they are."""
    return weight.ndim > 0 and shape == weight.shape


def offload_state(optimizer: Optimizer, args: Recipe, world: DistContext) -> StateOffload | None:
    """If the recipe asks for it, and there is a device to leave."""
    if "optimizer" not in args.train.offload:
        return None
    check_can_offload(type(optimizer), args)
    if device_kind(world) == "cpu":
        logger.warning("train.offload has optimizer, which has no effect on a CPU: its state is in host memory anyway.")
        return None
    return StateOffload(optimizer, world)


class _PinnedPool:
    """Tensors cut from slabs. torch pins a power of two for each allocation, which could double the memory."""

    ALIGNMENT = 64

    def __init__(self) -> None:
        self._free: list[Tensor] = []
        """The unused end of each slab."""

    def take(self, like: Tensor, dtype: torch.dtype, to_come: int) -> Tensor:
        """`to_come` is how many more elements are expected."""
        size = like.numel() + -like.numel() % self.ALIGNMENT
        fitting = (at for at, free in enumerate(self._free) if free.dtype == dtype and len(free) >= size)
        at = next(fitting, len(self._free))
        if at == len(self._free):
            slab = max(pinned_size(size), pinned_size(size + to_come + 1) // 2)
            self._free.append(pinned_like(like.new_empty(1, dtype=dtype).expand(slab)))
        part, self._free[at] = self._free[at][: like.numel()], self._free[at][size:]
        return part.view(like.shape)
