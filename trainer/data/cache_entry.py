"""Tokenising a source, on every core, into the files of a cache entry."""

import hashlib
import logging
import os
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from trainer.config.data import DataConfig
from trainer.data.encoding import Encoding, Tally, digest_example
from trainer.data.example import Example, learnt_spans
from trainer.data.readers import read_records
from trainer.data.record import Record
from trainer.data.row import Row
from trainer.data.sealed import write_sealed
from trainer.data.sources import File, Source
from trainer.data.store import INDEX, checksum, to_bytes
from trainer.data.workers import count_cores, map_in_order
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
CHUNK_BYTES = 256 << 10
Chunk = list[tuple[int, Record]]
"""Records, each with the number of its file."""


def write_entry(folder: Path, source: Source, encoding: Encoding, config: DataConfig) -> bool:
    """Fill `folder`. Returns whether `encode` read where a row is, so that the examples may hold a path."""
    encoder = _Encoder(source.files, encoding, config.skip_bad_rows)
    chunks = _read_chunks(source.files, encoding.max_seq_len)
    tally = Tally()
    fingerprint = hashlib.sha256()
    index_checksum = 0
    place_was_read = False
    last_tokens: set[int] = set()
    with (
        open(folder / "examples", "wb") as examples,
        open(folder / "index", "wb") as index,
        tqdm(desc="Tokenising", unit=" rows", unit_scale=True, delay=1, leave=False, disable=None) as bar,
        closing(map_in_order(encoder, chunks, config.cache_workers or count_cores())) as results,
    ):
        for encoded in results:
            encoded.index["end"] += examples.tell()
            encoded.index["row"] += tally.rows
            examples.write(encoded.data)
            index.write(entries := encoded.index.tobytes())
            index_checksum = zlib.crc32(entries, index_checksum)
            fingerprint.update(encoded.digests)
            tally.add(encoded.tally)
            last_tokens |= encoded.last_tokens
            place_was_read |= encoded.place_was_read
            bar.update(encoded.tally.rows)
        for stream in (examples, index):
            stream.flush()
            os.fsync(stream.fileno())
        size = examples.tell()
    if not tally.examples:
        raise tally.nothing_to_learn(source.name, encoding.max_seq_len)
    summary = {
        "source": source.name,
        "files": [file.name for file in source.files],
        "tally": asdict(tally),
        "fingerprint": fingerprint.hexdigest(),
        "last_tokens": sorted(last_tokens),
        "bytes": size,
        "index_checksum": index_checksum,
    }
    write_sealed(folder / "summary.json", summary)
    return place_was_read


def _read_chunks(files: list[File], max_seq_len: int) -> Iterator[tuple[Chunk, int]]:
    chunk: Chunk = []
    size = 0
    for number, file in enumerate(files):
        record = None
        for record in read_records(file, max_seq_len):
            chunk.append((number, record))
            size += record.size + 64
            if size >= CHUNK_BYTES:
                yield chunk, size
                chunk, size = [], 0
        if record is None and len(files) > 1:
            logger.warning(f"{file.name} is empty.")
    if chunk:
        yield chunk, size


@dataclass
class _Encoded:
    data: bytearray
    index: np.ndarray
    digests: bytes
    tally: Tally
    last_tokens: set[int]
    place_was_read: bool


@dataclass
class _Encoder:
    files: list[File]
    encoding: Encoding
    skip_bad_rows: bool
    place_was_read: bool = False

    def __call__(self, chunk: Chunk) -> _Encoded:
        data, digests, index, tally = bytearray(), bytearray(), [], Tally()
        encoding = replace(self.encoding, encode=self._encode)
        # Two passes, because the tokenizer and numpy each push the other out of the processor's caches.
        rows = [encoding.examples(self.files[n], record, tally, self.skip_bad_rows) for n, record in chunk]
        for row, ((number, record), examples) in enumerate(zip(chunk, rows, strict=True)):
            for example in examples:
                stored = to_bytes(example)
                data += stored
                digests += digest_example(example, self.files[number].folder)
                about = (record.line + example.lines_down, number, int(example.length), bool(example.truncated))
                index.append((len(data), checksum(stored, *about), *about, row))
        last_tokens = {int(span[-1]) for examples in rows for example in examples for span in learnt_spans(example)}
        return _Encoded(data, np.array(index, INDEX), bytes(digests), tally, last_tokens, self.place_was_read)

    def _encode(self, row: Row) -> Example | list[Example]:
        note_progress()
        try:
            return self.encoding.encode(row)
        finally:
            self.place_was_read |= row.place_was_read
