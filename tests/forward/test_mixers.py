"""Hybrids beyond those of `architectures.py`, the faults that the start-up check must find, and scan kernels."""

import copy
import functools
import itertools
import logging
import sys
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.lfm2 import modeling_lfm2 as lfm2
from transformers.models.llama import modeling_llama as llama
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from tests.architectures import ARCHITECTURES, MAX_SEQ_LEN, build
from tests.forward.reference import LENGTHS
from tests.forward.test_causal import assert_trains_like
from trainer.forward import CausalForward, FlopCounter, mixers, packing, scans, varlen
from trainer.forward.causal_probe import choose_path

MAMBA_2 = dict(mamba_n_heads=8, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=16, mamba_n_groups=2)
OTHERS = {
    "bamba": dict(MAMBA_2, attn_layer_indices=[1]),
    "falcon_h1": dict(MAMBA_2, mamba_d_ssm=64, head_dim=8),
    "granitemoehybrid": dict(MAMBA_2, layer_types=["linear_attention", "full_attention"], num_local_experts=0),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, num_experts=1, mamba_d_state=4),
    "mamba2": dict(num_heads=8, head_dim=8, state_size=4, n_groups=2, chunk_size=16),
}


def assert_packs_and_trains(model):
    reference = copy.deepcopy(model)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert forward.packed
    assert_trains_like(reference, model, forward)


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_hybrids_train_without_padding_as_each_example_alone(model_type):
    settings = ARCHITECTURES["llama"] | OTHERS[model_type] | {"model_type": model_type, "router_aux_loss_coef": 0.0}
    assert_packs_and_trains(AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)))


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "state_space"])
def test_a_gpus_buckets_give_the_same_gradients(name, monkeypatch):
    monkeypatch.setattr(varlen, "device_kind", lambda _: "cuda")
    assert_packs_and_trains(build(name))


def test_a_mixers_adapters_see_the_whole_row_once():
    config = peft.LoraConfig(target_modules=["in_proj_qkv", "out_proj"], init_lora_weights=False)
    model, seen = peft.get_peft_model(build("qwen3_5"), config), []
    reference = copy.deepcopy(model)
    model.base_model.model.model.layers[0].linear_attn.out_proj.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].shape[:2])
    )
    assert_trains_like(reference, model, CausalForward(model, max_seq_len=MAX_SEQ_LEN))
    assert seen == [(1, sum(LENGTHS))]


def test_transformers_own_recomputation_keeps_the_examples_apart_and_its_functions_are_left_as_they_were():
    before, model = dict(vars(qwen3_5)), build("qwen3_5")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert_trains_like(build("qwen3_5"), model, forward)
    assert forward.packed and all(vars(qwen3_5)[name] is value for name, value in before.items())


def test_a_mixer_that_loses_its_mask_later_is_an_error_and_not_a_leak():
    model = build("convolution")
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(RuntimeError, match="Lfm2ShortConv is not told where examples end"):
        assert_trains_like(build("convolution"), model, forward)


