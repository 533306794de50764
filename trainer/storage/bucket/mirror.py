"""Keeping the bucket like rank 0's run folder, from a thread that training never waits for."""

import errno
import logging
import os
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import DiskError, writing
from trainer.storage import atomic
from trainer.storage.bucket.changes import LAST, Changes
from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.fetch import ALWAYS_COPIED, fetch, list_run
from trainer.storage.bucket.folders import MARKER, Folder, folders_with, for_each, inside
from trainer.storage.bucket.lease import Lease
from trainer.storage.bucket.pointer import Pointer, read_pointer
from trainer.storage.bucket.tree import Scanner, Tree

logger = logging.getLogger("surefoot")

EVICT_ABOVE_BYTES = 1 << 20
TOUCH_SECONDS = 3600


class Mirror:
    """Each `publish` notes what has changed since the last one. The thread then makes those changes, in their order."""

    def __init__(self, bucket: Bucket, root: Path, lease: Lease, outbox: Path) -> None:
        """Clears away what a killed job has left, and fills `root`. The lease must be held."""
        self.bucket, self.root, self.lease, self.outbox = bucket, root, lease, outbox
        for path in folders_with([MARKER], list_run(bucket)):
            self._clear_leftovers(Folder(bucket.within(path)))
        fetch(bucket, root, list_run(bucket))
        root.mkdir(exist_ok=True)
        self._scanner = Scanner(root)
        self._seen = self._scanner.scan()
        self._stored = dict(self._seen.files)
        self._touched_at = time.monotonic()
        self._removed: set[Path] = set()
        atomic.removal_logs[root] = self._removed
        self._lock = threading.RLock()
        self._queue: queue.SimpleQueue[tuple[Changes, tempfile.TemporaryDirectory[str], Future[None]]]
        self._queue = queue.SimpleQueue()
        self._error: BaseException | None = None
        self.latest: Future[None] = Future()
        """Done when all that has been published is in the bucket."""
        self.latest.set_result(None)
        threading.Thread(target=self._work, name="mirror", daemon=True).start()

    def publish(self) -> Future[None]:
        """Call it when the folder is in a state that a resume could meet."""
        with self._lock, writing(self.root):
            self.raise_if_failed()
            if self.latest.done():
                self._evict()
            if time.monotonic() - self._touched_at > TOUCH_SECONDS:
                self._touch()
            new = self._scanner.scan()
            old = self._without_accidents(self._seen, new)
            if old.files != new.files:
                pinned = tempfile.TemporaryDirectory(dir=self.outbox, ignore_cleanup_errors=True)
                sources = self._pin(old, new, Path(pinned.name))
                changes = Changes(self.bucket, old, new, sources, self._stored, self.lease.ensure, self.lease.renew)
                self.latest = Future()
                self._queue.put((changes, pinned, self.latest))
            self._seen = new
            self._removed.clear()
            return self.latest

    def raise_if_failed(self) -> None:
        self.lease.raise_if_lost()
        if self._error is not None:
            raise self._error

    @contextmanager
    def matching(self, folder: str) -> Iterator[None]:
        """Inside, the caller makes this local folder like the bucket's, so that it is no change to publish."""
        with self._lock:
            yield
            own, seen = self._scanner.scan(folder), self._seen
            files = {name: content for name, content in seen.files.items() if not inside(folder, [name])}
            manifests = {each: name for each, name in seen.manifests.items() if each != folder}
            self._seen = Tree(files | own.files, manifests | own.manifests)
            self._stored.update(own.files)

    def _work(self) -> None:
        while True:
            changes, pinned, done = self._queue.get()
            try:
                self.raise_if_failed()
                changes.apply()
                done.set_result(None)
            except BaseException as error:
                self._error = error
                done.set_exception(error)
            pinned.cleanup()

    def _pin(self, old: Tree, new: Tree, folder: Path) -> dict[str, Path]:
        """Hard links. The run only appends to a file or replaces it, so a link and a size keep it as it is now."""
        sources = {}
        for number, name in enumerate(new.changed_since(old) & new.files.keys()):
            try:
                if read_pointer(self.root / name) is None:
                    atomic.link_or_copy(self.root / name, folder / str(number))
                    sources[name] = folder / str(number)
            except FileNotFoundError:
                del new.files[name]
        return sources

    def _without_accidents(self, old: Tree, new: Tree) -> Tree:
        """`old`, less what has vanished by no doing of the run, as when a program clears temporary files."""
        if LAST in old.files and (LAST not in new.files or new.files[LAST].bytes < old.files[LAST].bytes):
            problem = "its local copy has been deleted. The bucket is unharmed: run the same command again."
            raise DiskError(errno.ESTALE, f"{self.root} cannot be written: {problem}")
        files, manifests = dict(old.files), dict(old.manifests)
        surviving = set(map(new.manifest_of, new.manifests))
        for folder, manifest in old.manifests.items():
            is_meant = self.root / folder in self._removed or folder.endswith(atomic.READY)
            if folder in new.manifests and old.files[manifest] != new.manifest_of(folder):
                continue
            if folder not in new.manifests and (is_meant or old.files[manifest] in surviving):
                continue
            for name in inside(folder, old.files.keys() - new.files.keys()).values():
                if old.files[name].is_checksum:  # Others are a callback's own, to delete as it likes.
                    del files[name]
            if folder not in new.manifests:
                del manifests[folder]
                logger.warning(f"The local copy of {self.root / folder} has been deleted. It stays in the bucket.")
        return Tree(files, manifests)

    def _evict(self) -> None:
        """Give back the disk that uploaded exports take, but for `best` and `hf/latest`, which a callback may read."""
        wanted = {(self.root / name).resolve() for name in ("best", "hf/latest")}
        for folder in self._seen.manifests:
            if folder.startswith("checkpoints/") or (self.root / folder).resolve() in wanted:
                continue
            for inner, name in inside(folder, self._seen.files).items():
                content, path = self._seen.files[name], self.root / name
                if content.bytes > EVICT_ABOVE_BYTES and content.is_checksum and inner not in ALWAYS_COPIED:
                    with suppress(FileNotFoundError):
                        if self._stored.get(name) == content and self._scanner.is_unchanged(name, content):
                            Pointer(f"{self.bucket.url}/{name}", content.bytes, None, content.identity).replace(path)

    def _touch(self) -> None:
        """Systems delete temporary files that nobody has read for some days, which would pass for the run's doing."""
        self._touched_at = time.monotonic()
        for name in self._seen.files:
            with suppress(OSError):
                os.utime(self.root / name, ns=(time.time_ns(), (self.root / name).stat().st_mtime_ns))

    def _clear_leftovers(self, folder: Folder) -> None:
        if names := folder.leftovers():
            for_each(lambda name: folder.bucket.delete(name, self.lease.ensure), names[:-1])
            folder.close(self.lease.ensure)
