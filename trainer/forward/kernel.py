"""Small plain functions that a GPU runs as compiled kernels, once each has been shown to give its eager result."""

import logging
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer import device
from trainer.forward.agreement import first_line, is_close

logger = logging.getLogger("surefoot")

Constant = float | bool | None
Results = tuple[Tensor, ...]
Function = Callable[..., Results]
ProbeInputs = Callable[[tuple[Tensor, ...]], list[Tensor]]

PROBE_ROWS = 384
"""The compiler picks a reduction's order by the first size that it sees. That is this one, and not the first batch's,
which differs on a resume."""
EAGER_ELEMENTS = {"cpu": 2**18, "cuda": 2**26}
"""The size of a slice, whose fp32 copies stay in a CPU's cache and take little of a GPU's memory."""


class Kernel:
    """Wraps a function without gradients. It takes tensors with one row for each token, and treats the rows apart.

    Keyword arguments are compiled in as constants. With `sliced`, the eager form works through a few rows at a time.
    `probe_inputs` makes tensors like the given ones to try it on, for a function that cannot take just any values.
    """

    def __init__(self, function: Function, sliced: bool = False, probe_inputs: ProbeInputs | None = None) -> None:
        self.function = function
        self.sliced = sliced
        self.probe_inputs = probe_inputs or _probe_inputs
        self.compiled: dict[Hashable, Function | None] = {}
        """For each kind of input that has been met. None where the eager form runs."""

    def __call__(self, *tensors: Tensor, **constants: Constant) -> Results:
        first = tensors[0]
        if first.device.type == "cpu" or len(first) < 2:  # The compiler treats 0 and 1 rows as cases of their own.
            return self._run_eagerly(*tensors, **constants)
        shapes = tuple((tensor.dtype, tensor.shape[1:]) for tensor in tensors)
        key = shapes, *constants.items(), torch.are_deterministic_algorithms_enabled()
        if key not in self.compiled:
            self.compiled[key] = self._compile(tensors, constants)
        compiled = self.compiled[key]
        if compiled is None:
            return self._run_eagerly(*tensors, **constants)
        return compiled(*(tensor.contiguous() for tensor in tensors), **constants)

    def _run_eagerly(self, *tensors: Tensor, **constants: Constant) -> Results:
        if not self.sliced:
            return self.function(*tensors, **constants)
        rows = rows_in_slice(tensors[0])
        slices = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
        results = [self.function(*some, **constants) for some in slices]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    def _compile(self, tensors: tuple[Tensor, ...], constants: dict[str, Constant]) -> Function | None:
        global _can_compile
        if not _can_compile:
            return None
        name = self.function.__name__.lstrip("_")
        inputs, copies = self.probe_inputs(tensors), self.probe_inputs(tensors)
        try:
            compiled = device.compile_kernel(self.function)
            actual = compiled(*inputs, **constants)
        except Exception as error:
            _can_compile = False  # The usual cause, no C compiler or a GPU too old for Triton, holds for all kernels.
            logger.warning(f"Small kernels run eagerly, which is slower: {name} did not compile ({first_line(error)}).")
            return None
        expected = self._run_eagerly(*copies, **constants)
        pairs = zip(tree_leaves((actual, inputs)), tree_leaves((expected, copies)), strict=True)
        if all(is_close(*pair) for pair in pairs):
            return compiled
        logger.warning(f"The kernel {name} runs eagerly, since it gave another result when it was compiled.")
        return None


_can_compile = True


def rows_in_slice(matrix: Tensor) -> int:
    return max(1, EAGER_ELEMENTS[device.device_kind(matrix)] // max(1, matrix.shape[1]))


def _probe_inputs(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """The same values each time, and none of the run's random numbers."""
    inputs = []
    for number, tensor in enumerate(tensors):
        shape = (PROBE_ROWS, *tensor.shape[1:])
        pattern = torch.arange(number, number + 1009, device=tensor.device)
        pattern = (pattern.sin() if tensor.is_floating_point() else pattern % 2).to(tensor.dtype)
        size = math.prod(shape)
        inputs.append(pattern.repeat(size // len(pattern) + 1)[:size].view(shape))
    return inputs
