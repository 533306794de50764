"""The arithmetic that training a model takes, from its shapes and from what is frozen."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.forward.experts import expert_layers, experts_per_token
from trainer.forward.mixers import is_mixer

# These read the same input as their siblings, so that training one asks for no gradient of another's input.
SIDE_BY_SIDE = re.compile(r"\b(q|k|v|gate|up)_proj\b|\bin_proj_")
# Their work goes by the image or the sound, not by the token.
TOWERS = re.compile(r"vision|visual|audio|connector|projector")
CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn|cross_?att(n|ention)")
KEY_OR_VALUE = re.compile(r"[kv](_proj)?|key|value")

Side = Literal["input", "decoder", "cross"]
"""Whose tokens a module works on. Cross-attention has the decoder's queries and the input's keys."""


class FlopCounter:
    """Counts matrix products, forward and backward. Build it once the model's frozen weights are settled.

    Attention counts as the whole square of an example, or its whole window, as is the convention. Recomputation does
    not count. Only shapes are read, so parameters may be sharded or on the meta device.
    """

    def __init__(self, model: nn.Module) -> None:
        self.parameters = 0
        """The N of 6N: all that a token passes through, which leaves out idle experts and input embeddings."""
        self._decoder_parameters = 0
        self._per_token = self._per_decoder_token = self._per_target = 0.0
        self._per_pair: Counter[tuple[Side, int | None]] = Counter()  # by window
        config: Any = getattr(model, "config", None)
        self._config = config.get_text_config() if isinstance(config, PreTrainedConfig) else None
        self._has_towers = self._config is not None and self._config is not config
        self._head = getattr(model, "get_output_embeddings", lambda: None)()
        self._experts = expert_layers(model)
        self._top_k = experts_per_token(cast(PreTrainedModel, model)) if self._config is not None else None
        has_decoder = isinstance(model, PreTrainedModel) and model.config.is_encoder_decoder
        self._decoder = cast(PreTrainedModel, model).get_decoder() if has_decoder else None
        self._visit("", model, needs_gradient=False, share=1.0, side="input")

    def __call__(self, lengths: Sequence[int], targets: int, decoder_lengths: Sequence[int] | None = None) -> float:
        """FLOPs of training on examples of these lengths, with this many labelled tokens among them.

        For an encoder-decoder, `lengths` are the encoder's, and the decoder's too unless it has its own.
        """
        decoded = lengths if decoder_lengths is None else decoder_lengths
        sides = {"input": (lengths, lengths), "decoder": (decoded, decoded), "cross": (decoded, lengths)}
        attention = sum(
            cost * sum(queries * min(keys, window or keys) for queries, keys in zip(*sides[side], strict=True))
            for (side, window), cost in self._per_pair.items()
        )
        weights = self._per_token * sum(lengths) + self._per_decoder_token * sum(decoded)
        return weights + self._per_target * targets + attention

    def six_n(self, tokens: int, decoder_tokens: int | None = None) -> float:
        """The usual estimate, which knows nothing of lengths, labels or frozen weights."""
        decoded = tokens if decoder_tokens is None else decoder_tokens
        return 6.0 * ((self.parameters - self._decoder_parameters) * tokens + self._decoder_parameters * decoded)

    def _visit(self, name: str, module: Any, needs_gradient: bool, share: float, side: Side) -> bool:
        """Count a module whose input may need a gradient, and say whether its output does."""
        if self._has_towers and TOWERS.search(name):
            return needs_gradient or _trained(module)
        if module in self._experts:
            share = (self._top_k or module.num_experts) / module.num_experts
        if self._decoder is not None and (module is self._decoder or module is self._head):
            side = "decoder"
        elif side == "decoder" and CROSS_ATTENTION.fullmatch(name):
            side = "cross"
        elif side == "cross" and KEY_OR_VALUE.fullmatch(name):
            side = "input"
        own = list(module.parameters(recurse=False))
        if not isinstance(module, nn.Embedding):
            self._count_weights(module, own, needs_gradient, share, side)
        needs_gradient |= any(parameter.requires_grad for parameter in own)
        children = list(module.named_children())
        if name.isdigit():  # A block may declare its first norm last.
            needs_gradient |= any(_trained(child) for key, child in children if "input" in key)
        entering = needs_gradient
        for key, child in children:
            beside = SIDE_BY_SIDE.search(key) or key in ("lora_A", "base_layer")
            needs_gradient |= self._visit(key, child, entering if beside else needs_gradient, share, side)
        if _is_attention(module) and not any(_is_attention(inner) for inner in list(module.modules())[1:]):
            self._count_attention(module, needs_gradient, side)
        return needs_gradient

    def _count_weights(
        self, module: nn.Module, weights: list[nn.Parameter], needs_gradient: bool, share: float, side: Side
    ) -> None:
        parameters = round(share * sum(weight.numel() for weight in weights))
        self.parameters += parameters
        self._decoder_parameters += 0 if side == "input" else parameters
        cost = sum(2 * w.numel() * (1 + needs_gradient + w.requires_grad) for w in weights if w.ndim > 1)
        if module is self._head or module is getattr(self._head, "base_layer", None):
            self._per_target += cost
        elif side == "input":
            self._per_token += share * cost
        else:
            self._per_decoder_token += share * cost

    def _count_attention(self, module: Any, needs_gradient: bool, side: Side) -> None:
        config, window, index = self._config, None, getattr(module, "layer_idx", None)
        if config is not None and config.is_heterogeneous:
            config = config.per_layer_config[index or 0]
        if isinstance(module, nn.MultiheadAttention):
            width = 2 * module.embed_dim
        elif heads := getattr(config, "num_attention_heads", None):
            size = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", None)
            size = size or getattr(module, "key_value_proj_dim", None) or getattr(config, "hidden_size", 0) // heads
            width = heads * (size + getattr(module, "v_head_dim", size))
            kinds = getattr(config, "layer_types", None)
            if side == "cross":
                window = None
            elif not kinds or (index is not None and kinds[index % len(kinds)] == "sliding_attention"):
                # ModernBERT's `sliding_window` is the reach to one side.
                window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
        else:
            return
        self._per_pair[side, window] += 2 * width * (3 if needs_gradient else 1)


def _trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _is_attention(module: nn.Module) -> bool:
    return bool(re.search(r"(?<!Linear)(?<!Lightning)Attention$", type(module).__name__)) and not is_mixer(module)
