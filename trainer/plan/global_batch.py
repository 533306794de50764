"""A plan runs two micro-batches, but a loss over the global batch holds the representations of all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from trainer.dry_run import DryRun
from trainer.loss import Rows
from trainer.parallel.dims import ParallelDims
from trainer.step import global_loss
from trainer.step.rows import Part, gather_on_device
from trainer.step.train_module import TrainModule
from trainer.tasks.retrieval import ANCHORS_AT_A_TIME


@contextmanager
def with_whole_batch(module: TrainModule, examples: int, dry_run: DryRun) -> Iterator[None]:
    """Inside, the loss gets rows for as many `examples` of this rank's, and for as many of each other rank's."""
    if not isinstance(module, global_loss.GlobalLossModule):
        yield
        return
    held: list[object] = []  # A real step keeps each row, and its gradient, to its end.

    def gather(parts: list[Part], dims: ParallelDims) -> list[list[Part]]:
        if (missing := examples - sum(len(part.places) for part in parts)) > 0:
            rest = _repeat_first_row(parts[-1].rows, missing)
            gradients = [torch.empty_like(x) for x in rest.values() if isinstance(x, Tensor) and x.requires_grad]
            held.extend([rest, gradients])
            parts = [*parts, Part((0,) * missing, rest)]
        return gather_on_device(parts, dims)

    at_a_time = ANCHORS_AT_A_TIME["cpu" if dry_run.target == "cpu" else "gpu"]
    with (
        patch.object(global_loss, "gather_on_device", gather),
        patch.object(module, "settle"),  # It compares values, which a plan lacks.
        patch.dict(ANCHORS_AT_A_TIME, cpu=at_a_time),
    ):
        yield


def _repeat_first_row(rows: Rows, times: int) -> Rows:
    first = torch.zeros(times, dtype=torch.int64)
    return {name: x.index_select(0, first) if isinstance(x, Tensor) else [x[0]] * times for name, x in rows.items()}
