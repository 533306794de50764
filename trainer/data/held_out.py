"""`data.eval_fraction`: which rows of the training data are held out.

A resume and `surefoot eval` draw the split again, so what `choose_held_out` returns must never change.
"""

import functools
import logging
import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from trainer.config.schema import Recipe
from trainer.data.datasets import IndexedDataset, MapDataset, Subset, as_example, check_has_items
from trainer.data.encoding import Tally
from trainer.data.example import Example
from trainer.data.file_hashes import hash_json
from trainer.data.order import permutation

logger = logging.getLogger("surefoot")


def choose_held_out(rows: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask over examples, given the number of each one's row. At least one row is not held out.

    A row's turn follows from its own number. So the split hardly moves if other rows give no example, as they may
    under another tokenizer, or if rows are appended.
    """
    in_turn = permutation(int(rows.max()) + 1, seed, "held out")
    in_turn = in_turn[np.isin(in_turn, rows)]
    count = min(len(in_turn) - 1, math.ceil(Fraction(str(fraction)) * len(in_turn)))
    return np.isin(rows, in_turn[:count])


def take_side(whole: MapDataset, args: Recipe, train: bool) -> "CachedSide | Side":
    """The examples to train on, or those that are held out."""
    check_has_items(whole)
    fraction, seed = args.data.eval_fraction, args.train.seed
    sources = [each.store.rows for each in whole.stores] if isinstance(whole, IndexedDataset) else [_rows(whole, args)]
    held_out = [choose_held_out(rows, fraction, seed) for rows in sources]
    count = sum(int(mask.sum()) for mask in held_out)
    if not count:
        raise args.error(
            "data.eval_fraction",
            "holds out whole rows, and needs a source with two or more. A text file counts as one row. "
            "Split the data yourself, and name the held-out part in data.eval instead.",
        )
    if train:
        logger.info(f"data.eval_fraction holds out {count:,} of {len(whole):,} examples.")
    chosen = [~mask for mask in held_out] if train else held_out
    if not isinstance(whole, IndexedDataset):
        return Side(whole, chosen[0])
    for store, mask in zip(whole.stores, held_out, strict=True):
        if train and not mask.any():
            logger.warning(f"{store.source.name} has only one row, so none of it is held out.")
    return CachedSide(whole, chosen, [fraction, seed, train])


class CachedSide(Subset, IndexedDataset):
    """Some of each source's cached examples."""

    whole: IndexedDataset

    def __init__(self, whole: IndexedDataset, chosen: list[np.ndarray], settings: list[object]) -> None:
        self.whole, self.stores, self.weights = whole, whole.stores, whole.weights
        self.numbers = np.flatnonzero(np.concatenate(chosen))
        self.sizes = [int(mask.sum()) for mask in chosen]
        self.lengths = whole.lengths[self.numbers]
        self.fingerprint = hash_json([whole.fingerprint, settings])

    def __getitem__(self, number: int) -> Example:
        return self.whole[int(self.numbers[number])]

    @functools.cached_property
    def tally(self) -> Tally:  # type: ignore[override]
        """Counted by reading the smaller side. Rows that gave no example are on neither, and count for both."""
        others = np.setdiff1d(np.arange(len(self.whole)), self.numbers)
        targets = truncated = 0
        for number in min(self.numbers, others, key=len).tolist():
            example = self.whole[number]
            targets += example.count_targets() or 0
            truncated += example.truncated
        total = self.whole.tally
        if len(others) < len(self):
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
