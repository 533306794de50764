"""Steps whose update must not be made: skips, rollbacks, and values that are not finite."""

import logging
import math
from pathlib import Path
from typing import Literal

from trainer.run.requests import Requests
from trainer.run.saves import Saves
from trainer.step.micro_batches import Step
from trainer.step.train_module import StepResult

logger = logging.getLogger("surefoot")


class BadSteps:
    """All ranks call each method together."""

    def __init__(self, requests: Requests, saves: Saves) -> None:
        self.requests = requests
        self.saves = saves
        self.checkpoints = saves.checkpoints
        self.folder = saves.folder
        self.known: dict[int, str] = {}
        """Steps that asked for a rollback, and why. They are skipped when the run comes to them again."""

    def judge(self, step: Step, result: StepResult) -> Literal["update", "skip", "rollback"]:
        """What becomes of a step's gradients. Raises if they are not finite and nobody has asked to drop them."""
        requests, number = self.requests, step.number
        reason = requests.take("skip") or self.known.get(number)
        if self.wants_rollback():
            if requests.agreed["rollback"][0] < number or self.checkpoints.find_latest(before=number):
                return "rollback"
            reason = f"{requests.take('rollback')[1]}; there is no checkpoint to go back to"
        if reason:
            logger.warning(f"Step {number} is skipped: {reason}. events.jsonl lists its rows.")
            self.folder.event("skip", number, reason=reason, rows=step.gather_origins())
            step.skipped = True
            return "skip"
        if self.folder.args.debug.check_nan_inf and not (
            math.isfinite(result.loss) and math.isfinite(result.grad_norm)
        ):
            reason = f"the loss is {result.loss} and the gradient norm {result.grad_norm}"
            rows = step.gather_origins()
            self.folder.event("non_finite", number, reason=reason, rows=rows)
            listed = ", ".join(rows[:16]) + (", and more in events.jsonl" if len(rows) > 16 else "")
            advice = "The weights are unchanged. With spike_guard.enabled, such steps are skipped."
            raise FloatingPointError(f"In step {number}, {reason}. Its rows: {listed}. {advice}")
        return "update"

    def wants_rollback(self) -> bool:
        """A step gets one rollback. When it asks again, on the way back, it is already being skipped."""
        requests = self.requests
        if "rollback" in requests.agreed and requests.agreed["rollback"][0] in self.known:
            requests.take("rollback")
        return "rollback" in requests.agreed

    def begin_rollback(self, step: Step | None) -> Path:
        """Record the agreed rollback, and return the checkpoint to load for it. `step` is the last one taken."""
        number, reason = self.requests.take("rollback")
        self.saves.finish(block=True)
        if (path := self.checkpoints.find_latest(before=number)) is None:
            raise RuntimeError(f"Step {number} asked for a rollback ({reason}), but no checkpoint is older than it.")
        logger.warning(f"Step {number} asked for a rollback: {reason}. Going back to {path}.")
        rows = step.gather_origins() if step and step.number == number else []
        # First, or after a kill the run would resume from beyond the step that the event says is skipped.
        self.checkpoints.quarantine_after(number - 1)
        self.folder.event("rollback", number, reason=reason, checkpoint=path.name, rows=rows)
        self.known[number] = reason
        return path
