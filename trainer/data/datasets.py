"""Data sets that are read by number: the cache's, and a user's own."""

import bisect
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, TypeGuard

import numpy as np
import torch.utils.data

from trainer.config.data import DataSource
from trainer.config.schema import Recipe
from trainer.data.cache import CachedSource
from trainer.data.encoding import Encoding, Tally
from trainer.data.example import Example
from trainer.data.file_hashes import hash_json
from trainer.data.sources import Source, find_sources
from trainer.data.stored_arrays import Array
from trainer.data.streaming import Stream
from trainer.errors import UserError
from trainer.rng import seeded

logger = logging.getLogger("surefoot")
SAMPLE_ITEMS = 16


class MapDataset(Protocol):
    """A user's own: anything that is read by number."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> object: ...


class Subset:
    """The items of `whole` that have these `numbers`."""

    whole: MapDataset
    numbers: Array

    def __len__(self) -> int:
        return len(self.numbers)


Dataset = MapDataset | Iterable[object] | Stream


def is_iterable(dataset: object) -> TypeGuard[Iterable[object]]:
    """Whether it can only be read in order. torch's `IterableDataset` inherits a `__getitem__` that raises."""
    unusable = torch.utils.data.Dataset.__getitem__
    is_indexed = hasattr(dataset, "__len__") and getattr(type(dataset), "__getitem__", unusable) is not unusable
    return isinstance(dataset, Iterable) and not is_indexed


def check_has_items(dataset: MapDataset) -> None:
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise UserError("build_dataset must return a data set that has a length and at least one item, or is iterable.")


def open_dataset(args: Recipe, spec: DataSource, encoding: Encoding, *, train: bool) -> "IndexedDataset | Stream":
    """The examples of `data.train` or of one held-out set. Only training data is ever streamed."""
    is_held_out_side = bool(args.data.eval_fraction) and not train
    sources = find_sources(args, spec, train=train or is_held_out_side)  # of a hub data set, the same split
    if train:
        _warn_of_held_out_files(sources)
    if train and args.data.streaming:
        return Stream(args, sources, encoding)
    stores = [CachedSource(args, source, encoding) for source in sources]
    for source, store in zip(sources, stores, strict=True):
        if not is_held_out_side:  # The training side has told of the same rows.
            store.tally.report(source.name, encoding.max_seq_len)
    return IndexedDataset(stores, [source.weight for source in sources if source.weight] or None)


def check_same_data(datasets: list[object], gather: Callable[[list[str]], list[list[str]]]) -> None:
    """Each rank takes its part of one order, so a node with another copy of a file would drop and repeat examples."""
    _check_same_whole(datasets)
    if is_iterable(datasets[0]) and any(dataset is datasets[0] for dataset in datasets[1:]):
        raise UserError(
            "`build_dataset` returned the same iterable object for training and for evaluation, which would move its "
            "place. Make a new one in each call."
        )
    found = gather([dataset.fingerprint for dataset in datasets if isinstance(dataset, (IndexedDataset, Stream))])
    if odd := next((rank for rank, theirs in enumerate(found) if theirs != found[0]), None):
        raise UserError(
            f"data.train or data.eval gives rank {odd} other examples than rank 0. "
            "Give every node the same files, and start again when nothing writes to them."
        )


def _check_same_whole(datasets: list[object]) -> None:
    """The sides of `data.eval_fraction` are chosen by number, so they must be chosen from the same items."""
    wholes = [dataset.whole for dataset in datasets if isinstance(dataset, Subset)]
    sizes = [len(whole) for whole in wholes]
    if other := next((size for size in sizes if size != sizes[0]), None):
        raise UserError(
            f"data.eval_fraction splits one data set, but `build_dataset` gave {sizes[0]:,} items with train=True and "
            f"{other:,} with train=False. Return the same items in the same order both times, or remove "
            "data.eval_fraction."
        )
    if len(wholes) > 1 and not isinstance(wholes[0], IndexedDataset):
        _warn_of_another_order(*wholes[:2])


def _warn_of_another_order(trained: MapDataset, held_out: MapDataset) -> None:
    """Augmentation may change arrays, so only single whole numbers and texts, such as labels, are compared."""
    for number in range(0, len(trained), -(-len(trained) // SAMPLE_ITEMS)):
        views = []
        for whole in (trained, held_out):
            with seeded("item", number):
                fields = as_example(whole[number], number, None).fields
            values = {name: x.item() if getattr(x, "ndim", None) == 0 else x for name, x in fields.items()}
            views.append({name: x for name, x in values.items() if isinstance(x, (int, str))})
        if name := next((name for name, value in views[0].items() if views[1].get(name, value) != value), None):
            logger.warning(
                f"Item {number} of `build_dataset` has another {name!r} with train=False than with train=True. If the "
                "items are in another order, data.eval_fraction evaluates on some that are trained on."
            )
            return


def _warn_of_held_out_files(sources: list[Source]) -> None:
    for source in sources:
        names = [file.name for file in source.files if re.match(r"(test|val|valid|validation|dev)\b", file.path.name)]
        if 0 < len(names) < len(source.files):
            logger.warning(
                f"{source.name} includes {names[0]}, which will be trained on. If it is held out, use a glob."
            )


class IndexedDataset:
    """The cached examples of several sources, end to end."""

    def __init__(self, stores: list[CachedSource], weights: list[float] | None) -> None:
        self.stores, self.weights = stores, weights
        self.sizes = [len(store) for store in stores]
        self.starts = [0, *itertools.accumulate(self.sizes)]
        self.key = hash_json([[store.key, store.fingerprint] for store in stores])
        """For what the cache keeps about these examples. Unlike `fingerprint`, it also follows their rows' numbers."""
        self.fingerprint = hashlib.sha256(json.dumps([[s.fingerprint for s in stores], weights]).encode()).hexdigest()
        self.tally = Tally()
        for store in stores:
            self.tally.add(store.tally)

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, number: int) -> Example:
        number = range(len(self))[number]
        source = bisect.bisect_right(self.starts, number) - 1
        return self.stores[source][number - self.starts[source]]

    def length_blocks(self) -> Iterator[np.ndarray]:
        return (block for store in self.stores for block in store.column("length"))

    def read_lengths(self, dtype: np.dtype | None = None) -> np.ndarray:
        """By default in the narrowest type that holds them."""
        lengths = np.empty(len(self), dtype or np.min_scalar_type(max(store.longest for store in self.stores)))
        start = 0
        for block in self.length_blocks():
            lengths[start : start + len(block)] = block
            start += len(block)
        return lengths

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Of all the examples. A run on very many does not ask for this."""
        return self.read_lengths(np.dtype(np.int32))


def as_example(item: object, number: int, length: int | None) -> Example:
    """An item of a user's data set. A tuple's fields are named by position: `example[0]`, `example[1]`."""
    if isinstance(item, Example):
        example = Example(item.fields, item.length, item.truncated, item.origin)
    else:
        values = item if isinstance(item, (tuple, list)) else [item]
        example = Example(dict(item) if isinstance(item, Mapping) else {str(i): v for i, v in enumerate(values)}, 1)
        if "input_ids" in example:
            mask = example.fields.get("attention_mask")
            example.length = int(np.size(example["input_ids"]) if mask is None else np.count_nonzero(mask))
    example.length = example.length if length is None else length
    example.origin = example.origin or f"dataset[{number}]"
    return example
