"""What a run folder says about the steps that are to be taken again. Nothing here writes."""

import itertools
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.lineage import read_lineage
from trainer.config import Recipe
from trainer.errors import UserError
from trainer.parallel.distributed import CpuGroup
from trainer.run.folder import EVENTS, Event, read_events, since_last_start
from trainer.run.step_log import STEPS, StepRecord, read_steps
from trainer.storage.bucket.fetch import local_copy, run_copy
from trainer.storage.storage import Storage, verify

logger = logging.getLogger("surefoot")


@dataclass
class History:
    folder: Path
    checkpoint: Path | None
    """Holds the run as it was before the first of the steps. None: the initial weights do."""
    records: dict[int, StepRecord]
    """By step, in order and without a gap."""
    starts: dict[int, Event]
    """For each of these steps, the `start` or `resume` event of the process that took it."""


def read_history(args: Recipe, step: int, ranks: CpuGroup) -> History:
    """From the last valid checkpoint before `step`, up to it. All ranks call this together."""
    folder = run_copy(args.output_dir, "output_dir")
    events = ranks.run_on_rank0(lambda: since_last_start(read_events(folder)))
    if not any(each["event"] in ("start", "resume") for each in events):
        problem = f"is {folder}, where no run has been started: no {EVENTS} there tells of one."
        raise args.error("output_dir", f"{problem} Give the recipe and the overrides that the run was trained with.")
    origin = ranks.run_on_rank0(lambda: _find_origin(events, _recorded_steps(folder, step), step))
    checkpoint, saved_at = _latest_valid(folder, step, ranks) or _first_weights(args, origin)
    steps = range(saved_at + 1, step + 1)
    records = ranks.run_on_rank0(lambda: {each.step: each for each in read_steps(folder) if each.step in steps})
    starts = _find_starts(events, steps)
    if missing := [each for each in steps if each not in records or "arithmetic" not in starts.get(each, {})]:
        raise UserError(
            f"{folder}: step {step} is reached from step {saved_at}, but step {missing[0]} is not recorded in {STEPS} "
            f"and {EVENTS}. Replay a step that has a checkpoint after step {missing[-1] - 1} before it."
        )
    if checkpoint and {start["run"] for start in starts.values()} != {read_lineage(checkpoint)[0].run}:
        raise UserError(f"{checkpoint} is from another run than step {step} in {STEPS}. Move it out of the run folder.")
    return History(folder, checkpoint, {each: records[each] for each in steps}, starts)


def _recorded_steps(folder: Path, step: int) -> set[int]:
    """An error unless `step` is among them."""
    recorded = {each.step for each in read_steps(folder)}
    if not recorded:
        cause = "the run has taken none yet, or Surefoot 0.1 took them"
        raise UserError(f"{folder} has no step recorded in {STEPS}: {cause}. Steps that it takes from now on will be.")
    if step not in recorded:
        raise UserError(f"{folder}: step {step} is not recorded. {STEPS} has steps {min(recorded)} to {max(recorded)}.")
    return recorded


def _latest_valid(folder: Path, before: int, ranks: CpuGroup) -> tuple[Path, int] | None:
    """With its step. Unlike a resume, this leaves a damaged one where it is."""
    storage = Storage(folder / "checkpoints", ranks)
    steps = [step for name in storage.committed("step_*") if (step := _step_of(name)) is not None and step < before]
    for step in sorted(steps, reverse=True):
        path = storage.path(f"step_{step}")
        if not (damage := verify(path, ranks)):
            return path, step
        logger.warning(f"{path} is damaged: {damage}. The replay starts further back.")
    return None


def _find_origin(events: list[Event], recorded: set[int], step: int) -> Event:
    """The last start before `step` whose weights the recorded steps did not lead to, as with a new `load_path`."""
    starts = [each for each in events if each["event"] in ("start", "resume")]
    origin = starts[0]
    for before, start in itertools.pairwise(starts):
        if start["step"] < step and (start.get("run") != before.get("run") or start["step"] not in recorded):
            origin = start
    return origin


def _first_weights(args: Recipe, origin: Event) -> tuple[Path | None, int]:
    """What the run began from: the initial weights, or a checkpoint that may be another run's."""
    if origin["event"] == "start":
        return None, 0
    for given in filter(None, (args.checkpoint.load_path, origin.get("checkpoint"))):
        path = local_copy(given, "checkpoint.load_path")
        lineage, step = read_lineage(path)
        if (lineage.run, step) == (origin.get("run"), origin["step"]):
            return path, step
    began = f"The run went on from {origin.get('checkpoint')} at step {origin['step']}"
    problem = f"{began}, and has no valid checkpoint of its own before the step."
    raise UserError(f"{problem} Say where that one is now: checkpoint.load_path=FOLDER")


def _find_starts(events: list[Event], steps: range) -> dict[int, Event]:
    """A process owns the steps after the one that it starts at or rolls back to, until another takes them again."""
    owners: list[tuple[int, Event]] = []
    for event in events:
        if event["event"] in ("start", "resume"):
            owners.append((event["step"], event))
        elif event["event"] == "rollback" and owners:
            owners.append((_step_of(event.get("checkpoint", "")) or 0, owners[-1][1]))
    return {step: start for after, start in owners for step in range(max(after + 1, steps.start), steps.stop)}


def _step_of(name: str) -> int | None:
    match = re.fullmatch(r"step_(0|[1-9]\d*)", name)
    return int(match[1]) if match else None
