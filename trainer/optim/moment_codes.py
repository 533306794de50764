"""Adam's two moments in a byte each: the upper bits of an fp32 number, rounded stochastically.

Rounding to the nearest code would stall an average that moves by a thousandth in a step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

SQUARE_SHIFT = 21
"""A second moment keeps two bits of its mantissa. Its 256 codes span 2**64, so its root spans 2**32."""
HEADROOM = 8
"""Codes above the bound, for elements that have been rounded up."""
LOWEST_FLOOR, HIGHEST_FLOOR = 27 * 4, 255 * 4 - 256
"""The lowest code is at least 2**-100, far from denormal numbers, which are slow. The highest is finite."""

RATIO_SHIFT = 19
RATIO_KNEE, RATIO_KNEE_BITS = 2.0**-4, (127 - 4) << 23
"""A first moment is held as its ratio to the second's root, which needs no scale. The code is that of mu-law: a sign,
and the magnitude plus the knee with four bits of mantissa. It reaches 15.4, where AdamW's defaults can reach 7.3."""

DITHER = 2**SQUARE_SHIFT
BY_STEP, BY_PLACE, FOR_RATIO = 1296111, 1513263, 679
"""Multiples of these cover the dither's range evenly, from step to step and from one element to the next."""


def floor_under(bound: Tensor) -> Tensor:
    """The upper bits that code 0 stands for. It moves by whole codes, so moving it rounds nothing."""
    return ((bound.view(torch.int32) >> SQUARE_SHIFT) + (HEADROOM - 255)).clamp(LOWEST_FLOOR, HIGHEST_FLOOR)


def encode_square(square: Tensor, floor: Tensor, dither: Tensor) -> Tensor:
    return (square.view(torch.int32) + dither).bitwise_right_shift_(SQUARE_SHIFT).sub_(floor).clamp_(0, 255)


def decode_square(code: Tensor, floor: Tensor) -> Tensor:
    return code.int().add_(floor).bitwise_left_shift_(SQUARE_SHIFT).view(torch.float32)


def encode_ratio(ratio: Tensor, dither: Tensor) -> Tensor:
    own_dither = (dither * FOR_RATIO).bitwise_and_(2**RATIO_SHIFT - 1)
    bits = ratio.abs().add_(RATIO_KNEE).view(torch.int32).sub_(RATIO_KNEE_BITS).add_(own_dither)
    return bits.bitwise_right_shift_(RATIO_SHIFT).clamp_(max=127).float().copysign_(ratio)


def decode_ratio(code: Tensor) -> Tensor:
    bits = code.int().abs_().bitwise_left_shift_(RATIO_SHIFT).add_(RATIO_KNEE_BITS)
    return bits.view(torch.float32).sub_(RATIO_KNEE).copysign_(code.float())


def dither(box: Sequence[slice], corner: Sequence[int], step: int, device: torch.device) -> Tensor:
    """What is added before bits are dropped, for a box of the shard that begins at `corner` of its weight."""
    total: Tensor | int = step * BY_STEP % DITHER
    for dim, (run, offset) in enumerate(zip(box, corner, strict=True)):
        stride = pow(BY_PLACE, dim + 1, DITHER)
        terms = torch.arange((offset + run.start) * stride, (offset + run.stop) * stride, stride, device=device)
        total = terms.bitwise_and_(DITHER - 1).int().view(-1, *[1] * (len(box) - dim - 1)) + total
    assert isinstance(total, Tensor)
    return total.bitwise_and_(DITHER - 1)
