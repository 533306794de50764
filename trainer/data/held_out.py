"""`data.eval_fraction`: which rows of the training data are held out.

A resume and `surefoot eval` draw the split again, so what `choose_held_out` returns must never change.
"""

import bisect
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from trainer.config.schema import Recipe
from trainer.data.cache import cache_folder
from trainer.data.datasets import IndexedDataset, MapDataset, Subset, as_example, check_has_items
from trainer.data.encoding import Tally
from trainer.data.example import Example
from trainer.data.file_hashes import hash_json
from trainer.data.order import permutation_blocks
from trainer.data.stored_arrays import Array, compute_once

logger = logging.getLogger("surefoot")


def choose_held_out(rows: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask over examples, given the number of each one's row."""
    return next(_choose_in_blocks(lambda: [rows], int(rows.max()) + 1, fraction, seed))


def _choose_in_blocks(
    rows: Callable[[], Iterable[np.ndarray]], all_rows: int, fraction: float, seed: int
) -> Iterator[np.ndarray]:
    """A mask for each block of `rows()`. At least one row is not held out.

    A row's turn follows from its own number. So the split hardly moves if other rows give no example, as they may
    under another tokenizer, or if rows are appended.
    """
    is_trained = np.zeros(all_rows, bool)
    for block in rows():
        is_trained[block] = True
    present = int(np.count_nonzero(is_trained))
    left = min(present - 1, math.ceil(Fraction(str(fraction)) * present))
    for in_turn in permutation_blocks(all_rows, seed, "held out"):
        chosen = in_turn[is_trained[in_turn]][:left]
        is_trained[chosen] = False
        left -= len(chosen)
        if not left:
            break
    return (~is_trained[block] for block in rows())


def take_side(whole: MapDataset, args: Recipe, train: bool) -> "CachedSide | Side":
    """The examples to train on, or those that are held out."""
    check_has_items(whole)
    side: CachedSide | Side
    if isinstance(whole, IndexedDataset):
        side = CachedSide(whole, args, train)
    else:
        held_out = choose_held_out(_rows(whole, args), args.data.eval_fraction, args.train.seed)
        side = Side(whole, ~held_out if train else held_out)
    count = len(whole) - len(side) if train else len(side)
    if not count:
        raise args.error(
            "data.eval_fraction",
            "holds out whole rows, and needs a source with two or more. A text file counts as one row. "
            "Split the data yourself, and name the held-out part in data.eval instead.",
        )
    if train:
        logger.info(f"data.eval_fraction holds out {count:,} of {len(whole):,} examples.")
    if train and isinstance(side, CachedSide):
        for store, size in zip(side.stores, side.sizes, strict=True):
            if size == len(store):
                logger.warning(f"{store.source.name} has only one row, so none of it is held out.")
    return side


def _split(whole: IndexedDataset, fraction: float, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """The numbers of each side's examples."""
    start = 0
    for store in whole.stores:
        for mask in _choose_in_blocks(functools.partial(store.column, "row"), store.tally.rows, fraction, seed):
            yield {"trained": start + np.flatnonzero(~mask), "held_out": start + np.flatnonzero(mask)}
            start += len(mask)


class CachedSide(Subset, IndexedDataset):
    """Some of each source's cached examples."""

    whole: IndexedDataset

    def __init__(self, whole: IndexedDataset, args: Recipe, train: bool) -> None:
        self.whole, self.stores, self.weights = whole, whole.stores, whole.weights
        fraction, seed = args.data.eval_fraction, args.train.seed
        key = hash_json([whole.key, fraction, seed])
        split = functools.partial(_split, whole, fraction, seed)
        sides = compute_once(split, len(whole), lambda: cache_folder(args) / "plans" / key, "holding out rows")
        self.numbers = sides["trained" if train else "held_out"]
        self._others: Array = sides["held_out" if train else "trained"]
        self.sizes = np.diff([bisect.bisect_left(self.numbers, start) for start in whole.starts]).tolist()
        self.fingerprint = hash_json([whole.fingerprint, [fraction, seed, train]])
        self.key = hash_json([key, train])

    def length_blocks(self) -> Iterator[np.ndarray]:
        start = done = 0
        for block in self.whole.length_blocks():
            numbers = self.numbers[done : done + len(block)] - start
            yield (own := block[numbers[numbers < len(block)]])
            start += len(block)
            done += len(own)

    def __getitem__(self, number: int) -> Example:
        return self.whole[int(self.numbers[number])]

    @functools.cached_property
    def tally(self) -> Tally:  # type: ignore[override]
        """Counted by reading the smaller side. Rows that gave no example are on neither, and count for both."""
        targets = truncated = 0
        for number in min(self.numbers, self._others, key=len)[:].tolist():
            example = self.whole[number]
            targets += example.count_targets() or 0
            truncated += example.truncated
        total = self.whole.tally
        if len(self._others) < len(self):
            targets, truncated = total.targets - targets, total.truncated - truncated
        return replace(total, examples=len(self), tokens=int(self.lengths.sum()), targets=targets, truncated=truncated)


class Side(Subset):
    """Some items of a user's data set, which keep their own numbers in their origins."""

    def __init__(self, whole: MapDataset, chosen: np.ndarray) -> None:
        self.whole = whole
        self.numbers = np.flatnonzero(chosen)
        lengths, fingerprint = getattr(whole, "lengths", None), getattr(whole, "fingerprint", None)
        self.lengths = None if lengths is None else np.asarray(lengths)[self.numbers]
        self.fingerprint = fingerprint and hash_json([str(fingerprint), np.packbits(chosen).tobytes().hex()])

    def __getitem__(self, number: int) -> Example:
        own = int(self.numbers[number])
        return as_example(self.whole[own], own, None)


def _rows(dataset: MapDataset, args: Recipe) -> np.ndarray:
    """Each item is a row, unless `split_groups` ties some together. Those are numbered as they first appear."""
    groups = getattr(dataset, "split_groups", None)
    if groups is None:
        return np.arange(len(dataset))
    if np.shape(groups) != (len(dataset),):
        problem = f"needs a name or a number in `split_groups` for each of the data set's {len(dataset):,} items"
        raise args.error("data.eval_fraction", f"{problem}, but that has the shape {np.shape(groups)}.")
    _, firsts, group_of = np.unique(np.asarray(groups), return_index=True, return_inverse=True)
    return firsts[group_of]  # Not by their names, which may be paths.
