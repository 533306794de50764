"""Keep the best export, and finish when no better one comes."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING

from callbacks.base import NO_CHANGES, Changes, Metrics, StateDict
from callbacks.results import ResultWriter

if TYPE_CHECKING:
    from trainer import TrainerState

logger = logging.getLogger("surefoot")

Label = StateDict
"""What `best/best.json` says: the metric, its direction, its value and the step."""


class BestModel(ResultWriter):
    """`best/` follows `eval.best_metric`. A resume or a rollback takes it back to where the checkpoint had it."""

    def on_init_end(self, state: TrainerState, **kwargs: object) -> None:
        config = self.trainer.args.eval
        self.metric = "eval/" + str(config.best_metric).removeprefix("eval/")
        falls = any(word in self.metric.rpartition("/")[2].lower() for word in ("loss", "perplexity", "divergence"))
        self.greater = not falls if config.greater_is_better is None else config.greater_is_better
        self.best: Label | None = None
        self.waited, self.training = 0, False
        self.awaits_record = self.is_catching_up = False
        self.folder = self.trainer.run_results.best
        self.held_out = {
            name: getattr(each, "fingerprint", None) for name, each in self.trainer.eval_dataloaders.items()
        }
        self.stored_held_out: dict[str, str | None] | None = self.held_out
        """What the checkpoint's best was scored on. Release 1 did not say."""
        self.scoring = self._describe_scoring()
        self.changed: str | None = None
        """What makes the checkpoint's best value unfit to compare with."""
        self.source: Path | None = None
        """The run that the checkpoint is from, which `checkpoint.load_path` makes another one."""
        self._check_metric_early()

    def on_load(
        self, state: TrainerState, *, checkpoint_dir: Path, changes: Changes = NO_CHANGES, **kwargs: object
    ) -> None:
        self.source = checkpoint_dir.absolute().parent.parent
        if self._has_other_data(changes):
            self.changed, state.finished_early = "The data of data.eval", False
        if self.changed:
            self.best, self.waited = None, 0
        if self.best and self.best["step"] > state.global_step:  # the checkpoint is from before `best_metric` was set
            self.best, self.waited = None, 0
        if self.training:  # loading a checkpoint only to look at it must not cost the best model
            self._go_back()

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        self._go_back()

    def on_evaluate(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        self.is_catching_up = state.evaluation_deferred
        self.awaits_record = self.metric not in metrics  # A later callback may give it.
        if not self.awaits_record:
            self._judge(state, metrics)

    def on_log(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        if self.awaits_record:
            self.awaits_record = False
            self._judge(state, metrics)

    def _judge(self, state: TrainerState, metrics: Metrics) -> None:
        trainer = self.trainer
        # An export is a collective, so one rank's value decides.
        value = trainer.world.all_gather_object(self._pick(metrics))[0]
        if not self._is_better(value):
            self.waited += 1
            if self.waited >= (trainer.args.eval.patience or math.inf):
                trainer.request_stop(f"{self.metric} has not improved in {self.waited} evaluations", finished=True)
                if state.log_history and state.log_history[-1]["step"] == state.global_step:
                    trainer.requests.agree()  # The loop has agreed already, and would take one more step.
                    state.finished_early = True
            return
        self.best = {"metric": self.metric, "greater_is_better": self.greater, "value": value}
        self.best["step"], self.waited = state.global_step, 0
        logger.info(f"{self.metric} {value:.4f} is the best so far.")
        trainer.world.run_on_rank0(self.folder.keep_current)
        self._export(self.best)
        # A save that is under way, or one from before this evaluation, may refer to the last best.
        if not trainer.checkpoint_manager.saving and not self.is_catching_up:
            self.on_save(state)

    def on_save(self, state: TrainerState, **kwargs: object) -> None:
        checkpoints = self.trainer.checkpoint_manager.steps()
        self.trainer.world.run_on_rank0(lambda: self.folder.prune(checkpoints))

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False
        self.on_save(state)  # A kill may have come between the last save and this hook.

    def on_exception(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False

    def repair(self) -> bool:
        trainer, best = self.trainer, self.best
        if self.changed:
            logger.warning(f"{self.changed} has changed, but the run has ended, so best/ stays as it was chosen.")
        if best is None:
            return False
        if (
            not (problem := self._why_stale(self.folder.path, best))
            and trainer.world.run_on_rank0(self.folder.label) == best
        ):
            return False
        problem = f"{self.folder.path} {problem or 'has lost its label'}"
        if (self._fetch() and not self._why_stale(self.folder.path, best)) or self._export_again(best):
            logger.info(f"{problem}, so it has been written again.")
            return True
        logger.warning(f"{problem}, and there is no checkpoint of step {best['step']} to write it from.")
        return False

    def state_dict(self) -> StateDict:
        criterion = {"watching": [self.metric, self.greater], "held_out": self.held_out, "scoring": self.scoring}
        return {**criterion, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: StateDict) -> None:
        self.best, self.waited, self.stored_held_out = state["best"], state["waited"], state.get("held_out")
        self.changed = None if state["watching"] == [self.metric, self.greater] else "What counts as best"
        if not self.changed and state.get("scoring") != self.scoring:
            self.changed = "How answers are written or scored"

    def _describe_scoring(self) -> StateDict | None:
        """What the recipe says of a metric of answers. Where the function's file lies plays no part."""
        args = self.trainer.args
        names = [name for name in args.eval.metrics if self.metric.endswith(f"/{name}")]
        if not names and not self.trainer.has_rollout:
            return None
        entry = args.eval.metrics[max(names, key=len)] if names else None
        options = dict(entry) if isinstance(entry, dict) else {"_target_": entry}
        options["_target_"] = str(options.get("_target_")).rpartition(":")[2]
        return {"metric": options, "lengths": [args.generation.min_new_tokens, args.generation.max_new_tokens]}

    def _has_other_data(self, changes: Changes) -> bool:
        if self.stored_held_out is None:
            return any(key.startswith("data.eval") for key in changes)
        return self.stored_held_out != self.held_out

    def _is_better(self, value: float) -> bool:
        if self.best is None or not math.isfinite(value):
            return math.isfinite(value)
        return value > self.best["value"] if self.greater else value < self.best["value"]

    def _go_back(self) -> None:
        if self.changed:
            logger.info(f"{self.changed} has changed, so best/ and eval.patience start afresh with {self.metric}.")
            self.changed = None
        if not self._fetch() and self.best and not self._export_again(self.best):
            logger.warning(f"The best export, of step {self.best['step']}, is gone. best/ starts afresh.")
            self.best, self.waited = None, 0
            self._fetch()  # sets aside what is left of it, which may be the last copy of its weights

    def _fetch(self) -> bool:
        return self.trainer.world.run_on_rank0(lambda: self.trainer.run_results.restore_best(self.best, self.source))

    def _export(self, label: Label) -> None:
        self.trainer.export(self.folder.path)
        self.trainer.world.run_on_rank0(lambda: self.folder.write_label(label))

    def _export_again(self, label: Label) -> bool:
        """From the checkpoint of the best step, or else from its export in `hf/`. False if there is neither."""
        trainer, export = self.trainer, self.trainer.run_results.export_path(label["step"])
        with trainer.checkpoint_manager.weights_of(label["step"]) as found:
            if found:
                self._export(label)
                return True
        if self._why_stale(export, label):
            return False
        trainer.world.run_on_rank0(lambda: self.folder.copy_from(export))
        trainer.world.run_on_rank0(lambda: self.folder.write_label(label))
        return True

    def _why_stale(self, export: Path, label: Label) -> str | None:
        trainer = self.trainer
        return trainer.world.run_on_rank0(lambda: trainer.run_results.why_stale(export, label["step"], exact=False))

    def _pick(self, metrics: Metrics) -> float:
        """A callback's metric may lack the prefix, but a figure of training, such as `loss`, never stands in for it."""
        asked = str(self.trainer.args.eval.best_metric)
        name = self.metric if self.metric in metrics else asked
        if name not in metrics or (name != self.metric and name in self.trainer.record.of_training):
            names = ", ".join(name for name in metrics if name.startswith("eval/"))
            problem = f"is {asked}, which evaluation does not give. Choose from {names}."
            raise self.trainer.args.error("eval.best_metric", problem)
        return float(metrics[name])

    def _check_metric_early(self) -> None:
        """Only an evaluation tells what a task's metrics are called, and the first may be hours away."""
        trainer, loaders = self.trainer, self.trainer.eval_dataloaders
        if loaders and self.metric in ("eval/loss", *(f"eval/{name}/loss" for name in loaders)):
            return
        trainer.max_eval_steps, samples = 1, dict(trainer.record.pending_samples)
        try:
            metrics = trainer.evaluate()
        finally:
            trainer.max_eval_steps, trainer.record.pending_samples = None, samples  # A trial's are not for the record.
        may_add = any(trainer.hooks.users_override(hook) for hook in ("on_evaluate", "record_metrics"))
        if self.metric in metrics or not may_add:
            self._pick(metrics)
        else:
            own = ", ".join(metrics)
            logger.info(f"eval.best_metric is not among {own}, so a callback must give it at each evaluation.")
