"""Whether a shortcut gives the plain result."""

import torch
from torch import Tensor

TOLERANCE = 1e-4


def agree(actual: Tensor, expected: Tensor) -> bool:
    """For fp32 logits: no element differs by more than a small part of their spread."""
    return actual.shape == expected.shape and bool((actual - expected).abs().max() < TOLERANCE * expected.std())


def is_close(actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether they differ, over all elements, by no more than a few roundings in `dtype` or else in their own type."""
    tolerance = 2**-6 if (dtype or actual.dtype) == torch.bfloat16 else 2**-9
    actual, expected = actual.detach(), expected.detach()  # Or activation checkpointing would count saved tensors.
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
