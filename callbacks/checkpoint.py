"""When to save, and what to resume from."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

from callbacks.base import Callback

if TYPE_CHECKING:
    from trainer import TrainerState


class Checkpointer(Callback):
    """Resume from the newest sound checkpoint; save by steps, minutes or epochs, and at the last step."""

    def on_init_end(self, state: TrainerState, **kwargs: object) -> None:
        self.trainer.resume_from = self.trainer.checkpoint_manager.find_latest()

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.saved_at = time.monotonic()

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        config = self.trainer.args.checkpoint
        by_steps = config.save_steps and state.global_step % config.save_steps == 0
        # One clock decides, or each rank would ask at a step of its own.
        by_time = self.trainer.rank == 0 and 0 < config.save_minutes * 60 <= time.monotonic() - self.saved_at
        by_epoch = config.each_epoch and self.trainer.step.ends_epoch
        if by_steps or by_time or by_epoch or state.global_step == state.max_steps:
            self.trainer.request_save()
            self.saved_at = time.monotonic()

    def on_save(self, state: TrainerState, *, checkpoint_dir: Path, **kwargs: object) -> None:
        self.saved_at = time.monotonic()
        self._drop_old()

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self._drop_old()  # A kill may have come between the last save and its `on_save`.

    def _drop_old(self) -> None:
        if keep := self.trainer.args.checkpoint.keep_last:
            self.trainer.checkpoint_manager.keep_last(keep)
