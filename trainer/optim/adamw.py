"""Fused AdamW on a rank's own shards, for Muon's other weights and for `train.exact`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from trainer.parallel.dtensor import to_local

VECTOR = 64
"""A multiple of the elements that any CPU's vectorised loop takes at once."""


class PaddedAdamW(torch.optim.AdamW):
    """torch's fused AdamW, with the same state, whose result does not depend on where a weight's shards end."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            fused_adamw(self, [weight for weight in group["params"] if weight.grad is not None], group, padded=True)
        return loss


def fused_adamw(optimizer: Optimizer, parameters: Sequence[Any], group: dict[str, Any], padded: bool) -> None:
    """One step. A CPU's kernel rounds a tensor's tail otherwise than its body, so `padded` leaves it no tail."""
    moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group.get("amsgrad", False)]
    together: list[list[Tensor]] = []
    for parameter in parameters:
        state = optimizer.state[parameter]
        if not state:
            state.update({key: torch.zeros_like(parameter) for key in moments})
            state["step"] = torch.zeros((), device=parameter.device)
        tensors = [to_local(each) for each in (parameter, parameter.grad, *(state[key] for key in moments))]
        missing = -tensors[0].numel() % VECTOR
        if padded and missing:
            copies = [F.pad(each.flatten(), (0, missing)) for each in tensors]
            _step([[state["step"], *copies]], group)
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy[:-missing].view(tensor.shape))
        else:
            together.append([to_local(state["step"]), *tensors])
    if together:
        _step(together, group)


def _step(rows: list[list[Tensor]], group: dict[str, Any]) -> None:
    """A row is a weight's step count, the weight, its gradient and its moments."""
    steps, weights, gradients, first, second, *largest = map(list, zip(*rows, strict=True))
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "fused")}
    options |= {key: group.get(key, False) for key in ("amsgrad", "maximize")}
    options |= {"beta1": group["betas"][0], "beta2": group["betas"][1]}
    adamw(weights, gradients, first, second, largest[0] if largest else [], steps, **options)
