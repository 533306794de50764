"""Selective activation checkpointing: results that are slow to compute and small to keep are not computed again.

torch's own form fails on an operation that runs in only one of the two passes, such as a kernel's first trial, and
does not advance the random numbers past an attention with dropout that it skips.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.parallel.offload import Activations
from trainer.rng import torch_generators

ATTENTIONS = {
    "aten::_flash_attention_forward",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
}
PRODUCTS = {"aten::mm": 0, "aten::addmm": 1, "aten::_scaled_mm": 0, "surefoot::openblas_matmul": 0}
"""With the place of the left factor among the arguments. The right one follows it."""
MOST_ROWS = 32_768
"""With more tokens, attention takes most of the time and products are not worth their memory."""


class _Result(NamedTuple):
    outputs: list[object]
    """With None in place of each tensor."""
    numbers: dict[int, int]
    """Each tensor's number among the block's activations, by its place among the outputs."""
    is_tuple: bool
    rng_states: list[Tensor]
    """As the operation left them, if it draws random numbers."""


Results = dict[Hashable, deque[_Result]]


def keeping_nothing() -> saved_tensors_hooks:
    """Inside, a checkpointed block's operations are none of selective checkpointing's business."""
    return saved_tensors_hooks(Tensor.detach, Tensor.detach)


class _Mode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or the small kernels would run eagerly

    def __enter__(self) -> Self:
        self.hooks = _innermost_hooks()
        return super().__enter__()

    def key(self, func: OpOverload, args: Sequence[object]) -> Hashable | None:
        """Tells kinds of call apart. None for one that is always computed."""
        name = func.name()
        if (name not in ATTENTIONS and name not in PRODUCTS) or _innermost_hooks() != self.hooks:
            return None
        tensors = [each for each in args if isinstance(each, Tensor)]
        if any(type(each) not in (Tensor, torch.nn.Parameter, FakeTensor) for each in tensors):
            return None
        if name in PRODUCTS:
            left, right = tensors[PRODUCTS[name] :][:2]
            if right.shape[1] > right.shape[0] or left.shape[:-1].numel() > MOST_ROWS:
                return None
        return name, *((each.shape, each.dtype) for each in tensors)


class Keep(_Mode):
    """For the forward pass. It keeps attention's output, and each product that is no wider than its input."""

    def __init__(self, activations: Activations) -> None:
        super().__init__()
        self.activations = activations
        self.results: Results = defaultdict(deque)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        output = func(*args, **(kwargs or {}))
        if (key := self.key(func, args)) is not None:
            outputs = list(output) if isinstance(output, tuple) else [output]
            numbers = {at: self.activations.add(each) for at, each in enumerate(outputs) if isinstance(each, Tensor)}
            others = [None if at in numbers else each for at, each in enumerate(outputs)]
            states = [each.get_state() for each in torch_generators()] if func.name() in ATTENTIONS else []
            self.results[key].append(_Result(others, numbers, isinstance(output, tuple), states))
        return output


class Reuse(_Mode):
    """For the pass that is recomputed. A second backward pass finds nothing left, and computes everything."""

    def __init__(self, keep: Keep) -> None:
        super().__init__()
        self.activations = keep.activations
        self.results = keep.results

    def __exit__(self, *exception: object) -> None:
        self.results.clear()
        super().__exit__(*exception)

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if waiting := self.results.get(self.key(func, args)):
            outputs, numbers, is_tuple, rng_states = waiting.popleft()
            for at, number in numbers.items():
                outputs[at] = self.activations.take(number)
            if all(outputs[at] is not None for at in numbers):
                for generator, state in zip(torch_generators(), rng_states, strict=False):
                    generator.set_state(state)
                return tuple(outputs) if is_tuple else outputs[0]
        return func(*args, **(kwargs or {}))


def _innermost_hooks() -> int:
    """Those of checkpointing, unless a part of the block looks after its own saved tensors."""
    pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return id(pack)
