"""The built-in loss, and a perplexity that survives a family which wraps that loss in its own."""

from collections.abc import Callable
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from trainer.data import IGNORE
from trainer.forward import Batch, CausalForward
from trainer.loss import Loss
from trainer.step.sums import as_loss

CROSS_ENTROPY = "surefoot:cross-entropy"


class NextTokenLoss:
    def __init__(self) -> None:
        self._calls: list[tuple[Tensor, Tensor | int]] | None = None
        """While a batch is evaluated: the sum and the count of each call."""

    def __call__(self, model: nn.Module, forward: CausalForward | None, batch: Batch) -> Tensor | Loss:
        result: Tensor | Loss
        if forward is not None:
            result = forward.loss(batch["packed"])
        else:
            output = model(batch["input_ids"])
            logits, targets = getattr(output, "logits", output)[:, :-1], batch["labels"][:, 1:]
            result = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
        if self._calls is not None:
            count = len(batch["packed"]["predictors"]) if forward else (targets != IGNORE).sum()
            self._calls.append((as_loss(result).total.clone(), count))
        return result

    def noting_cross_entropy(self, eval_step: Callable[[Batch], Tensor | Loss]) -> Callable[[Batch], Loss]:
        """`eval_step`, with what its calls of this loss came to as one more metric."""

        def noting(batch: Batch) -> Loss:
            calls = self._calls = []
            try:
                loss = as_loss(eval_step(batch))
            finally:
                self._calls = None
            total = sum((each for each, _ in calls), loss.total.new_zeros(()))
            count = sum(each for _, each in calls)
            metrics, counts = {**loss.metrics, CROSS_ENTROPY: total}, {**loss.counts, CROSS_ENTROPY: count}
            return replace(loss, metrics=metrics, counts=counts)

        return noting
