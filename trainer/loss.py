"""What `compute_loss` returns when one summed tensor is not enough."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

Rows = dict[str, Tensor | Sequence[object]]
"""Tensors or lists by name, each with one row for each example."""


@dataclass
class Loss:
    """Sums over one micro-batch. The trainer divides each by the step's global count of targets, or by its own count.

    Every micro-batch of a run must give the same names, and sums of the same shapes.
    """

    total: Tensor
    """Trained, and recorded as `loss`."""
    penalties: dict[str, Tensor] = field(default_factory=dict)
    """Trained along with `total`, and recorded under their own names."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Not trained. Scalars are recorded; any shape reaches `compute_metrics` in an evaluation."""
    counts: dict[str, Tensor | int] = field(default_factory=dict)
    """For a metric that is not a sum over the targets: how many terms it has."""
    predictions: Rows = field(default_factory=dict)
    """An evaluation gathers these from the whole set, for `score_predictions`. Training ignores them."""
