"""bitsandbytes' NF4 format, with a matrix's codes and scales in one run of bytes that FSDP can cut anywhere.

A matrix is flattened into blocks of 64 values, the last one filled up with zeros. Its bytes are two 4-bit codes each,
and then an fp32 scale for each block. A stack of experts has such a run for each expert.
"""

import functools
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config import require_extra

BLOCK = 64
CODE_BYTES, SCALE_BYTES = BLOCK // 2, 4
BLOCKS_AT_A_TIME = 2**14
"""While quantizing, which takes 10 bytes for each value."""
LARGEST_CALL = 2**31 - 1
"""Values. bitsandbytes' CUDA kernel counts them in 32 bits."""


@functools.cache
def levels() -> list[float]:
    """The 16 values that a code stands for. The first call also registers bitsandbytes' operators."""
    with _without_hub_kernels():
        bitsandbytes = require_extra("bitsandbytes", "bitsandbytes", "model.quantize")
    return bitsandbytes.functional.get_4bit_type("nf4", device="cpu").tolist()


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], _count_blocks(shape) * (CODE_BYTES + SCALE_BYTES)


def pack(dense: Tensor, device: torch.device) -> Tensor:
    """Works on `device`, where only a slice of `dense` is at any time.

    These are the steps of bitsandbytes' CPU kernel. Its CUDA kernel may round a tie the other way, and a run that is
    resumed or exported on another kind of device must get the same codes.
    """
    packed = torch.empty(packed_shape(dense.shape), dtype=torch.uint8, device=device)
    table = torch.tensor(levels(), dtype=torch.float32, device="cpu")
    bounds = ((table[:-1] + table[1:]) / 2).to(device)
    for matrix, run in zip(dense if dense.ndim == 3 else [dense], packed.view(-1, packed.shape[-1]), strict=True):
        codes, scales = _codes_and_scales(run)
        values = matrix.flatten()
        for start in range(0, len(scales), BLOCKS_AT_A_TIME):
            end = start + BLOCKS_AT_A_TIME
            blocks = values[start * BLOCK : end * BLOCK].to(device).float()
            blocks = F.pad(blocks, (0, -len(blocks) % BLOCK)).view(-1, BLOCK)
            scales[start:end] = largest = blocks.abs().amax(1)
            blocks = blocks * largest.clamp(min=1e-38).reciprocal()[:, None]
            chosen = torch.bucketize(blocks.flatten(), bounds, out_int32=True).to(torch.uint8)
            codes[start * CODE_BYTES : end * CODE_BYTES] = chosen[::2] * 16 + chosen[1::2]
    return packed


def unpack(packed: Tensor, matrix: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Each run of `packed` as a contiguous matrix of the shape `matrix`."""
    blocks, size = _count_blocks(matrix), math.prod(matrix)
    runs = packed.numel() // packed.shape[-1]
    if runs > 1 and runs * blocks * BLOCK > LARGEST_CALL:
        return torch.cat([unpack(half, matrix, dtype) for half in packed.chunk(2)])
    codes, scales = (each.contiguous().view(-1) for each in _codes_and_scales(packed))
    values = torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, BLOCK, "nf4", (runs * blocks, BLOCK), dtype)
    return values.view(runs, -1)[:, :size].contiguous().view(*packed.shape[:-1], *matrix)


def join(codes: Tensor, scales: Tensor) -> Tensor:
    """The run of a matrix that bitsandbytes has quantized."""
    return torch.cat([F.pad(codes, (0, len(scales) * CODE_BYTES - len(codes))), scales.view(torch.uint8)])


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """On some CPUs, importing bitsandbytes fetches and runs code from the hub, for a product that is not used here."""
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    kernels, was_disabled = sys.modules.get("kernels"), logger.disabled
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def _count_blocks(shape: Sequence[int]) -> int:
    return (shape[-2] * shape[-1] + BLOCK - 1) // BLOCK


def _codes_and_scales(packed: Tensor) -> tuple[Tensor, Tensor]:
    end = packed.shape[-1] // (CODE_BYTES + SCALE_BYTES) * CODE_BYTES
    return packed[..., :end], packed[..., end:].view(torch.float32)
