"""A place for folders of files, each there whole or not at all. It knows nothing of what they hold."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol, TypeVar

from trainer.parallel.distributed import CpuGroup
from trainer.storage import atomic
from trainer.storage.manifest import describe_own_files, find_damage, write_manifest
from trainer.storage.ownership import is_checkpoint, take_inventory

logger = logging.getLogger("surefoot")

T = TypeVar("T")


class Remote(Protocol):
    """Takes the large files of the entry that is being committed, so that they need no room on a disk."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """One try, for `retrying`."""

    def retrying(self, attempt: Callable[[], T]) -> T: ...

    @property
    def is_failing(self) -> bool:
        """Whether this rank is waiting out an outage."""


class Storage:
    """The entries of one folder on a file system that all ranks share. All ranks call each method together."""

    remote: Remote | None = None

    def __init__(self, root: Path, ranks: CpuGroup) -> None:
        self.root = root
        self.ranks = ranks

    def path(self, name: str) -> Path:
        """Where an entry's files can be read, once it is open."""
        return self.root / name

    def open(self, name: str) -> Path:
        return self.path(name)

    def names(self, pattern: str) -> list[str]:
        """All that match, whoever wrote them, as rank 0 sees them."""
        return self.ranks.run_on_rank0(lambda: [path.name for path in self.root.glob(pattern)])

    def committed(self, pattern: str) -> list[str]:
        """Those that `commit` has written, damaged or not."""
        return self.ranks.run_on_rank0(lambda: [path.name for path in self.root.glob(pattern) if is_checkpoint(path)])

    @contextmanager
    def commit(self, name: str, ranks: CpuGroup) -> Iterator[Path]:
        """A hidden folder for all ranks to fill. It then gets a checksum of each file, and its name.

        `ranks` is the calling thread's own group.
        """
        with atomic.staged(self.path(name), ranks) as folder:
            yield folder
            parts = ranks.run_on_all_ranks(lambda: describe_own_files(folder, ranks.rank))
            ranks.run_on_rank0(lambda: write_manifest(folder, parts))

    def quarantine(self, name: str, why: str) -> str:
        """Rename an entry so that nothing reads or deletes it. Returns the new name."""
        return self.ranks.run_on_rank0(lambda: atomic.quarantine(self.path(name), why)).name

    def remove(self, name: str) -> None:
        """Delete an entry, but for what anyone else has added, changed or protected."""
        self.ranks.run_on_rank0(lambda: _remove(self.path(name)))


def verify(folder: Path, ranks: CpuGroup) -> str:
    """What is damaged in a committed folder, or nothing. The ranks split the reading."""
    by_rank = ranks.run_on_all_ranks(lambda: find_damage(folder, ranks.rank, ranks.size, quick=True))
    return "; ".join(sorted(itertools.chain(*by_rank)))


def _remove(folder: Path) -> None:
    if folder.is_symlink() or not os.access(folder, os.W_OK):  # Someone has moved or protected it, to keep it.
        return
    inventory = take_inventory(folder)
    if inventory.edited or not inventory.ours:
        kept = atomic.quarantine(folder, "damaged")
        logger.warning(f"{folder} has changed since it was saved, so it is not deleted but kept as {kept.name}.")
        return
    atomic.remove(folder)
    if inventory.added:
        logger.info(f"{folder} stays for {', '.join(inventory.added)}, which Surefoot did not write.")
