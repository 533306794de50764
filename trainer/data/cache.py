"""The token cache: a source is tokenised once, by all who wait for it, into an entry that is verified as it is read."""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter, methodcaller
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock

from trainer.config.schema import Recipe
from trainer.console import ON_ANY_RANK
from trainer.data.cache_entry import FAILED, EntryBuilder
from trainer.data.encoding import Encoding
from trainer.data.example import Example
from trainer.data.file_hashes import FileVersion, hash_json, read_versions
from trainer.data.sealed import discard
from trainer.data.sources import File, Source, format_of
from trainer.data.store import Store
from trainer.errors import UserError, local_path
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
T = TypeVar("T")


def cache_folder(args: Recipe) -> Path:
    if args.data.cache_dir:
        return local_path(args.data.cache_dir, "data.cache_dir").absolute()
    return local_path(os.environ.get("SUREFOOT_CACHE") or "~/.cache/surefoot", "$SUREFOOT_CACHE").absolute()


def versions_of(source: Source, cache: Path, only_ends: bool = False) -> list[dict[Path, FileVersion]]:
    """For each of its files, those of the paths that it is stored in."""
    stored = [file.stored_in() for file in source.files]
    with _naming_the_file(source):
        versions = iter(read_versions([path for paths in stored for path in paths], cache, only_ends))
    return [{path: next(versions) for path in paths} for paths in stored]


class CachedSource:
    """A source's examples, tokenised now unless the cache has them. Whichever process meets damage repairs it."""

    def __init__(self, args: Recipe, source: Source, encoding: Encoding) -> None:
        self.args, self.source, self.encoding = args, source, encoding
        self.root = cache_folder(args)
        with self._naming_the_cache():
            self.root.mkdir(parents=True, exist_ok=True)
            self.versions = versions_of(source, self.root)
            files = zip(source.files, self.versions, strict=True)
            contents = [[_describe(file), _digests(versions)] for file, versions in files]
            self.key = hash_json([contents, encoding.describe(), args.data.skip_bad_rows])
            self.by_content = self.root / self.key
            self.by_place = self.root / hash_json([self.key, [str(file.path) for file in source.files]])
            """For examples that may hold a path, because `encode` read `row.folder` or `row.origin`."""
            try:
                self.store = self._open()
            except (OSError, ValueError):
                self.store = self._open_or_build(itemgetter(0), is_repair=False)
        self.tally, self.fingerprint, self.longest = self.store.tally, self.store.fingerprint, self.store.longest

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, number: int) -> Example:
        return self._read(itemgetter(number))

    def column(self, name: str) -> Iterator[np.ndarray]:
        """Each example's "length" or "row", which is counted from 0 among all the source's, a block at a time."""
        return (self._read(methodcaller("read_index", block))[name] for block in range(self.store.blocks))

    def _read(self, read: Callable[[Store], T]) -> T:
        with suppress(OSError, ValueError):
            return read(self.store)

        def read_if_same(store: Store) -> T | None:
            return read(store) if store.fingerprint == self.fingerprint else None

        with self._naming_the_cache():
            store = self._open_or_build(read_if_same, is_repair=True)
        if store.fingerprint != self.fingerprint:
            raise UserError(
                f"{self.source.name}: its cache entry {self.store.folder} was damaged, and tokenising again gave "
                "other examples. `encode` must give the same ones each time: draw random numbers in `transform`."
            )
        self.store = store
        return read(store)

    def __reduce__(self) -> tuple[type, tuple[Path, list[str]]]:
        """A pickled copy verifies but cannot repair, which takes the trainer's `encode`."""
        return self.store.__reduce__()

    def _folder(self) -> Path:
        return self.by_place if self.by_place.exists() else self.by_content

    def _open(self) -> Store:
        return Store(self._folder(), [file.name for file in self.source.files])

    def _open_or_build(self, test: Callable[[Store], object], is_repair: bool) -> Store:
        """Looks again under the lock, since another rank, worker or run may have built the entry meanwhile."""
        with FileLock(self.by_content.with_suffix(".lock")):
            folder = self._folder()
            was_there = folder.exists()  # Asked first, since a builder may publish it at any moment.
            if was_there:
                try:
                    test(store := self._open())
                    return store
                except (OSError, ValueError) as damage:
                    if isinstance(damage, PermissionError):
                        raise
                    problem = f"{self.source.name}: its cache entry {folder} is damaged: {damage}."
                    logger.warning(f"{problem} It is being rebuilt.", extra=ON_ANY_RANK)
            if is_repair:
                self._check_content()
            if was_there:
                discard(folder)
        self._build()
        try:
            test(store := self._open())
        except ValueError as damage:
            problem = f"({self.root}) does not give back what was just written: {damage}. Use another disk."
            raise self.args.error("data.cache_dir", problem) from None
        return store

    def _build(self) -> None:
        # A part may hold the files' paths and names, so only those who agree on them work together.
        partial = self.root / f"{hash_json([self.by_place.name, [file.name for file in self.source.files]])}.partial"
        logger.info(f"Tokenising {self.source.name}")
        note_progress(f"tokenising {self.source.name}")

        def is_published() -> bool:
            return self._folder().exists()

        def publish(folder: Path, place_was_read: bool) -> None:
            folder.rename(self.by_place if place_was_read else self.by_content)

        with FileLock(self.by_content.with_suffix(".lock")):
            if (partial / FAILED).exists():
                discard(partial)
        config = self.args.data
        try:
            EntryBuilder(partial, self.source, self.encoding, config, self._check_files, is_published, publish).build()
        except UserError:
            self._check_files(range(len(self.source.files)))  # a half-written row is not the cause
            raise
        except OSError:
            if not is_published():  # Otherwise another builder has finished, and has removed the folder.
                raise
        with FileLock(self.by_content.with_suffix(".lock")):
            if is_published():
                shutil.rmtree(partial, ignore_errors=True)

    def _check_files(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            with _naming_the_file(self.source):
                is_current = all(version.is_current(path) for path, version in self.versions[number].items())
            if not is_current:
                raise _changed(self.source.files[number], "while it was being tokenised")

    def _check_content(self) -> None:
        """A new stamp alone is no change."""
        versions = versions_of(self.source, self.root)
        for file, before, now in zip(self.source.files, self.versions, versions, strict=True):
            if _digests(before) != _digests(now):
                raise _changed(file, "since the run began")
        self.versions = versions

    @contextmanager
    def _naming_the_cache(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path = Path(error.filename or self.root)
            if not (path.is_relative_to(self.root) or self.root.is_relative_to(path)):
                raise  # of a file that the user's `encode` reads
            problem = f"({self.root}) cannot be written: {error.strerror or error}. Make room, or set another."
            raise self.args.error("data.cache_dir", problem) from error


def _describe(file: File) -> list[object]:
    """How the bytes are read. Slices of a hub data set's split share their files, so there the name counts."""
    reading = [file.format or format_of(file.name), file.columns, file.encoding, file.dtype]
    return [file.hub and file.name, *reading, file.listing()]


def _digests(versions: dict[Path, FileVersion]) -> list[str]:
    return [version.digest for version in versions.values()]


def _changed(file: File, when: str) -> UserError:
    advice = "Start again when nothing writes to it. To resume a run, it must be as it was."
    return UserError(f"{file.name} has changed {when}, so nothing was cached. {advice}")


@contextmanager
def _naming_the_file(source: Source) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{error.filename or source.name} cannot be read: {error.strerror}.") from None
