"""seq2seq, masked_lm, regression and multi-label targets on one GPU, against the same runs on the CPU."""

import functools

import pytest

from tests.gpu.launch import each_apart, on_cpu, on_gpu
from tests.gpu.runs import (
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.tasks.text_families import CASES, FAMILIES, recipe_for, write_text_inputs
from trainer.tasks import build_trainer

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", FAMILIES)]


def builder(home, name):
    def build(run, callbacks, **changes):
        return build_trainer(recipe_for(home, name, run, data__eval=home / "texts.jsonl", **changes), callbacks)

    return build


def run_on_cpu(home):
    return {name: plain_runs(builder(home, name), f"{name}-cpu") for name in FAMILIES}


def run_family(home, name):
    build = builder(home, name)
    return plain_runs(build, name) | unbroken_and_resumed(build, name, **CASES[name].dropout)


def run_families(home):
    return each_apart({name: functools.partial(run_family, home, name) for name in FAMILIES})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_text_inputs(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_on_cpu, home)


@pytest.fixture(scope="module")
def gpu(home):
    return on_gpu(1, run_families, home)[0]


def test_fp32_trains_evaluates_and_exports_as_on_the_cpu(gpu, cpu, name):
    assert_same_in_fp32(gpu[name], cpu[name])


def test_bf16_is_within_rounding_of_the_cpus_fp32(gpu, cpu, name):
    assert_close_in_bf16(gpu[name], cpu[name])


def test_a_resume_from_a_background_save_is_bit_identical(gpu, name):
    assert_resumed_exactly(gpu[name])


def test_a_step_waits_for_the_device_once_outside_the_models_own_code(gpu, name):
    assert own_waits(gpu[name]["bf16"]["waits"]) == {"sums.py": 1}
