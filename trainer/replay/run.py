"""A run that follows a record: it skips what was skipped, ends where it is told to, and keeps nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from trainer.checkpoint.changes import is_under
from trainer.checkpoint.provenance import read_about
from trainer.config import from_dict
from trainer.rng import preserved_rng
from trainer.run.bad_steps import BadSteps
from trainer.run.conditions import Arithmetic, step_settings
from trainer.run.lifecycle import Run
from trainer.run.step_log import StepRecord
from trainer.step.micro_batches import Step
from trainer.step.train_module import StepResult


class LastStepTaken(BaseException):
    """Leaves the loop before the last step's update. `except Exception` must not swallow it."""


class RecordedSkips(BadSteps):
    """A step that asked for a rollback was skipped when the run came to it again, and is recorded so."""

    records: Mapping[int, StepRecord]

    def judge(self, step: Step, result: StepResult) -> Literal["update", "skip"]:
        self.requests.take("skip")
        step.skipped = self.records[step.number].skipped
        return "skip" if step.skipped else "update"

    def wants_rollback(self) -> bool:
        self.requests.take("rollback")
        return False


class ReplayRun(Run):
    arithmetic: Arithmetic
    """From `begin` on."""

    def __init__(self, run: Run, records: Mapping[int, StepRecord], last_step: int) -> None:
        """In place of `run`. If the loop gets past `last_step`, a checkpoint hands over to the next settings."""
        super().__init__(
            run.folder, run.checkpoints, run.loader, run.eval_loaders, run.hooks, run.requests, run.watchdog
        )
        self.last_step = last_step
        self.bad_steps = skips = RecordedSkips(self.requests, self.saves)
        skips.records = records

    def load(self, path: Path, rollback: bool) -> None:
        with self._as_stored(path):
            super().load(path, rollback)
        shape_steps = tuple(step_settings(self.args))  # The other changes are the replay's, and not for `on_load`.
        self.changes = {key: values for key, values in self.changes.items() if is_under(key, shape_steps)}

    def begin(self, micro_batch_size: int | None, micro_batch_tokens: int, unit: str, has_rollout: bool) -> bool:
        self.arithmetic = Arithmetic.measure(self.provenance.model, micro_batch_size, micro_batch_tokens)
        with preserved_rng() if self.loaded else nullcontext():
            self.hooks.call("on_train_begin")
        return True

    def reason_to_end(self) -> tuple[str, str] | None:
        return ("stop", "the recipe changes here") if self.state.settled_step >= self.last_step else None

    def save_if_due(self, replace: bool = False) -> None:
        if self.reason_to_end():
            self.checkpoints.begin_save(self.checkpoints.snapshot(), self.state.global_step, background=False)
            self.checkpoints.finish_save(block=True)
            self.checkpoints.keep_last(1)

    def end(self) -> None:
        """No `on_train_end`: callbacks publish a run's results there."""

    @contextmanager
    def supervised(self) -> Iterator[None]:
        try:
            with suppress(LastStepTaken):
                yield
        finally:
            self.loader.close()
            self.folder.unlock()

    @contextmanager
    def _as_stored(self, path: Path) -> Iterator[None]:
        """Hide from the checkpoint what a resume must not change but a replay may, and then reports."""
        args, stored = self.args, from_dict(read_about(path)["recipe"])
        own = args.task, args.parallel, args.train.micro_batch_size, args.model.fast_path, args.generation
        redirected = [key for key, value in args.task.items() if args.output_dir in str(value) and key in stored.task]
        args.task = args.task | {key: stored.task[key] for key in redirected}
        args.parallel = stored.parallel
        args.train.micro_batch_size = stored.train.micro_batch_size
        args.model.fast_path = stored.model.fast_path
        args.generation = replace(args.generation, batch_size=stored.generation.batch_size)
        try:
            yield
        finally:
            args.task, args.parallel, args.train.micro_batch_size, args.model.fast_path, args.generation = own
