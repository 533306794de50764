"""Sharded tensors that are each made whole on one rank, worked on there, and sharded again."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer.dry_run import dry_run_of
from trainer.parallel.distributed import init_distributed
from trainer.parallel.dtensor import Region, own_region, to_local


class Owners:
    """A rank receives only the tensor that it owns and its own shards of the others. All ranks call `map` together."""

    def __init__(self) -> None:
        self._regions: dict[object, list[Region]] = {}

    def map(self, work: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """This rank's part of `work(whole)` for each tensor. Rank n owns the nth, so there is at most one for each."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        shards = [to_local(tensor) for tensor in tensors]
        regions = [self._regions_by_rank(tensor) for tensor in tensors]
        senders = [_choose_senders(each, owner) for owner, each in enumerate(regions)]
        outgoing = {owner: shard for owner, shard in enumerate(shards) if rank in senders[owner]}
        exchange = functools.partial(_all_to_all, shards[0], ranks)
        results: dict[int, Tensor] = {}
        if rank < len(tensors):
            own, whole = regions[rank], shards[rank].new_empty(tensors[rank].shape)
            for sender, shard in exchange(outgoing, {each: own[each].shape for each in senders[rank]}).items():
                own[sender].of(whole).copy_(shard)
            whole = work(whole)
            results = {receiver: region.of(whole) for receiver, region in enumerate(own)}
        else:
            exchange(outgoing, {})
        return list(exchange(results, {owner: shard.shape for owner, shard in enumerate(shards)}).values())

    def _regions_by_rank(self, tensor: Tensor) -> list[Region]:
        layout = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
        if (key := (tensor.shape, layout)) not in self._regions:
            own = own_region(tensor)
            is_plan = dry_run_of(to_local(tensor)) is not None
            self._regions[key] = [own] * dist.get_world_size() if is_plan else init_distributed().all_gather_object(own)
        return self._regions[key]


def _choose_senders(regions: list[Region], owner: int) -> set[int]:
    """Of the replicas of each region, the nearest to the owner."""
    holders = defaultdict(list)
    for rank, region in enumerate(regions):
        holders[region].append(rank)
    return {min(ranks, key=lambda rank: abs(rank - owner)) for ranks in holders.values()}


def _all_to_all(
    like: Tensor, ranks: int, outgoing: dict[int, Tensor], incoming: dict[int, tuple[int, ...]]
) -> dict[int, Tensor]:
    """`outgoing` has tensors by the rank that gets them, and `incoming` shapes by the rank that sends them."""
    send = [outgoing[rank].numel() if rank in outgoing else 0 for rank in range(ranks)]
    receive = [math.prod(incoming[rank]) if rank in incoming else 0 for rank in range(ranks)]
    leaving = torch.cat([like.new_empty(0), *(outgoing[rank].flatten() for rank in sorted(outgoing))])
    arriving = like.new_empty(sum(receive))
    dist.all_to_all_single(arriving, leaving, receive, send)
    parts = arriving.split(receive)
    return {rank: parts[rank].view(shape) for rank, shape in incoming.items()}
