"""AdamW with one byte for each moment of each element.

torchao's and bitsandbytes' scale blocks of a rank's own shard, so their state holds only for one layout. Here a whole
weight has one scale, and an element's codes and rounding depend on nothing but its own place in the weight.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.optim import Optimizer

from trainer.aliases import StateDict
from trainer.device import device_kind
from trainer.dry_run import dry_run_of
from trainer.forward.kernel import Kernel
from trainer.optim import moment_codes as codes
from trainer.optim.adamw import fused_adamw
from trainer.parallel.dtensor import to_local
from trainer.transfer import to_device

SMALLEST = 4096
"""A weight with fewer elements, over all ranks, keeps fp32 moments."""
SLICE = {"cpu": 2**16, "cuda": 2**23}
"""Elements that are widened to fp32 at a time: what stays in a CPU's cache, and what keeps a GPU busy."""
CODES = {"exp_avg_codes": torch.int8, "exp_avg_sq_codes": torch.uint8}

Box = tuple[slice, ...]


class AdamW8bit(Optimizer):
    """Each update is AdamW's, in fp32, from the decoded moments. The new moments are rounded stochastically."""

    compiles = True
    """Whether a GPU runs the update as one kernel."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if max(betas) >= 1:
            raise ValueError("betas must be below 1.")
        # `fused` is for the small weights. It also tells `load_state_dict` to keep their step counts on the device.
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            fused_adamw(self, [weight for weight in weights if weight.numel() < SMALLEST], group, padded=True)
            if large := [weight for weight in weights if weight.numel() >= SMALLEST]:
                self._step_in_8_bits(large, group)
        return loss

    def load_state_dict(self, state_dict: StateDict) -> None:
        """torch's would widen the codes to the type of their weights."""
        saved = state_dict["state"]
        rest = {number: {key: each[key] for key in each if key not in CODES} for number, each in saved.items()}
        super().load_state_dict({**state_dict, "state": rest})
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        weights = (weight for group in self.param_groups for weight in group["params"])
        for number, weight in zip(numbers, weights, strict=True):
            for key in CODES:
                if key in saved.get(number, ()):
                    self.state[weight][key] = saved[number][key].to(weight.device)

    def _step_in_8_bits(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self._state_of(weight) for weight in weights]
        floors = self._move_floors(weights, group["betas"][1])
        factors = to_device(torch.tensor([_advance(state, group) for state in states]), floors.device)
        update: Callable[..., object] = _UPDATE if self.compiles else _update
        work = list(zip(weights, states, factors, floors, strict=True))
        if dry_run_of(floors) is not None:  # One slice shows what memory they all take.
            work = [max(work, key=lambda each: each[0].numel())]
        for weight, state, own_factors, own_floors in work:
            assert weight.grad is not None
            parts = [to_local(each) for each in (weight, weight.grad, *(state[key] for key in CODES))]
            boxes = _boxes(parts[0].shape, SLICE[device_kind(floors)])
            for box in itertools.islice(boxes, 1 if dry_run_of(floors) else None):
                dither = codes.dither(box, _corner(weight), state["step"], floors.device)
                views = [part[box] for part in parts]
                flat = [view.contiguous().view(-1) for view in views]
                update(*flat, dither.view(-1), own_factors, own_floors)
                for view, copy in zip(views, flat, strict=True):
                    if not view.is_contiguous():
                        view.copy_(copy.view(view.shape))

    def _state_of(self, weight: Tensor) -> StateDict:
        state = self.state[weight]
        if not state:
            state.update({key: torch.zeros_like(weight, dtype=dtype) for key, dtype in CODES.items()})
            state.update(step=0, exp_avg_unit=0.0, exp_avg_sq_bound=to_local(weight).new_zeros(()))
        return state

    def _move_floors(self, weights: list[Tensor], beta2: float) -> Tensor:
        """For each weight, the floor of its second moment's codes before this step and after it.

        No element's average of squares can exceed the average of the largest squares, which is known in advance.
        """
        bounds = [self.state[weight]["exp_avg_sq_bound"] for weight in weights]
        largest = _largest_gradients(weights)
        old = torch.stack(bounds)
        new = old * beta2 + largest * largest * (1 - beta2)
        torch._foreach_copy_(bounds, new.unbind())
        return codes.floor_under(torch.stack([old, new], dim=1))


