"""One process's reading of an iterable data set, in chunks that can be found again.

The data set's state is taken before each chunk. A resume loads it, reads the chunk again and compares, so a state
that does not restore the data set, as that of Hugging Face's shuffle buffer does not, is noticed.
"""

import copy
import hashlib
import itertools
import logging
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torchdata.stateful_dataloader.stateful import Stateful

from trainer.aliases import StateDict
from trainer.console import ON_ANY_RANK
from trainer.data.datasets import as_example
from trainer.data.example import Example
from trainer.errors import UserError
from trainer.progress import note_progress
from trainer.rng import seeded

logger = logging.getLogger("surefoot")


class Snapshot(TypedDict):
    dataset: StateDict | None
    iterator: StateDict | None


class Mark(TypedDict):
    """A place in an epoch: so many examples are `taken` of the chunk that comes after `start` others."""

    start: int
    snapshot: Snapshot | None
    digest: bytes
    taken: int


class Chunk(NamedTuple):
    start: int
    snapshot: Snapshot | None
    """From before it. None for an epoch's first."""
    examples: list[Example]
    digests: list[bytes]
    is_last: bool
    end_state: StateDict | None
    """With the last: the state from which the next epoch goes on."""

    @property
    def digest(self) -> bytes:
        return digest_of(self.digests)


class Reader:
    def __init__(self, dataset: Iterable[object], seed: int, chunk_size: int, resumable: bool) -> None:
        self.dataset, self.seed, self.chunk_size, self.resumable = dataset, seed, chunk_size, resumable
        self._initial: StateDict | None = None
        self._is_used = False
        self._iterator: Iterator[object] | None = None

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def chunks(self, epoch: int, carried: StateDict | None, mark: Mark | None, may_differ: bool) -> Iterator[Chunk]:
        """From the chunk that has `mark`, to the epoch's end. `carried` is the last epoch's `end_state`."""
        if mark is None:
            return self._from_start(epoch, carried)
        if mark["snapshot"]:
            problem = "does not give the examples that followed it"
            try:
                if found := _starting_at(mark, self._from_mark(epoch, mark)):
                    return found
            except Exception as error:  # Hugging Face's shuffled data sets cannot load a worker's state.
                problem = f"fails to load, with {error!r}"
            remedy = f"To find its place, the epoch's first {mark['start']:,} examples are read again."
            logger.warning(f"The iterable data set's saved state {problem}. {remedy}", extra=ON_ANY_RANK)
        again = itertools.dropwhile(lambda chunk: chunk.start < mark["start"], self._from_start(epoch, carried))
        if found := _starting_at(mark, again):
            return found
        if may_differ:
            logger.warning("The examples have changed. The run goes on from the saved state.", extra=ON_ANY_RANK)
            return self._from_mark(epoch, mark) if mark["snapshot"] else self._from_start(epoch, carried)
        raise ExamplesChanged

    def _from_mark(self, epoch: int, mark: Mark) -> Iterator[Chunk]:
        snapshot = mark["snapshot"]
        assert snapshot is not None

        def begin() -> Iterator[object]:  # in torchdata's order
            self._take_over()
            self.set_epoch(epoch)
            self._load(snapshot["dataset"])
            iterator = iter(self.dataset)
            if snapshot["iterator"] is not None and isinstance(iterator, Stateful):
                iterator.load_state_dict(copy.deepcopy(snapshot["iterator"]))
            return iterator

        return self._read(begin, epoch, mark["start"], snapshot)

    def _from_start(self, epoch: int, carried: StateDict | None) -> Iterator[Chunk]:
        """Some data sets count their epochs in their state and begin again by themselves. Others stay at their end."""

        def begin() -> Iterator[object]:
            was_used = self._take_over()
            self._load(self._initial if carried is None and was_used else carried)
            self.set_epoch(epoch)
            return iter(self.dataset)

        chunks = self._read(begin, epoch, 0, None)
        first = next(chunks)
        if carried is not None and not first.examples:
            return self._from_start(epoch, None)
        return itertools.chain([first], chunks)

    def _take_over(self) -> bool:
        """End the last pass, or else note the initial state. Returns whether there was a pass."""
        if isinstance(self._iterator, Generator):
            self._iterator.close()  # Now, or its `finally` could change the state after that is loaded.
        was_used, self._is_used = self._is_used, True
        if not was_used and isinstance(self.dataset, Stateful):
            with suppress(AttributeError):  # of one that has no state before its first pass
                self._initial = copy.deepcopy(self.dataset.state_dict())
        return was_used

    def _load(self, state: StateDict | None) -> None:
        if state is None or not isinstance(self.dataset, Stateful):
            return
        if self._iterator is None:  # torchdata's `Loader` ignores a state between its first `state_dict` and `iter`.
            iter(self.dataset)
        self.dataset.load_state_dict(copy.deepcopy(state))

    def _read(
        self, begin: Callable[[], Iterator[object]], epoch: int, first: int, snapshot: Snapshot | None
    ) -> Iterator[Chunk]:
        """The global generators are alike in every rank and worker, so a data set that ignores those is too."""
        with seeded(self.seed, "iterable", epoch):
            iterator = self._iterator = begin()
        for start in itertools.count(first, self.chunk_size):
            examples: list[Example] = []
            with seeded(self.seed, "iterable", epoch, start):
                while len(examples) < self.chunk_size:
                    try:
                        item = next(iterator)  # Not `islice`, whose `iter` would rewind some iterators.
                    except StopIteration:
                        break
                    examples.append(_own_copy(item))
                    note_progress()
            is_last = len(examples) < self.chunk_size
            digests = [digest_of(example.fields) for example in examples]
            yield Chunk(start, snapshot, examples, digests, is_last, self._end_state() if is_last else None)
            if is_last:
                return
            if self.resumable:
                snapshot = Snapshot(
                    dataset=None if iterator is self.dataset else _state_of(self.dataset), iterator=_state_of(iterator)
                )

    def _end_state(self) -> StateDict | None:
        return _state_of(self.dataset) if self.resumable and not hasattr(self.dataset, "set_epoch") else None


class ExamplesChanged(UserError):
    """Neither the saved state nor the epoch's start leads to the examples that were read before."""


def digest_of(value: object) -> bytes:
    """Of its content, the same in every process."""
    digest = hashlib.sha256()
    if isinstance(value, torch.Tensor):
        value = Example({"": value}, 0)[""]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, Mapping):
        digest.update(digest_of(sorted((str(name), digest_of(each)) for name, each in value.items())))
    elif isinstance(value, (list, tuple, np.ndarray)):
        digest.update(b"".join(map(digest_of, value)))
    elif value is None or isinstance(value, (str, bytes, int, float, np.generic)):
        digest.update(repr(value).encode())
    else:
        digest.update(pickle.dumps(value, protocol=4))
    return digest.digest()[:8]


def _starting_at(mark: Mark, chunks: Iterator[Chunk]) -> Iterator[Chunk] | None:
    first = next(chunks, None)
    return itertools.chain([first], chunks) if first and first.digest == mark["digest"] else None


def _own_copy(item: object) -> Example:
    """A data set may fill the same array again for its next item. The place in the origin is not known yet."""
    example = copy.deepcopy(as_example(item, 0, None))
    example.origin = item.origin if isinstance(item, Example) else ""
    return example


def _state_of(keeper: object) -> StateDict | None:
    return copy.deepcopy(keeper.state_dict()) if isinstance(keeper, Stateful) else None
