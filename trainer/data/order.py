"""The order of examples: shuffling, mixing and packing, from lengths and the seed alone.

Checkpoints hold positions in this order, so what these functions return must never change. That is why they use
no library's random numbers. An epoch comes in blocks, whose size changes nothing but the memory that it takes.
"""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from trainer.progress import note_progress
from trainer.rng import hash_seed

LOOKAHEAD = 1024
BLOCK = 1 << 16
SORTED_AT_ONCE, MOST_PASSES = 1 << 15, 32
"""A longer permutation is made in several passes over its keys, each of which sorts those of one range."""


def permutation(count: int, *seed: int | str) -> np.ndarray:
    """0 to count - 1, sorted by SplitMix64. That hash is a bijection, so there are no ties for the sort to break."""
    return np.argsort(_keys(np.arange(count), hash_seed(*seed)))


def _keys(numbers: np.ndarray, seed: int) -> np.ndarray:
    keys = numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def permutation_blocks(count: int, *seed: int | str) -> Iterator[np.ndarray]:
    """`permutation`, in about a byte of memory for each number."""
    passes, hashed = min(MOST_PASSES, -(-count // SORTED_AT_ONCE)), hash_seed(*seed)
    for low, high in itertools.pairwise(2**64 * each // max(1, passes) for each in range(passes + 1)):
        first, span = np.uint64(low), np.uint64(high - low - 1)
        numbers = np.concatenate([block[_keys(block, hashed) - first <= span] for block in _count_up(count)])
        numbers = numbers[np.argsort(_keys(numbers, hashed))]
        note_progress()
        for start in range(0, len(numbers), BLOCK):
            yield numbers[start : start + BLOCK].copy()  # or a block that is kept would keep them all


def _count_up(count: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(count, start + BLOCK)) for start in range(0, count, BLOCK))


def epoch_order(
    sizes: Sequence[int], weights: Sequence[float] | None, seed: int | None, epoch: int
) -> Iterator[np.ndarray]:
    """One epoch's examples, numbered through the sources end to end. With no seed nothing is shuffled.

    With weights, an epoch is still as long as all the sources together, and each gives its share of that. A source
    goes on where the last epoch left it, and repeats an example only after giving all its others.
    """
    total = sum(sizes)
    if weights is None:
        yield from _count_up(total) if seed is None else permutation_blocks(total, seed, "epoch", epoch)
        return
    sources = [
        _Draws(sizes, source, seed, drawn_before(share, epoch), drawn_before(share, epoch + 1))
        for source, share in enumerate(source_shares(sizes, weights))
    ]
    blocks = -(-total // BLOCK)
    for block in range(1, blocks + 1):
        drawn, places = zip(*(source.take_before(block / blocks) for source in sources), strict=True)
        yield np.concatenate(drawn)[np.argsort(np.concatenate(places), kind="stable")]


class _Draws:
    """A source's draws from `start` to `stop`, counted over all its laps. They are spread evenly from 0 to 1."""

    def __init__(self, sizes: Sequence[int], source: int, seed: int | None, start: int, stop: int) -> None:
        self.first, self.count, self.taken = sum(sizes[:source]), stop - start, 0
        size = sizes[source]
        laps = (
            _count_up(size) if seed is None else permutation_blocks(size, seed, "source", source, lap)
            for lap in itertools.count(start // size)
        )
        self.blocks, self.rest = itertools.chain.from_iterable(laps), np.zeros(0, np.int64)
        for _ in self._take(start % size):
            note_progress()

    def take_before(self, place: float) -> tuple[np.ndarray, np.ndarray]:
        """The next examples, and their places."""
        start = self.taken
        self.taken = bisect.bisect_left(range(self.count), place, key=lambda draw: (draw + 0.5) / self.count)
        examples = np.concatenate([np.zeros(0, np.int64), *self._take(self.taken - start)])
        return self.first + examples, (np.arange(start, self.taken) + 0.5) / max(1, self.count)

    def _take(self, count: int) -> Iterator[np.ndarray]:
        while count:
            block = self.rest if len(self.rest) else next(self.blocks)
            taken, self.rest = block[:count], block[count:]
            count -= len(taken)
            yield taken


def source_shares(sizes: Sequence[int], weights: Sequence[float]) -> list[Fraction]:
    """How many examples each source of a mixture gives to an epoch, on average."""
    exact = [Fraction(str(weight)) for weight in weights]
    scale = sum(sizes) / sum(exact, Fraction(0))
    return [weight * scale for weight in exact]


def drawn_before(share: Fraction, epoch: int) -> int:
    """A source's examples in the epochs before this one: its share of them, rounded half up."""
    return (2 * share.numerator * epoch + share.denominator) // (2 * share.denominator)


def pack(lengths: Sequence[int], limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of `lengths` in packed order, and the bounds of each sequence in that order.

    A sequence takes examples as they come while that leaves room for another, and is then topped up with the
    longest that fits among the next `LOOKAHEAD`.
    """
    count = len(lengths)
    order, taken, bounds = np.empty(count, np.int64), bytearray(count), [0]
    waiting = sorted(lengths[i] * count + i for i in range(min(count, LOOKAHEAD)))  # by length, then position
    oldest, room, is_new = 0, limit, True
    for placed in range(count):
        while taken[oldest]:
            oldest += 1
        shortest = waiting[0] // count
        if shortest > room and not is_new:
            bounds.append(placed)
            room, is_new = limit, True
            note_progress()
        if is_new or lengths[oldest] + shortest <= room:
            length = lengths[oldest]
        else:
            length = waiting[bisect.bisect_left(waiting, (room + 1) * count) - 1] // count
        position = waiting.pop(bisect.bisect_left(waiting, length * count)) % count
        order[placed], taken[position] = position, 1
        room, is_new = room - length, False
        if (following := placed + LOOKAHEAD) < count:
            bisect.insort(waiting, lengths[following] * count + following)
    return order, np.array([*bounds, count] if count else bounds)


def pack_blocks(
    blocks: Iterable[np.ndarray], lengths: np.ndarray, limit: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`pack` of all the blocks' examples end to end. Yields some of them in packed order, and their `bounds`.

    Between two sequences, `pack` has no state but the examples that are left. So the sequences of a block for which
    it could not look far enough ahead are undone, and their examples go before the next block.
    """
    left = np.zeros(0, np.int64)
    for block, following in itertools.pairwise(itertools.chain(blocks, [None])):
        examples = np.concatenate([left, block])
        order, bounds = pack(lengths[examples].tolist(), limit)
        if following is not None:
            bounds = bounds[bounds <= max(0, len(examples) - LOOKAHEAD)]
        left = examples[np.sort(order[bounds[-1] :])]
        yield examples[order[: bounds[-1]]], bounds


def balance_across_ranks(sizes: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's slots of a step. The longest sequence left goes to the rank that has the fewest tokens."""
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for slot in sorted(range(len(sizes)), key=lambda slot: -sizes[slot]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[slot], rank))
        by_rank[rank].append(slot)
    return [sorted(slots) for slots in by_rank]
