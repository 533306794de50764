"""The token cache: a source is tokenised once, under a lock, into an entry that is verified as it is read."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.config.schema import Recipe
from trainer.console import ON_ANY_RANK
from trainer.data.cache_entry import write_entry
from trainer.data.encoding import Encoding
from trainer.data.example import Example
from trainer.data.file_hashes import FileVersion, hash_json, read_version
from trainer.data.sources import File, Source, format_of
from trainer.data.store import Store
from trainer.errors import UserError, local_path
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")


def cache_folder(args: Recipe) -> Path:
    if args.data.cache_dir:
        return local_path(args.data.cache_dir, "data.cache_dir").absolute()
    return local_path(os.environ.get("SUREFOOT_CACHE") or "~/.cache/surefoot", "$SUREFOOT_CACHE").absolute()


class CachedSource:
    """A source's examples, tokenised now unless the cache has them. Whichever process meets damage repairs it."""

    def __init__(self, args: Recipe, source: Source, encoding: Encoding) -> None:
        self.args, self.source, self.encoding = args, source, encoding
        self.root = cache_folder(args)
        with self._naming_the_cache():
            self.root.mkdir(parents=True, exist_ok=True)
            self.versions = self._read_versions()
            files = zip(source.files, self.versions, strict=True)
            contents = [[_describe(file), [each.digest for each in versions]] for file, versions in files]
            key = hash_json([contents, encoding.describe(), args.data.skip_bad_rows])
            self.by_content = self.root / key
            self.by_place = self.root / hash_json([key, [str(file.path) for file in source.files]])
            """For examples that may hold a path, because `encode` read `row.folder` or `row.origin`."""
            try:
                self.store = self._open()
            except (OSError, ValueError):
                self.store = self._open_or_build()
        self.tally, self.fingerprint, self.lengths = self.store.tally, self.store.fingerprint, self.store.lengths

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, number: int) -> Example:
        with suppress(OSError, ValueError):
            return self.store[number]
        with self._naming_the_cache():
            store = self._open_or_build(must_hold=number)
        if store.fingerprint != self.fingerprint:
            raise UserError(
                f"{self.source.name}: its cache entry {self.store.folder} was damaged, and tokenising again gave "
                "other examples. `encode` must give the same ones each time: draw random numbers in `transform`."
            )
        self.store = store
        return store[number]

    def __reduce__(self) -> tuple[type, tuple[Path, list[str]]]:
        """A pickled copy verifies but cannot repair, which takes the trainer's `encode`."""
        return self.store.__reduce__()

    def _folder(self) -> Path:
        return self.by_place if self.by_place.exists() else self.by_content

    def _open(self) -> Store:
        return Store(self._folder(), [file.name for file in self.source.files])

    def _open_or_build(self, must_hold: int | None = None) -> Store:
        """Looks again under the lock, since another rank, worker or run may have built the entry meanwhile."""
        with self._locked():
            try:
                store = self._open()
                store[must_hold or 0]
                return store
            except (OSError, ValueError) as damage:
                if isinstance(damage, PermissionError):
                    raise
                if (folder := self._folder()).exists():
                    problem = f"{self.source.name}: its cache entry {folder} is damaged: {damage}."
                    logger.warning(f"{problem} It is being rebuilt.", extra=ON_ANY_RANK)
            if must_hold is not None:
                self._check_unchanged("since the run began", stamps=False)
            self._build()
            try:
                store = self._open()
                store[must_hold or 0]
            except ValueError as damage:
                problem = f"({self.root}) does not give back what was just written: {damage}. Use another disk."
                raise self.args.error("data.cache_dir", problem) from None
            return store

    def _build(self) -> None:
        partial = self.by_content.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        logger.info(f"Tokenising {self.source.name}")
        note_progress(f"tokenising {self.source.name}")
        try:
            try:
                place_was_read = write_entry(partial, self.source, self.encoding, self.args.data)
            except UserError:
                self._check_unchanged("while it was being tokenised")  # a half-written row is not the cause
                raise
            self._check_unchanged("while it was being tokenised")
            _discard(self._folder())
            partial.rename(self.by_place if place_was_read else self.by_content)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _read_versions(self) -> list[list[FileVersion]]:
        try:
            return [[read_version(path, self.root) for path in file.stored_in()] for file in self.source.files]
        except OSError as error:
            raise UserError(f"{error.filename or self.source.name} cannot be read: {error.strerror}.") from None

    def _check_unchanged(self, when: str, stamps: bool = True) -> None:
        versions = self._read_versions()
        for file, before, now in zip(self.source.files, self.versions, versions, strict=True):
            if [each.digest for each in before] != [each.digest for each in now] or (stamps and before != now):
                advice = "Start again when nothing writes to it. To resume a run, it must be as it was."
                raise UserError(f"{file.name} has changed {when}, so nothing was cached. {advice}")
        self.versions = versions

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """To wait for a builder whose entry grows is progress, also when it belongs to another run."""
        lock = FileLock(self.by_content.with_suffix(".lock"))
        written = 0
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                with suppress(OSError):
                    before, written = written, (self.by_content.with_suffix(".partial") / "examples").stat().st_size
                    if written != before:
                        note_progress(f"waiting for another process to tokenise {self.source.name}")
        try:
            yield
        finally:
            lock.release()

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


def _discard(entry: Path) -> None:
    """Moved first: on NFS a folder whose files others have open cannot be removed, and its name is needed."""
    if entry.exists():
        shutil.rmtree(entry.rename(entry.with_suffix(f".{os.urandom(4).hex()}.damaged")), ignore_errors=True)
