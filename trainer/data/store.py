"""A cache entry on disk: the examples' bytes in a file for each part, an index, and a summary. All have checksums."""

import bisect
import itertools
import json
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.aliases import Json
from trainer.data.encoding import Tally
from trainer.data.example import Example
from trainer.data.sealed import read_sealed
from trainer.progress import note_progress

INDEX = np.dtype(
    [
        ("end", "<i8"),
        ("checksum", "<u4"),
        ("line", "<i8"),
        ("file", "<i4"),
        ("length", "<i4"),
        ("truncated", "?"),
        ("row", "<i8"),
    ]
)
CHECKED_AT_ONCE = 1_000_000
"""An index of more examples is checked as it is read, or each rank would read all of it at each start."""


def examples_file(part: int) -> str:
    return f"examples.{part}" if part else "examples"


def checksum(data: bytes, line: int, file: int, length: int, truncated: bool) -> int:
    """Of an example's bytes and what the index says about it. A wrong `end` gives other bytes."""
    return zlib.crc32(data, zlib.crc32(struct.pack("<qii?", line, file, length, truncated)))


def to_bytes(example: Example) -> bytes:
    """A line of JSON that describes the fields, and then the arrays' bytes."""
    header: Json = {}
    arrays = []
    for name, value in example.fields.items():
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biuf":
                raise TypeError(f"{example.origin}: the field {name!r} must be an array of numbers, not {value.dtype}")
            stored = value
            if value.dtype == np.int64 and value.size and ((narrow := value.astype("<i4")) == value).all():
                stored = narrow
            header[name] = [value.dtype.str, stored.dtype.str, value.shape]
            arrays.append(stored.tobytes())
        else:
            header[name] = [value]
    return b"".join([json.dumps(header).encode(), b"\n", *arrays])


def _read_fields(data: bytes) -> Json:
    offset = data.index(b"\n") + 1
    fields = {}
    for name, entry in json.loads(data[:offset]).items():
        if len(entry) == 1:
            fields[name] = entry[0]
        else:
            dtype, stored_dtype, shape = entry
            stored = np.ndarray(shape, stored_dtype, data, offset)
            fields[name], offset = stored.astype(dtype), offset + stored.nbytes
    return fields


class Store:
    """An open entry. Opening it or reading an example raises OSError or ValueError if it is missing or damaged.

    It is read with `pread`, not mapped: a mapped file that is cut short, or replaced from another node, is a SIGBUS.
    """

    def __init__(self, folder: Path, file_names: list[str]) -> None:
        summary = read_sealed(folder / "summary.json")
        self.folder, self.file_names = folder, file_names
        self.fingerprint: str = summary["fingerprint"]
        self.tally = Tally(**_with_names(summary["tally"], dict(zip(summary["files"], file_names, strict=True))))
        self.last_tokens: list[int] = summary["last_tokens"]
        """Each token with which a learnt stretch of any example ends."""
        self.longest: int = summary["longest"]
        self._starts: list[int] = summary["starts"]
        """Of each part among the bytes of all, and then their end."""
        counts, self._checksums = zip(*summary["index_blocks"], strict=True)
        self._block_starts = [0, *itertools.accumulate(counts)]
        self.blocks = len(counts)
        """Of the index."""
        self._index = self._open("index", len(self) * INDEX.itemsize)
        self._first_part = self._open(examples_file(0), self._starts[1])
        for block in range(self.blocks if len(self) <= CHECKED_AT_ONCE else 0):
            self.read_index(block)

    def __reduce__(self) -> tuple[type, tuple[Path, list[str]]]:
        return Store, (self.folder, self.file_names)  # a copy needs file descriptors of its own

    def __len__(self) -> int:
        return self._block_starts[-1]

    def column(self, name: str) -> Iterator[np.ndarray]:
        return (self.read_index(block)[name] for block in range(self.blocks))

    def read_index(self, block: int) -> np.ndarray:
        """The lengths decide the order of the whole run, so none is used unchecked."""
        start, stop = self._block_starts[block : block + 2]
        data = os.pread(self._index, (stop - start) * INDEX.itemsize, start * INDEX.itemsize)
        if zlib.crc32(data) != self._checksums[block]:
            raise ValueError("index does not match its checksum")
        note_progress()
        return np.frombuffer(data, INDEX)

    def __getitem__(self, number: int) -> Example:
        count = 2 if number else 1  # the entry before says where this example starts
        raw = os.pread(self._index, count * INDEX.itemsize, (number + 1 - count) * INDEX.itemsize)
        entries = np.frombuffer(raw, INDEX, count).tolist()
        start = entries[0][0] if number else 0
        end, expected, line, file, length, truncated, _ = entries[-1]
        data = self._read(start, end) if 0 <= start < end <= self._starts[-1] else b""
        if not data or checksum(data, line, file, length, truncated) != expected:
            raise ValueError(f"example {number + 1:,} does not match its checksum")
        return Example(_read_fields(data), length, truncated, f"{self.file_names[file]}:{line}")

    def _read(self, start: int, end: int) -> bytes:
        """A later part is open only while it is read, since there may be thousands."""
        part = bisect.bisect_right(self._starts, start) - 1
        size = min(end, self._starts[part + 1]) - start
        if not part:
            return os.pread(self._first_part, size, start)
        with open(self.folder / examples_file(part), "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start - self._starts[part])

    def _open(self, name: str, expected: int) -> int:
        descriptor = os.open(self.folder / name, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        if (size := os.fstat(descriptor).st_size) != expected:
            raise ValueError(f"{name} has {size:,} bytes instead of {expected:,}")
        return descriptor


def _with_names(value: object, names: dict[str, str]) -> Any:
    """A tally whose `file:line` places name the files as this run does, not as the run that built the entry did."""
    if isinstance(value, dict):
        return {key: _with_names(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, names) for item in value]
    if not isinstance(value, str):
        return value
    old = next((name for name in names if value.startswith(f"{name}:")), None)
    return value if old is None else names[old] + value.removeprefix(old)
