"""When to evaluate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from callbacks.base import Callback, Metrics

if TYPE_CHECKING:
    from trainer import TrainerState


class Evaluator(Callback):
    """Every `eval.eval_steps` and at the last step; if asked, also at the start and at each epoch's end."""

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        if self.trainer.args.eval.at_start and self.trainer.eval_dataloaders and state.is_unrecorded:
            state.evaluation_deferred = True  # The loop begins with an evaluation that is owed.

    on_load = on_train_begin  # A rollback may go back to a checkpoint that the user made of step 0.

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        config = self.trainer.args.eval
        by_steps = config.eval_steps and state.global_step % config.eval_steps == 0
        by_epoch = config.each_epoch and self.trainer.step.ends_epoch
        if by_steps or by_epoch or state.global_step == state.max_steps:
            self.trainer.request_evaluate()

    def on_evaluate(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        if not state.global_step:  # By these keys a run knows its own lines of `metrics.jsonl`.
            self.trainer.log({"lr": self.trainer.optimizer.param_groups[0]["lr"], self.trainer.speed_unit: 0})
