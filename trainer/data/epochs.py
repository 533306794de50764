"""How many steps some epochs have, found with as little planning as an exact count allows.

The schedule needs the run's length before its first step. Most epochs' lengths follow from arithmetic. Those that are
both shuffled and packed have to be packed to be counted, which is done once and kept in the cache.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from trainer.data.order import source_shares
from trainer.data.sealed import read_sealed, write_sealed
from trainer.data.workers import map_in_order
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
REMEMBER_ABOVE = 500_000
"""Examples in all epochs: about a second of packing."""
MANY_EPOCHS, MAX_PACKED = 1_000, 10_000_000
"""Up to so many epochs may be counted whatever their size, and more as long as they have so many examples in all."""
EPOCH_COST = 100
"""What planning an epoch takes besides its examples, in examples."""
MOST_IN_MEMORY = 50_000_000
"""Examples that one rank's processes pack at once."""


def most_epochs(examples: int) -> int:
    """How many epochs may be counted one by one."""
    return max(MANY_EPOCHS, MAX_PACKED // (examples + EPOCH_COST))


def mixture_period(sizes: Sequence[int], weights: Sequence[float]) -> int:
    """After so many epochs, the sizes of a mixture's epochs repeat."""
    return math.lcm(*(share.denominator for share in source_shares(sizes, weights)))


def count_each(count: Callable[[int], int], epochs: int, examples: int, processes: int, note: Path) -> list[int]:
    """`count` of each epoch. The file `note` keeps the counts for the other ranks, and for later starts."""
    if epochs * examples <= REMEMBER_ABOVE:
        return [count(epoch) for epoch in range(epochs)]
    if len(counts := _remembered(note)) >= epochs:
        return counts[:epochs]
    lock = FileLock(note.with_suffix(".lock"))
    with suppress(OSError):  # a cache may be read-only
        lock.acquire()
    try:
        if len(counts := _remembered(note)) < epochs:
            logger.info(f"Counting the steps of {epochs:,} packed epochs. Later starts will remember them.")
            missing = ((epoch, 0) for epoch in range(len(counts), epochs))
            found = map_in_order(count, missing, min(processes, max(1, MOST_IN_MEMORY // examples)))
            for number in tqdm(found, total=epochs - len(counts), unit=" epochs", delay=1, leave=False, disable=None):
                counts.append(number)
                note_progress()
            with suppress(OSError):
                write_sealed(note, {"sequences": counts})
    finally:
        lock.release()
    return counts[:epochs]


def _remembered(note: Path) -> list[int]:
    try:
        return read_sealed(note)["sequences"]
    except (OSError, ValueError):
        return []
