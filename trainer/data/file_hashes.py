"""A data file's identity: the digest of its content, and the stamp that shows a write to it."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer.data.sealed import read_sealed, write_sealed
from trainer.data.shared_work import SharedWork
from trainer.progress import note_progress

REMEMBER_ABOVE = 1 << 20
BATCH_BYTES, MOST_BATCHES = 64 << 20, 256
"""Files are hashed and remembered in batches of at least so many bytes. Each rank reads a note for each batch."""
SETTLED_SECONDS = 5
"""Timestamps are coarse, so they cannot vouch for a file that was written more recently."""
BLOCK = 1 << 20
SAMPLE_BYTES, SAMPLES = 64 << 10, 1024


class FileVersion(NamedTuple):
    digest: str
    stamp: tuple[int, int, int]
    """Size, mtime and ctime. They also show a change that was undone again."""
    is_settled: bool
    """Whether any write after the hashing would change the stamp."""

    def is_current(self, path: Path) -> bool:
        return _stamp(path.stat()) == self.stamp and (self.is_settled or _hash_file(path) == self.digest)


def read_versions(paths: list[Path], cache: Path, only_ends: bool = False) -> list[FileVersion]:
    """The processes that see the folder `cache` share the hashing, and remember a digest until the file is written.

    A digest is remembered by the file's inode and stamp, so a node's own copy at the same path is hashed too.
    """
    digest = _hash_ends if only_ends else _hash_file
    statuses = [path.stat() for path in paths]
    costs = [min(status.st_size, 2 * SAMPLE_BYTES) if only_ends else status.st_size for status in statuses]
    batches: dict[str, range] = {}
    settled_at = 0.0
    for batch in _batches(costs):
        written, cost = max(statuses[at].st_ctime for at in batch), sum(costs[at] for at in batch)
        is_settled = time.time() >= written + SETTLED_SECONDS
        if cost > (REMEMBER_ABOVE if is_settled else BATCH_BYTES):
            files = [[str(paths[at].resolve()), statuses[at].st_ino, _stamp(statuses[at])] for at in batch]
            batches[hash_json([only_ends, files])] = batch
            settled_at = max(settled_at, min(written, time.time()) + SETTLED_SECONDS)  # A server's clock may be ahead.
    digests = _hash_together(paths, batches, digest, cache / "hashes", settled_at)
    return [
        FileVersion(digests.get(at) or digest(path), _stamp(status), at in digests)
        for at, (path, status) in enumerate(zip(paths, statuses, strict=True))
    ]


def _batches(costs: list[int]) -> Iterator[range]:
    start = size = 0
    least = max(BATCH_BYTES, sum(costs) // MOST_BATCHES)
    for stop, cost in enumerate(costs, 1):
        size += cost
        if size > least or stop == len(costs):
            yield range(start, stop)
            start, size = stop, 0


def _hash_together(
    paths: list[Path], batches: dict[str, range], digest: Callable[[Path], str], notes: Path, settled_at: float
) -> dict[int, str]:
    """The digests of the batches' files, by their place in `paths`. They are taken once the stamps have settled."""
    names = list(batches)
    digests: dict[int, str] = {}

    def recall(number: int) -> bool:
        with suppress(OSError, ValueError):
            digests.update(zip(batches[names[number]], read_sealed(notes / names[number])["digests"], strict=True))
            return True
        return False

    def hash_batches(numbers: Iterator[int]) -> Generator[int, None, None]:
        for number in numbers:
            if (wait := settled_at - time.time()) > 0:
                time.sleep(wait)
            digests.update(found := {at: digest(paths[at]) for at in batches[names[number]]})
            with suppress(OSError):
                write_sealed(notes / names[number], {"digests": list(found.values())})
            yield number

    try:
        SharedWork(notes, "hashing the data").run(names, recall, hash_batches)
    except OSError:  # The cache may be read-only, or `notes` another user's.
        list(hash_batches(number for number in range(len(names)) if not recall(number)))
    return digests


class WatchedFile:
    """A file that is too big to hash. A new stamp alone is no change, since `touch` and `chmod` give one."""

    def __init__(self, path: Path, ends: str) -> None:
        self.path, self.ends = path, ends
        self._stamp: tuple[int, int, int] | None = None
        self._samples: str | None = None
        """From the first check on, so that a run does not begin by reading in each of its files."""

    def has_changed(self) -> bool:
        with suppress(OSError):  # An open file can be read on. Of any other, the reader tells the cause.
            if (stamp := _stamp(self.path.stat())) != self._stamp:
                samples = _hash_samples(self.path)
                if _hash_ends(self.path) != self.ends or self._samples not in (None, samples):
                    return True
                self._stamp, self._samples = stamp, samples
        return False


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_ends(path: Path) -> str:
    note_progress()
    size = path.stat().st_size
    with open(path, "rb") as stream:
        head = stream.read(SAMPLE_BYTES)
        stream.seek(max(0, size - SAMPLE_BYTES))
        return f"{size}/{hashlib.sha256(head + stream.read()).hexdigest()}"


def _hash_samples(path: Path) -> str:
    """Of evenly spread blocks, which are all of a file of up to 64 MiB."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with open(path, "rb") as stream:
        for start in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            stream.seek(start)
            digest.update(stream.read(SAMPLE_BYTES))
            note_progress()
    return digest.hexdigest()


def _hash_file(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(BLOCK):
            digest.update(block)
            note_progress()
    return digest.hexdigest()
