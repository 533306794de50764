"""Cross-entropy from hidden states, without ever holding all the logits."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.data import IGNORE
from trainer.forward.chunked_head import score_in_chunks
from trainer.forward.head import (
    Head,
    final_logits,
    in_chunks,
    is_plain_linear,
    through_final_logits,
    vocab_parallel_head,
)
from trainer.forward.kernel import Kernel


def token_losses(hidden: Tensor, head: Head, targets: Tensor, vocabulary: int) -> Tensor:
    """Each target's cross-entropy."""
    return _cross_entropy(hidden, head, targets, vocabulary, summed=False)


def summed_loss(hidden: Tensor, head: Head, targets: Tensor, vocabulary: int) -> Tensor:
    """The sum of `token_losses`. For a trained linear layer it takes three matrix products in place of four."""
    return _cross_entropy(hidden, head, targets, vocabulary, summed=True)


def _cross_entropy(hidden: Tensor, head: Head, targets: Tensor, vocabulary: int, summed: bool) -> Tensor:
    parallel = vocab_parallel_head(head.layer)
    if parallel or is_plain_linear(head.layer):
        (losses,) = score_in_chunks(partial(score_targets, head, targets), hidden, head.layer, summed=summed)
        return parallel.group.all_reduce(losses) if parallel else losses

    def through_the_layer(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(hidden), targets, reduction="none")

    losses = in_chunks(through_the_layer, hidden, targets, vocabulary=vocabulary)
    return losses.sum() if summed else losses


def score_targets(
    head: Head, all_targets: Tensor, logits: Tensor, rows: slice, factors: Tensor | None
) -> tuple[Tensor]:
    """Under tensor parallelism, `logits` are this rank's part of the vocabulary, and the loss is of its own targets."""
    targets = own_targets = all_targets[rows]
    changes = {"scale": head.scale, "cap": head.cap}
    (log_total,) = log_sum_exp(logits, **changes)
    if parallel := vocab_parallel_head(head.layer):
        start, length = parallel.group.local_range(parallel.layer.out_features)
        own_targets = (targets - start).masked_fill((targets < start) | (targets >= start + length), IGNORE)
        log_total = parallel.group.all_gather(log_total[:, None], -1, parallel.group.size).logsumexp(-1)
    elsewhere = own_targets == IGNORE
    chosen = logits.gather(1, own_targets.masked_fill(elsewhere, 0)[:, None])[:, 0]
    losses = (log_total - final_logits(chosen, head.scale, head.cap)).masked_fill_(elsewhere, 0)
    if factors is not None:
        write_gradient(logits, log_total, own_targets, factors.masked_fill(targets == IGNORE, 0), **changes)
    return (losses,)


def _log_sum_exp(logits: Tensor, *, scale: float, cap: float | None) -> tuple[Tensor]:
    return (final_logits(logits, scale, cap).logsumexp(-1),)


def _write_gradient(
    logits: Tensor, log_total: Tensor, targets: Tensor, factors: Tensor, *, scale: float, cap: float | None
) -> tuple[()]:
    final = final_logits(logits, scale, cap)
    gradient = subtract_one_hot((final - log_total[:, None]).exp_(), targets).mul_(factors[:, None])
    logits.copy_(through_final_logits(gradient, final, scale, cap))
    return ()


def subtract_one_hot(probabilities: Tensor, targets: Tensor) -> Tensor:
    """In place. An ignored target takes nothing away."""
    if torch.compiler.is_compiling():  # A comparison fuses with its neighbours, and a scatter does not.
        words = torch.arange(probabilities.shape[1], device=targets.device)
        return probabilities.sub_((words == targets[:, None]).float())
    places = targets[:, None]
    return probabilities.scatter_add_(1, places.clamp(min=0), -(places != IGNORE).float())


log_sum_exp = Kernel(_log_sum_exp, sliced=True)
write_gradient = Kernel(_write_gradient, sliced=True)
