"""What an iterable data set gives one rank in an epoch: its workers' examples in turn."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer.aliases import StateDict
from trainer.data.example import Example
from trainer.data.iterable.reader import Chunk, Mark
from trainer.data.iterable.sharding import are_all_alike, parted
from trainer.data.loader_workers import LoaderPass, unchanged
from trainer.errors import UserError

OpenChunks = Callable[[int], Iterator[Chunk]]
"""Given a worker's number, in that worker."""


class Item(NamedTuple):
    example: Example
    digest: bytes
    worker: int
    marks: dict[int, Mark]
    """Where the workers that gave it stand after it."""


class RankStream:
    """With no workers, the rank's own process counts as worker 0."""

    def __init__(
        self, open_chunks: OpenChunks, workers: int, marks: Sequence[Mark | None], alike: bool | None, seed: int
    ) -> None:
        self.marks = list(marks)
        """After the examples that have been taken."""
        self.alike = alike
        """Whether every worker gives the same examples, which then count once. None until the first are read."""
        self.end_states: dict[int, StateDict | None] = {}
        """Of the workers that have come to their end."""
        self._began_at = [mark["start"] + mark["taken"] if mark else 0 for mark in marks]
        self._read: list[deque[Item]] = [deque() for _ in marks]
        self._ahead: deque[Item] = deque()
        self._merged = self._merge()
        loader = DataLoader(
            _Chunks(open_chunks),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            generator=torch.Generator().manual_seed(seed),  # for `get_worker_info().seed`
        )
        self._chunks = LoaderPass(loader, loader.__iter__)

    def peek(self, count: int) -> list[Item]:
        """The next so many, or all that are left."""
        self._ahead.extend(itertools.islice(self._merged, max(0, count - len(self._ahead))))
        return list(itertools.islice(self._ahead, count))

    def take(self, count: int) -> list[Item]:
        items = self.peek(count)
        for item in items:
            self._ahead.popleft()
            for worker, mark in item.marks.items():
                self.marks[worker] = mark
        return items

    def close(self) -> None:
        self._chunks.stop()

    def _merge(self) -> Iterator[Item]:
        workers = range(len(self.marks))
        if self.alike is None:
            self.alike = are_all_alike([[item.digest for item in self._filled(each)] for each in workers], "workers")
        if self.alike:
            while any(queues := [self._filled(worker) for worker in workers]):
                if not all(queue and queue[0].digest == queues[0][0].digest for queue in queues):
                    raise parted("workers")
                items = [queue.popleft() for queue in queues]
                yield items[0]._replace(marks={item.worker: item.marks[item.worker] for item in items})
            return
        given = dict(enumerate(self._began_at))
        while given:
            worker = min(given, key=given.__getitem__)
            if queue := self._filled(worker):
                given[worker] += 1
                yield queue.popleft()
            else:
                del given[worker]

    def _filled(self, worker: int) -> deque[Item]:
        """What that worker has read ahead: nothing only at its end."""
        while not self._read[worker] and worker not in self.end_states:
            received = self._chunks.next()
            assert received is not None
            self._receive(*received)
        return self._read[worker]

    def _receive(self, worker: int, chunk: Chunk) -> None:
        digest = chunk.digest
        for taken, (example, own_digest) in enumerate(zip(chunk.examples, chunk.digests, strict=True), 1):
            if chunk.start + taken > self._began_at[worker]:
                mark = Mark(start=chunk.start, snapshot=chunk.snapshot, digest=digest, taken=taken)
                self._read[worker].append(Item(example, own_digest, worker, {worker: mark}))
        if chunk.is_last:
            self.end_states[worker] = chunk.end_state


class _Chunks(IterableDataset[tuple[int, Chunk] | UserError]):
    def __init__(self, open_chunks: OpenChunks) -> None:
        self.open_chunks = open_chunks

    def __iter__(self) -> Iterator[tuple[int, Chunk] | UserError]:
        worker = info.id if (info := get_worker_info()) else 0
        try:
            for chunk in self.open_chunks(worker):
                yield worker, chunk
        except UserError as error:
            yield UserError(str(error))
