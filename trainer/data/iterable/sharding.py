"""Whether an iterable data set shards itself, as judged by what it gives each rank and each worker."""

import itertools
from collections.abc import Sequence
from typing import Literal

from trainer.errors import UserError

Readers = Literal["ranks", "workers"]
SHARD_BY = {
    "ranks": "the trainer's `layout.data_rank` and `layout.data_ranks`",
    "workers": "`torch.utils.data.get_worker_info()`",
}
WATCHED = 50_000
"""So many of a pass's first examples are searched for those that two shards have."""
BEYOND_CHANCE = 8


def are_all_alike(firsts: Sequence[Sequence[bytes]], readers: Readers) -> bool:
    """From the digests of each one's first examples. False if each has its own, or none."""
    distinct = {tuple(each) for each in firsts if each}
    if len(distinct) <= 1 and all(firsts):
        return True
    if len(distinct) < sum(map(bool, firsts)):
        raise UserError(f"The iterable data set gives some {readers} the same examples, but not all. {_rule(readers)}")
    return False


def parted(readers: Readers) -> UserError:
    return UserError(
        f"The iterable data set gave all {readers} the same examples at first, and now gives them different ones. "
        + _rule(readers)
    )


def deal(first: int, count: int, left: Sequence[int]) -> list[int]:
    """The rank of each of up to `count` places from `first` on: in turn, without ranks that have no more `left`."""
    ranks = [(first + offset) % len(left) for offset in range(len(left))]
    in_turn = (rank for lap in range(max(left)) for rank in ranks if lap < left[rank])
    return list(itertools.islice(in_turn, count))


class Overlap:
    """Tells shards that overlap from data that has duplicates, of which some fall within one shard."""

    def __init__(self, shards: int) -> None:
        self.shards = shards
        self.holders: dict[bytes, set[tuple[int, int]]] = {}
        self.seen = self.within = self.across = 0

    def add(self, digest: bytes, rank: int, worker: int) -> None:
        if self.shards == 1 or self.seen == WATCHED:
            return
        holders = self.holders.setdefault(digest, set())
        self.seen += 1
        self.within += (rank, worker) in holders
        self.across += bool(holders) and (rank, worker) not in holders
        holders.add((rank, worker))

    def warning(self) -> str | None:
        if self.shards == 1 or self.across < BEYOND_CHANCE * (self.shards - 1) * (1 + self.within):
            return None
        return (
            f"Of {self.seen:,} examples from the iterable data set, {self.across:,} had come from another rank or "
            "worker already. Unless the data has them twice, its shards overlap: a seed for each rank or worker "
            "gives each another order, not other examples. Shuffle with one seed for all."
        )


def _rule(readers: Readers) -> str:
    return (
        f"Give all {readers} the same examples in the same order, and Surefoot divides them; "
        f"or give each its own, by {SHARD_BY[readers]}."
    )
