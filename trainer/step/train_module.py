"""The arithmetic of a step: forward and backward passes, then the update. It knows no hook, request or folder."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.config import Recipe
from trainer.forward import Batch
from trainer.loss import Loss
from trainer.model.parallel_model import ParallelModel
from trainer.progress import note_progress
from trainer.rng import seeded
from trainer.step.autograd_graph import looks_like_a_mean
from trainer.step.buffers import BufferBackup
from trainer.step.determinism import backward, explaining_nondeterminism
from trainer.step.example_rng import ExampleRng
from trainer.step.micro_batches import Step
from trainer.step.reduction import ExactReduction, Reduction
from trainer.step.rows import Part, check_rows
from trainer.step.sums import Sums, as_loss
from trainer.step.trained_weights import TrainedWeights

logger = logging.getLogger("surefoot")

ComputeLoss = Callable[[Batch], Tensor | Loss]


class StepResult(NamedTuple):
    """The same on every rank."""

    loss: float
    """The mean over the global batch's targets."""
    grad_norm: float
    """Before clipping."""
    sums: dict[str, float]
    """The loss and each scalar of its `Loss`, summed over the global batch."""
    digest: str
    """Of the gradients' bits, before clipping."""


class TrainModule:
    """The trained model with its optimizer and scheduler. All ranks call each method together.

    A step is `begin_step`, `forward_backward`, and then `update` or `discard`.
    """

    trained_weights: TrainedWeights
    scheduler: LRScheduler
    last_result: StepResult

    def __init__(self, model: ParallelModel, args: Recipe, example_rng: ExampleRng) -> None:
        self.model = model
        self.args = args
        self.dims = model.dims
        self.example_rng = example_rng
        self.reduction = ExactReduction(model) if args.train.exact else Reduction(model)
        self.on_phase: Callable[[str], None] = note_progress
        """Is told what comes next. A hang report names the phase, and `surefoot plan` counts memory by it."""
        self._determinism_key = "train.exact" if args.train.exact else "debug.deterministic"
        self._buffers = BufferBackup(model.module)
        self._has_looked_for_a_mean = bool(self.dims.world.dry_run)

    @property
    def optimizer(self) -> Optimizer:
        return self.trained_weights.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self.trained_weights = TrainedWeights(self.model, optimizer)

    def begin_step(self) -> None:
        """Undo what a callback or an interrupted step may have left: gradients, and eval mode."""
        module = self.model.module
        module.zero_grad()
        if not module.training:
            module.train()
        self._buffers.save()
        self.trained_weights.begin_step()

    def forward_backward(
        self, step: Step, compute_loss: ComputeLoss, after_micro_batch: Callable[[], None]
    ) -> StepResult:
        """Accumulate the gradient of the global batch's mean loss, and clip it."""
        sums = self.reduction.new_sums()
        self.model.refresh()
        self.trained_weights.before_forward(self.scheduler)
        self.accumulate(step, compute_loss, sums, after_micro_batch)

        self.on_phase("reducing")
        gradients = self.reduction.gradients(self.optimizer)  # Gives an unused weight zeros, as FSDP does.
        terms = gradients.terms()
        for name, term in terms.items():
            sums.add(name, term)
        totals = sums.all_reduce()  # The step's one wait for the device.
        scalars = {name: float(value) for name, value in totals.items() if value.ndim == 0}
        self.settle(scalars)
        of_gradients = {name: scalars.pop(name) for name in terms}
        grad_norm = gradients.norm(of_gradients)
        gradients.clip(grad_norm, self.args.optimizer.max_grad_norm)
        digest = gradients.digest(of_gradients["gradients/digest"])
        self.last_result = StepResult(scalars["loss"] / max(1, step.targets), grad_norm, scalars, digest)
        return self.last_result

    def accumulate(
        self, step: Step, compute_loss: ComputeLoss, sums: Sums, after_micro_batch: Callable[[], None]
    ) -> None:
        """Each micro-batch's summed loss is divided by the count of targets on all ranks, and the reduction sums the
        ranks' gradients. So neither the size of a micro-batch nor the layout changes the result.
        """
        for number in range(step.num_micro_batches):
            batch, weight = step.batch_on_device(number)  # The weight is 0 where this rank has run out of data.
            micro_batch = step.micro_batch(number)
            with self.training_pass(step, number), self.example_rng.drawing_for(micro_batch.seeds, "loss"):
                with self.model.autocast():
                    loss = as_loss(compute_loss(batch))
                self.warn_of_a_mean(loss, micro_batch.targets)
                objective = sum(loss.penalties.values(), loss.total)
                self.backward(objective * (weight / max(1, step.targets)), number)
            sums.add_loss(loss, weight)
            after_micro_batch()

    @contextmanager
    def training_pass(self, step: Step, number: int) -> Iterator[None]:
        """Around one micro-batch's forward and backward pass."""
        with self.reduction.micro_batch(step, number), explaining_nondeterminism(self._determinism_key):
            self.on_phase("forward")
            yield

    def backward(self, objective: Tensor, micro_batch: int) -> None:
        self.on_phase("backward")
        if micro_batch == 0:
            self.trained_weights.check_ranks_agree()
        backward(objective, self.model.module)

    def settle(self, totals: dict[str, float]) -> None:
        """For another form of `accumulate`: check and remove what it has added to the sums for its own use."""

    def warn_of_a_mean(self, loss: Loss, targets: int) -> None:
        """It looks once, at the first loss over several targets."""
        if self._has_looked_for_a_mean or targets < 2:
            return
        self._has_looked_for_a_mean = True
        if looks_like_a_mean(loss.total, targets):
            logger.warning(
                f"compute_loss returned a mean, but must return the sum over the batch's {targets:,} targets, since "
                "the step divides by their count. As it is, the loss and its gradient are too small, and depend on "
                'the micro-batch size. Use reduction="sum", or multiply the mean by self.count_targets(batch).'
            )

    def digest_gradients(self) -> str:
        """Of the gradients as they are now. This waits for the device."""
        gradients = self.reduction.gradients(self.optimizer)
        (terms,) = self.dims.world.all_gather_numbers([float(gradients.digest_term())])
        return gradients.digest(sum(terms))

    def update(self) -> None:
        self.on_phase("optimizer")
        self.trained_weights.before_update(self.scheduler)
        with self.model.sharded() as module:
            with self.model.average.following():
                self.optimizer.step()
            module.zero_grad()

    def discard(self) -> None:
        """Drop the gradients, and what the forward passes have added to statistics such as batch norm's."""
        self.trained_weights.before_update(self.scheduler)
        with self.model.sharded() as module:
            self._buffers.restore()
            module.zero_grad()

    def eval_step(self, step: Step, compute_loss: ComputeLoss, sums: Sums) -> list[Part]:
        """Add this rank's part of one batch to `sums`, and return its predictions. For `model.evaluating()`."""
        predictions = []
        for number in range(step.num_micro_batches):
            self.on_phase("evaluating")
            batch, weight = step.batch_on_device(number)
            micro_batch = step.micro_batch(number)
            drawing = self.example_rng.drawing_for(micro_batch.seeds, "loss")
            # So every evaluation draws the same numbers as the last.
            with seeded("evaluation", *micro_batch.seeds, gpu=True), drawing, self.model.autocast():
                loss = as_loss(compute_loss(batch))
            sums.add_loss(loss, weight)
            if weight and loss.predictions:
                predictions.append(self.predictions_of(loss, micro_batch.places))
        return predictions

    def predictions_of(self, loss: Loss, places: tuple[int, ...]) -> Part:
        """As copies on the host, where a whole set's have room."""
        rows = check_rows(loss.predictions, len(places), "A Loss's predictions")
        return Part(places, {name: x.to("cpu", copy=True) if isinstance(x, Tensor) else x for name, x in rows.items()})
