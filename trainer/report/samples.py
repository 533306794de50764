"""Choose the samples that the page shows, within a bound on its size."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import escape

from callbacks.sample_text import as_text, columns_of, visible
from trainer.run.sample_log import SampleLog

MAX_BYTES = 4_000_000
"""Of the samples' tables, for all runs together."""
MAX_NAMES, MAX_STEPS, MAX_ROWS, MAX_COLUMNS = 12, 20, 16, 16
MAX_TEXT, MAX_LABEL = 2000, 80
"""Characters of a value, and of a name or key."""
MARKUP_BYTES, TABLE_BYTES = 80, 400
"""At least what the template puts around a cell, and around a table."""


@dataclass
class Cell:
    start: str
    left_out: int = 0
    end: str = ""
    """A long text keeps its end too, where the answer is."""
    is_number: bool = False


@dataclass
class Table:
    """One name's samples of one step."""

    step: int
    count: int
    rows: list[tuple[int, dict[str, Cell]]] = field(default_factory=list)
    """Each with its number among the step's, from 1."""
    columns: list[str] = field(default_factory=list)
    columns_left_out: int = 0


@dataclass
class Section:
    name: str
    steps: int
    count: int
    tables: list[Table]
    """The newest first."""


@dataclass
class RunSamples:
    sections: list[Section]
    names_left_out: int
    files: list[str]


def choose_samples(folders: list[Path]) -> list[RunSamples]:
    """Each name of each run gets an equal share of `MAX_BYTES`."""
    logs = [SampleLog(folder) for folder in folders]
    counts = [_count(log) for log in logs]
    share = MAX_BYTES // max(1, sum(min(len(each), MAX_NAMES) for each in counts))
    return [_choose(log, each, share) for log, each in zip(logs, counts, strict=True)]


def _count(log: SampleLog) -> dict[str, Counter[int]]:
    counts: dict[str, Counter[int]] = defaultdict(Counter)
    for line in log.lines():
        counts[line.name][line.step] += 1
    return counts


def _choose(log: SampleLog, counts: dict[str, Counter[int]], share: int) -> RunSamples:
    names = sorted(sorted(counts, key=lambda name: (name.count("/"), name))[:MAX_NAMES])
    tables = {}
    for name in names:
        steps = sorted(counts[name])
        for at in _spread(len(steps), MAX_STEPS):
            tables[name, steps[at]] = Table(steps[at], counts[name][steps[at]])

    wanted = {key: set(_spread(table.count, MAX_ROWS)) for key, table in tables.items()}
    seen: Counter[tuple[str, int]] = Counter()
    for line in log.lines():
        if (key := (line.name, line.step)) in tables:
            if seen[key] in wanted[key] and (row := line.row()) is not None:
                tables[key].rows.append((seen[key] + 1, {column: _cell(value) for column, value in row.items()}))
            seen[key] += 1

    sections = []
    for name in names:
        newest_first = [table for (owner, _), table in reversed(tables.items()) if owner == name]
        sections.append(Section(as_label(name), len(counts[name]), counts[name].total(), _fit(newest_first, share)))
    return RunSamples(sections, len(counts) - len(names), [path.name for path in log.files()])


def _spread(count: int, most: int) -> list[int]:
    """Evenly spaced places, the first and the last among them."""
    return list(range(count)) if count <= most else [round(at * (count - 1) / (most - 1)) for at in range(most)]


def _fit(tables: list[Table], share: int) -> list[Table]:
    """The tables take a row each in turn until the share is spent, so rows go before steps do."""
    offered = [table.rows for table in tables]
    for table in tables:
        columns = columns_of(row for _, row in table.rows)
        table.columns, table.columns_left_out, table.rows = columns[:MAX_COLUMNS], len(columns[MAX_COLUMNS:]), []
    for turn in range(MAX_ROWS):
        for table, rows in zip(tables, offered, strict=True):
            if turn < len(rows) and (size := _size(table, rows[turn][1])) <= share:
                table.rows.append(rows[turn])
                share -= size
    return [table for table in tables if table.rows]


def _size(table: Table, row: dict[str, Cell]) -> int:
    """What the row adds to the page. A table's first brings the headings."""
    texts = ["", *(row[column].start + row[column].end if column in row else "" for column in table.columns)]
    texts += [] if table.rows else ["", *map(as_label, table.columns)]
    return sum(len(escape(text).encode()) + MARKUP_BYTES for text in texts) + (0 if table.rows else TABLE_BYTES)


def _cell(value: object) -> Cell:
    text = as_text(value)
    if len(text) <= MAX_TEXT:
        return Cell(text, is_number=isinstance(value, (int, float)))
    return Cell(text[: MAX_TEXT // 2], len(text) - MAX_TEXT, text[-MAX_TEXT // 2 :])


def as_label(name: str) -> str:
    text = visible(name)
    return text if len(text) <= MAX_LABEL else text[: MAX_LABEL - 1] + "…"