class EagerAdamW8bit(AdamW8bit):
    """For `train.exact`: a compiler may fuse multiply-adds in some elements and not in others."""

    compiles = False


def _advance(state: StateDict, group: dict[str, Any]) -> list[float]:
    """Count the step, and return the factors that `_update` takes."""
    state["step"] += 1
    beta1, beta2 = group["betas"]
    correction1 = 1 - beta1 ** state["step"]
    correction2 = math.sqrt(1 - beta2 ** state["step"])
    old_unit, unit = state["exp_avg_unit"], correction1 / correction2
    state["exp_avg_unit"] = unit
    lr = float(group["lr"])
    decay = 1 - lr * group["weight_decay"]
    return [beta1 * old_unit, 1 - beta1, beta2, 1 - beta2, group["eps"] * correction2, decay, lr / unit, unit]


def _update(
    weight: Tensor, gradient: Tensor, first: Tensor, second: Tensor, dither: Tensor, factors: Tensor, floors: Tensor
) -> tuple[Tensor, ...]:
    """In place. One rounding to an operation: a CPU fuses multiply-adds in a tensor's body, and not in its tail."""
    keep1, take1, keep2, take2, eps, decay, rate, unit = (factors[at] for at in range(8))
    exp_avg_sq = codes.decode_square(second, floors[0])
    exp_avg = codes.decode_ratio(first).mul_(exp_avg_sq.sqrt()).mul_(keep1).add_(gradient * take1)
    exp_avg_sq.mul_(keep2).add_((gradient * take2).mul_(gradient))
    weight.mul_(decay).sub_((exp_avg * rate).div_(exp_avg_sq.sqrt().add_(eps)))

    second.copy_(codes.encode_square(exp_avg_sq, floors[1], dither))
    # Over the rounded root, so that the second moment's error does not enter the first.
    root = codes.decode_square(second, floors[1]).sqrt_()
    first.copy_(codes.encode_ratio(exp_avg.div_(root.mul_(unit)), dither))
    return ()


def _probe_inputs(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """Values that `_update` can meet, with a rate at which a wrong update would show in the weights."""
    device = tensors[0].device
    places = torch.arange(SMALLEST, device=device)
    factors = to_device(torch.tensor([0.9, 0.1, 0.99, 0.01, 1e-3, 0.9, 0.7, 1.2]), device)
    floors = codes.floor_under(to_device(torch.tensor([1.0, 2.0]), device))
    first, second = (places % 161 - 80).to(torch.int8), (places % 59 + 190).to(torch.uint8)
    dither = codes.dither([slice(0, SMALLEST)], [0], 1, device)
    return [places.sin(), places.cos(), first, second, dither, factors, floors]


_UPDATE = Kernel(_update, probe_inputs=_probe_inputs)


def _largest_gradients(weights: Sequence[Any]) -> Tensor:
    """Each weight's, on any rank. As an integer NaN is the largest, on every backend."""
    parts = [to_local(weight.grad) for weight in weights]
    ends = [end for part in parts for end in (part if part.numel() else part.new_zeros(1)).aminmax()]
    bits = torch.stack(ends).abs().view(torch.int32).view(-1, 2).amax(1)
    if any(isinstance(weight, DTensor) for weight in weights):
        dist.all_reduce(bits, dist.ReduceOp.MAX)
    return bits.view(torch.float32)


def _corner(weight: Tensor) -> tuple[int, ...]:
    """Where this rank's part begins in the whole weight."""
    return _corner_of(weight._spec) if isinstance(weight, DTensor) else (0,) * weight.ndim


@functools.cache
def _corner_of(spec: DTensorSpec) -> tuple[int, ...]:
    return compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)[1]


def _boxes(shape: Sequence[int], limit: int) -> Iterator[Box]:
    """Runs of consecutive elements that cover a tensor, of at most `limit` each."""
    if not math.prod(shape):
        return
    row = math.prod(shape[1:])
    rows = max(1, limit // row)
    for start in range(0, shape[0], rows):
        inner = _boxes(shape[1:], limit) if row > limit else [tuple(slice(0, size) for size in shape[1:])]
        yield from ((slice(start, min(start + rows, shape[0])), *rest) for rest in inner)
