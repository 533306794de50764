"""Attention with sinks or a soft cap, which torch's fused kernels lack, a block of queries at a time.

No scores are kept. The backward pass computes each block's again, so memory grows with an example's length and not
with its square.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainer.device import device_kind
from trainer.dry_run import dry_run_of
from trainer.forward.fused_ops import Saved
from trainer.rng import preserved_rng, torch_generators

QUERIES = {"cpu": 128, "cuda": 1024}
"""The most in a block. A block meets only the keys that some of its queries see."""
SCORES = {"cpu": 2**22, "cuda": 2**26}
"""The most in a block, over all examples and heads, as long as that leaves it `FEWEST_QUERIES`."""
FEWEST_QUERIES = 16


@dataclass(frozen=True)
class Scoring:
    """How scores become weights."""

    scale: float
    reach: tuple[int, int]
    """How many earlier and how many later tokens a query sees. -1 is all."""
    softcap: float | None
    dropout: float


def attend_blockwise(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring) -> Tensor:
    """States and the result are [examples, length, heads, head size]. `sinks` [heads] are scores of no token."""
    grouped = query.unflatten(2, (key.shape[2], -1))
    states = (each.transpose(1, 2).contiguous() for each in (grouped, key, value))
    return _Blockwise.apply(*states, sinks, scoring).transpose(1, 2).flatten(2, 3)


class _Saved(Saved):
    scoring: Scoring
    rng_states: list[Tensor]


class _Blockwise(torch.autograd.Function):
    """Keys and values are [examples, key heads, length, size], and queries [..., length, group, size]."""

    @staticmethod
    def forward(
        ctx: _Saved, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, *([] if sinks is None else [sinks]))
        ctx.scoring = scoring
        ctx.rng_states = [each.get_state() for each in torch_generators()] if scoring.dropout else []
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        for queries, keys in _blocks(query, scoring):
            block = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            output[:, :, queries] = _attend(scoring, queries.start - keys.start, *block, sinks)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Saved, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        query, key, value, *sinks = inputs
        d_query = torch.empty_like(query)
        d_key, d_value, *d_sinks = (torch.zeros_like(each, dtype=torch.float32) for each in inputs[1:])
        with preserved_rng(gpu=bool(ctx.rng_states), only_torch=True):
            for generator, state in zip(torch_generators(), ctx.rng_states, strict=False):
                generator.set_state(state)
            for queries, keys in _blocks(query, ctx.scoring):
                block = query[:, :, queries], key[:, :, keys], value[:, :, keys], *(each.float() for each in sinks)
                leaves = [each.detach().requires_grad_() for each in block]
                with torch.enable_grad():
                    output = _attend(ctx.scoring, queries.start - keys.start, *leaves)
                d_query[:, :, queries], *parts = torch.autograd.grad(output, leaves, d_output[:, :, queries])
                for total, part in zip((d_key[:, :, keys], d_value[:, :, keys], *d_sinks), parts, strict=True):
                    total += part
        return d_query, d_key, d_value, d_sinks[0] if sinks else None, None


def _blocks(query: Tensor, scoring: Scoring) -> Iterator[tuple[slice, slice]]:
    """Each block's queries, and the keys that they see."""
    examples, key_heads, length, group, _ = query.shape
    earlier, later = (length if each < 0 else each for each in scoring.reach)
    kind = device_kind(query)
    widest = min(length, earlier + later + QUERIES[kind])
    size = min(QUERIES[kind], max(FEWEST_QUERIES, SCORES[kind] // (examples * key_heads * group * widest)))
    starts = range(0, length, size)
    for start in starts[-2:] if dry_run_of(query) else starts:  # A plan needs only the block with the most memory.
        yield slice(start, start + size), slice(max(0, start - earlier), start + size + later)


def _attend(
    scoring: Scoring, offset: int, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """One block, whose first query is the token of key number `offset`."""
    queries, group = query.shape[2:4]
    earlier, later = (queries + key.shape[2] if each < 0 else each for each in scoring.reach)
    seen = key.new_ones(queries, key.shape[2], dtype=torch.bool).tril(offset + later).triu(offset - earlier)
    # Scores in the hundreds have no fractions in bf16. A GPU multiplies in bf16 all the same, as transformers does.
    dtype = torch.float32 if device_kind(query) == "cpu" else value.dtype
    with torch.autocast(query.device.type, enabled=False):  # The backward pass has none, and must find the same scores.
        scores = (query.flatten(2, 3).to(dtype) @ key.to(dtype).mT).float().unflatten(2, (queries, group))
        if scoring.softcap is None:
            scores = scores * scoring.scale
        else:
            scores = torch.tanh(scores * (scoring.scale / scoring.softcap)) * scoring.softcap
        scores = scores.masked_fill(~seen[:, None], -torch.inf)
        if sinks is None:
            weights = scores.softmax(-1)
        else:
            column = sinks.float().view(-1, 1, group, 1).expand(*scores.shape[:-1], 1)
            weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
        weights = F.dropout(weights.to(value.dtype), scoring.dropout)
        return (weights.flatten(2, 3) @ value).unflatten(2, (queries, group))
