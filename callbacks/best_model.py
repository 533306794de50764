"""Keep the best export, and finish when no better one comes."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from callbacks.base import Callback, Metrics
from callbacks.best_folder import LABEL, BestFolder

if TYPE_CHECKING:
    from trainer import TrainerState

logger = logging.getLogger("surefoot")


class BestModel(Callback):
    """`best/` follows `eval.best_metric`. A resume or a rollback takes it back to where the checkpoint had it."""

    def on_init_end(self, state: TrainerState, **kwargs: Any) -> None:
        config = self.trainer.args.eval
        self.metric = "eval/" + str(config.best_metric).removeprefix("eval/")
        falls = any(word in self.metric.rpartition("/")[2].lower() for word in ("loss", "perplexity", "divergence"))
        self.greater = not falls if config.greater_is_better is None else config.greater_is_better
        self.best: dict[str, Any] | None = None
        """What `best/best.json` says: the metric, its direction, its value and the step."""
        self.waited, self.training = 0, False
        self.folder = BestFolder(self.trainer.run.folder.path)
        self.source: BestFolder | None = None
        """Of the run that the checkpoint is from, which `checkpoint.load_path` makes another one."""
        self._check_metric_early()

    def on_load(self, state: TrainerState, *, checkpoint_dir: Path, **kwargs: Any) -> None:
        self.source = BestFolder(checkpoint_dir.absolute().parent.parent)
        if self.best and self.best["step"] > state.global_step:  # the checkpoint is from before `best_metric` was set
            self.best, self.waited = None, 0
        if self.training:  # loading a checkpoint only to look at it must not cost the best model
            self._go_back(state.global_step)

    def on_train_begin(self, state: TrainerState, **kwargs: Any) -> None:
        self.training = True
        self._go_back(state.global_step)

    def on_evaluate(self, state: TrainerState, *, metrics: Metrics, **kwargs: Any) -> None:
        trainer = self.trainer
        value = trainer.world.gather(self._pick(metrics))[0]  # an export is a collective, so one rank's value decides
        if not self._is_better(value):
            self.waited += 1
            if self.waited >= (trainer.args.eval.patience or math.inf):
                trainer.request_stop(f"{self.metric} has not improved in {self.waited} evaluations", finished=True)
            return
        self.best = {"metric": self.metric, "greater_is_better": self.greater, "value": value}
        self.best["step"], self.waited = state.global_step, 0
        logger.info(f"{self.metric} {value:.4f} is the best so far.")
        trainer.world.first(self.folder.keep_current)
        trainer.export(self.folder.path)
        trainer.run.folder.append(f"best/{LABEL}", self.best, sync=True)
        if trainer.run.checkpoints.pending is None:  # else the save under way may refer to the last best
            self.on_save(state)

    def on_save(self, state: TrainerState, **kwargs: Any) -> None:
        checkpoints = self.trainer.run.checkpoints.steps()
        self.trainer.world.first(lambda: self.folder.prune(checkpoints))

    def on_train_end(self, state: TrainerState, **kwargs: Any) -> None:
        self.training = False

    on_exception = on_train_end

    def state_dict(self) -> dict[str, Any]:
        return {"watching": [self.metric, self.greater], "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        same = state["watching"] == [self.metric, self.greater]
        self.best, self.waited = (state["best"], state["waited"]) if same else (None, 0)
        if not same:
            logger.info(f"What counts as best has changed, so best/ starts afresh with {self.metric}.")

    def _is_better(self, value: float) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value > self.best["value"] if self.greater else value < self.best["value"]

    def _go_back(self, step: int) -> None:
        if not self.trainer.world.first(lambda: self.folder.go_back(self.best, step, self.source)) and self.best:
            logger.warning(f"The best export, of step {self.best['step']}, is gone. best/ starts afresh.")
            self.best, self.waited = None, 0

    def _pick(self, metrics: Metrics) -> float:
        if self.metric not in metrics:
            problem = f"is {self.trainer.args.eval.best_metric}, which evaluation does not give. Choose from"
            raise self.trainer.args.error("eval.best_metric", f"{problem} {', '.join(metrics)}.")
        return float(metrics[self.metric])

    def _check_metric_early(self) -> None:
        """Only an evaluation tells what a task's metrics are called, and the first may be hours away."""
        trainer, loaders = self.trainer, self.trainer.eval_dataloaders
        if loaders and self.metric in ("eval/loss", *(f"eval/{name}/loss" for name in loaders)):
            return
        trainer.most_eval_steps = 1
        try:
            self._pick(trainer.evaluate())
        finally:
            trainer.most_eval_steps = None
