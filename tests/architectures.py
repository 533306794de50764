"""Tiny configs of the kinds of model that the forward pass must tell apart, and the path that each should get.

Weights are large enough for a fault to show at 1e-4. Examples may have up to MAX_SEQ_LEN tokens; some need more than
24 to pass the windows and the rotary threshold, which are longer than any example of the start-up probe.
"""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 64
MAX_SEQ_LEN = 64

_TOKENS = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=None, initializer_range=0.2)
_DENSE = dict(
    _TOKENS,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=MAX_SEQ_LEN,
    tie_word_embeddings=False,
)
_MOE = dict(_DENSE, num_experts_per_tok=2, router_aux_loss_coef=0.1)
_MIXED = dict(_DENSE, head_dim=8, sliding_window=20, layer_types=["sliding_attention", "full_attention"])
_LONG_ROPE = dict(
    rope_type="longrope",
    rope_theta=100.0,
    factor=4.0,
    original_max_position_embeddings=16,
    short_factor=[1.0] * 4,
    long_factor=[4.0] * 4,
)
_DELTA_RULE = dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
)
_THREE_AXES = dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1])

ARCHITECTURES = {
    "llama": dict(_DENSE, model_type="llama"),
    "tied": dict(_DENSE, model_type="llama", tie_word_embeddings=True),
    "gpt2": dict(
        _TOKENS,
        model_type="gpt2",
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=MAX_SEQ_LEN,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    ),
    "qwen3": dict(_DENSE, model_type="qwen3", head_dim=16),
    "head_bias": dict(_DENSE, model_type="phi"),
    "sliding_window": dict(_DENSE, model_type="mistral", sliding_window=20),
    "capped_logits": dict(_MIXED, model_type="gemma3_text", final_logit_softcapping=2.0, query_pre_attn_scalar=8),
    "capped_attention": dict(
        _MIXED, model_type="gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=1.0, query_pre_attn_scalar=8
    ),
    "multiplied_logits": dict(_DENSE, model_type="cohere", logit_scale=0.5),
    "divided_logits": dict(_DENSE, model_type="granite", logits_scaling=4.0, attention_multiplier=0.2),
    "alibi": dict(_TOKENS, model_type="bloom", hidden_size=32, n_layer=2, n_head=4),
    "convolution": dict(_DENSE, model_type="lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8),
    "state_space": dict(_TOKENS, model_type="mamba", hidden_size=32, num_hidden_layers=2, state_size=4),
    "mixtral": dict(_MOE, model_type="mixtral", num_local_experts=4),
    "qwen3_moe": dict(_MOE, model_type="qwen3_moe", num_experts=8, moe_intermediate_size=16, head_dim=8),
    "sinks": {
        **_MOE,
        **_MIXED,
        "model_type": "gpt_oss",
        "num_local_experts": 4,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
    "qwen3_5": dict(_DENSE, **_DELTA_RULE, model_type="qwen3_5_text", rope_parameters=_THREE_AXES),
    "qwen3_next": dict(
        _MOE,
        **_DELTA_RULE,
        model_type="qwen3_next",
        num_experts=4,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "nemotron_h": dict(
        {name: value for name, value in _DENSE.items() if name != "num_hidden_layers"},
        model_type="nemotron_h",
        layers_block_type=["linear_attention", "full_attention", "mlp"],
        head_dim=8,
        mamba_num_heads=4,
        mamba_head_dim=8,
        n_groups=2,
        ssm_state_size=4,
        chunk_size=16,
    ),
    "long_rope": dict(_DENSE, model_type="llama", rope_parameters=_LONG_ROPE),
}

# All have a chunked loss, and all but these run without padding.
PADDED = {"alibi"}
ONE_AT_A_TIME = {"long_rope"}
MIXTURES = {"mixtral", "qwen3_moe", "sinks", "qwen3_next"}


def build(name, *, attention=None, seed=0, **overrides):
    """The same fp32 model for the same arguments."""
    config = AutoConfig.for_model(**copy.deepcopy({**ARCHITECTURES[name], **overrides}))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # States must last, or one that leaked into the next example would not show.
            weight.data.uniform_(-4, -2)
    return model
