"""Image classifiers and the flow-matching policy on one GPU, against the same runs on the CPU."""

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
from tests.tasks.image_inputs import family_recipe, write_image_inputs
from trainer.tasks import build_trainer

pytestmark = pytest.mark.gpu

NAMES = ["vit", "resnet", "policy"]


def builder(home, name):
    def build(run, callbacks, **changes):
        changes |= {"train__global_batch_size": 4, "data__num_workers": 0}
        return build_trainer(family_recipe(home, name, run, **changes), callbacks)

    return build


def run_on_cpu(home):
    return {name: plain_runs(builder(home, name), f"{name}-cpu") for name in NAMES}


def run_family(home, name):
    build = builder(home, name)
    return plain_runs(build, name) | unbroken_and_resumed(build, name)


def run_families(home):
    return each_apart({name: functools.partial(run_family, home, name) for name in NAMES})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_image_inputs(folder)
    return folder


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_on_cpu, home)


@pytest.fixture(scope="module")
def gpu(home):
    return on_gpu(1, run_families, home)[0]


@pytest.mark.parametrize("name", NAMES)
def test_fp32_trains_evaluates_and_exports_as_on_the_cpu(gpu, cpu, name):
    assert_same_in_fp32(gpu[name], cpu[name])


@pytest.mark.parametrize("name", ["vit", "policy"])
def test_bf16_is_within_rounding_of_the_cpus_fp32(gpu, cpu, name):
    assert_close_in_bf16(gpu[name], cpu[name])


def test_batch_norm_in_bf16_has_the_losses_of_fp32(gpu, cpu):
    """Not its weights: with four small images to a batch, a plain loop under autocast strays as far as it moves."""
    runs = gpu["resnet"]["bf16"], cpu["resnet"]["fp32"]
    ours, exact = ([*(record["loss"] for record in run["records"]), run["eval"]] for run in runs)
    assert ours == pytest.approx(exact, rel=0.03) and ours != exact


@pytest.mark.parametrize("name", NAMES)
def test_a_resume_from_a_background_save_is_bit_identical(gpu, name):
    assert_resumed_exactly(gpu[name])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_waits_for_the_device_once(gpu, name, precision):
    waits = gpu[name][precision]["waits"]
    assert own_waits(waits) == {"sums.py": 1} and sum(waits.values()) == 1, waits
