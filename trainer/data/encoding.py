"""All that shapes an example, and the turning of records into examples."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import numpy as np

from trainer.data import notes
from trainer.data.decoding import warn_once
from trainer.data.example import Example
from trainer.data.readers import make_row
from trainer.data.record import Record
from trainer.data.row import RefusedRowError, Row, RowError
from trainer.data.sources import File
from trainer.data.tokenizer import Tokenizer, describe_tokenizer
from trainer.data.user_code import code_of
from trainer.errors import UserError

logger = logging.getLogger("surefoot")


@dataclass
class Encoding:
    encode: Callable[[Row], Example | list[Example]]
    tokenizer: Tokenizer | None
    max_seq_len: int
    settings: dict[str, object] = field(default_factory=dict)
    """Whatever else `encode` reads, such as the task's settings and the size of the vocabulary."""
    code: list[type] = field(default_factory=list)
    """The classes whose source files `encode` depends on."""

    def describe(self) -> list[object]:
        """What the cache is keyed by, apart from the data."""
        ours = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        code = [hashlib.sha256(text).hexdigest() for text in (*ours, *code_of(self.code))]
        libraries = [metadata.version(name) for name in ("transformers", "tokenizers")]
        names = [cls.__qualname__ for cls in self.code]
        return [describe_tokenizer(self.tokenizer), self.max_seq_len, self.settings, names, code, libraries]

    def examples(self, file: File, record: Record, tally: "Tally", skip_bad_rows: bool) -> list[Example]:
        """The record's examples that have something to learn, with their origins. The rest are counted."""
        tally.rows += 1
        if record.warning and record.warning not in tally.warnings:
            tally.warnings.append(record.warning)
        try:
            encoded = self.encode(make_row(file, record))
        except RowError as error:
            message = f"{file.name}:{record.line}: {error}"
            if not skip_bad_rows:
                raise RefusedRowError(f"{message}\nTo leave out such rows, set data.skip_bad_rows: true") from None
            tally.skipped += 1
            tally.first_skipped = tally.first_skipped or message
            return []
        except Exception as error:
            error.add_note(f"while encoding {file.name}:{record.line}")
            raise
        noted: set[str] = set()
        kept, is_cut = [], False
        for example in [encoded] if isinstance(encoded, Example) else encoded:
            example.origin = f"{file.name}:{record.line + example.lines_down}"
            targets = example.count_targets()
            noted |= example.notes
            if targets != 0:
                kept.append(example)
                tally.examples += 1
                tally.tokens += int(example.length)
                tally.targets += targets or 0
                tally.truncated += bool(example.truncated)
            elif example.truncated:
                tally.cut_to_nothing += 1
                tally.first_cut = tally.first_cut or example.origin
                is_cut = True
        for note in noted:
            tally.count_note(note, 1, f"{file.name}:{record.line}")
        tally.empty += not (kept or is_cut or notes.EQUAL_PAIR in noted)
        return kept


@dataclass
class Tally:
    """What became of the rows."""

    rows: int = 0
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    truncated: int = 0
    cut_to_nothing: int = 0
    empty: int = 0
    skipped: int = 0
    first_cut: str = ""
    first_skipped: str = ""
    warnings: list[str] = field(default_factory=list)
    """About whole files."""
    noted: dict[str, int] = field(default_factory=dict)
    """How many rows have each of the notes in `trainer.data.notes`."""
    first_noted: dict[str, str] = field(default_factory=dict)

    def count_note(self, note: str, rows: int, first: str) -> None:
        self.noted[note] = self.noted.get(note, 0) + rows
        self.first_noted.setdefault(note, first)

    def add(self, other: "Tally") -> None:
        for name, value in vars(other).items():
            mine = getattr(self, name)
            if not isinstance(value, dict):
                setattr(self, name, mine or value if isinstance(value, str) else mine + value)
        for note, rows in other.noted.items():
            self.count_note(note, rows, other.first_noted[note])

    def report(self, name: str, max_seq_len: int) -> None:
        tokens = f"{self.tokens:,} tokens, {self.truncated + self.cut_to_nothing:,} truncated, "
        has_tokens = self.tokens != self.examples or self.truncated or self.cut_to_nothing  # An image's length is 1.
        logger.info(f"{name}: {self.examples:,} examples, {tokens * bool(has_tokens)}{self.skipped:,} bad rows skipped")
        for warning in self.warnings:
            warn_once(warning)
        self.report_notes(name)
        if self.cut_to_nothing:
            logger.warning(
                f"{name}: left out {self.cut_to_nothing:,} examples with nothing to learn in their first "
                f"{max_seq_len} tokens, the first at {self.first_cut}. Raise data.max_seq_len to keep them."
            )
        if self.empty:
            logger.warning(f"{name}: left out {self.empty:,} rows that are empty or have no token to learn.")
        if self.skipped:
            logger.warning(f"{name}: skipped {self.skipped:,} bad rows. The first is {self.first_skipped}")

    def report_notes(self, name: str) -> None:
        for note, rows in sorted(self.noted.items()):
            level, message = notes.MESSAGES[note]
            logger.log(level, f"{name}: " + message.format(count=f"{rows:,}", first=self.first_noted[note]))

    def nothing_to_learn(self, name: str, max_seq_len: int) -> UserError:
        if self.cut_to_nothing:
            cause = f"data.max_seq_len of {max_seq_len} cuts off every answer, as at {self.first_cut}. Raise it."
        elif self.skipped:
            cause = f"{self.skipped:,} rows are bad. The first is {self.first_skipped}"
        elif first := self.first_noted.get(notes.EQUAL_PAIR):
            cause = f"{self.noted[notes.EQUAL_PAIR]:,} pairs have equal answers, as at {first}, and are left out."
        else:
            cause = "no row has a token to learn." if self.rows else "it is empty."
        return UserError(f"{name}: there is nothing to learn, because {cause}")


def digest_example(example: Example, folder: Path) -> bytes:
    """Identifies an example's values wherever its file lies. Checkpoints hold the result, so this must not change."""
    digest = hashlib.sha256(b"%d" % example.length)
    for name, value in sorted(example.fields.items()):
        if isinstance(value, np.ndarray):
            digest.update(f"{name}{value.shape}".encode())
            digest.update(value.astype("<f8" if value.dtype.kind == "f" else "<i8", copy=False).tobytes())
        else:
            digest.update(json.dumps([name, value]).replace(json.dumps(f"{folder}/")[:-1], '"').encode())
    return digest.digest()[:16]
