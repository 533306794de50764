"""`steps.jsonl`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from callbacks.base import Callback

if TYPE_CHECKING:
    from trainer import BaseTrainer, TrainerState


class StepRecorder(Callback):
    """A line for every step, each step once. It runs before any callback that can end a step with an error."""

    training = False
    pending: int | None = None
    """The step whose gradients are computed, until it has its line."""
    optimizer_digest: str | None = None
    gradients_may_be_edited: bool | None = None
    unhook: Callable[[], None] | None = None

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        self.gradients_may_be_edited = None
        self.on_load(state)

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        if self.training:  # loading a checkpoint only to look at it must not cost the later lines
            self._forget_step()
            self.trainer.step_log.rewind(state.global_step)

    def on_pre_optimizer_step(self, state: TrainerState, **kwargs: object) -> None:
        trainer = self.trainer
        self._forget_step()
        self.pending = trainer.step.number
        if self.gradients_may_be_edited is None:  # The digest is a collective, and one rank may have a callback alone.
            here = trainer.hooks.users_override("on_pre_optimizer_step")
            self.gradients_may_be_edited = any(trainer.world.all_gather_object(here))
        if self.gradients_may_be_edited:
            self.unhook = digest_at_update(trainer, lambda digest: setattr(self, "optimizer_digest", digest))

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        self._write(skipped=self.trainer.step.skipped)

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False

    def on_exception(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False
        self._write(failed=True)
        self.trainer.step_log.sync()

    def _write(self, skipped: bool = False, failed: bool = False) -> None:
        step, digest = self.pending, self.optimizer_digest
        self._forget_step()
        if step is not None:
            self.trainer.step_log.record(step, self.trainer.train_module.last_result, digest, skipped, failed)

    def _forget_step(self) -> None:
        if self.unhook:
            self.unhook()
        self.pending = self.optimizer_digest = self.unhook = None


def digest_at_update(trainer: BaseTrainer, receive: Callable[[str], None]) -> Callable[[], None]:
    """Digest the gradients that the optimizer's next step gets. Returns a function that takes the hook off."""
    called = False

    def hook(*_: object) -> None:
        nonlocal called
        if not called:  # torch calls it again where a subclass's `step` calls its parent's.
            called = True
            receive(trainer.train_module.digest_gradients())

    return trainer.optimizer.register_step_pre_hook(hook).remove
