"""The figures and samples that wait for the next record, in a checkpoint."""

import torch

from trainer.aliases import StateDict
from trainer.checkpoint.contents import Checkpoint, LayoutAware, SplitState
from trainer.parallel.distributed import DistContext
from trainer.step.record import Record
from trainer.step.samples import join_ranks


class RecordState(LayoutAware):
    """Each rank has samples of its own. In another layout they are divided among the new ranks, in their order."""

    def __init__(self, record: Record, world: DistContext) -> None:
        self.record = record
        self.world = world

    def state_dict(self) -> SplitState:
        return SplitState(self.record.state_dict())

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        self.record.load_state_dict(own)
        if checkpoint.same_layout:
            return
        before = checkpoint.about["ranks"]
        heirs = min(before, self.world.size)
        inherited = [rank for rank in range(before) if rank * heirs // before == self.world.rank]
        states = (checkpoint.read_rank(rank, torch.device("cpu"))["record"] for rank in inherited)
        self.record.pending_samples = join_ranks(state.get("samples", {}) for state in states)
