"""Brings our attention into an unmodified model, through transformers' attention and mask registries.

In a packed call the mask function returns `VarlenMetadata`. The model hands them to each layer as it would a mask, so
they also reach a layer that is recomputed after the call. Any other call gets the attention that the model had.
"""

import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from trainer.forward.attention import VarlenMetadata, attend, attend_in_context

PREFIX = "surefoot_"
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
WITHOUT_ATTENTION = {"linear_attention", "conv", "mlp", "moe"}
HYBRID_LAYERS = ATTENTION_LAYERS | WITHOUT_ATTENTION | {"hybrid", "hybrid_sliding"}
"""Not sparse or chunked attention, which may be plain attention in examples as short as the probe's."""

_current: ContextVar[Callable[[int | None], VarlenMetadata] | None] = ContextVar("boundaries", default=None)


def layer_types(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def has_attention(config: PreTrainedConfig) -> bool:
    return not layer_types(config) or bool(layer_types(config) - WITHOUT_ATTENTION)


def packing_unsupported_reason(config: PreTrainedConfig, model: PreTrainedModel, known: Set[str]) -> str | None:
    """What rules packed calls out before any is tried. `known` are the types of layer that need not."""
    if others := layer_types(config) - known:
        return f"it has layers of type {', '.join(sorted(others))}"
    return None if model._can_set_attn_implementation() else "it has no attention that can be told where examples end"


def ordinary_attention(model: PreTrainedModel) -> str:
    """The attention for calls that are not packed."""
    own = model.config.get_text_config()._attn_implementation.removeprefix(PREFIX)
    return "sdpa" if own != "eager" and model._supports_sdpa else "eager"


def eager_attention(module: nn.Module) -> Any:
    """The plain attention function that a layer's own file defines, if it does."""
    return getattr(sys.modules[type(module).forward.__module__], "eager_attention_forward", None)


def set_attention(model: PreTrainedModel, name: str) -> None:
    """Choose the attention of the language model, and leave that of a vision tower."""
    kind = type(model.config.get_text_config())
    for module in model.modules():
        if type(config := getattr(module, "config", None)) is kind:
            config._attn_implementation = {"": name}


@contextmanager
def packed_call(varlen: VarlenMetadata, attends: bool = True) -> Iterator[None]:
    """`attends` is whether the model has attention, and so must ask for a mask."""
    windows = []

    def with_window(window: int | None) -> VarlenMetadata:
        windows.append(window)
        return replace(varlen, window=window)

    token = _current.set(with_window)
    try:
        yield
    finally:
        _current.reset(token)
    if attends and not windows:
        raise RuntimeError("The model's attention is not Surefoot's any more, so examples would see each other.")


def _mask(ordinary: str, **arguments: Any) -> Any:
    with_window = _current.get()
    if with_window is None:
        return AttentionMaskInterface()[ordinary](**arguments)
    return with_window(arguments.get("local_size"))


def _attention(
    ordinary: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(attention_mask, VarlenMetadata):
        attention = AttentionInterface().get_interface(ordinary, eager_attention(module))
        return attention(module, query, key, value, attention_mask, **options)
    for name, option in options.items():
        # Biases and sparse indices come as tensors. They may show only in examples longer than the probe.
        if isinstance(option, Tensor) and name not in ("position_ids", "s_aux"):
            raise NotImplementedError(f"its attention takes `{name}`")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    run = attend if attention_mask.context is None else attend_in_context
    dropout, sinks, softcap = options.get("dropout", 0.0), options.get("s_aux"), options.get("softcap")
    return run(query, key, value, attention_mask, scale=scale, dropout=dropout, sinks=sinks, softcap=softcap)[
        None
    ], None


for _ordinary in ("sdpa", "eager"):
    AttentionInterface.register(PREFIX + _ordinary, partial(_attention, _ordinary))
    AttentionMaskInterface.register(PREFIX + _ordinary, partial(_mask, _ordinary))
