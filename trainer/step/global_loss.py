"""A loss over the whole global batch, in the memory of one micro-batch: gradient caching.

Each micro-batch runs once without a graph, for its representations. Every rank then takes the loss of all of them, and
its gradient by each. Each micro-batch runs again, and carries its part of that gradient back to the weights.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from trainer.config import Recipe
from trainer.errors import UserError
from trainer.forward import Batch
from trainer.loss import Loss, Rows
from trainer.model.parallel_model import ParallelModel
from trainer.rng import seeded
from trainer.step.autograd_graph import leaves_of
from trainer.step.buffers import BufferBackup
from trainer.step.example_rng import ExampleRng, Purpose
from trainer.step.micro_batches import Step
from trainer.step.rows import Part, check_rows, gather_on_device, join
from trainer.step.sums import Sums, as_loss
from trainer.step.train_module import ComputeLoss, TrainModule

SEEDS = "surefoot:seeds"
DRIFT, SIZE = "representations/drift", "representations/size"
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
"""How far the two passes may differ, as a share of their norm. Kernels may round otherwise without a graph."""


class GlobalLossModule(TrainModule):
    """`compute_loss` is given the representations of the global batch, in its order, in place of a micro-batch."""

    def __init__(
        self, model: ParallelModel, args: Recipe, example_rng: ExampleRng, represent: Callable[[Batch], Rows]
    ) -> None:
        super().__init__(model, args, example_rng)
        self.represent = represent
        self._before_first_pass = BufferBackup(model.module)

    def accumulate(
        self, step: Step, compute_loss: ComputeLoss, sums: Sums, after_micro_batch: Callable[[], None]
    ) -> None:
        keeps_graph = self._keeps_first_graph(step)
        cached = self._first_pass(step, range(int(keeps_graph), step.num_micro_batches))
        for number in range(step.num_micro_batches):
            with self.training_pass(step, number):
                live = self._represent(step, number)
                if number == 0:
                    cached = [_cut_off(live), *cached] if keeps_graph else cached
                    loss = self._differentiate(step, compute_loss, cached)
                if number or not keeps_graph:
                    _add_drift(sums, live.rows, cached[number].rows, is_real=number < len(step.micro_batches))
                self.backward(_surrogate(live.rows, cached[number].rows), number)
            del live
            after_micro_batch()
        sums.add_loss(loss, weight=float(self.dims.data_rank == 0))  # Every rank has all of it.

    def settle(self, totals: dict[str, float]) -> None:
        drift, size = totals.pop(DRIFT, 0.0), totals.pop(SIZE, 0.0)
        if drift > TOLERANCE[self.model.dtype] ** 2 * size:
            raise UserError(
                "`represent_examples` gave other values when it ran again on the same micro-batch, so the gradient "
                "would be wrong. Keep no state in it, and draw from the global generators or example_generators()."
            )

    def eval_step(self, step: Step, compute_loss: ComputeLoss, sums: Sums) -> list[Part]:
        self.on_phase("evaluating")
        parts = [self._represent(step, number) for number in range(step.num_micro_batches)]
        loss, places = self._score(step, compute_loss, parts)
        is_first = self.dims.data_rank == 0
        sums.add_loss(loss, weight=float(is_first))
        return [self.predictions_of(loss, places)] if is_first and loss.predictions else []

    def _keeps_first_graph(self, step: Step) -> bool:
        """Then that micro-batch runs only once, after the others' first pass.

        In an exact run its bits must not depend on being a rank's first. And buffers that a forward pass updates, such
        as spectral norm's, must meet the micro-batches in the same order both times.
        """
        return not self.args.train.exact and (step.num_micro_batches == 1 or not self._before_first_pass.places)

    def _first_pass(self, step: Step, numbers: range) -> list[Part]:
        """What it adds to buffers, such as BatchNorm's statistics, is undone, since the second pass adds it again."""
        self.on_phase("representing")
        self._before_first_pass.save()
        parts = []
        for number in numbers:
            not_the_last = self.model.running(0, step.num_micro_batches + 1)
            with not_the_last, torch.no_grad(), self.model.single_values.quietly():
                part = self._represent(step, number)
            parts.append(_cut_off(part))
        self._before_first_pass.restore()
        return parts

    def _represent(self, step: Step, number: int) -> Part:
        """With the same random numbers each time, and from a copy of the batch, which the family may edit."""
        micro_batch = step.micro_batch(number)
        batch = copy.deepcopy(step.batch_on_device(number)[0])
        with self._drawing("representations", micro_batch.seeds), self.model.autocast():
            rows = self.represent(batch)
        rows = check_rows(rows, len(micro_batch.places), "What `represent_examples` returns")
        return Part(micro_batch.places, rows | {SEEDS: micro_batch.seeds})

    def _score(self, step: Step, compute_loss: ComputeLoss, parts: list[Part]) -> tuple[Loss, tuple[int, ...]]:
        """The loss of all ranks' examples, and their places. A dummy is not among them."""
        by_rank = gather_on_device(parts[: len(step.micro_batches)], self.dims)
        everyone = [part for theirs in by_rank for part in theirs]
        rows = join(everyone)
        with self._drawing("loss", cast(list[int], rows.pop(SEEDS))):
            loss = as_loss(compute_loss(rows))
        return loss, tuple(sorted(place for part in everyone for place in part.places))

    def _differentiate(self, step: Step, compute_loss: ComputeLoss, parts: list[Part]) -> Loss:
        """Gives this rank's representations their gradients."""
        loss, _ = self._score(step, compute_loss, parts)
        self.warn_of_a_mean(loss, step.targets)
        objective = sum(loss.penalties.values(), loss.total)
        own = {id(value) for part in parts for value in part.rows.values()}
        if any(id(leaf) not in own for leaf in leaves_of(objective)):
            raise UserError(
                "compute_loss uses a weight, but with `represent_examples` it may use only what that returns. "
                "Return the weight from there, with a row for each example: `scale.expand(len(vectors))`."
            )
        if objective.requires_grad:  # It does not on a rank with no examples.
            (objective / max(1, step.targets)).backward()
        return loss

    @contextmanager
    def _drawing(self, purpose: Purpose, seeds: Sequence[int]) -> Iterator[None]:
        with seeded(purpose, *seeds, gpu=not self.dims.world.dry_run), self.example_rng.drawing_for(seeds, purpose):
            yield


