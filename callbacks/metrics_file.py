"""`metrics.jsonl`."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from callbacks.base import Metrics
from callbacks.results import ResultWriter

if TYPE_CHECKING:
    from trainer import TrainerState

NAME = "metrics.jsonl"


class MetricsFile(ResultWriter):
    """A line for each record, each step once: the lines of steps that are taken again are dropped first."""

    training = False

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        self.trainer.run_folder.rewind(NAME, state.settled_step)
        self.repair()

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        if self.training:  # loading a checkpoint only to look at it must not cost the later records
            self.trainer.run_folder.rewind(NAME, state.settled_step)

    def on_log(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        self.trainer.run_folder.append(NAME, metrics)

    def on_save(self, state: TrainerState, **kwargs: object) -> None:
        self.trainer.run_folder.sync(NAME)

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False

    def repair(self) -> bool:
        """A checkpoint holds the newest records, so a file that has been deleted or cut short gets them back."""
        folder, state = self.trainer.run_folder, self.trainer.state
        # Records from before `checkpoint.load_path` are another run's.
        starts = [each["step"] for each in folder.history() if each["event"] in ("start", "resume")]
        began = min(starts) if self.trainer.args.checkpoint.load_path and starts else -1
        last = self.trainer.world.run_on_rank0(lambda: max((each["step"] for each in folder.records()), default=-1))
        lost = [record for record in state.log_history if record["step"] > max(began, last)]
        if lost:
            folder.rewind(NAME, last)  # The cut may have torn a line.
            for record in lost:
                folder.append(NAME, record)
            steps = f"{lost[0]['step']} to {lost[-1]['step']}"
            logging.getLogger("surefoot").info(f"{NAME} lacked the steps {steps}, which the checkpoint has put back.")
        return bool(lost)
