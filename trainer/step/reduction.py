"""How a step's micro-batches and ranks add up: in the fastest order, or for `train.exact` in one fixed order."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from trainer.model.parallel_model import ParallelModel
from trainer.optim.gradients import ExactGradients, Gradients
from trainer.parallel.buffers import buffer_places, keeping_buffers, share_buffers
from trainer.parallel.ordered_sum import LocalOrderedSum, OrderedSum, ShardedOrderedSum
from trainer.rng import seeded
from trainer.step.exactness import BufferWatch, FrozenWeightWatch, refuse_batch_norm, refuse_inexact_optimizer
from trainer.step.micro_batches import Step
from trainer.step.sums import OrderedSums, Sums

logger = logging.getLogger("surefoot")

BUSY_ENOUGH = 0.8
"""The share of the ranks' turns that must have a micro-batch, or the run says so."""


class Reduction:
    """Each rank adds up its own micro-batches, and FSDP and an all-reduce add up the ranks."""

    def __init__(self, model: ParallelModel) -> None:
        self.model = model
        self.dims = model.dims
        self._buffer_places = list(buffer_places(model.module).values())

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Refuse one that this form cannot work with."""

    def new_sums(self) -> Sums:
        return Sums(self.dims)

    @contextmanager
    def micro_batch(self, step: Step, number: int) -> Iterator[None]:
        """Around its forward and backward pass.

        After a step's last, the weights have their gradients, and all ranks have the same buffers.
        """
        with self.model.running(number, step.num_micro_batches):
            if number < len(step.micro_batches):
                yield
            else:
                with keeping_buffers(self._buffer_places), self.model.single_values.quietly():
                    yield
        world = self.dims.world
        if number == step.num_micro_batches - 1 and self._buffer_places and world.size > 1 and not world.dry_run:
            share_buffers(self._buffer_places, len(step.lengths), world)

    def gradients(self, optimizer: Optimizer) -> Gradients:
        return Gradients(optimizer, self.dims.world)


class ExactReduction(Reduction):
    """The same bits on any number of ranks.

    The loader cuts micro-batches from the global batch and deals them out in turn, so micro-batch `i` runs on data
    rank `i % ranks`. Each has its own random numbers, and its gradients and losses are added in the order of `i`.
    """

    def __init__(self, model: ParallelModel) -> None:
        super().__init__(model)
        refuse_batch_norm(model.module, model.args)
        self._buffers = BufferWatch(model.module, model.args)
        editable = () if self.dims.world.dry_run else sorted(model.precision.editable)
        self._frozen = FrozenWeightWatch({name: model.unfreezing.weights[name] for name in editable}, model.args)
        self._has_described_load = False
        self._sum: OrderedSum
        if self.dims.mesh is None:
            self._sum = LocalOrderedSum(model.module, model.blocks)
        else:
            self._sum = ShardedOrderedSum(model.module, self.dims)

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if not self.dims.world.dry_run:
            refuse_inexact_optimizer(optimizer, self.dims.world.device, self.model.args)

    def new_sums(self) -> Sums:
        return OrderedSums(self.dims)

    @contextmanager
    def micro_batch(self, step: Step, number: int) -> Iterator[None]:
        if not self._has_described_load and (step.number == 1 or not step.ends_epoch):  # That one may be short.
            self._describe_load(step)
        if number == 0:
            self._frozen.before_step()
        ranks_with_data = step.global_micro_batches - number * self.dims.data_ranks
        with (
            self.model.running(number, step.num_micro_batches),
            self._sum.adding(ranks_with_data, is_first=number == 0),
            seeded("micro-batch", *step.micro_batch(number).seeds, gpu=not self.dims.world.dry_run),
            self._buffers.unchanged(),
        ):
            yield
        if number == step.num_micro_batches - 1:
            self._sum.finish()
            self._frozen.after_step()

    def gradients(self, optimizer: Optimizer) -> Gradients:
        return ExactGradients(optimizer, self.dims.world)

    def _describe_load(self, step: Step) -> None:
        self._has_described_load = True
        count, ranks = step.global_micro_batches, self.dims.data_ranks
        busy = count / (step.num_micro_batches * ranks)
        if busy < BUSY_ENOUGH and not self.dims.world.dry_run:
            logger.warning(
                f"train.exact: step {step.number} has {count} micro-batch{'es' * (count != 1)}, too few to keep "
                f"{ranks} data-parallel ranks busy. They idle {1 - busy:.0%} of the time. Use a number of ranks that "
                "divides the micro-batches, or begin the run with a smaller train.micro_batch_size."
            )
