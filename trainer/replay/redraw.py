"""The callback that gives a replay other random numbers, to measure how far chance alone moves a step."""

import random

from callbacks import Callback
from trainer.data import Example
from trainer.forward import Batch
from trainer.rng import derive_seed, hash_seed, seed_all, seed_host
from trainer.state import TrainerState


class Redraw(Callback):
    """It changes the numbers that another layout or device changes, and no others."""

    def __init__(self, draw: int, examples_too: bool) -> None:
        """The examples' own numbers differ on another device, and in an exact run dropout follows from them."""
        super().__init__()
        self.draw = draw
        self.examples_too = examples_too

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        collate = self.trainer.collate

        def reseeded(examples: list[Example]) -> Batch:
            seed_host("replay", self.draw, random.getrandbits(64))
            return collate(examples)

        self.trainer.collate = reseeded  # type: ignore[method-assign]

    def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
        step = self.trainer.step
        seed_all(derive_seed("replay", self.draw, step.number, self.trainer.layout.data_rank))
        for micro_batch in step.micro_batches if self.examples_too else ():
            micro_batch.seeds = tuple(hash_seed("replay", self.draw, seed) for seed in micro_batch.seeds)