def test_rounding_does_not_send_a_small_qwen3_5_to_the_padded_path():
    sizes = dict(hidden_size=1024, num_attention_heads=8, num_key_value_heads=2, linear_num_value_heads=16)
    config = AutoConfig.for_model("qwen3_5_text", **sizes, num_hidden_layers=4, tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert choose_path(model, MAX_SEQ_LEN, fast=True).reasons == []


def test_only_a_hybrids_attention_layers_count_flops_by_the_square():
    count = FlopCounter(build("qwen3_5"))
    assert count([20], 0) - count([10, 10], 0) == (400 - 200) * 3 * 2 * 2 * 4 * 16


# Planted faults


def reasons(model):
    plan = choose_path(model, MAX_SEQ_LEN, fast=True)
    assert not plan.path.packed
    return plan.reasons[0]


@pytest.mark.parametrize(
    "name, function",
    [
        ("convolution", "causal_conv1d_fn"),
        ("qwen3_5", "torch_chunk_gated_delta_rule"),
        ("nemotron_h", "mamba2_chunk_scan"),
        ("state_space", "mamba_selective_scan"),
    ],
)
def test_the_check_finds_a_scan_that_nobody_has_listed(name, function, monkeypatch):
    monkeypatch.setattr(mixers, "SCANS", {**scans.SCANS, "causal_conv1d_update": scans.CONVOLUTION})
    del mixers.SCANS[function]
    assert reasons(build(name)) == "without padding its results change"


@pytest.mark.parametrize("size, in_training", [(1e-9, False), (1.0, True)], ids=["faint", "in training only"])
def test_the_check_finds_a_leak_beside_the_scans(size, in_training, monkeypatch):
    def forward(self, hidden_states, **kwargs):
        leak = size * hidden_states.cumsum(1) if self.training or not in_training else 0
        return own(self, hidden_states, **kwargs) + leak

    model, own = build("convolution"), lfm2.Lfm2ShortConv.forward
    assert mixers.is_mixer(model.model.layers[0].conv)
    monkeypatch.setattr(lfm2.Lfm2ShortConv, "forward", forward)
    assert reasons(model).endswith("its results change" if in_training else "its examples see each other")


def test_a_hybrid_that_leaks_is_padded_trains_right_and_says_why(monkeypatch):
    monkeypatch.setattr(scans, "_with_gaps", lambda call, _, tokens: call(tokens[0][None])[0])
    model = build("qwen3_5")
    with mock.patch.object(logging.getLogger("surefoot"), "info") as info:
        forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    info.assert_called_with("Forward pass: padded, chunked loss (without padding its results change).")
    assert_trains_like(build("qwen3_5"), model, forward)


def test_the_check_reaches_a_kind_of_layer_that_comes_only_at_the_end(monkeypatch):
    model = build("convolution", num_hidden_layers=12, layer_types=["full_attention"] * 11 + ["conv"])
    monkeypatch.setattr(scans, "_with_gaps", lambda call, _, tokens: call(tokens[0][None])[0])
    assert reasons(model) == "without padding its results change"


@pytest.mark.parametrize("name, dropped", [("sinks", "sinks"), ("capped_attention", "softcap")])
def test_the_check_finds_a_dropped_sink_or_cap(name, dropped, monkeypatch):
    attend = packing.attend
    monkeypatch.setattr(packing, "attend", lambda *states, **options: attend(*states, **options | {dropped: None}))
    model = build(name, attn_logit_softcapping=50.0, query_pre_attn_scalar=256)
    assert reasons(model).startswith("without padding")


@pytest.mark.parametrize("extra", ["cap", "sink"])
def test_the_check_finds_a_cap_or_sink_that_only_the_models_own_attention_knows(extra, monkeypatch):
    """Each is too weak to show in a tiny model's logits."""

    def attention(module, *states, **options):
        if extra == "cap":
            return gemma2.eager_attention_forward(module, *states, **options, softcap=500.0)
        with_sinks = SimpleNamespace(**vars(module), sinks=torch.zeros(states[0].shape[1]))
        return gpt_oss.eager_attention_forward(with_sinks, *states, **options)

    def forward(self, *args, **kwargs):
        return 1e-6 * own(self, *args, **kwargs)[0], None

    own = llama.LlamaAttention.forward
    monkeypatch.setattr(llama, "eager_attention_forward", attention)
    monkeypatch.setattr(llama.LlamaAttention, "forward", functools.wraps(own)(forward))
    assert reasons(build("llama")) == "without padding the attention of LlamaAttention changes"


# Kernels


def install(monkeypatch, file, function, package, name, kernel):
    """As if `package` had been there when transformers' `file` was imported, and ran on a CPU."""
    monkeypatch.setitem(sys.modules, package, SimpleNamespace(**{name: kernel}))
    monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, package, ("cpu",))
    monkeypatch.setitem(hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS, name, None)
    dispatch = hub_kernels.use_kernel_func_from_hub_with_fallback(name, package)
    monkeypatch.setattr(file, function, dispatch(mixers.torch_form(getattr(file, function))))


@pytest.mark.parametrize("fault", [None, "ignores the boundaries", "leaks backwards", "raises"])
def test_a_variable_length_kernel_is_used_only_if_it_proves_right(fault, monkeypatch):
    plain, rows = mixers.torch_form(qwen3_5.torch_chunk_gated_delta_rule), []

    def kernel(q, k, v, g, beta, use_qk_l2norm_in_kernel, cu_seqlens=None):
        def run(start, end):
            states = (each[:, start:end] for each in (q, k, v, g, beta))
            return plain(*states, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0]

        rows.append(q.shape[1])
        together = run(0, None)
        if cu_seqlens is None or fault == "ignores the boundaries":
            return together, None
        assert fault != "raises"
        apart = torch.cat([run(*ends) for ends in itertools.pairwise(cu_seqlens.tolist())], 1)
        return together + (apart - together).detach() if fault else apart, None

    install(monkeypatch, qwen3_5, "torch_chunk_gated_delta_rule", "fla", "chunk_gated_delta_rule", kernel)
    assert_packs_and_trains(build("qwen3_5"))
    assert (sum(LENGTHS) in rows) == (fault is None)


def test_mamba_2s_kernel_is_given_each_tokens_example(monkeypatch):
    plain, rows = mixers.torch_form(nemotron_h.mamba2_chunk_scan), []

    def kernel(x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus, dt_limit, seq_idx=None):
        rows.append(x.shape[1])
        assert seq_idx is None or (seq_idx.dtype, seq_idx.shape) == (torch.int32, x.shape[:2])
        sizes = x.shape[1] if seq_idx is None else seq_idx[0].bincount().tolist()
        examples = zip(*(each.split(sizes, 1) for each in (x, dt, B, C)), strict=True)
        options = dict(D=D, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit)
        return torch.cat([plain(*each[:2], A, *each[2:], chunk_size, **options) for each in examples], 1)

    install(monkeypatch, nemotron_h, "mamba2_chunk_scan", "mamba_ssm", "mamba_chunk_scan_combined", kernel)
    assert_packs_and_trains(build("nemotron_h"))
    assert sum(LENGTHS) in rows


@pytest.mark.parametrize("listed", [True, False])
def test_a_kernel_for_a_whole_mixer_never_gets_the_row(listed, monkeypatch):
    model, reference = build("nemotron_h"), build("nemotron_h").eval()
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    if not listed:
        monkeypatch.setattr(mixers, "WHOLE_MIXERS", ())
    names = "mamba2_split_conv1d_scan_combined", "mamba_ssm", "mamba_split_conv1d_scan_combined"
    install(monkeypatch, nemotron_h, *names, lambda row, *_: nn.functional.pad(row, (0, 32 - row.shape[-1])))
    assert_trains_like(reference, model, forward)
