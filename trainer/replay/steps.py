"""Take the recorded steps again, each with the settings that the run had then."""

import copy
import gc
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import torch
from threadpoolctl import threadpool_limits

from callbacks.progress import ProgressBar
from callbacks.step_recorder import StepRecorder
from trainer.base import BaseTrainer
from trainer.config import Recipe
from trainer.errors import UserError
from trainer.forward.cpu.openblas import prefers_openblas
from trainer.parallel.distributed import DistContext
from trainer.replay.history import History
from trainer.replay.observer import Observer
from trainer.replay.recipes import check_same_run, recipe_at, without_traces
from trainer.replay.redraw import Redraw
from trainer.replay.run import ReplayRun
from trainer.replay.scratch import Scratch
from trainer.run.conditions import Arithmetic
from trainer.run.step_log import StepRecord
from trainer.tasks import build_trainer

Receive = Callable[[StepRecord, Arithmetic], None]


class Stretch(NamedTuple):
    """Steps that were taken with the same settings."""

    recipe: Recipe
    threads: int
    openblas: bool
    deterministic: bool


def take_steps(
    given: Recipe,
    history: History,
    scratch: Scratch,
    world: DistContext,
    receive: Receive,
    redraw: Redraw | None = None,
) -> BaseTrainer:
    """Returns the trainer as it is before the last step's update. All ranks call this together."""
    trainer = None
    for stretch, last_step in _find_stretches(given, history, world):
        if trainer is not None:
            trainer = None
            gc.collect()  # Two models may not fit.
        _use_threads(stretch.threads, stretch.openblas)
        torch.use_deterministic_algorithms(stretch.deterministic)
        with _only_warnings():
            trainer = build_trainer(without_traces(stretch.recipe, history, scratch))
            _check_inputs(trainer, history)
            _follow_record(trainer, history, last_step, receive)
            if redraw:
                trainer.callbacks.insert(0, copy.copy(redraw))  # A copy, since it will hold on to the trainer.
            _keep_exports_in(scratch, trainer)
            trainer.train()
    assert trainer is not None
    return trainer


def _find_stretches(given: Recipe, history: History, world: DistContext) -> list[tuple[Stretch, int]]:
    """Each with its last step."""
    found: list[tuple[Stretch, int]] = []
    for start, steps in itertools.groupby(history.records, history.starts.__getitem__):
        then = Arithmetic.from_event(start)
        threads = torch.get_num_threads()
        if then.device_type == world.device.type == "cpu" and then.threads <= (os.cpu_count() or 1):
            threads = then.threads
        stretch = Stretch(recipe_at(given, start, world.size), threads, then.openblas, then.deterministic)
        if found and found[-1][0] == stretch:
            found.pop()
        found.append((stretch, max(steps)))
    return found


def _use_threads(count: int, openblas: bool) -> None:
    if count != torch.get_num_threads():
        threadpool_limits(count)
        torch.set_num_threads(count)
    if openblas != prefers_openblas():  # It goes by this variable, which torchrun sets and a shell may not.
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update({"OMP_NUM_THREADS": "1"} if openblas else {})
        prefers_openblas.cache_clear()


def _follow_record(trainer: BaseTrainer, history: History, last_step: int, receive: Receive) -> None:
    trainer.run = ReplayRun(trainer.run, history.records, last_step)
    observer = Observer(history.records, lambda step: receive(step, cast(ReplayRun, trainer.run).arithmetic))
    kept = [each for each in trainer.callbacks if not isinstance(each, ProgressBar)]
    trainer.callbacks[:] = [observer if isinstance(each, StepRecorder) else each for each in kept]
    if not any(each is observer for each in trainer.callbacks):
        trainer.callbacks.insert(0, observer)


def _keep_exports_in(scratch: Scratch, trainer: BaseTrainer) -> None:
    """A user's callback may export to a place of its own, where the run's export is."""
    export = trainer.export

    def to_scratch(path: str | Path) -> Path:
        is_inside = Path(path).absolute().is_relative_to(scratch.path)
        return export(path if is_inside else scratch.path / "exports" / Path(path).absolute().name)

    trainer.export = to_scratch  # type: ignore[method-assign]


def _check_inputs(trainer: BaseTrainer, history: History) -> None:
    """Before the first step, since with other data or weights every step would differ."""
    args, steps = trainer.args, list(history.records)
    if history.checkpoint is None:
        trainer.world.run_on_rank0(lambda: check_same_run(args, history))
    other = [step for step in steps if history.starts[step]["data_fingerprint"] != trainer.data_fingerprint]
    if other:
        problem = f"no longer gives the examples that step {other[0]} was trained on"
        advice = "Put back the data and its settings as they were then."
        if len({start["data_fingerprint"] for start in history.starts.values()}) > 1:
            advice = f"The data changed between steps {steps[0]} and {steps[-1]}, and no checkpoint is left there."
        raise args.error("data.train", f"{problem}. {advice}")
    if history.checkpoint is None:  # Loading one checks these.
        if (readers := history.starts[1].get("readers")) and readers != trainer.train_dataloader.readers:
            raise UserError(
                "The steps of an iterable dataset depend on the ranks and workers that read it. Replay as the run "
                f"was trained: on {history.starts[1]['ranks']} rank(s), with data.num_workers={readers['workers']}."
            )
        then, now = history.starts[1]["inputs"], trainer.run.digest_inputs()
        for name in ("base model", "frozen models"):
            if then[name] != now[name]:
                raise UserError(
                    f"Step {steps[-1]} is reached from the initial weights, but the run began with other weights or "
                    f"another config for its {name}. Put them back, or name the hub's commit with model.revision."
                )


@contextmanager
def _only_warnings() -> Iterator[None]:
    """The trainer would tell of a run in the temporary folder."""
    logger = logging.getLogger("surefoot")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
