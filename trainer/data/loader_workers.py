"""One pass of a torch `DataLoader`, whose workers end when it is stopped and never outlive this process."""

import functools
import mmap
import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Generic, TypeVar

from torch.utils.data import DataLoader

from trainer.data.workers import serve_parent, signals_held
from trainer.errors import UserError

Item = TypeVar("Item")


class LoaderPass(Generic[Item]):
    def __init__(self, loader: DataLoader[Item | UserError], begin: Callable[[], Iterator[Item | UserError]]) -> None:
        """`begin` makes the loader's iterator. Nothing else may hold on to that."""
        dismissed = mmap.mmap(-1, 1)  # A byte that the workers share with this process.
        loader.worker_init_fn = functools.partial(_start_worker, os.getpid(), dismissed)
        others = set(multiprocessing.active_children())
        with signals_held():
            self._items = [begin()]  # In a list, so that stopping can drop the last reference to it.
        workers = set(multiprocessing.active_children()) - others
        # Runs at exit too, before multiprocessing waits for workers that ignore its SIGTERM.
        self.stop = Finalize(None, _stop_workers, (self._items, workers, dismissed), exitpriority=20)

    def next(self) -> Item | None:
        """Workers send a `UserError` as an item. Raised there, it would reach the user wrapped in a traceback."""
        item = next(self._items[0], None)
        if isinstance(item, UserError):
            raise item
        return item


def unchanged(item: object) -> object:
    """A `collate_fn` that leaves arrays as they are."""
    return item


def _start_worker(parent: int, dismissed: mmap.mmap, worker: int) -> None:
    serve_parent(parent, lambda: bool(dismissed[0]))


def _stop_workers(iterator: list[object], workers: set[BaseProcess], dismissed: mmap.mmap) -> None:
    """torch ends the workers when their iterator is dropped, but a traceback may hold it, and ours ignore SIGTERM."""
    iterator.clear()
    dismissed[0] = 1
    for worker in workers:
        worker.join(timeout=5)
        worker.kill()  # Not at once, since torch raises an error when a worker of a live iterator is killed.
        worker.join()
