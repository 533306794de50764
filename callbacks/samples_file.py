"""`samples.jsonl`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from callbacks.base import NO_SAMPLES, Callback, Samples

if TYPE_CHECKING:
    from trainer import TrainerState


class SamplesFile(Callback):
    """A line for each sample, each step once: the lines of steps that are taken again are dropped first."""

    training = False

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.training = True
        self.on_load(state)

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        if self.training:  # loading a checkpoint only to look at it must not cost the later samples
            self.trainer.run_folder.samples.rewind(state.settled_step)

    def on_log(self, state: TrainerState, *, samples: Samples = NO_SAMPLES, **kwargs: object) -> None:
        self.trainer.run_folder.samples.append(state.global_step, samples)

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        self.training = False

    on_exception = on_train_end
