"""What a row becomes: named arrays and a length."""

from dataclasses import dataclass
from typing import Any

import numpy as np

IGNORE = -100
"""The label of a token that is not learnt."""

Batch = dict[str, Any]
"""What `collate` makes of examples: tensors and plain values by name."""


@dataclass
class Example:
    fields: dict[str, Any]
    """Arrays, numbers, strings or lists of strings. Lists of numbers become int64 or float32 arrays."""
    length: int
    """Tokens, for packing and for dealing work out evenly."""
    truncated: bool = False
    origin: str = ""
    """`file:line`, filled in by the data layer."""
    lines_down: int = 0
    """For a piece of a text file: how many lines below its row's first line it starts."""
    notes: frozenset[str] = frozenset()
    """What happened to its row that the run should count aloud: names from `trainer.data.notes`."""
    seed: int = 0
    """Of its random numbers: a function of the run's seed, the epoch and the example, filled in by the loader."""
    place: int = 0
    """Orders the examples of an epoch as the data gives them. The loader fills it in."""
    is_training: bool = False
    """Whether it was loaded to be trained on, and not to be evaluated, so that `transform` may augment it."""

    def __post_init__(self) -> None:
        self.fields = {name: _as_field(value) for name, value in self.fields.items()}

    def __getitem__(self, name: str | int) -> Any:
        return self.fields[str(name)]

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def count_targets(self) -> int | None:
        """How many tokens are learnt; None unless this is a language example."""
        labels, ids = self.fields.get("labels"), self.fields.get("input_ids")
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.shape == getattr(ids, "shape", None):
            return int(np.count_nonzero(labels[1:] != IGNORE))
        return None


def learnt_spans(example: Example) -> list[np.ndarray]:
    """The tokens of each stretch that is learnt."""
    spans = []
    for name in [name for name in example.fields if name.endswith("labels")] or ["input_ids"]:
        labels = example.fields.get(name)
        if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "iu":
            is_learnt = np.concatenate([[False], labels != IGNORE, [False]])
            edges = np.flatnonzero(is_learnt[1:] != is_learnt[:-1]).tolist()
            spans += [labels[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return spans


def _as_field(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, (list, tuple)) and value and not isinstance(value[0], str):
        try:
            array = np.asarray(value)
        except ValueError:  # lists of uneven lengths, which are the task's own to collate
            return value
        return array.astype(np.float32) if array.dtype.kind == "f" else array
    if hasattr(value, "detach"):  # a torch tensor; numpy has no bfloat16
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    return value.item() if isinstance(value, np.generic) else value
