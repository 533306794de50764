"""Attention within each example of a flat row."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.device import device_kind
from trainer.dry_run import dry_run_of
from trainer.forward.blockwise_attention import Scoring, attend_blockwise
from trainer.forward.cpu.attention import LONGEST_BY_PRODUCTS, attend_by_products
from trainer.forward.flash_attention import flash_attention, flash_works
from trainer.forward.varlen import VarlenMetadata as VarlenMetadata

LONGEST_PADDED = 512
"""Up to this length, a GPU is taken to lose more by a call for each example than by padding."""


@torch.compiler.disable  # Each batch has other lengths, and would be compiled anew.
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    varlen: VarlenMetadata,
    *,
    scale: float,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Inputs and result are [tokens, heads, head size]. Keys and values may have fewer heads than queries.

    `sinks` [heads] join each softmax as the scores of no token. With a `softcap`, tanh keeps the scores within it.
    """
    size, has_sinks = query.shape[-1], sinks is not None
    suits_flash = query.dtype == value.dtype == torch.bfloat16 and size == value.shape[-1] and softcap is None
    if suits_flash and flash_works(
        query.device, size, dropout > 0, varlen.window is not None, dry_run_of(query), has_sinks
    ):
        layout = varlen.cu_seqlens, varlen.max_seqlen, varlen.reach
        return flash_attention(query, key, value, *layout, scale, dropout, sinks)
    if has_sinks or softcap is not None:
        scoring = Scoring(scale, varlen.reach, softcap, dropout)
        wide_sinks = None if sinks is None else sinks.float()  # so that the examples' gradients add up in fp32
        return varlen.in_batches(partial(attend_blockwise, sinks=wide_sinks, scoring=scoring), (query, key, value))
    return _by_example(query, key, value, varlen, scale, dropout)


@torch.compiler.disable
def attend_in_context(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, sinks: Tensor | None = None, **options: Any
) -> Tensor:
    """`attend` for this rank's tokens of a row."""
    assert varlen.context is not None
    own_sinks = None if sinks is None else varlen.context.local_slice(sinks)
    attention = partial(attend, varlen=varlen, sinks=own_sinks, **options)
    # transformers' own functions return a contiguous tensor, and some models take a view of it.
    return varlen.context.attend(attention, query, key, value, sum(varlen.lengths)).contiguous()


def _by_example(
    query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, scale: float, dropout: float
) -> Tensor:
    """Neighbours of the same length go through as one batch."""
    runs = varlen.runs
    if len(runs) == 1:  # Splitting and joining would copy everything, forwards and backwards.
        return _same_length(query, key, value, runs[0], varlen, scale, dropout)
    is_short = varlen.max_seqlen <= min(LONGEST_PADDED, 4 * len(query) / len(varlen.lengths))
    if is_short and device_kind(query) == "cuda":
        return _padded(query, key, value, varlen, scale, dropout)
    sizes = [count * length for count, length in runs]
    parts = zip(query.split(sizes), key.split(sizes), value.split(sizes), runs, strict=True)
    return torch.cat([_same_length(*part, varlen, scale, dropout) for part in parts])


def _padded(query: Tensor, key: Tensor, value: Tensor, varlen: VarlenMetadata, scale: float, dropout: float) -> Tensor:
    places, mask = varlen.padded_layout
    rows = len(mask), varlen.max_seqlen

    def pad(states: Tensor) -> Tensor:
        states = _repeat_heads(states, query)
        padded = states.new_zeros(math.prod(rows), *states.shape[1:]).index_copy(0, places, states)
        return padded.unflatten(0, rows).transpose(1, 2)

    output = F.scaled_dot_product_attention(pad(query), pad(key), pad(value), mask, dropout, scale=scale)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, places)


def _same_length(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    run: tuple[int, int],
    varlen: VarlenMetadata,
    scale: float,
    dropout: float,
) -> Tensor:
    count, length = run
    mask, on_cpu = None, device_kind(query) == "cpu"
    if varlen.window is not None and varlen.window < length:
        mask = varlen.band(length)
    elif on_cpu and varlen.causal and query.dtype == torch.bfloat16 and not dropout and length <= LONGEST_BY_PRODUCTS:
        return attend_by_products(query, key, value, count, scale)
    if not on_cpu:
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    q, k, v = (states.unflatten(0, run).transpose(1, 2) for states in (query, key, value))
    causal = varlen.causal and mask is None
    output = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=on_cpu)
    return output.transpose(1, 2).flatten(0, 1)


def _repeat_heads(states: Tensor, query: Tensor) -> Tensor:
    """CUDA's memory-efficient kernel has no grouped-query attention, and torch would fall back on whole scores."""
    group = query.shape[1] // states.shape[1]
    return states if group == 1 else states.repeat_interleave(group, dim=1)
