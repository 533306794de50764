"""JSON Lines, a JSON array or a series of JSON objects, told apart by content and never held whole."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from trainer.data.decoding import BLOCK, MAX_ROW_BYTES, TOO_LONG, decode, open_lines, read_text
from trainer.data.record import Mark, Record
from trainer.data.row import RowError
from trainer.data.sources import File
from trainer.errors import UserError

MAX_DEPTH = 100
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels."
MAX_CONTAINERS = 3_000_000
"""Lists and objects in a row. Each takes up to 200 bytes of memory, for as few as 2 in the file."""
TOO_MANY = f"the row has more than the limit of {MAX_CONTAINERS:,} lists and objects. Split it, or drop unused columns."
UP_TO_CONTAINER = r'(?:[^"\[{]++|"(?:[^"\\]++|\\.)*+")*+[\[{]'
WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "train")
DECODER = json.JSONDecoder(strict=False)
BLANK = re.compile(r"\s*")


def read_json(file: File, mark: Mark) -> Iterator[Record]:
    if _has_a_row_a_line(file):
        return _read_lines(file, mark)
    records = itertools.islice(_read_document(file), mark.records, None)
    return (each._replace(value=RowError(TOO_LONG), size=0) if each.size > MAX_ROW_BYTES else each for each in records)


def can_seek_json(file: File) -> bool:
    with open_lines(file) as stream:
        return stream.seekable() and _has_a_row_a_line(file)


def parse_json(line: bytes) -> Any:
    try:
        # Files that were joined with `cat` keep their byte-order marks.
        text = decode(line).lstrip("\ufeff").rstrip("\r\n")
        if _within_container_limit(text) < len(text):
            raise RowError(TOO_MANY)
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(
            f"the line is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        ) from None
    except ValueError as error:
        raise RowError(f"the line is not valid JSON: {error}") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    if line.count(b"[") + line.count(b"{") > MAX_DEPTH and _is_too_deep(value):
        raise RowError(TOO_DEEP)
    return value


def _within_container_limit(text: str) -> int:
    """How long a start of `text` may be parsed. Brackets in strings do not count."""
    if len(text) <= MAX_CONTAINERS or text.count("[") + text.count("{") <= MAX_CONTAINERS:
        return len(text)
    beyond = re.match(f"(?:{UP_TO_CONTAINER}){{{MAX_CONTAINERS + 1}}}+", text, re.DOTALL)
    return beyond.end() - 1 if beyond else len(text)


def _is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, (dict, list)) else []
    for _ in range(MAX_DEPTH):
        members = itertools.chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in members if isinstance(each, (dict, list))]
        if not level:
            return False
    return True


def _skip_blank_lines(stream: io.BufferedReader) -> tuple[int, int]:
    """A buffer at a time, since a small archive can hold a billion. Returns how many lines and bytes they were."""
    lines = size = 0
    while True:
        ahead = stream.peek(1)
        blank = stream.read(ahead.rfind(b"\n", 0, len(ahead) - len(ahead.lstrip())) + 1)
        if not blank:
            return lines, size
        lines += blank.count(b"\n")
        size += len(blank)


def _filled_lines(stream: io.BufferedReader) -> Iterator[bytes]:
    while line := stream.readline(MAX_ROW_BYTES):
        if line.isspace():
            _skip_blank_lines(stream)
        else:
            yield line.rstrip()


def _has_a_row_a_line(file: File) -> bool:
    with open_lines(file) as stream:
        lines = _filled_lines(stream)
        first = next(lines, b"").lstrip()
        if first.startswith(b"["):
            return False
        second = next(lines, b"")
    if not second:
        return not re.search(rf'"({"|".join(WRAPPERS)})"\s*:\s*\['.encode(), first)
    return first.endswith(b"}") or not first.startswith(b"{") or (second[:1] == b"{" and not first.endswith(b"["))


def _read_lines(file: File, mark: Mark) -> Iterator[Record]:
    with open_lines(file) as stream:
        # A recoded file's offsets depend on the recoding, so there the mark's line is what counts.
        number, end = (mark.line, mark.end) if mark.end and stream.seekable() else (0, 0)
        if end:
            stream.seek(end, io.SEEK_CUR)
        while line := stream.readline(MAX_ROW_BYTES + 1):
            number, end = number + 1, end + len(line)
            too_long = len(line) > MAX_ROW_BYTES
            while too_long and not line.endswith(b"\n") and (line := stream.readline(BLOCK)):
                end += len(line)
            if not too_long and line.isspace():
                lines, size = _skip_blank_lines(stream)
                number, end = number + lines, end + size
            elif number > mark.line:
                yield Record(number, RowError(TOO_LONG), 0, end) if too_long else Record(number, line, len(line), end)


def _read_document(file: File) -> Iterator[Record]:
    text = _Text(file)
    if text.peek() == "[":
        text.advance(text.at + 1)
        number = 0
        while text.peek() != "]":
            record, number = text.take_value(), number + 1
            yield record._replace(line=number) if text.line == 1 else record  # a minified file has only one line
            if text.peek() == ",":
                text.advance(text.at + 1)
            elif text.peek() != "]":
                raise UserError(f"{file.name}:{text.line}: the file is not valid JSON: a ',' or ']' is missing.")
        text.advance(text.at + 1)
        if text.peek():
            raise UserError(f"{file.name}:{text.line}: there is more after the array. Make each row a JSON object.")
        return
    record = text.take_value()
    lists = [rows for key, rows in record.value.items() if key in WRAPPERS] if isinstance(record.value, dict) else []
    if not text.peek() and len(lists) == 1 and isinstance(lists[0], list):
        yield from (Record(n, row, record.size // len(lists[0])) for n, row in enumerate(lists[0], 1))
        return
    yield record
    while text.peek():
        yield text.take_value()


class _Text:
    """A window on a file's text, from which JSON values are taken one at a time.

    The parsing is `json`'s. A streaming parser such as ijson would not give the line on which a row starts, which each
    example keeps, and refuses the raw line ends in strings that `strict=False` reads.
    """

    def __init__(self, file: File) -> None:
        self.name, self.fragments = file.name, read_text(file, at_least=BLOCK)
        self.text, self.at, self.line = "", 0, 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read_more(self) -> bool:
        pieces, size = [self.text[self.at :]], 0
        for fragment in self.fragments:
            pieces.append(fragment)
            size += len(fragment)
            if size > max(BLOCK, len(pieces[0])):
                break
        self.text, self.at = "".join(pieces), 0
        # The window holds no more than one row may, so the parser never builds more.
        if (end := _within_container_limit(self.text)) < len(self.text):
            if end <= len(pieces[0]):
                raise UserError(f"{self.name}:{self.line}: {TOO_MANY}")
            self.fragments = itertools.chain([self.text[end:]], self.fragments)
            self.text = self.text[:end]
        return size > 0

    def peek(self) -> str:
        """The next character that is not blank; none at the end of the file."""
        while True:
            self.advance(BLANK.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take_value(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_off and len(self.text) - self.at > MAX_ROW_BYTES:
                    raise UserError(f"{self.name}:{self.line}: {TOO_LONG}") from None
                if not cut_off or not self.read_more():
                    cause = error.msg.removesuffix(" at")
                    raise UserError(f"{self.name}:{line}: the file is not valid JSON: {cause}.") from None
            except ValueError as error:
                raise UserError(f"{self.name}:{self.line}: the file is not valid JSON: {error}") from None
            except RecursionError:
                raise UserError(f"{self.name}:{self.line}: {TOO_DEEP}") from None
        brackets = self.text.count("[", self.at, end) + self.text.count("{", self.at, end)
        too_deep = brackets > MAX_DEPTH and _is_too_deep(value)
        record = Record(self.line, RowError(TOO_DEEP) if too_deep else value, end - self.at)
        self.advance(end)
        return record
