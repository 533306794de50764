"""Tokenising a source into the files of a cache entry: a part at a time, on every core of every node that joins in.

The builders' folder has a note for each finished part, so a build goes on where a kill left it. `entry/` within it
collects the parts' examples, and becomes the cache entry when their indexes have been joined.
"""

import errno
import functools
import hashlib
import itertools
import logging
import os
import socket
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from trainer.aliases import Json
from trainer.config.data import DataConfig
from trainer.data.cache_parts import Parts, Span
from trainer.data.encoding import Encoding, Tally, digest_example
from trainer.data.example import Example, learnt_spans
from trainer.data.record import Mark, Record
from trainer.data.row import Row
from trainer.data.sealed import read_sealed, write_sealed, writing
from trainer.data.shared_work import SharedWork
from trainer.data.sources import File, Source
from trainer.data.store import INDEX, checksum, examples_file, to_bytes
from trainer.data.workers import count_cores, map_in_order
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
CHUNK_BYTES = 256 << 10
PART_INDEX = np.dtype([("entry", INDEX), ("digest", "V16")])
INDEX_BLOCK = 1 << 16
"""Entries of the index that have one checksum, at most."""
FAILED = "failed"
"""A file in the builders' folder. What mends a row's error may change earlier rows too, so no part may be used."""


class _Chunk(NamedTuple):
    part: int
    records: list[tuple[int, Record]]
    """Each with the number of its file."""
    is_last: bool


