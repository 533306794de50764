"""`ema`: an exponential moving average of the trained weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.config.schema import EmaConfig
from trainer.parallel.dtensor import to_local

AT_A_TIME = 2**24
"""Elements whose differences from their averages are held at once."""


class WeightAverage:
    """In fp32. A weight's average starts from its value before its first update. Buffers are not averaged.

    The module's parameters must be the shards of the masters when a method is called.
    """

    def __init__(self, module: nn.Module, config: EmaConfig) -> None:
        self.module = module
        self.config = config
        self.values: dict[str, Tensor] = {}
        """By the weights' names."""

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around an update of the weights."""
        for name, parameter in self.module.named_parameters() if self.config.enabled else ():
            if parameter.requires_grad and name not in self.values:
                self.values[name] = parameter.detach().clone()
        yield
        weights: list[Tensor] = []
        averages: list[Tensor] = []
        elements = 0
        for weight, average in self._pairs():
            weights.append(weight)
            averages.append(average)
            if (elements := elements + weight.numel()) >= AT_A_TIME:
                self._move(averages, weights)
                weights, averages, elements = [], [], 0
        if weights:
            self._move(averages, weights)

    def swap(self) -> None:
        """The weights and their averages change places."""
        for weight, average in self._pairs():
            kept = weight.clone()
            weight.copy_(average)
            average.copy_(kept)

    def _move(self, averages: list[Tensor], weights: list[Tensor]) -> None:
        # Not `lerp_`, which rounds a tensor's tail in another way, and so would depend on where shards end.
        differences = torch._foreach_sub(weights, averages)
        torch._foreach_mul_(differences, 1 - self.config.decay)
        torch._foreach_add_(averages, differences)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        weights = dict(self.module.named_parameters()) if self.values else {}
        return ((to_local(weights[name].detach()), to_local(average)) for name, average in self.values.items())
