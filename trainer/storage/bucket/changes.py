"""Taking the bucket from one state of the run folder to the next, so that a kill at any request leaves a sound run."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.folders import Folder, for_each, inside
from trainer.storage.bucket.tree import Content, Tree

logger = logging.getLogger("surefoot")

RESUMABLE = re.compile(r"checkpoints/step_\d+")
LAST = "events.jsonl"
"""An event tells of what is done."""


@dataclass
class Changes:
    bucket: Bucket
    old: Tree
    new: Tree
    sources: dict[str, Path]
    """The bytes of each new or changed file, unless it is a pointer."""
    stored: dict[str, Content]
    """What the bucket holds. It is kept up to date."""
    guard: Callable[[], None]
    """Raises if this job may no longer write."""
    before_commit: Callable[[], None]
    copied: set[str] = field(default_factory=set)
    """The objects that have been copied as they are."""

    def apply(self) -> None:
        """What is new comes first, since it may be the copy that is kept of what goes.

        A checkpoint that the run has gone back behind is removed before the records of its steps are.
        """
        old, new = self.old, self.new
        differing = new.changed_since(old)
        folders = [
            each for each in {**old.manifests, **new.manifests} if old.manifest_of(each) != new.manifest_of(each)
        ]
        folders.sort(key=lambda folder: (folder == "hf/latest", folder))
        loose = differing - {name for folder in folders for name in inside(folder, differing).values()}
        removed = [folder for folder in folders if folder not in new.manifests]

        for folder in folders:
            if folder not in old.manifests:
                self._change_folder(folder, differing)
        for_each(self._store, loose - old.files.keys())
        for folder in filter(RESUMABLE.fullmatch, removed):
            self._change_folder(folder, differing)
        for folder in folders:
            if folder in old.manifests and folder in new.manifests:
                self._change_folder(folder, differing)
        rewritten = loose & old.files.keys() & new.files.keys()
        for_each(self._store, rewritten - {LAST})
        for folder in removed:
            if not RESUMABLE.fullmatch(folder):
                self._change_folder(folder, differing)
        for_each(self._delete, loose - new.files.keys())
        for_each(self._store, rewritten & {LAST})

    def _change_folder(self, path: str, differing: set[str]) -> None:
        """The old files go before the new ones come, so that no reader gets a mixture."""
        folder, names = Folder(self.bucket.within(path) if path else self.bucket), inside(path, differing)
        arriving = {name for name in names.values() if name in self.new.files}
        for inner in (names.keys() & folder.objects) - {folder.manifest}:
            was, entry = self.old.files.get(names[inner]), folder.entries.get(inner)
            is_listed = was and entry and was.identity == entry["sha256"]
            has_moved = path not in self.new.manifests and names[inner] in self.copied
            if was is None or (is_listed and not has_moved and not folder.is_as_written(inner)):
                folder.keep(inner, self.guard)
        own = {self.old.files[name] for name in names.values() if name in self.old.files}
        renamed = {name for name in arriving - self.old.files.keys() if self.new.files[name] in own}
        for_each(self._store, renamed)
        folder.open_for_change({inner for inner, name in names.items() if name not in renamed}, self.guard)
        for name in set(names.values()) - renamed:
            self.stored.pop(name, None)
        manifest = self.new.manifests.get(path)
        for_each(self._store, arriving - renamed - {manifest})
        if manifest:
            self.before_commit()
            self._store(manifest)
        folder.close(self.guard)

    def _store(self, name: str) -> None:
        """Weights and pointers are copied within the bucket. Others are not: their like there may have been edited."""
        content, source = self.new.files[name], self.sources.get(name)
        may_copy = source is None or (content.is_checksum and name.endswith(".safetensors"))
        for other in self._find_originals(name) if may_copy else ():
            try:
                self.bucket.copy(other, name, content.bytes, self.guard)
                self.copied.add(other)
                break
            except FileNotFoundError:
                continue
        else:
            if source is None:
                logger.warning(f"{self.bucket.url}/{name} is left out: the object that it was to copy has gone.")
                return
            self.bucket.upload(name, source, content.bytes, self.guard)
        self.stored[name] = content

    def _find_originals(self, name: str) -> list[str]:
        """The objects that should have this file's content. The one that it has been moved or copied from is first."""
        old, new = self.old, self.new

        def distance(other: str) -> tuple[bool, ...]:
            is_alike = new.manifest_over(name) in (old.manifest_over(other), new.manifest_over(other))
            return not is_alike, Path(other).name != Path(name).name, other in new.files

        return sorted([other for other, theirs in list(self.stored.items()) if theirs == new.files[name]], key=distance)

    def _delete(self, name: str) -> None:
        self.stored.pop(name, None)
        self.bucket.delete(name, self.guard)
