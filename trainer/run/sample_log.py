"""`samples.jsonl`: the rows of text that came with each record. It can be large, so it is never read whole."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trainer.aliases import Json
from trainer.errors import writing
from trainer.storage import atomic

SAMPLES, FALLBACK = "samples.jsonl", "samples.surefoot.jsonl"
OWN_LINE = re.compile(rb'\{"step": (\d+), "logged_by": "surefoot", "name": ("(?:[^"\\]|\\.)*")')
"""A user's callback may write `step`, `name` and `completion` to a file of this name too."""
ANY_LINE_START = b'{"step": '


class Line(NamedTuple):
    step: int
    name: str
    text: bytes

    def row(self) -> Json | None:
        """None if the line is damaged."""
        try:
            values = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return {key: value for key, value in values.items() if key not in ("step", "logged_by", "name")}


class SampleLog:
    """Any rank or thread may read. The methods that write do nothing unless it `writes`, as on rank 0."""

    def __init__(self, run: Path, writes: bool = False) -> None:
        self.run = run
        self.writes = writes

    def files(self) -> list[Path]:
        """The run's own, oldest first. `samples.jsonl` is one if the run wrote its first line."""
        usual, fallback = self.run / SAMPLES, self.run / FALLBACK
        return [usual] * _is_ours(usual) + [fallback] * fallback.is_file()

    def lines(self) -> Iterator[Line]:
        """The run's whole lines, in the order of their steps."""
        for path in self.files():
            with path.open("rb") as file:
                for text in file:
                    if (own := OWN_LINE.match(text)) and text.endswith(b"\n") and (name := _parse_name(own[2])):
                        yield Line(int(own[1]), name, text)

    def read(self, after: int, up_to: float) -> Iterator[tuple[int, dict[str, list[Json]]]]:
        """Each step that has samples, with its rows by name."""
        wanted = (line for line in self.lines() if after < line.step <= up_to)
        for step, lines in itertools.groupby(wanted, lambda line: line.step):
            samples: dict[str, list[Json]] = {}
            for line in lines:
                if (row := line.row()) is not None:
                    samples.setdefault(line.name, []).append(row)
            yield step, samples

    def append(self, step: int, samples: Mapping[str, Sequence[Mapping[str, object]]]) -> None:
        if not (self.writes and samples):
            return
        lines = (
            {"step": step, "logged_by": "surefoot", "name": name, **row} for name in samples for row in samples[name]
        )
        data = "".join(json.dumps(_strict(line)) + "\n" for line in lines).encode()
        if own := self.files():
            _append(own[-1], data)
        else:  # Whole or not at all, since an empty file could not be told from a user's.
            path = self.run / (FALLBACK if os.path.lexists(self.run / SAMPLES) else SAMPLES)
            atomic.write_file(path, data, is_ours=lambda _: False)

    def rewind(self, step: int) -> None:
        """Drop the run's lines of steps after `step`, and any that a crash has torn."""
        for path in self.files() if self.writes else ():
            with writing(path):
                _rewind(path, step)

    def sync(self) -> None:
        for path in self.files() if self.writes else ():
            with writing(path):
                atomic.sync(path)


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(OWN_LINE.match(file.readline(1 << 16)))


def _parse_name(text: bytes) -> str | None:
    try:
        return str(json.loads(text))
    except ValueError:
        return None


def _strict(value: object) -> object:
    """JSON has no NaN or infinity, so they are null, as in `metrics.jsonl`."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _append(path: Path, data: bytes) -> None:
    with writing(path), path.open("a+b") as file:
        lacks_its_end = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write((b"\n" if lacks_its_end else b"") + data)


def _rewind(path: Path, step: int) -> None:
    def goes(line: bytes) -> bool:
        own = OWN_LINE.match(line)
        could_be_own = ANY_LINE_START.startswith(line[: len(ANY_LINE_START)])
        is_cut_short = not line.endswith(b"\n") and (own or (could_be_own and not line.endswith(b"}")))
        return bool(is_cut_short or b"\0\0" in line or (own and int(own[1]) > step))

    with path.open("rb") as file:
        length = sum(map(len, itertools.takewhile(lambda line: not goes(line), file)))
        file.seek(length)
        added_since = b"".join(line for line in file if not goes(line))
        if file.tell() == length:
            return
        if added_since:  # Someone else's lines, which a kill in the middle of this must not cost.
            file.seek(0)
            atomic.write_file(path, file.read(length) + added_since, is_ours=lambda _: True)
        else:
            atomic.cut_short(path, length)
