"""Hybrids, sinks and soft caps without padding on a GPU. Where fla or mamba_ssm is installed, these runs use it."""

import functools
import itertools
from unittest import mock

import pytest
import torch

from tests.forward.test_attention import errors
from tests.gpu.launch import each_apart, on_cpu, on_gpu
from tests.gpu.runs import (
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.parallel.cases import furnish, make_recipe
from tests.runs import save_model
from trainer import BaseTrainer
from trainer.device import claim_device
from trainer.forward import attention

pytestmark = pytest.mark.gpu

MODELS = ("qwen3_5", "nemotron_h", "sinks", "capped_attention")
RESUMED = ("qwen3_5", "capped_attention")
ATTENTION = list(itertools.product([None, 20], [True, False]))
LENGTHS = (64, 1, 130, 21)


def builder(home, model):
    def build(run, callbacks, **changes):
        args = make_recipe(home, run, model, "", data__eval=home / "rows.jsonl", **changes)
        trainer = BaseTrainer(args, callbacks)
        assert trainer.forward.packed
        return trainer

    return build


def run_model(home, model):
    build = builder(home, model)
    resumed = unbroken_and_resumed(build, model, model__config__attention_dropout=0.2) if model in RESUMED else {}
    return plain_runs(build, model) | resumed


def attention_errors(device, window, causal):
    run = functools.partial(errors, attention.attend, LENGTHS, window, device=device, causal=causal)
    with mock.patch.object(attention, "attend_blockwise", None):  # Sinks in bf16 must take FlashAttention.
        flash = run(torch.bfloat16, sinks=True)
    return {"bf16": flash + run(torch.bfloat16, softcap=1.5), "fp32": run(torch.float32, sinks=True, softcap=1.5)}


def run_all(home):
    cases = {model: functools.partial(run_model, home, model) for model in MODELS}
    return each_apart(cases | {case: functools.partial(attention_errors, claim_device(), *case) for case in ATTENTION})


def run_on_cpu(home):
    return {model: plain_runs(builder(home, model), f"{model}-cpu") for model in MODELS}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = furnish(tmp_path_factory.mktemp("hybrids"))
    for model in MODELS:  # Each token goes to every expert, so that rounding in bf16 cannot change its route.
        save_model(folder / model, model, initializer_range=0.05, num_experts_per_tok=4)
    return folder


@pytest.fixture(scope="module")
def gpu(home):
    return on_gpu(1, run_all, home)[0]


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_on_cpu, home)


@pytest.mark.parametrize("model", MODELS)
def test_it_gives_the_cpus_results(gpu, cpu, model):
    assert_same_in_fp32(gpu[model], cpu[model])
    assert_close_in_bf16(gpu[model], cpu[model])


@pytest.mark.parametrize("model", RESUMED)
def test_it_resumes_exactly_with_dropout(gpu, model):
    assert_resumed_exactly(gpu[model])


@pytest.mark.parametrize("model", MODELS)
def test_keeping_the_examples_apart_never_waits_for_the_device(gpu, model):
    assert own_waits(gpu[model]["bf16"]["waits"]) == {"sums.py": 1}


@pytest.mark.parametrize("window, causal", ATTENTION)
def test_attention_with_sinks_or_a_cap_equals_its_formula(gpu, window, causal):
    assert max(gpu[window, causal]["bf16"]) < 2e-2 and max(gpu[window, causal]["fp32"]) < 1e-4
