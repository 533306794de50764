"""Sampling in which a token depends on its own logits and seed, and not on the batch, the device or the rank."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from trainer.progress import note_progress
from trainer.transfer import to_device


class Sampler(LogitsProcessor):
    """Chooses each row's token, and leaves transformers' greedy search no other.

    It takes the largest logit after adding Gumbel noise. Rounding then changes a choice only at a near tie, whereas a
    search in the cumulative distribution lands on another rare token for any small shift. It chooses a block of the
    vocabulary and then a token in it, which is the same distribution for a hundredth of the random numbers.
    """

    def __init__(self, seeds: Sequence[int], temperature: float, top_p: float, agree: Callable[[Tensor], Tensor]):
        """`agree` makes ranks that run one model together take the same tokens, and so stop together."""
        self.generators = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
        self.temperature = temperature
        self.nucleus = TopPLogitsWarper(top_p) if top_p < 1 else None
        self.agree = agree

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        note_progress()
        tokens = self.sample(input_ids, scores) if self.temperature else scores.argmax(-1)
        return torch.zeros_like(scores).scatter_(1, self.agree(tokens)[:, None], 1.0)

    def sample(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logits = scores / self.temperature
        if self.nucleus is not None:
            logits = self.nucleus(input_ids, logits)  # type: ignore[arg-type]
        rows, vocabulary = logits.shape
        side = math.isqrt(vocabulary - 1) + 1
        blocks = F.pad(logits, (0, side * side - vocabulary), value=-math.inf).view(rows, side, side)
        uniform = np.stack([generator.random((2, side), np.float32) for generator in self.generators])
        noise = -(-to_device(torch.from_numpy(uniform), logits.device).clamp(min=2**-25).log()).log()
        block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
        within = blocks[torch.arange(rows, device=block.device), block]
        return block * side + (within + noise[:, 1]).argmax(-1)
