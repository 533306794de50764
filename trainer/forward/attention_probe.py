"""Holds our attention against a model's own, layer by layer, at scores that the whole model's logits would not show.

A cap of 50 hardly touches a tiny model's scores, and a small multiplier after a layer hides whatever it gets wrong.
"""

from contextvars import ContextVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from trainer.forward.agreement import is_close
from trainer.forward.packing import PREFIX, eager_attention, packed_call, set_attention
from trainer.forward.varlen import VarlenMetadata

COMPARING = PREFIX + "comparing"
SPREADS = (0.5, 100.0)
"""Of the scores: so low that a sink takes its share, and so high that any cap bites."""

_differing: ContextVar[list[str]] = ContextVar("differing")


def differing_attention(tiny_model: PreTrainedModel, row: Tensor) -> str | None:
    """The class of the first layer whose eager attention on this example is not what ours gives."""
    set_attention(tiny_model, COMPARING)
    differing: list[str] = []
    token = _differing.set(differing)
    try:
        with packed_call(VarlenMetadata((len(row),), torch.tensor([0, len(row)], dtype=torch.int32), len(row))):
            tiny_model(input_ids=row[None], attention_mask=torch.ones_like(row)[None], use_cache=False)
    finally:
        _differing.reset(token)
    return next(iter(differing), None)


def _compare(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: VarlenMetadata, **options: object
) -> tuple[Tensor, None]:
    ours, own = AttentionInterface()[PREFIX + "eager"], eager_attention(module)
    seen = attention_mask.band(query.shape[2])
    mask = torch.zeros(1, 1, *seen.shape).masked_fill(~seen, torch.finfo().min)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    for spread in SPREADS if own else ():
        queries, keys, values = map(torch.randn_like, (query, key, value))
        states = queries * spread / query.shape[-1] ** 0.5 / scale, keys, values
        actual, expected = ours(module, *states, attention_mask, **options), own(module, *states, mask, **options)
        if not is_close(actual[0], expected[0]):
            _differing.get().append(type(module).__name__)
    return ours(module, query, key, value, attention_mask, **options)


AttentionInterface.register(COMPARING, _compare)
AttentionMaskInterface.register(COMPARING, AttentionMaskInterface()[PREFIX + "eager"])
