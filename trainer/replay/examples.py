"""The loss of each example of a step."""

import copy
import math
from typing import NamedTuple

from torch import Tensor

from trainer.base import BaseTrainer
from trainer.data import Example
from trainer.data.loader import LocalBatch
from trainer.step.global_loss import GlobalLossModule
from trainer.step.micro_batches import Step
from trainer.step.sums import Sums


class ExampleLoss(NamedTuple):
    origin: str
    loss: float
    """The mean over its targets."""
    targets: int


def score_examples(trainer: BaseTrainer) -> list[ExampleLoss]:
    """Of the step that was left before its update, the highest loss first. All ranks call this together."""
    module, loader, dims = trainer.train_module, trainer.train_dataloader, trainer.layout
    module.discard()
    loader.rewind()
    local = next(loader.steps.local_sequences(loader.position, 0, 1))
    examples, dummy = [example for sequence in local.sequences for example in sequence], local.dummy_example
    if trainer.step.rolled_out is not None:
        examples, dummy = trainer.step.rolled_out, trainer.step.dummy_example
    if isinstance(module, GlobalLossModule):
        return sorted(_score_together(trainer, examples), key=_worst_first)
    scores = []
    with module.model.evaluating():
        for number in range(max(trainer.world.all_gather_object(len(examples)))):
            own = examples[number : number + 1]  # A rank that has run out takes a dummy, as in training.
            origins, lengths = [each.origin for each in own], [each.length for each in own]
            micro_batches = [trainer.make_micro_batch([each]) for each in own]
            batch = LocalBatch(micro_batches, origins, lengths, copy.deepcopy(dummy), ends_epoch=False)
            step = Step(batch, trainer.step.number, dims, trainer.prepare)
            sums = Sums(dims)
            module.eval_step(step, trainer.compute_loss, sums)
            if own:
                loss = float(sums.values["loss"]) / max(1, step.own_targets)
                scores.append(ExampleLoss(origins[0], loss, step.own_targets))
    by_rank = trainer.world.all_gather_object(scores)[:: dims.sharing]
    return sorted((score for scores in by_rank for score in scores), key=_worst_first)


def _score_together(trainer: BaseTrainer, own: list[Example]) -> list[ExampleLoss]:
    """A loss over the whole batch has one for each example only if its `predictions` give that. Else they are NaN."""
    module, world = trainer.train_module, trainer.world
    with module.model.evaluating():
        parts = module.eval_step(trainer.step, trainer.compute_loss, Sums(trainer.layout))
    by_rank = world.all_gather_object({example.place: example.origin for example in own})
    origins = {place: origin for theirs in by_rank for place, origin in theirs.items()}
    losses = world.run_on_rank0(lambda: parts[0].rows.get("loss") if parts else None)
    values = losses.tolist() if isinstance(losses, Tensor) else [math.nan] * len(origins)
    return [ExampleLoss(origins[place], value, 1) for place, value in zip(sorted(origins), values, strict=True)]


def _worst_first(score: ExampleLoss) -> tuple[float, str]:
    return -score.loss if math.isfinite(score.loss) else -math.inf, score.origin