def _cut_off(part: Part) -> Part:
    """Copies with no graph, which can take a gradient. A view would keep all of a larger tensor alive."""

    def leaf(value: Tensor) -> Tensor:
        return value.detach().clone().requires_grad_(value.is_floating_point())

    return Part(part.places, {name: leaf(x) if isinstance(x, Tensor) else x for name, x in part.rows.items()})


def _surrogate(live: Rows, cached: Rows) -> Tensor:
    """A number whose gradient by the live representations is the loss's by the cached ones: zeros, for a dummy."""
    terms = []
    for name, value in live.items():
        if isinstance(value, Tensor) and value.requires_grad:
            gradient = getattr(cached[name], "grad", None)
            terms.append((value * (torch.zeros_like(value) if gradient is None else gradient)).sum())
    if not terms:
        raise UserError("Nothing that `represent_examples` returns depends on a weight that is trained.")
    return sum(terms[1:], terms[0])


def _add_drift(sums: Sums, live: Rows, cached: Rows, is_real: bool) -> None:
    for name, value in live.items():
        if isinstance(value, Tensor) and isinstance(first := cached[name], Tensor) and value.requires_grad:
            sums.add(DRIFT, (value.detach().float() - first.detach()).square().sum() * is_real)
            sums.add(SIZE, first.detach().float().square().sum())
