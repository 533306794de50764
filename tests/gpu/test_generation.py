"""Generation, its metrics and GRPO, on one GPU and on two, against one process on the CPU."""

import functools

import pytest
from torch.testing import assert_close

from tests.generation.inputs import GRPO, HERE, save_policy, trainer_for, write_prompts
from tests.gpu.launch import each_apart, on_cpu, on_gpu
from tests.gpu.runs import assert_resumed_exactly, finish, unbroken_and_resumed
from tests.runs import PLAIN_SGD, lines

pytestmark = pytest.mark.gpu


def run_grpo(home, label):
    def build(run, callbacks, **changes):
        scoring = dict(data__eval=home / "prompts.jsonl", eval__metrics={"bytes": f"{HERE}:byte_sum"})
        return trainer_for(home / run, home, callbacks=callbacks, task__beta=0.1, **GRPO | scoring | changes)

    trainer = build(label, [], **PLAIN_SGD)
    result = finish(trainer) | {"bytes": trainer.state.log_history[-1]["eval/bytes"]}
    return result | (unbroken_and_resumed(build, label) if label != "cpu" else {})


def run_all(home, label):
    return each_apart({"grpo": functools.partial(run_grpo, home, label)})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    save_policy(folder / "policy")
    write_prompts(folder / "prompts.jsonl")
    return folder


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_all, home, "cpu")["grpo"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_grpo_draws_the_cpus_samples_takes_its_steps_and_resumes_exactly(home, cpu, gpus):
    gpu = on_gpu(gpus, run_all, home, f"gpu{gpus}")[0]["grpo"]
    assert gpu["device"] != "cpu" == cpu["device"]
    assert lines(home / f"gpu{gpus}/samples.jsonl") == lines(home / "cpu/samples.jsonl")
    for part in ("records", "weights", "bytes"):
        assert_close(gpu[part], cpu[part], atol=1e-4, rtol=0)
    assert_resumed_exactly(gpu)
