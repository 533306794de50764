"""`data.shard_files`: which rows of which files a lane takes.

A source's files lie end to end, and their bytes are divided evenly. A row's place is spread over its file's bytes by
the golden ratio, since where it really lies is not known in every format. Checkpoints hold positions in these shares,
so they must never change.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

GOLDEN = 0x9E3779B97F4A7C15


class FileShare(NamedTuple):
    file: int
    size: int
    places: range
    """Among the file's `size`. It may reach beyond them."""

    def has(self, row: int) -> bool:
        """`row` counts from 0 in the file."""
        return (row * GOLDEN % 2**64 * self.size) >> 64 in self.places


class LaneShares:
    def __init__(self, sizes: Sequence[int], order: Sequence[int], lanes: int) -> None:
        self.order, self.lanes = order, lanes
        # Scaled, so that the lanes divide them evenly, and even a byte has places for many rows.
        self.starts = [0, *itertools.accumulate(max(1, sizes[file]) * lanes << 16 for file in order)]

    def of(self, share: int) -> list[FileShare]:
        starts, length = self.starts, self.starts[-1] // self.lanes
        low, high = share * length, (share + 1) * length
        return [
            FileShare(self.order[at], starts[at + 1] - starts[at], range(low - starts[at], high - starts[at]))
            for at in range(bisect.bisect_right(starts, low) - 1, bisect.bisect_left(starts, high))
        ]
