"""Score the evaluation sets, each example once on any number of ranks."""

from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.data import StepLoader
from trainer.loss import Rows
from trainer.step.micro_batches import Step
from trainer.step.next_token import CROSS_ENTROPY
from trainer.step.rows import Part, gather_on_host, join
from trainer.step.sums import with_counts
from trainer.step.train_module import ComputeLoss, TrainModule


class Totals(NamedTuple):
    sums: dict[str, Tensor]
    targets: int
    predictions: Rows
    """In the order of the set, on every rank."""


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
    predictions: list[Part] = []
    with module.model.evaluating(), closing(loader):
        for number, local_batch in enumerate(islice(loader, max_steps), 1):
            before_step()
            step = Step(local_batch, number, module.dims, loader.prepare)
            predictions += module.eval_step(step, compute_loss, sums)
            targets += step.targets
    predictions = gather_on_host(predictions, module.dims)
    return Totals(sums.all_reduce(), targets, join(predictions) if predictions else {})


def add_up(sets: Mapping[str, Totals]) -> dict[str, Totals]:
    """Each set's totals, and under the name "" those of all sets together."""
    if "" in sets:
        return dict(sets)
    parts = list(sets.values())
    sums = {name: torch.stack([part.sums[name] for part in parts]).sum(0) for name in parts[0].sums}
    predicted = [(number, part.predictions) for number, part in enumerate(parts) if part.predictions]
    in_turn = [Part((number,) * len(next(iter(rows.values()))), rows) for number, rows in predicted]
    return {"": Totals(sums, sum(part.targets for part in parts), join(in_turn) if in_turn else {}), **sets}


def name_metrics(
    sets: Mapping[str, Totals],
    compute_metrics: Callable[[dict[str, Tensor]], dict[str, float]],
    score_predictions: Callable[[Rows], dict[str, float]],
) -> dict[str, float]:
    """`eval/<set>/<metric>` for each named set, and `eval/<metric>` for the one whose name is empty."""
    metrics: dict[str, float] = {}
    for name, (sums, targets, predictions) in sets.items():
        means = {key: value / count for key, (value, count) in with_counts(sums, max(1, targets)).items()}
        cross_entropy = means.pop(CROSS_ENTROPY, None)
        figures = dict(compute_metrics(means))
        if cross_entropy is not None and not cross_entropy.isnan():
            figures.setdefault("perplexity", float(cross_entropy.exp()))
        if predictions:
            figures |= score_predictions(predictions)
        prefix = f"eval/{name}/" if name else "eval/"
        metrics |= {prefix + key: float(value) for key, value in figures.items()}
    return metrics