@dataclass
class EntryBuilder:
    folder: Path
    source: Source
    encoding: Encoding
    config: DataConfig
    check_files: Callable[[Iterable[int]], None]
    """Raises if one of the files with these numbers has changed."""
    is_published: Callable[[], bool]
    publish: Callable[[Path, bool], None]
    """Takes the entry's folder, and whether `encode` read where a row is, so that the examples may hold a path."""

    def __post_init__(self) -> None:
        self.shared = SharedWork(self.folder, f"tokenising {self.source.name}")
        self.reader = Parts(self.source.files, self.encoding.max_seq_len)
        self.processes = self.config.cache_workers or count_cores()

    def build(self) -> None:
        """One process of each node works, since it takes all the cores."""
        with self.shared.turn(f"node-{socket.gethostname()}"):
            if self.is_published():
                return
            (self.folder / "entry").mkdir(exist_ok=True)
            cuts = self._find_cuts()
            if len(cuts) < len(self.reader.large):
                return  # It has been published meanwhile.
            parts = self.reader.divide(cuts)
            if done := sum(map(self._has_part, range(len(parts)))):
                logger.info(f"{done:,} of its {len(parts):,} parts are in the cache already.")
            names = [f"part-{number}" for number in range(len(parts))]
            redone: set[int] = set()
            while True:
                self.shared.run(names, self._has_part, functools.partial(self._tokenise, parts))
                try:
                    with self.shared.turn("entry"), self.shared.working():
                        if not self.is_published():
                            self.publish(self.folder / "entry", self._join(len(parts)))
                    return
                except _DamagedPartError as damage:
                    if damage.part in redone:
                        raise OSError(errno.EIO, "it does not give back what was just written") from None
                    redone.add(damage.part)

    def _find_cuts(self) -> dict[int, list[Mark]]:
        large = self.reader.large
        cuts: dict[int, list[Mark]] = {}

        def has_cuts(number: int) -> bool:
            with suppress(OSError, ValueError):
                cuts[large[number]] = [Mark(*mark) for mark in read_sealed(self.folder / names[number])["cuts"]]
            return large[number] in cuts or self.is_published()

        def find(number: int) -> tuple[int, list[Mark]]:
            return number, self.reader.find_cuts(large[number])

        def find_all(numbers: Iterator[int]) -> Generator[int, None, None]:
            with closing(map_in_order(find, ((number, 0) for number in numbers), self.processes)) as found:
                for number, marks in found:
                    self.check_files([large[number]])
                    write_sealed(self.folder / names[number], {"cuts": marks})
                    cuts[large[number]] = marks
                    yield number

        names = [f"cuts-{file}" for file in large]
        self.shared.run(names, has_cuts, find_all)
        return cuts

    def _has_part(self, number: int) -> bool:
        with suppress(OSError, ValueError):
            size = read_sealed(self.folder / f"part-{number}")["bytes"]
            return (self.folder / "entry" / examples_file(number)).stat().st_size == size
        return self.is_published()

    def _tokenise(self, parts: list[list[Span]], numbers: Iterator[int]) -> Generator[int, None, None]:
        encoder = _Encoder(self.source.files, self.encoding, self.config.skip_bad_rows)

        def encode(chunk: _Chunk) -> _Encoded:
            try:
                return encoder(chunk)
            except Exception:
                with suppress(OSError):
                    (self.folder / FAILED).touch()
                raise

        chunks = (chunk for number in numbers for chunk in self._read_chunks(number, parts[number]))
        with (
            tqdm(desc="Tokenising", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as bar,
            closing(map_in_order(encode, chunks, self.processes)) as results,
        ):
            for first in results:
                note = self._write_part(first.part, itertools.chain([first], results), bar.update)
                self.check_files(span.file for span in parts[first.part])
                write_sealed(self.folder / f"part-{first.part}", note)
                yield first.part

    def _read_chunks(self, part: int, spans: list[Span]) -> Iterator[tuple[_Chunk, int]]:
        records, size = [], 0
        for span in spans:
            for record in self.reader.read(span):
                records.append((span.file, record))
                size += record.size + 64
                if size >= CHUNK_BYTES:
                    yield _Chunk(part, records, False), size
                    records, size = [], 0
        yield _Chunk(part, records, True), size

    def _write_part(self, part: int, results: Iterator["_Encoded"], count_rows: Callable[[int], object]) -> Json:
        """Takes `results` up to the part's last. Returns its note."""
        tally = Tally()
        size = index_checksum = 0
        place_was_read = False
        last_tokens: set[int] = set()
        with (
            writing(self.folder / "entry" / examples_file(part), self.folder) as examples,
            writing(self.folder / f"index-{part}", self.folder) as index,
        ):
            for encoded in results:
                encoded.index["entry"]["end"] += size
                encoded.index["entry"]["row"] += tally.rows
                size += examples.write(encoded.data)
                index.write(entries := encoded.index.tobytes())
                index_checksum = zlib.crc32(entries, index_checksum)
                tally.add(encoded.tally)
                last_tokens |= encoded.last_tokens
                place_was_read |= encoded.place_was_read
                count_rows(encoded.tally.rows)
                if encoded.is_last:
                    break
        found = {"tally": asdict(tally), "last_tokens": sorted(last_tokens), "place_was_read": place_was_read}
        return {"bytes": size, "index_checksum": index_checksum, **found}

    def _join(self, parts: int) -> bool:
        """Write the entry's index and summary. Returns whether `encode` read where a row is."""
        tally = Tally()
        fingerprint = hashlib.sha256()
        starts, blocks, longest = [0], [], 0
        place_was_read = False
        last_tokens: set[int] = set()
        with writing(self.folder / "entry/index", self.folder) as index:
            for part in range(parts):
                if not self._has_part(part):
                    raise _DamagedPartError(part)
                note = read_sealed(self.folder / f"part-{part}")
                for block in self._read_index(part, note["index_checksum"]):
                    entries = block["entry"].copy()
                    entries["end"] += starts[-1]
                    entries["row"] += tally.rows
                    index.write(data := entries.tobytes())
                    blocks.append([len(entries), zlib.crc32(data)])
                    fingerprint.update(block["digest"].tobytes())
                    longest = max(longest, int(entries["length"].max()))
                starts.append(starts[-1] + note["bytes"])
                tally.add(Tally(**note["tally"]))
                last_tokens.update(note["last_tokens"])
                place_was_read |= note["place_was_read"]
        if not tally.examples:
            (self.folder / FAILED).touch()
            raise tally.nothing_to_learn(self.source.name, self.encoding.max_seq_len)
        summary = {
            "source": self.source.name,
            "files": [file.name for file in self.source.files],
            "tally": asdict(tally),
            "fingerprint": fingerprint.hexdigest(),
            "last_tokens": sorted(last_tokens),
            "longest": longest,
            "starts": starts,
            "index_blocks": blocks,
        }
        write_sealed(self.folder / "entry/summary.json", summary)
        return place_was_read

    def _read_index(self, part: int, expected: int) -> Iterator[np.ndarray]:
        found = 0
        with suppress(FileNotFoundError), open(self.folder / f"index-{part}", "rb") as stream:
            while len(data := stream.read(INDEX_BLOCK * PART_INDEX.itemsize)) >= PART_INDEX.itemsize:
                found = zlib.crc32(data, found)
                yield np.frombuffer(data, PART_INDEX, len(data) // PART_INDEX.itemsize)
                note_progress()
        if found != expected:
            os.unlink(self.folder / f"part-{part}")
            raise _DamagedPartError(part)


class _DamagedPartError(Exception):
    def __init__(self, part: int) -> None:
        self.part = part


@dataclass
class _Encoded:
    part: int
    is_last: bool
    data: bytearray
    index: np.ndarray
    tally: Tally
    last_tokens: set[int]
    place_was_read: bool


@dataclass
class _Encoder:
    files: list[File]
    encoding: Encoding
    skip_bad_rows: bool
    place_was_read: bool = False

    def __call__(self, chunk: _Chunk) -> _Encoded:
        data, index, tally = bytearray(), [], Tally()
        encoding = replace(self.encoding, encode=self._encode)
        # Two passes, because the tokenizer and numpy each push the other out of the processor's caches.
        rows = [encoding.examples(self.files[n], record, tally, self.skip_bad_rows) for n, record in chunk.records]
        for row, ((number, record), examples) in enumerate(zip(chunk.records, rows, strict=True)):
            for example in examples:
                stored = to_bytes(example)
                data += stored
                about = (record.line + example.lines_down, number, int(example.length), bool(example.truncated))
                entry = (len(data), checksum(stored, *about), *about, row)
                index.append((entry, digest_example(example, self.files[number].folder)))
        last_tokens = {int(span[-1]) for examples in rows for example in examples for span in learnt_spans(example)}
        entries = np.array(index, PART_INDEX)
        return _Encoded(chunk.part, chunk.is_last, data, entries, tally, last_tokens, self.place_was_read)

    def _encode(self, row: Row) -> Example | list[Example]:
        note_progress()
        try:
            return self.encoding.encode(row)
        finally:
            self.place_was_read |= row.place_was_read
