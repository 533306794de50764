"""Where a run stands. Every hook gets it, and every checkpoint holds it."""

from collections import deque
from dataclasses import dataclass, field, fields
from typing import Literal

from trainer.aliases import StateDict

HISTORY_LENGTH = 1000


@dataclass
class TrainerState:
    """The same on every rank."""

    global_step: int = 0
    """Steps done, skipped ones included."""
    epoch: int = 0
    """Epochs done, which is the index of the current one."""
    max_steps: int = 0
    tokens_seen: int = 0
    log_history: deque[dict[str, float]] = field(default_factory=lambda: deque(maxlen=HISTORY_LENGTH))
    """The newest records."""
    epoch_phase: Literal["before", "during", "after"] = "before"
    """Before `on_epoch_begin`, among the epoch's steps, or after its last step."""
    finished_early: bool = False
    tracker_ids: dict[str, str] = field(default_factory=dict)
    """The run's id in each experiment tracker."""
    evaluation_deferred: bool = False
    """The loop begins with this step's evaluation and record: SIGTERM came before they were done, or it is step 0."""

    @property
    def is_unrecorded(self) -> bool:
        """Whether the run has neither taken a step nor made the record of step 0."""
        return not self.global_step and not self.log_history

    @property
    def settled_step(self) -> int:
        """The last step whose evaluation and record are done. -1 while not even step 0 has a record."""
        return -1 if self.is_unrecorded else self.global_step - self.evaluation_deferred

    def count_step(self, tokens: int, ends_epoch: bool) -> None:
        self.global_step += 1
        self.tokens_seen += tokens
        self.epoch_phase = "after" if ends_epoch else "during"

    def state_dict(self) -> StateDict:
        return {**vars(self), "log_history": list(self.log_history)}

    def load_state_dict(self, saved: StateDict) -> None:
        """Take everything but `max_steps`, which follows the recipe."""
        saved = {"evaluation_deferred": False} | saved
        for name in {each.name for each in fields(self)} - {"max_steps", "log_history"}:
            setattr(self, name, saved[name])
        self.log_history = deque(saved["log_history"], maxlen=HISTORY_LENGTH)
