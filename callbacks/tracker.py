"""What the experiment trackers share: one tracker run for a run, each step once, and no harm from a failure."""

from __future__ import annotations

import dataclasses
import logging
import math
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from callbacks.base import NO_SAMPLES, Metrics, Samples
from callbacks.delivery import Delivery, Entry, Outcome, ThreadedDelivery
from callbacks.results import ResultWriter

if TYPE_CHECKING:
    from trainer import TrainerState

logger = logging.getLogger("surefoot")

IDS = "trackers.jsonl"


class Tracker(ResultWriter):
    """Rank 0 asks the tracker for its last step, and sends the later records: first any in `metrics.jsonl`."""

    section: ClassVar[str]
    run_id: str | None = None
    delivery: Delivery | None = None
    """On rank 0, while training."""
    training = False

    def open(self) -> int:
        """Go on with `self.run_id`, or else make a run and `remember` it. Returns the last step that it has, or -1."""
        raise NotImplementedError

    def send(self, records: list[Entry]) -> None:
        raise NotImplementedError

    def close(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        self.close("stopped")

    def remember(self, run_id: str) -> None:
        """In the run folder too, since the run may be killed before its first checkpoint."""
        self.run_id = run_id
        self.write_note(self.section, run_id)

    def write_note(self, name: str, value: str) -> None:
        self.trainer.run_folder.append(IDS, {"tracker": name, "id": value}, sync=True)

    def read_note(self, name: str) -> str | None:
        values = [line.get("id") for line in self.trainer.run_folder.read(IDS) if line.get("tracker") == name]
        return values[-1] if values else None

    def recipe(self) -> dict[str, object]:
        recipe = dataclasses.asdict(self.trainer.args)
        del recipe["mlflow"]["tracking_uri"]  # it may hold a password
        return recipe

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        inherited = state.tracker_ids.pop(self.section, None)
        if not getattr(getattr(self.trainer.args, self.section), "inherit_run", True):
            inherited = None
        self.run_id = self.read_note(self.section) or inherited
        if self.trainer.rank == 0:
            self.write_note(f"{self.section}.status", "behind")
            self.delivery = self._start()
            if (held := self.delivery.held or 0) > state.global_step:
                logger.info(f"{self.section} already has the steps up to {held}, and keeps its values for them.")
        self._share_id(state)

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        if self.training:  # the checkpoint may be older than the tracker run
            self._share_id(state)

    def on_log(self, state: TrainerState, *, metrics: Metrics, samples: Samples = NO_SAMPLES, **kwargs: object) -> None:
        if self.delivery:
            self.delivery.put(Entry(metrics, samples))
        self._share_id(state)

    def on_train_end(self, state: TrainerState, *, terminated: bool = False, **kwargs: object) -> None:
        finished = state.finished_early or state.global_step >= state.max_steps
        self._end("finished" if finished else "stopped", hurry=terminated)

    def on_exception(self, state: TrainerState, **kwargs: object) -> None:
        self._end("failed", hurry=True)

    def repair(self) -> bool:
        """Send what the tracker was not there for, when the run ended."""
        if not self.trainer.world.run_on_rank0(self._is_behind):
            return False
        logger.info(f"Sending {self.section} the records that it lacks.")
        self.on_train_begin(self.trainer.state)
        self.on_train_end(self.trainer.state)
        return True

    def _is_behind(self) -> bool:
        return self.read_note(f"{self.section}.status") == "behind"

    def _start(self) -> Delivery:
        delivery = Delivery(self.section, self, self._read_log)
        delivery.start()
        return delivery

    def _wait_for_end(self, delivery: Delivery, hurry: bool) -> None:
        """Nothing to wait for, unless a thread sends."""

    def _end(self, outcome: Outcome, hurry: bool) -> None:
        delivery, self.delivery, self.training = self.delivery, None, False
        if delivery is None:
            return
        delivery.end(outcome)
        self._wait_for_end(delivery, hurry)
        if delivery.closed:
            self.write_note(f"{self.section}.status", "complete")
        else:
            cause = delivery.failure or "it did not answer in time"
            logger.warning(
                f"{self.section} may lack records: {cause}. They are all in the run folder. "
                "Start the run again when it works, and it gets the rest."
            )

    def _share_id(self, state: TrainerState) -> None:
        if run_id := self.trainer.world.all_gather_object(self.run_id)[0]:
            state.tracker_ids[self.section] = run_id

    def _read_log(self, after: int) -> Iterator[Entry]:
        """The run may be adding to both files. The samples up to `last` are written, and later records are queued."""
        folder = self.trainer.run_folder
        last = max((line["step"] for line in folder.records()), default=-1)
        later_samples = folder.samples.read(after, last)
        step, samples = after, NO_SAMPLES
        for line in (each for each in folder.records() if after < each["step"] <= last):
            while step < line["step"]:
                step, samples = next(later_samples, (last + 1, NO_SAMPLES))
            values = {name: math.nan if value is None else value for name, value in line.items()}
            numbers = {name: value for name, value in values.items() if isinstance(value, (int, float))}
            yield Entry(numbers, samples if step == line["step"] else NO_SAMPLES)


class RemoteTracker(Tracker):
    """A tracker with a server. `open`, `send` and `close` run in a thread, and the run waits only at its ends.

    They must not draw from the global random generators, which belong to the run.
    """

    start_seconds = 10.0
    end_seconds = 40.0
    hurried_seconds = 10.0
    """After SIGTERM or an error."""

    def prepare(self) -> None:
        """Before the thread starts. Imports belong here, since a worker forked during one would inherit its lock."""

    def _is_behind(self) -> bool:
        was_never_on = not self.read_note(self.section) and self.section not in self.trainer.state.tracker_ids
        return was_never_on or super()._is_behind()

    def _start(self) -> Delivery:
        with _global_generators_kept(), suppress(Exception):  # `open` meets the same error, and reports it
            self.prepare()
        delivery = ThreadedDelivery(self.section, self, self._read_log)
        delivery.start()
        if not self._wait(delivery.tried, self.start_seconds):
            logger.info(f"{self.section} is not ready after {self.start_seconds:g} s. Training starts without it.")
        return delivery

    def _wait_for_end(self, delivery: Delivery, hurry: bool) -> None:
        assert isinstance(delivery, ThreadedDelivery)
        delivery.given_up = not self._wait(delivery.ended, self.hurried_seconds if hurry else self.end_seconds)

    def _wait(self, event: threading.Event, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not event.wait(0.1) and time.monotonic() < deadline:
            self.trainer.watchdog.mark()
        return event.is_set()


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
