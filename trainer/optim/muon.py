"""Muon for the hidden matrices, and AdamW for all other weights, as one optimizer."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from trainer.optim.adamw import fused_adamw
from trainer.parallel.dtensor import to_local
from trainer.parallel.owners import Owners

QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's Newton-Schulz coefficients."""


class Muon(Optimizer):
    """Groups with `muon: True` get Nesterov momentum, orthogonalised and scaled to the size of an AdamW update.

    The last two dimensions are the matrix, so that each expert in a stack is orthogonalised alone.
    """

    padded = False
    """As for `fused_adamw`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        ns_steps: int = 5,
    ) -> None:
        if not isinstance(ns_steps, int) or ns_steps < 1:
            raise ValueError(f"ns_steps is {ns_steps!r}, but must be a whole number above 0.")
        if max(momentum, *betas) >= 1:
            raise ValueError("momentum and betas must be below 1.")
        options = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=betas, eps=eps, ns_steps=ns_steps)
        # `fused` also tells `load_state_dict` to keep the step counts on the device.
        super().__init__(params, {**options, "muon": False, "fused": True})
        self.compute_dtype = torch.float32
        self.owners = Owners()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["muon"]:
                self._muon(parameters, group)
            else:
                fused_adamw(self, parameters, group, self.padded)
        return loss

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """A matrix must be whole to be orthogonalised, so each goes to one rank."""
        sharded = any(isinstance(parameter, DTensor) for parameter in parameters)
        ranks = dist.get_world_size() if sharded else 1
        work = partial(orthogonalise, steps=group["ns_steps"])
        parameters = sorted(parameters, key=lambda parameter: parameter.shape)  # for even shares of the work
        for start in range(0, len(parameters), ranks):
            batch = parameters[start : start + ranks]
            directions = [self._direction(parameter, group["momentum"]) for parameter in batch]
            updates = self.owners.map(work, directions) if sharded else map(work, directions)
            for parameter, update in zip(batch, updates, strict=True):
                size = 0.2 * max(parameter.shape[-2:]) ** 0.5
                weight = to_local(parameter).mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * size)

    def _direction(self, parameter: Any, momentum: float) -> Tensor:
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        gradient, direction = to_local(parameter.grad), torch.empty_like(parameter, dtype=self.compute_dtype)
        average = to_local(state["momentum_buffer"]).lerp_(gradient, 1 - momentum)
        to_local(direction).copy_(gradient.lerp(average, momentum))
        return direction


class PaddedMuon(Muon):
    """For `train.exact`."""

    padded = True


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Bring every singular value close to 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    wide = matrices.mT if tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = QUINTIC
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * (gram @ gram)) @ wide
    return (wide.mT if tall else wide).contiguous()
