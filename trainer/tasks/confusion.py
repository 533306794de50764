"""The confusion matrix's diagonal and its two margins: all that F1 needs, and small for any number of classes."""

import torch
from torch import Tensor


def count_confusion(true: Tensor, chosen: Tensor) -> Tensor:
    """From a 0 or 1 for each example and class: how often each class is rightly chosen, is true, and is chosen."""
    return torch.stack([true * chosen, true, chosen]).sum(1)


def macro_f1(confusion: Tensor) -> float:
    """A class that neither occurs nor is chosen has no F1."""
    right, true, chosen = confusion
    return float((2 * right / (true + chosen)).nanmean())


def micro_f1(confusion: Tensor) -> float:
    right, true, chosen = confusion
    return float(2 * right.sum() / (true + chosen).sum())
