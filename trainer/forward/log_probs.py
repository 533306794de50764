"""A policy's log-probabilities and entropy at each target, without ever holding all the logits."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trainer.forward.chunked_head import score_in_chunks
from trainer.forward.cross_entropy import score_targets
from trainer.forward.head import Head, final_logits, in_chunks, is_plain_linear, vocab_parallel_head
from trainer.forward.kernel import Kernel


def token_log_probs(
    hidden: Tensor, head: Head, *, targets: Tensor, vocabulary: int, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """For `with_head`: each target's log-probability at the `temperature`, and the entropy, which has no gradient."""
    head = replace(head, scale=head.scale / temperature, cap=head.cap and head.cap / temperature)
    parallel = vocab_parallel_head(head.layer)
    if parallel or is_plain_linear(head.layer):
        losses, entropy = score_in_chunks(partial(_score, head, targets), hidden, head.layer, summed=False)
        return -(parallel.group.all_reduce(losses) if parallel else losses), entropy

    def through_the_layer(hidden: Tensor, targets: Tensor) -> Tensor:
        logs = head(hidden).log_softmax(-1)
        return torch.stack([logs.gather(1, targets[:, None])[:, 0], -(logs.exp() * logs).sum(-1).detach()], 1)

    both = in_chunks(through_the_layer, hidden, targets, vocabulary=vocabulary)
    return both[:, 0].clone(), both[:, 1].detach()


def _score(head: Head, targets: Tensor, logits: Tensor, rows: slice, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    log_total, mean = log_total_and_mean(logits, scale=head.scale, cap=head.cap)
    if parallel := vocab_parallel_head(head.layer):  # Each rank has a part of the vocabulary.
        group = parallel.group
        log_totals, means = (group.all_gather(each[:, None], -1, group.size) for each in (log_total, mean))
        log_total, mean = log_totals.logsumexp(-1), (log_totals.softmax(-1) * means).sum(-1)
    return *score_targets(head, targets, logits, rows, factors), log_total - mean


def _log_total_and_mean(logits: Tensor, *, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    """The mean is of the logits, weighted by their probabilities."""
    final = final_logits(logits, scale, cap)
    largest = final.amax(-1, keepdim=True)
    weights = (final - largest).exp_()
    total = weights.sum(-1)
    return total.log() + largest[:, 0], weights.mul_(final).sum(-1) / total


log_total_and_mean = Kernel(_log_total_and_mean, sliced=True)
