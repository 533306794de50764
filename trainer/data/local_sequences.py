"""One rank's sequences in one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from trainer.data.encoding import Tally
from trainer.data.example import Example

Position = dict[str, Any]
"""The `epoch` and the `position` in its sequences. For a stream, also the cursor of each of this rank's `lanes`."""

Cut = Callable[[list[list[Example]]], list[list[Example]]]
"""For `train.exact`: a step's micro-batches, from all its sequences. Only the examples' lengths may be read."""

Gather = Callable[[Any], list[Any]]
"""Gives every rank's value on every rank, tensor- and context-parallel ones included."""


class LocalSequences(NamedTuple):
    sequences: list[list[Example]]
    """With a `Cut`, each is one micro-batch."""
    dummy_example: Example
    ends_epoch: bool
    state: Position
    """The loader's position after this step."""
    tally: Tally | None = None
    """When streaming: what this rank's lanes have read so far."""
