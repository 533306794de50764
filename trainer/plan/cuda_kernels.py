"""Where a CUDA kernel takes other memory than the CPU's, which a plan runs in its place."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload

from trainer.dry_run import DryRun
from trainer.forward import fused
from trainer.forward.fused_ops import Saved

aten = torch.ops.aten
MULTIPROCESSORS = 132
"""An H100's."""


def scratch_bytes(func: OpOverload, args: Sequence[Tensor], deterministic: bool) -> int:
    """What FlashAttention's backward pass holds beside its results. On long sequences it decides the peak."""
    if func is aten._flash_attention_backward.default:
        examples = len(args[6]) - 1
    elif func is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
        examples = len(args[1])
    else:
        return 0
    query, key = args[1:3]
    heads = query.shape[1]
    # The queries' gradient is added up in fp32: atomically, or else apart for each group of multiprocessors.
    sums = -(-MULTIPROCESSORS // (examples * heads)) if deterministic else 1
    for_each_head = 2 * query.nbytes if key.shape[1] != heads else 0  # the gradients of grouped keys and values
    return sums * 4 * query.numel() + for_each_head


def with_the_devices_norm(dry_run: DryRun) -> AbstractContextManager[object]:
    """CUDA's RMS norm is one kernel each way. A CPU's makes fp32 copies of all the tokens."""
    return nullcontext() if dry_run.target == "cpu" else patch.object(fused, "RMSNorm", _SizesOfFusedNorm)


class _SizesOfFusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Saved, inputs: Tensor, weight: Tensor, _epsilon: float) -> Tensor:
        ctx.save_for_backward(inputs, inputs.new_empty(inputs.shape[:-1], dtype=torch.float32))
        return inputs.new_empty(inputs.shape)

    @staticmethod
    def backward(ctx: Saved, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, factor = ctx.saved_tensors
        d_weight = factor.new_empty(inputs.shape[-1]) if ctx.needs_input_grad[1] else None
        return inputs.new_empty(inputs.shape), d_weight, None
