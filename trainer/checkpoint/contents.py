"""What a checkpoint holds, and the two kinds of object whose state goes into it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from trainer.aliases import StateDict
from trainer.checkpoint.changes import Changes, is_under
from trainer.checkpoint.plain import from_bytes
from trainer.checkpoint.provenance import read_about
from trainer.checkpoint.shards import ShardReader
from trainer.parallel.dims import ParallelDims
from trainer.storage.bucket.pointer import open_content
from trainer.storage.ownership import About

IN_SHARDS = "surefoot:in-shards"
"""Stands in a rank's own state for a tensor that is stored with the shards."""


def is_in_shards(value: object) -> bool:
    return isinstance(value, str) and value == IN_SHARDS


class Stateful(Protocol):
    """An object whose state is small and plain. It is stored as it is, under its name, in each rank's file."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, saved: StateDict, /) -> None: ...


@dataclass
class SplitState:
    """One object's state, by where it is stored."""

    own: StateDict | None = None
    """In this rank's file. DCP would collapse the different values that ranks have under one key."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """In DCP's shards, by names that hold in every layout. These are the live tensors, not copies."""
    about: About = field(default_factory=dict)
    """In `surefoot.json`."""


class Checkpoint:
    """A verified checkpoint, opened on one rank. Reading it takes no collective."""

    def __init__(self, folder: Path, dims: ParallelDims, as_rank_0: bool = False) -> None:
        self.folder = folder
        self.about = read_about(folder)
        self.same_layout = (self.about["ranks"], self.about["layout"]) == (dims.world.size, dims.degrees)
        self.shards = ShardReader(folder)
        rank = dims.world.rank if self.same_layout and not as_rank_0 else 0
        self.own: dict[str, StateDict] = self.read_rank(rank, dims.world.device)
        """This rank's states by name. In another layout, rank 0's."""
        self.changes: Changes = {}
        """How the recipe differs from the one that it was trained with."""

    def read_rank(self, rank: int, device: torch.device) -> dict[str, StateDict]:
        with open_content(self.folder / f"rank_{rank}.pt") as file:
            return from_bytes(file.read(), device)

    def has_changed(self, *sections: str) -> bool:
        """Whether any of these keys of the recipe, or any key under them, has."""
        return any(is_under(key, sections) for key in self.changes)


class LayoutAware(ABC):
    """An object whose state is sharded, or is restored differently when the layout or the recipe has changed."""

    @abstractmethod
    def state_dict(self) -> SplitState:
        """All ranks call this together."""

    def check(self, own: StateDict, checkpoint: Checkpoint) -> None:  # noqa: B027 (most have nothing to refuse)
        """Refuse a checkpoint before any state has been loaded from it."""

    @abstractmethod
    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        """`own` is the `SplitState.own` that was stored."""
