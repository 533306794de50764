"""Arrays with a value for each example, too long for every rank to compute and hold.

One process writes them into the cache, a block at a time, and each rank reads only the stretches that it needs.
"""

import logging
import os
import shutil
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, overload

import numpy as np

from trainer.console import ON_ANY_RANK
from trainer.data.decoding import warn_once
from trainer.data.sealed import discard, read_sealed, write_sealed
from trainer.data.shared_work import SharedWork
from trainer.errors import UserError
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
STORED_ABOVE = 500_000
"""Examples. So many take about a second to pack."""
PAGE = 16 << 10
"""Bytes that are followed by a checksum of 4."""
Make = Callable[[], Iterable[dict[str, np.ndarray]]]
"""Yields the next values of any of the arrays, by name. It must give the same ones each time."""


def compute_once(make: Make, examples: int, place: Callable[[], Path], doing: str) -> "Mapping[str, Array]":
    """The arrays, in memory unless they are about many `examples`. The name of the folder `place()` is their key."""
    if examples > STORED_ABOVE:
        folder = place()
        try:
            stored = _Folder(folder, make, doing)
            return {name: StoredArray(stored, name, *shape) for name, shape in stored.shapes.items()}
        except OSError as error:  # a cache may be read-only
            warn_once(f"{folder.parent} cannot be written ({error.strerror}), so each rank is {doing} in its memory.")
    blocks = defaultdict(list)
    for block in make():
        for name, values in block.items():
            blocks[name].append(values)
    return {name: np.concatenate(values) for name, values in blocks.items()}


class StoredArray:
    """Gives a value for a number, and an `ndarray` for a slice with no step."""

    def __init__(self, folder: "_Folder", name: str, dtype: str, count: int) -> None:
        self.folder, self.name, self.dtype, self.count = folder, name, np.dtype(dtype), count

    def __len__(self) -> int:
        return self.count

    @overload
    def __getitem__(self, at: int) -> int: ...

    @overload
    def __getitem__(self, at: slice) -> np.ndarray: ...

    def __getitem__(self, at: int | slice) -> int | np.ndarray:
        wanted = range(self.count)[at]
        if isinstance(wanted, int):
            return int(self[wanted : wanted + 1][0])
        first, skipped = divmod(wanted.start * self.dtype.itemsize, PAGE)
        pages = range(first, -(-wanted.stop * self.dtype.itemsize // PAGE))
        if not wanted:
            return np.zeros(0, self.dtype)
        data = b"".join(self.folder.read(self.name, page) for page in pages)
        return np.frombuffer(data, self.dtype, len(wanted), skipped)

    def __reduce__(self) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[np.ndarray]]:
        return np.array, (self[:],)


Array = np.ndarray | StoredArray


class _Folder:
    """A file for each array, read with `pread` as a `Store` is. Whichever process meets damage repairs it."""

    def __init__(self, path: Path, make: Make, doing: str) -> None:
        self.path, self.make = path, make
        self.work = SharedWork(path.parent, doing)
        try:
            self._open()
        except (OSError, ValueError):
            self._open_or_build(lambda: None)

    def read(self, name: str, page: int) -> bytes:
        with suppress(OSError, ValueError):
            return self._read(name, page)
        try:
            self._open_or_build(lambda: self._read(name, page))
        except OSError as error:
            problem = f"{self.path} is damaged, and cannot be written again: {error.strerror or error}."
            raise UserError(f"{problem} Delete it, or set another data.cache_dir.") from error
        return self._read(name, page)

    def _read(self, name: str, page: int) -> bytes:
        raw = os.pread(self.files[name], PAGE + 4, page * (PAGE + 4))
        if raw[-4:] != self._checksum(name, page, raw[:-4]):
            raise ValueError(f"{name} does not match its checksum")
        return raw[:-4]

    def _checksum(self, name: str, page: int, data: bytes | bytearray) -> bytes:
        return zlib.crc32(data, zlib.crc32(f"{self.path.name}/{name}/{page}".encode())).to_bytes(4, "little")

    def _open(self) -> None:
        self.shapes = read_sealed(self.path / "shapes.json")
        self.files: dict[str, int] = {}
        for name in self.shapes:
            self.files[name] = os.open(self.path / name, os.O_RDONLY)
            weakref.finalize(self, os.close, self.files[name]).atexit = False

    def _open_or_build(self, test: Callable[[], object]) -> None:
        with self.work.turn(self.path.name):
            try:
                self._open()
                test()
                return
            except (FileNotFoundError, ValueError) as damage:
                if self.path.exists():
                    logger.warning(f"{self.path} is damaged: {damage}. It is being rebuilt.", extra=ON_ANY_RANK)
            partial = self.path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            logger.info(f"{self.work.doing.capitalize()}. Later starts will find it in the cache.")
            note_progress(self.work.doing)
            try:
                with self.work.working():
                    self._write(partial)
                discard(self.path)
                partial.rename(self.path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            self._open()

    def _write(self, folder: Path) -> None:
        shapes: dict[str, tuple[str, int]] = {}
        streams: dict[str, BinaryIO] = {}
        unwritten: dict[str, bytearray] = defaultdict(bytearray)

        def write_page(name: str) -> None:
            stream, data = streams[name], unwritten[name][:PAGE]
            stream.write(data + self._checksum(name, stream.tell() // (PAGE + 4), data))
            del unwritten[name][:PAGE]

        with ExitStack() as opened:
            for block in self.make():
                for name, values in block.items():
                    if name not in streams:
                        streams[name] = opened.enter_context(open(folder / name, "wb"))
                    dtype, count = shapes.get(name, (values.dtype.str, 0))
                    shapes[name] = dtype, count + len(values)
                    unwritten[name] += values.astype(dtype, casting="safe", copy=False).tobytes()
                    while len(unwritten[name]) >= PAGE:
                        write_page(name)
                note_progress()
            for name, stream in streams.items():
                write_page(name)
                stream.flush()
                os.fsync(stream.fileno())
        write_sealed(folder / "shapes.json", shapes)
