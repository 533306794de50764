"""A source in parts, which can be tokenised in any order and on any node."""

import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainer.data.readers import START, can_seek, read_records
from trainer.data.record import Mark, Record
from trainer.data.sources import File
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")
PART_BYTES, MOST_PARTS = 32 << 20, 2048
"""A part has about so many bytes, or more if the source would have more parts."""


class Span(NamedTuple):
    """The records of one file after `start`: as many as make `stop` in all, or with None all the rest."""

    file: int
    start: Mark = START
    stop: int | None = None


class Parts:
    """Small files are taken together. A large one is read once beforehand, to find the rows at which to cut it."""

    def __init__(self, files: list[File], max_seq_len: int) -> None:
        self.files, self.max_seq_len = files, max_seq_len
        self.sizes = [PART_BYTES if file.format == "images" else file.size() for file in files]
        self.part_bytes = max(PART_BYTES, sum(self.sizes) // MOST_PARTS)
        self.large = [number for number, size in enumerate(self.sizes) if size > 2 * self.part_bytes]
        self._open: tuple[int, int, Iterator[Record]] | None = None
        """The file that was read last, how many of its records are gone, and the rest."""

    def find_cuts(self, file: int) -> list[Mark]:
        cuts, size = [], 0
        records = read_records(self.files[file], self.max_seq_len)
        for count, (record, _) in enumerate(itertools.pairwise(records), 1):  # never after the last
            note_progress()
            size += record.size + 64
            if size >= self.part_bytes:
                cuts.append(Mark(count, record.line, record.end))
                size = 0
        return cuts

    def divide(self, cuts: Mapping[int, list[Mark]]) -> list[list[Span]]:
        """`cuts` has those of each large file."""
        parts: list[list[Span]] = []
        room = 0
        for file, size in enumerate(self.sizes):
            if file in cuts:
                stops = [*(mark.records for mark in cuts[file]), None]
                parts += [[Span(file, *ends)] for ends in zip([START, *cuts[file]], stops, strict=True)]
                room = 0
                continue
            if room <= 0:
                parts.append([])
                room = self.part_bytes
            parts[-1].append(Span(file))
            room -= size
        return parts

    def read(self, span: Span) -> Iterator[Record]:
        """A file that cannot seek is read on from the last span, and not from its start again."""
        file, wanted = self.files[span.file], span.start.records
        last, self._open = self._open, None
        if last and last[0] == span.file and last[1] <= wanted and (last[1] == wanted or not can_seek(file)):
            _, gone, records = last
        else:
            gone, records = wanted, read_records(file, self.max_seq_len, span.start)
        record = None
        for record in itertools.islice(records, wanted - gone, span.stop and span.stop - gone):
            yield record
        if record is None and len(self.files) > 1:
            logger.warning(f"{file.name} is empty.")
        if span.stop:
            self._open = span.file, span.stop, records
