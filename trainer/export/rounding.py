"""How much of a fine-tune an export in 16 bits rounds away, told without reading the source again.

A weight that began as a 16-bit value and has barely moved is still next to that value. Of those that have moved far,
half lie within a quarter of a step of a 16-bit value, by chance. The excess over that half has barely moved.
Weights that have moved by up to half a step round back too, so this is a lower bound.
"""

import logging

import torch
from torch import Tensor

from trainer.parallel.distributed import CpuGroup

logger = logging.getLogger("surefoot")

STRIDE = 17
"""Every so many weights are looked at."""
FEWEST = 400
"""With fewer, chance might pass for a loss."""


class RoundingLoss:
    def __init__(self) -> None:
        self.rounded = 0
        self.near = 0

    def add(self, weight: Tensor, dtype: torch.dtype) -> None:
        """`weight` is about to be stored as `dtype`. Values that fit it exactly, as frozen ones do, do not count."""
        if dtype.itemsize != 2 or weight.dtype.itemsize <= 2:
            return
        exact = weight.detach().flatten()[::STRIDE].cpu()
        stored = exact.to(dtype)
        remainder = exact - stored
        is_rounded = remainder != 0
        self.rounded += int(is_rounded.sum())
        self.near += int((is_rounded & ((exact + remainder).to(dtype) == stored)).sum())

    def warn_if_large(self, ranks: CpuGroup) -> None:
        """All ranks call this together."""
        rounded, near = map(sum, ranks.all_gather_numbers([self.rounded, self.near]))
        if rounded >= FEWEST and (share := 2 * near / rounded - 1) > 1 / 3:
            logger.warning(
                f"In this export, at least {int(100 * share)}% of the trained weights round back to the 16-bit values "
                "that they began with, so it may score worse than the run. To keep the whole update, set "
                "checkpoint.hf_dtype=fp32, or give `surefoot export` the option --dtype fp32."
            )
