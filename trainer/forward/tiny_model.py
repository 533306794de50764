"""A small model with the same kinds of layer as a large one, built from its config."""

import copy
import re
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.forward.mixers import is_mixer
from trainer.forward.packing import layer_types

VOCABULARY = 64
POSITIONS = 16
MAX_PARAMETERS = 30_000_000

# The most that a setting may be, by its name. What starts only in a long example must start in a short one.
LIMITS = {
    r"(decoder_|src_|tgt_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions": POSITIONS,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|n_inner|d?_?ff|(q|kv)_lora_rank": 8,
    r"projector_(in|out)put_dim|vision_output_dim|hidden_size_per_layer_input": 8,
    r"linear_num_(key_|value_)?heads": 2,
    r"linear_(key_|value_)?head_dim": 16,
    r".*window(_size)?|local_attention|attention_chunk_size|floor_scale|log_scaling_n_floor": 4,
    r"(mamba_)?chunk_size|(mamba_d_|ssm_)state(_size)?|state_size": 8,
    r"attn_logit_softcapping": 1.0,
}
DEPTH = r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth"
WIDTH = r"(attention_)?hidden_size|d_model|n_embd|embed_dim|word_embed_proj_dim"
HEADS = r"(num|decoder)_attention_heads|n_heads?|num_heads"
KEY_HEADS = r"num_(key_value|kv)_heads"
MIXER_HEADS = r"mamba_(n|num)_heads|n_mamba_heads"
CENTRED = ("dt_bias", "dt_proj.bias", "sinks")
"""Far below zero, these would shut a state or a sink out."""
MIXER_EPSILON = 1e-3
"""A delta rule's output can be near zero. At the usual 1e-6, the norm after it would blow rounding up into a fault."""


def build_tiny_model(model: PreTrainedModel, attention: str) -> PreTrainedModel:
    """A copy of `model` in fp32, with random weights large enough for every layer to matter."""
    problem: Exception | None = None
    for narrow, layers in ((True, 2), (True, 8), (True, 1000), (False, 2)):
        try:
            config = _shrink(copy.deepcopy(model.config), narrow, layers)
            config._attn_implementation = attention
            return _build(model, config)
        except Exception as error:  # Sizes may be tied in ways that only the model knows: shrink fewer of them.
            problem = problem or error
    raise RuntimeError(f"no small copy of it could be built ({problem})")


def _build(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        outline = type(model)(copy.deepcopy(config))
    if sum(parameter.numel() for parameter in outline.parameters()) > MAX_PARAMETERS:
        raise ValueError("it stays too large")
    if missing := _layer_kinds(model) - _layer_kinds(outline):
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    tiny_model = type(model)(config).float().eval().requires_grad_(False)
    for name, parameter in tiny_model.named_parameters():
        if name.endswith(CENTRED):
            parameter.normal_(std=0.5)
        elif name.endswith("A_log"):
            parameter.uniform_(-4, -2)  # As it is drawn, a state may be all but gone after one token.
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)  # Biases and gates often start at zero.
    for layer in tiny_model.modules():
        # Gemma 4 leaves attention's scale to a norm's weights. Near 1 they saturate the softmax, and magnify rounding.
        if getattr(layer, "scaling", None) == 1:
            for weight in getattr(layer, "q_norm", torch.nn.Identity()).parameters():
                weight.mul_(weight.shape[-1] ** -0.5)
    for mixer in filter(is_mixer, tiny_model.modules()):
        for layer in mixer.modules():
            for name in vars(layer).keys() & {"eps", "variance_epsilon"}:
                setattr(layer, name, MIXER_EPSILON)
    generates = config.is_encoder_decoder and tiny_model.can_generate()
    # The classifiers among encoder-decoders refuse a text with no end.
    token = config.eos_token_id if config.is_encoder_decoder and not generates else 1
    names = ("input_ids", "decoder_input_ids") if generates else ("input_ids",)
    tiny_model(**dict.fromkeys(names, torch.full((1, 2), token)), use_cache=False)
    return tiny_model


def _layer_kinds(model: PreTrainedModel) -> set[str]:
    """The classes of its modules, and its types of layer. Adapters treat each token apart, and do not count."""
    return layer_types(model.config.get_text_config()) | {
        type(module).__name__
        for name, module in model.named_modules()
        if not type(module).__module__.startswith(("peft.", "torch.nn.modules.container")) and "lora_" not in name
    }


def _shrink(config: PreTrainedConfig, narrow: bool, layers: int) -> PreTrainedConfig:
    for name in config.sub_configs:
        if getattr(config, name, None) is not None:
            _shrink(getattr(config, name), narrow, layers)
    varying = sorted(config.per_layer_attributes or ())
    by_layer = list(config.per_layer_config) if varying else []
    config.per_layer_config = None
    for each in (config, *by_layer):
        _limit(each, narrow)
    overrides = _drop_layers(config, layers, [{name: getattr(each, name) for name in varying} for each in by_layer])
    config.per_layer_config = dict(enumerate(overrides)) or None
    return config


def _limit(config: PreTrainedConfig, narrow: bool) -> None:
    for pattern, limit in LIMITS.items():
        for name, value in _settings(config, pattern).items():
            setattr(config, name, min(value, type(value)(limit)))
    if isinstance(widths := vars(config).get("intermediate_size"), list):
        config.intermediate_size = [min(each, 8) for each in widths]
    for name, value in _settings(config, "pad_token_id|pad_index|decoder_start_token_id").items():
        setattr(config, name, min(value, 1))
    if narrow:
        _narrow(config)


def _narrow(config: PreTrainedConfig) -> None:
    """Fewer heads of the same size, since rotary settings depend on that size."""
    heads = max(_settings(config, HEADS).values(), default=0)
    width = max(_settings(config, WIDTH).values(), default=0)
    if width <= 128:
        return
    new_width = 2 * (width // heads) if heads and width % (4 * heads) == 0 else 128
    for name, value in _settings(config, f"{WIDTH}|mamba_d_ssm").items():
        setattr(config, name, max(1, value * new_width // width))
    for name, value in _settings(config, MIXER_HEADS).items():
        setattr(config, name, max(1, value * new_width // width))
    for name in _settings(config, "mamba_n_?groups|n_groups"):
        setattr(config, name, 1)
    for name, value in _settings(config, f"(swa_)?({HEADS}|{KEY_HEADS})").items():
        setattr(config, name, 2 if value >= heads else 1)


def _drop_layers(config: PreTrainedConfig, least: int, overrides: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep the first layers, up to where the config's lists have no new kind. Returns their `overrides`."""
    for name, depth in _settings(config, DEPTH).items():
        lists = {key: value for key, value in vars(config).items() if isinstance(value, list) and len(value) == depth}
        kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
        kept = min(depth, max([least, *(kinds.index(kind) + 1 for kind in kinds)]))
        rounds = 1
        # Gemma's last layers use the keys of earlier ones of their kind.
        if getattr(config, "num_kv_shared_layers", 0):
            if 2 * kept > depth:
                continue
            config.num_kv_shared_layers, rounds = kept, 2
        setattr(config, name, kept * rounds)
        for key, value in lists.items():
            setattr(config, key, value[:kept] * rounds)
        overrides = overrides[:kept] * rounds
    return overrides


def _settings(config: PreTrainedConfig, pattern: str) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(config).items()
        if type(value) in (int, float) and re.fullmatch(pattern, name)
    }
