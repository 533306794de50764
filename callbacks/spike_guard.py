"""Keep a bad batch from reaching the weights."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from callbacks.base import Callback, StateDict

if TYPE_CHECKING:
    from trainer import TrainerState


class SpikeGuard(Callback):
    """Skip, or roll back, a step whose loss or gradient norm is not finite or far above the recent good steps'."""

    def __init__(self) -> None:
        super().__init__()
        self.recent: dict[str, list[float]] = {"loss": [], "grad_norm": []}
        self.in_a_row = 0

    def on_pre_optimizer_step(self, state: TrainerState, *, loss: float, grad_norm: float, **kwargs: object) -> None:
        config = self.trainer.args.spike_guard
        # A policy's loss is noise around 0, so that any value may be many times the recent ones.
        reason = self._judge("loss", loss, math.inf if self.trainer.has_rollout else config.loss_factor)
        reason = reason or self._judge("grad_norm", grad_norm, config.grad_norm_factor)
        if not reason and not self.trainer.step.has_signal:
            return  # Beside the gradient of its KL term alone, every step that teaches something would be a spike.
        self.in_a_row = self.in_a_row + 1 if reason else 0
        if not reason:
            for name, value in (("loss", loss), ("grad_norm", grad_norm)):
                self.recent[name] = [*self.recent[name], value][-config.window :]
        elif self.in_a_row > config.max_in_a_row:
            problem = f"{self.in_a_row} steps in a row were spikes (spike_guard.max_in_a_row); in the last, {reason}"
            raise FloatingPointError(f"{problem}. Skipping does not help: lower the rate, or look at the data.")
        elif config.action == "rollback":
            self.trainer.request_rollback(reason)
        else:
            self.trainer.request_skip_step(reason)

    def _judge(self, name: str, value: float, factor: float) -> str:
        recent = self.recent[name]
        if not math.isfinite(value):
            return f"{name} is {value}"
        if len(recent) >= self.trainer.args.spike_guard.min_steps and value > factor * max(recent) > 0:
            return f"{name} {value:.4g} is over {factor:g} times the recent maximum of {max(recent):.4g}"
        return ""

    def state_dict(self) -> StateDict:
        return {"recent": dict(self.recent), "in_a_row": self.in_a_row}

    def load_state_dict(self, state: StateDict) -> None:
        self.recent, self.in_a_row = dict(state["recent"]), state["in_a_row"]
