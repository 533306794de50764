"""How well predicted scores follow the true ones."""

import torch
from torch import Tensor


def correlations(predicted: Tensor, true: Tensor) -> dict[str, float]:
    """Both are [examples, outputs], and the outputs' figures are averaged. A constant column gives NaN."""
    pairs = list(zip(predicted.double().T, true.double().T, strict=True))
    return {
        "pearson": sum(_pearson(one, other) for one, other in pairs) / len(pairs),
        "spearman": sum(_pearson(_ranks(one), _ranks(other)) for one, other in pairs) / len(pairs),
    }


def _pearson(one: Tensor, other: Tensor) -> float:
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / (one.norm() * other.norm()))


def _ranks(values: Tensor) -> Tensor:
    """Equal values share the mean of their ranks."""
    _, groups, counts = torch.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[groups].masked_fill(values.isnan(), torch.nan)
