"""`steps.jsonl`: what each step computed, for `surefoot replay` to compare with."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainer.aliases import Json
from trainer.run.folder import RunFolder, is_record, is_torn, parse_line, read_lines
from trainer.step.train_module import StepResult

STEPS, FALLBACK = "steps.jsonl", "steps.surefoot.jsonl"
KEYS = ("loss", "grad_norm", "grad_digest")
"""Every line has these beside its `step`, which tells it from one that someone has added."""


class StepRecord(NamedTuple):
    step: int
    loss: float
    grad_norm: float
    grad_digest: str
    """Of the gradients before clipping."""
    optimizer_digest: str | None = None
    """Of the gradients that the optimizer got, where a user's callback could have edited them."""
    skipped: bool = False
    failed: bool = False
    """The run ended with an error before this step counted."""

    def to_json(self) -> Json:
        """A number that is not finite is the text `nan`, `inf` or `-inf`."""
        values = {key: x for key, x in self._asdict().items() if x is not None and x is not False}
        return {key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}

    @classmethod
    def from_json(cls, line: Json) -> "StepRecord":
        record = cls(**{key: line[key] for key in cls._fields if key in line})
        return record._replace(loss=float(record.loss), grad_norm=float(record.grad_norm))


class StepLog:
    """Only rank 0 writes, so any rank may call these methods alone."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.name = choose_name(folder.path) if folder.world.rank == 0 else STEPS
        self._unclaimed = not (folder.path / STEPS).exists()
        """Until the first line is written, a file that appears under the usual name is a callback's."""

    def record(self, step: int, result: StepResult, optimizer_digest: str | None, skipped: bool, failed: bool) -> None:
        self.append(StepRecord(step, result.loss, result.grad_norm, result.digest, optimizer_digest, skipped, failed))

    def append(self, record: StepRecord) -> None:
        self._give_way()
        self._unclaimed = False
        self.folder.append(self.name, record.to_json())

    def rewind(self, step: int) -> None:
        """Drop the lines of the steps after this one."""
        self._give_way()
        path = self.folder.path / self.name
        if (
            self.folder.world.rank == 0 and path.is_file() and path.stat().st_size
        ):  # An empty one may be open in a callback.
            self.folder.rewind(self.name, step, KEYS)

    def sync(self) -> None:
        self.folder.sync(self.name)

    def _give_way(self) -> None:
        if self._unclaimed and (self.folder.path / STEPS).exists():
            self.name = FALLBACK


def choose_name(run: Path) -> str:
    """`steps.jsonl`, unless the user has something of that name there."""
    path = run / STEPS
    if (run / FALLBACK).exists() or path.is_symlink() or path.is_dir():
        return FALLBACK
    has_other_lines = False
    for line in read_lines(path):
        if is_record(parse_line(line) or {}, KEYS):
            return STEPS
        has_other_lines = has_other_lines or not is_torn(line)
    return FALLBACK if has_other_lines else STEPS


def read_steps(run: Path) -> Iterator[StepRecord]:
    """This takes no lock and writes nothing."""
    for line in read_lines(run / choose_name(run)):
        if is_record(values := parse_line(line) or {}, KEYS):
            yield StepRecord.from_json(values)
