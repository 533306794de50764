"""Work that all the processes which see one folder share through file locks, whatever their rank, node or run.

It takes no collective, so a loader's worker can take part, and one rank can open data that the others do not.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from trainer.progress import note_progress, read_progress

TICK = 0.25
Work = Callable[[Iterator[int]], Generator[int, None, None]]
"""Takes the numbers of tasks, and yields each when its result is on disk. It may take the next before that."""


class SharedWork:
    """A killed process loses its locks, so another takes over the tasks that it had not finished."""

    def __init__(self, folder: Path, doing: str) -> None:
        self.folder, self.doing = folder, doing
        self._heard: int | None = None

    def run(self, names: Sequence[str], is_done: Callable[[int], bool], work: Work) -> None:
        """Returns when each of the tasks that have these `names` is done, by this process or by another."""
        left = set(range(len(names)))
        held: dict[int, BaseFileLock] = {}

        def claim() -> Iterator[int]:
            for number in sorted(left):
                if not is_done(number):
                    if (lock := self._try_lock(names[number])) is None:
                        continue
                    held[number] = lock
                    if not is_done(number):  # as it may be by now
                        yield number
                        continue
                    held.pop(number).release()
                left.remove(number)

        try:
            while left:
                with self.working(), closing(work(claim())) as finished:
                    for number in finished:
                        held.pop(number).release()
                        left.remove(number)
                if left:
                    self._wait()
        finally:
            for lock in held.values():
                lock.release()

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """One process at a time is inside."""
        while (lock := self._try_lock(name)) is None:
            self._wait()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def working(self) -> Iterator[None]:
        """Progress inside also counts for those who wait, whose watchdog may be another run's."""
        over = threading.Event()

        def beat(seen: int) -> None:
            while not over.wait(TICK):
                before, seen = seen, read_progress()
                if seen != before:
                    with suppress(OSError):
                        (self.folder / "heartbeat").touch()

        thread = threading.Thread(target=beat, args=(read_progress(),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _try_lock(self, name: str) -> BaseFileLock | None:
        lock = FileLock(self.folder / f"{name}.lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return None
        return lock

    def _wait(self) -> None:
        time.sleep(TICK)
        with suppress(OSError):
            before, self._heard = self._heard, (self.folder / "heartbeat").stat().st_mtime_ns
            if self._heard != before:
                note_progress(f"waiting for another process that is {self.doing}")
