"""What a local folder holds at one moment, in a form that tells what has changed or moved since another."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainer.storage.atomic import PARTIAL
from trainer.storage.bucket.folders import MANIFESTS, folders_with, inside
from trainer.storage.bucket.pointer import read_pointer
from trainer.storage.manifest import Entry, is_as_written, read_sealed


class Content(NamedTuple):
    """Equal for two files only if their bytes are."""

    identity: str
    """A checksum where there is one. Else a pointer's ETag, or what the file system says of the last write."""
    bytes: int

    @property
    def is_checksum(self) -> bool:
        """True of a manifest and of the files that are as it lists them."""
        return " " not in self.identity


@dataclass
class Tree:
    files: dict[str, Content] = field(default_factory=dict)
    manifests: dict[str, str] = field(default_factory=dict)
    """For each checkpoint or export, the name of its manifest in `files`."""

    def manifest_of(self, folder: str) -> Content | None:
        return self.files[self.manifests[folder]] if folder in self.manifests else None

    def manifest_over(self, name: str) -> Content | None:
        """That of the checkpoint or export which holds this file."""
        return next(filter(None, (self.manifest_of(each.as_posix()) for each in PurePosixPath(name).parents)), None)

    def changed_since(self, old: "Tree") -> set[str]:
        """An export that is replaced changes whole, since someone may have edited or deleted its objects meanwhile."""
        names = {name for name in old.files.keys() | self.files if old.files.get(name) != self.files.get(name)}
        for folder in self.manifests:
            if self.manifest_of(folder) != old.manifest_of(folder):
                names |= {name for name in inside(folder, self.files).values() if self.files[name].is_checksum}
        return names


class Scanner:
    """Reads only the files that have changed since it last looked."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._known: dict[str, tuple[str, Content]] = {}
        self._listed: dict[str, tuple[str, dict[str, Entry] | None]] = {}

    def scan(self, start: str = "") -> Tree:
        stamps = dict(self._walk(start))
        tree = Tree()
        entries: dict[str, Entry] = {}
        for folder in folders_with(MANIFESTS, stamps):
            names = inside(folder, stamps)
            manifest = next(names[name] for name in MANIFESTS if name in names)
            is_nested = any(inside(outer, [folder]) for outer in tree.manifests)
            if not is_nested and (listed := self._read_manifest(manifest, stamps[manifest])) is not None:
                tree.manifests[folder] = manifest
                entries |= {names[name]: listed[name] for name in listed.keys() & names}
        for name, stamp in stamps.items():
            with suppress(FileNotFoundError):  # a tracker's thread has removed it
                if self._known.get(name, ("",))[0] != stamp:
                    is_manifest = name in tree.manifests.values()
                    self._known[name] = stamp, _identify(self.root / name, stamp, entries.get(name), is_manifest)
                tree.files[name] = self._known[name][1]
        return tree

    def is_unchanged(self, name: str, content: Content) -> bool:
        """Whether the file still has the `content` that the last scan found."""
        return self._known.get(name) == (_stamp((self.root / name).stat()), content)

    def _read_manifest(self, name: str, stamp: str) -> dict[str, Entry] | None:
        if self._listed.get(name, ("",))[0] != stamp:
            self._listed[name] = stamp, (read_sealed(self.root / name) or {}).get("files")
        return self._listed[name][1]

    def _walk(self, folder: str) -> Iterator[tuple[str, str]]:
        """A bucket has no links, so `hf/latest` becomes a copy, and others are left out."""
        with suppress(FileNotFoundError), os.scandir(self.root / folder) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}".lstrip("/")
                if name.endswith(PARTIAL) or name == ".lock" or (entry.is_symlink() and name != "hf/latest"):
                    continue
                if entry.is_dir():
                    yield from self._walk(name)
                elif entry.is_file() and name.isprintable():
                    with suppress(FileNotFoundError):
                        yield name, _stamp(entry.stat())


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def _identify(path: Path, stamp: str, entry: Entry | None, is_manifest: bool) -> Content:
    if pointer := read_pointer(path):
        return Content(pointer.sha256 or f"{pointer.url} {pointer.etag}", pointer.bytes)
    if entry and is_as_written(path, entry):
        return Content(entry["sha256"], entry["bytes"])
    identity = hashlib.sha256(path.read_bytes()).hexdigest() if is_manifest else stamp
    return Content(identity, int(stamp.split()[1]))
