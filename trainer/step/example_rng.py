"""A random generator for each example, so that a family's masks and noise do not depend on the layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch

from trainer.rng import hash_seed

Purpose = Literal["transform", "collate", "representations", "loss"]
"""Each has numbers of its own, or an example's noise would be correlated with its mask."""


class ExampleRng:
    def __init__(self) -> None:
        self._seeds: Sequence[int] | None = None
        self._purpose: Purpose = "loss"
        self._generators: dict[torch.device, list[torch.Generator]] = {}

    @contextmanager
    def drawing_for(self, seeds: Sequence[int], purpose: Purpose) -> Iterator[None]:
        """Inside, `generators` are those of the examples that have these seeds."""
        before = self._seeds, self._purpose, self._generators
        self._seeds, self._purpose, self._generators = seeds, purpose, {}
        try:
            yield
        finally:
            self._seeds, self._purpose, self._generators = before

    def generators(self, device: torch.device) -> list[torch.Generator]:
        """A second call gives the same objects, which go on with new numbers."""
        if self._seeds is None:
            raise RuntimeError(
                "example_generators() is for `collate` and `compute_loss` while the trainer calls them. To call one "
                'yourself, do so inside `with trainer.example_rng.drawing_for(seeds, "loss"):`, with a seed for each '
                "example."
            )
        if device not in self._generators:
            seeds = [hash_seed(self._purpose, seed) for seed in self._seeds]
            self._generators[device] = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        return list(self._generators[device])
