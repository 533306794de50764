"""Examples that start alike, as with one system prompt, have the same states there. Those are computed once."""

import re
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from trainer.parallel.context import Context

LEAST_SAVING = 0.05
"""Of a row's tokens. Spreading the states out for attention has its cost too."""
NOISE = re.compile("drop|jitter|noise", re.IGNORECASE)


def find_shared_starts(input_ids: np.ndarray, offsets: np.ndarray) -> dict[str, Tensor]:
    """`distinct` holds the tokens to compute, and `copies` each token's place among them. Nothing if few are alike."""
    examples = np.split(input_ids, offsets[1:-1])
    originals = np.arange(len(input_ids))
    # In this order, no earlier example has more in common with one than its neighbour has.
    for earlier, later in pairwise(sorted(range(len(examples)), key=lambda number: examples[number].tobytes())):
        shorter = min(len(examples[earlier]), len(examples[later]))
        common = np.append(examples[earlier][:shorter] != examples[later][:shorter], True).argmax()
        originals[offsets[later] :][:common] = originals[offsets[earlier] :][:common]
    distinct, copies = np.unique(originals, return_inverse=True)
    if len(distinct) > (1 - LEAST_SAVING) * len(input_ids):
        return {}
    return {"distinct": torch.from_numpy(distinct), "copies": torch.from_numpy(copies)}


def draws_noise(model: nn.Module) -> bool:
    """Whether dropout or the like is on, of which each example must get its own."""
    return any(
        isinstance(value, float) and value > 0 and NOISE.search(f"{type(module).__name__} {name}")
        for module in model.modules()
        for name, value in vars(module).items()
        if module.training
    )


class SharedStarts(Context):
    """The model is given the distinct tokens, and attention and the loss see every example whole."""

    def __init__(self, batch: dict[str, Tensor]) -> None:
        self.distinct, self.copies = batch["distinct"], batch["copies"]
        tokens = torch.cat([batch["input_ids"], batch["position_ids"]]).T
        advice = "The batch's tokens were changed after collate_tokens. Change the examples, and collate them again."
        torch._assert_async((self.take(tokens)[self.copies] == tokens).all(), advice)

    def take(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.distinct)

    def join(self, own: Tensor, total: int) -> Tensor:
        return own.float().index_select(0, self.copies).to(own.dtype)  # so that the copies' gradients add up in fp32

    def real(self, places: Tensor) -> Tensor:
        return self.copies
