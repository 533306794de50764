"""Weights that are unfrozen, or frozen, after the model was built."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.model.fresh import replace
from trainer.model.precision import Precision
from trainer.model.weights import InitialWeights


class Unfreezing:
    """Follows `requires_grad`. A weight that has ever been trained has an fp32 master, and is in checkpoints.

    Each weight stays the same object, so the optimizer and the user's references still have it.
    """

    def __init__(self, initial: InitialWeights, precision: Precision, unreached: Collection[str] = ()) -> None:
        """`unreached` stay frozen. No batch gives them a gradient, so a plain loop would not touch them either."""
        self.initial = initial
        self.precision = precision
        self.weights = dict(initial.model.named_parameters())
        self.unreached = [self.weights[name] for name in unreached]
        self.as_built = self._read()
        self.trainable = self.as_built
        """As of the last `follow`."""
        self.changes: dict[str, bool] = {}
        """Whether each weight is trained now, for those of which that has ever changed."""
        self._before_run: dict[str, bool] | None = None

    @property
    def thawed(self) -> set[str]:
        """Those that were built frozen and have been unfrozen, if only for a while."""
        return {name for name in self.changes if not self.as_built[name]}

    def follow(self) -> bool:
        """Whether anything has changed since the last call."""
        for weight in self.unreached:
            weight.requires_grad_(False)
        now = self._read()
        if now == self.trainable:
            return False
        changes = {name: trains for name, trains in now.items() if trains != self.trainable[name]}
        rounded = [self.weights[name] for name in changes if self._is_narrow(name)]
        for weight in rounded:
            _convert(weight, torch.float32)
        self.initial.unround(rounded, self.precision.dtype)
        self.changes |= changes
        self.trainable = now
        return True

    def begin_run(self) -> None:
        """What has changed by the first step or load is part of the set-up, and no checkpoint undoes it."""
        if self._before_run is None:
            self._before_run = dict(self.changes)

    def restore(self, changes: Mapping[str, bool]) -> None:
        """Go to a checkpoint's `changes`. The weights then have its types, and need its values."""
        changes = {name: trains for name, trains in changes.items() if name in self.weights}
        for name in {**self.changes, **changes}:
            weight = self.weights[name]
            weight.requires_grad_(changes.get(name, self.as_built[name]))
            if name in self.precision.stored_narrow:
                _convert(weight, torch.float32 if name in changes else self.precision.dtype)
        self.changes = changes
        self.trainable = self._read()

    def repeat_set_up(self) -> None:
        """After a checkpoint's values have been loaded."""
        for name, trains in (self._before_run or {}).items():
            if name not in self.changes:
                self.weights[name].requires_grad_(trains)

    def _is_narrow(self, name: str) -> bool:
        return name in self.precision.stored_narrow and self.weights[name].dtype != torch.float32

    def _read(self) -> dict[str, bool]:
        return {name: weight.requires_grad for name, weight in self.weights.items()}


def _convert(weight: nn.Parameter, dtype: torch.dtype) -> None:
    if weight.dtype == dtype:
        return
    weight.grad = None
    value: Tensor = weight.detach().to(dtype)
    if isinstance(weight, DTensor):
        replace(weight, value)
    else:
        weight.data = value
