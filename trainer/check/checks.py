"""The checks, in order, and the trials that each needs."""

import copy
import functools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from trainer.base import BaseTrainer
from trainer.check import verdicts
from trainer.check.draws import Change
from trainer.check.launch import run_elsewhere
from trainer.check.layouts import Layouts
from trainer.check.observer import Trace
from trainer.check.recipes import (
    SMALLEST_RATE,
    describe_ranks,
    exact_layouts,
    layout_for,
    model_parallel_ranks,
    short_recipe,
    with_layout,
    with_micro_batch_size,
)
from trainer.check.trials import Score, score_export, train_as_written, train_plainly
from trainer.check.verdicts import Verdict
from trainer.config import Recipe, require_extra
from trainer.config.schema import ParallelConfig
from trainer.device import gpu_count
from trainer.errors import UserError
from trainer.run.processes import Crash, run_apart

SHORTEST_WAIT = 30
"""Seconds without progress after which a trial counts as hung."""


class Checks:
    """Each trial has the same run folder, emptied first, so that paths in users' state are equal too."""

    def __init__(self, given: Recipe, steps: int, ranks: int, folder: Path) -> None:
        self.given, self.ranks, self.folder = given, ranks, folder
        self.args = short_recipe(given, steps, folder / "run")
        # For callbacks that open a tracker themselves.
        self.environment = {"WANDB_MODE": "disabled", "MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}"}
        # Trials that are compared need the same kind of device.
        gpus = run_apart(gpu_count)  # once this process had asked CUDA, none of its forks could use a GPU
        self.on_few_gpus = {"CUDA_VISIBLE_DEVICES": ""} if gpus < ranks else {}
        self.force_determinism = gpus > 0 and not (given.debug.deterministic or given.train.exact)

    def run(self, open_export: Callable[[Path, Recipe], BaseTrainer]) -> Iterator[tuple[str, Verdict]]:
        """A recipe that cannot take its steps at all raises. Any later failure is a verdict."""
        if self.args.model.lora:
            require_extra("peft", "peft", "model.lora")  # once, for all the forks
        unbroken = self._as_written(self.args)
        if nondeterministic := unbroken.nondeterministic:
            self.force_determinism = False
            unbroken = self._as_written(self.args)
        if not unbroken.steps:
            raise UserError("The run ended before its first step, so there is nothing to check.")
        self.args.debug.hang_seconds = round(SHORTEST_WAIT + 10 * unbroken.seconds)
        unsteady = None
        if nondeterministic:
            on_cpu = "To check all of it on the CPU, start the command with CUDA_VISIBLE_DEVICES= before it."
            yield "repeat", Verdict("skipped", f"On a GPU no run repeats bit for bit: {nondeterministic} {on_cpu}")
            yield "resume", Verdict("skipped", "It needs a run that repeats bit for bit.")
        else:
            yield "repeat", (repeat := _guarded("A second run", lambda: self._repeat(unbroken)))
            unsteady = Verdict("skipped", "Runs cannot be compared until a run repeats.") if repeat.cause else None
            yield "resume", unsteady or _guarded("The resumed run", lambda: self._resume(unbroken))
        if self.args.train.exact:
            yield "exact", unsteady or self._on_ranks(lambda: self._exact(unbroken))

        if unbroken.batch_norm:  # Held at its running statistics, it no longer damps rounding at the recipe's rate.
            self.args.optimizer.lr = SMALLEST_RATE
            for group in self.args.optimizer.groups:
                group.lr = group.lr and min(group.lr, SMALLEST_RATE)
        yield "micro-batches", (micro := _guarded("In fp32 and without dropout, a run", lambda: self._micro(unsteady)))
        if not hasattr(self, "layouts"):
            return
        unsteady = unsteady or (Verdict("skipped", "Micro-batches must agree first.") if micro.cause else None)
        yield "ranks", unsteady or self._on_ranks(self._ranks)
        yield "export", _guarded("Loading the export", lambda: self._export(open_export))

    def _repeat(self, unbroken: Trace) -> Verdict:
        """The first half of the run, which the next check resumes."""
        args = copy.deepcopy(self.args)
        args.train.stop_after_steps = max(1, max(unbroken.steps) // 2)
        self.stopped = self._as_written(args, elsewhere=True)
        return verdicts.judge_repeat(unbroken, self.stopped)

    def _resume(self, unbroken: Trace) -> Verdict:
        if max(unbroken.steps) < 2:
            return Verdict("skipped", "A callback ends the run after one step.")
        resumed = self._as_written(self.args, resume=True)
        verdict = verdicts.judge_resume(unbroken, self.stopped, resumed, self.stopped)
        if verdict.outcome == "ok":
            return verdict
        repeated = self._as_written(self.args, elsewhere=True)  # for what is left to chance only in the second half
        repeat = verdicts.judge_repeat(unbroken, repeated)
        return repeat if repeat.cause else verdicts.judge_resume(unbroken, self.stopped, resumed, repeated)

    def _exact(self, unbroken: Trace) -> Verdict:
        """As written, but with enough micro-batches to give each rank one."""
        too_few = unbroken.steps[min(unbroken.steps)].num_micro_batches < self.ranks
        args = with_micro_batch_size(self.args, 1) if too_few else self.args
        fewest, layout = exact_layouts(self.given, self.ranks)

        def train(layout: ParallelConfig, ranks: int) -> Trace:
            shutil.rmtree(args.output_dir, ignore_errors=True)
            work = functools.partial(train_as_written, with_layout(args, layout), force_determinism=False)
            return run_apart(work, ranks, self.environment | self.on_few_gpus)

        few = model_parallel_ranks(fewest)
        how = f"On {describe_ranks(layout, self.ranks)} instead of {describe_ranks(fewest, few)}"
        how += ", both with train.micro_batch_size=1" * too_few
        base, other = train(fewest, few), train(layout, self.ranks)
        verdict = verdicts.judge_exact(base, other, base, how)
        if verdict.outcome != "ok":
            verdict = verdicts.judge_exact(base, other, train(fewest, few), how)
        return self._noting_layout(verdict, layout)

    def _micro(self, unsteady: Verdict | None) -> Verdict:
        plain, self.exported = self._plainly(self.args, export=self.folder / "export")
        self.layouts = Layouts(self.args, plain, lambda args, ranks, draws: self._plainly(args, ranks, draws)[0])
        return unsteady or self.layouts.compare_micro_batches()

    def _ranks(self) -> Verdict:
        layout = layout_for(self.given, self.ranks)
        return self._noting_layout(self.layouts.compare_ranks(layout, self.ranks), layout)

    def _noting_layout(self, verdict: Verdict, layout: ParallelConfig) -> Verdict:
        if layout == replace(self.given.parallel, shard=None):
            return verdict
        return replace(verdict, summary=f"{verdict.summary} The recipe's own layout needs another --world-size.")

    def _on_ranks(self, check: Callable[[], Verdict]) -> Verdict:
        """As `_guarded`, and a hang is told from a crash."""

        def unless_hung() -> Verdict:
            try:
                return check()
            except Crash:
                if not (report := Path(self.args.output_dir, "hang_report.txt")).exists():
                    raise
            places = [line for line in report.read_text(encoding="utf-8").splitlines() if line.startswith("Rank ")]
            cause = "A collective runs on only some ranks, as it would in a `rank_zero_only` hook."
            return Verdict("FAILED", f"On {self.ranks} ranks, the run hangs.", "\n".join([cause, *places]))

        return _guarded(f"On {self.ranks} ranks, the run", unless_hung)

    def _export(self, open_export: Callable[[Path, Recipe], BaseTrainer]) -> Verdict:
        if not isinstance(self.exported, Score):
            return Verdict("FAILED", "The export cannot be written.", str(self.exported))
        work = functools.partial(score_export, open_export, self.args, self.folder / "export", self.exported)
        return verdicts.judge_export(self.exported, run_apart(work, 1, self.environment | self.on_few_gpus))

    def _as_written(self, args: Recipe, elsewhere: bool = False, resume: bool = False) -> Trace:
        if not resume:
            shutil.rmtree(args.output_dir, ignore_errors=True)
        launch = run_elsewhere if elsewhere else run_apart
        return launch(functools.partial(train_as_written, args, self.force_determinism), environment=self.environment)

    def _plainly(
        self, args: Recipe, ranks: int = 1, draws: Change | None = None, export: Path | None = None
    ) -> tuple[Trace, Score | str | None]:
        shutil.rmtree(args.output_dir, ignore_errors=True)
        return run_apart(lambda: train_plainly(args, draws, export), ranks, self.environment | self.on_few_gpus)


def _guarded(subject: str, check: Callable[[], Verdict]) -> Verdict:
    try:
        return check()
    except (UserError, Crash) as error:
        cause = str(error)
        if isinstance(error, Crash):
            cause = f"This error.\n{cause}"
        elif "no longer gives the examples" in cause:
            cause = f"The dataset is unseeded: it changes between processes. It uses {verdicts.UNSEEDED}"
        return Verdict("FAILED", f"{subject} fails.", cause)
