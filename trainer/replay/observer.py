"""The callback that notes what each replayed step computes."""

from collections.abc import Callable, Mapping

from callbacks import Callback
from callbacks.step_recorder import digest_at_update
from trainer.replay.run import LastStepTaken
from trainer.run.step_log import StepRecord
from trainer.state import TrainerState


class Observer(Callback):
    """It takes the place of `StepRecorder`, so that it sees the gradients at the same moments."""

    def __init__(self, records: Mapping[int, StepRecord], receive: Callable[[StepRecord], None]) -> None:
        super().__init__()
        self.records = records
        self.receive = receive
        self.unhook: Callable[[], None] | None = None

    def on_pre_optimizer_step(self, state: TrainerState, **kwargs: object) -> None:
        if self.records[self.trainer.step.number].optimizer_digest is None:
            self._note(None)
        else:
            self.unhook = digest_at_update(self.trainer, self._note)

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        if self.unhook:
            self.unhook()

    def _note(self, optimizer_digest: str | None) -> None:
        step, result = self.trainer.step.number, self.trainer.train_module.last_result
        self.receive(StepRecord(step, result.loss, result.grad_norm, result.digest, optimizer_digest))
        if step + 1 not in self.records:
            raise LastStepTaken
