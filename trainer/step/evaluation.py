"""Score the evaluation sets, each example once on any number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.data import StepLoader
from trainer.step.micro_batches import Step
from trainer.step.train_module import ComputeLoss, TrainModule


class Totals(NamedTuple):
    sums: dict[str, Tensor]
    targets: int


def sum_over_set(
    module: TrainModule,
    loader: StepLoader,
    compute_loss: ComputeLoss,
    max_steps: int | None,
    before_step: Callable[[], None],
) -> Totals:
    """Each sum of `compute_loss` over one set, or over its first `max_steps` batches."""
    sums = module.reduction.new_sums()
    targets = 0
    with module.model.evaluating(), closing(loader):
        for number, local_batch in enumerate(islice(loader, max_steps), 1):
            before_step()
            step = Step(local_batch, number, module.dims, loader.prepare)
            module.eval_step(step, compute_loss, sums)
            targets += step.targets
    return Totals(sums.all_reduce(), targets)


def name_metrics(
    sets: Mapping[str, Totals], compute_metrics: Callable[[dict[str, Tensor]], dict[str, float]]
) -> dict[str, float]:
    """`eval/<set>/<metric>` for each named set, and `eval/<metric>` over all their targets together."""
    parts = list(sets.values())
    all_sums = {name: torch.stack([part.sums[name] for part in parts]).sum(0) for name in parts[0].sums}
    overall = Totals(all_sums, sum(part.targets for part in parts))
    metrics: dict[str, float] = {}
    for name, (sums, targets) in {"": overall, **sets}.items():
        prefix = f"eval/{name}/" if name else "eval/"
        means = {key: value / max(1, targets) for key, value in sums.items()}
        metrics |= {prefix + key: float(value) for key, value in compute_metrics(means).items()}
    return metrics
