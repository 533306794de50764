"""Checkpoints and exports in a bucket, which has no rename: such a folder exists once its manifest does.

While one is written or removed it has no manifest, and a marker says which of its objects are ours. After a kill,
those alone are cleared away.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import PurePosixPath
from typing import TypeVar

from trainer.storage.atomic import PARTIAL
from trainer.storage.bucket.client import Bucket, Object
from trainer.storage.manifest import MANIFEST, Entry, parse_sealed
from trainer.storage.ownership import EXPORT_MANIFEST

logger = logging.getLogger("surefoot")

T = TypeVar("T")

MANIFESTS = (EXPORT_MANIFEST, MANIFEST)
MARKER = PARTIAL
REQUESTS_AT_ONCE = 8


def for_each(work: Callable[[T], object], items: Iterable[T]) -> None:
    """In threads that do not hold up the process's exit during an outage."""
    if items := list(items):
        with ThreadPool(min(REQUESTS_AT_ONCE, len(items))) as pool:
            pool.map(work, items, chunksize=1)


def inside(folder: str, names: Iterable[str]) -> dict[str, str]:
    """Those of `names` that lie in `folder`, by their names from there. The folder "" holds all."""
    start = f"{folder}/" if folder else ""
    return {name.removeprefix(start): name for name in names if name.startswith(start)}


def folders_with(file_names: Collection[str], names: Iterable[str]) -> list[str]:
    """The outermost first."""
    found = {name.rpartition("/")[0] for name in names if PurePosixPath(name).name in file_names}
    return sorted(found, key=lambda folder: (len(PurePosixPath(folder).parts), folder))


class Folder:
    """As it is listed now."""

    def __init__(self, bucket: Bucket, objects: dict[str, Object] | None = None) -> None:
        self.bucket = bucket
        self.objects = bucket.list() if objects is None else objects
        self.manifest = next((name for name in MANIFESTS if name in self.objects), None)
        self.entries: dict[str, Entry] = {}
        with suppress(FileNotFoundError):
            if self.manifest and (body := parse_sealed(bucket.get(self.manifest)[0])):
                self.entries = body["files"]

    def is_as_written(self, name: str) -> bool:
        """Of an object that the manifest lists. It is read only if it is newer than the manifest."""
        found, entry = self.objects[name], self.entries[name]
        if found.bytes != entry["bytes"] or found.modified <= self.objects[str(self.manifest)].modified:
            return found.bytes == entry["bytes"]
        with self.bucket.open(name, found.bytes, found.etag) as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == entry["sha256"]  # type: ignore[call-overload]

    def leftovers(self) -> list[str]:
        """What a killed job has left, in the order in which to delete it."""
        if MARKER not in self.objects:
            return []
        with suppress(FileNotFoundError, ValueError, KeyError):
            marker = json.loads(self.bucket.get(MARKER)[0])
            names = self.objects.keys()
            ours = names & marker["ours"] if "ours" in marker else names - {*marker["others"], MARKER}
            return [MARKER] if self.manifest else [*ours, MARKER]
        return []

    def keep(self, name: str, guard: Callable[[], None]) -> None:
        """Copy an object of someone else's that is about to be replaced or deleted."""
        kept = f"{name}.kept"
        while kept in self.objects:
            kept += ".kept"
        self.bucket.copy(name, kept, self.objects[name].bytes, guard)
        self.objects[kept] = self.objects[name]
        logger.warning(f"{self.bucket.url}/{name} is not as Surefoot wrote it, so it is kept as {kept}.")

    def open_for_change(self, names: Collection[str], guard: Callable[[], None], more_will_come: bool = False) -> None:
        """Mark it, and delete its manifest and then the objects of these `names`, which are to go or to come."""
        others = sorted(self.objects.keys() - {*names, *MANIFESTS, MARKER})
        self.bucket.put(
            MARKER, json.dumps({"others": others} if more_will_come else {"ours": [*names]}).encode(), guard
        )
        if self.manifest:
            self.bucket.delete(self.manifest, guard)
        for_each(lambda name: self.bucket.delete(name, guard), (self.objects.keys() & names) - {self.manifest})

    def close(self, guard: Callable[[], None]) -> None:
        self.bucket.delete(MARKER, guard)
