"""A loss over the whole batch, with `ema`, on one GPU and on two, against one process on the CPU."""

import pytest

from tests.gpu.launch import on_cpu, on_gpu
from tests.gpu.runs import (
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.tasks.inputs import save_encoder
from tests.tasks.test_embedding import DROPOUT, args_for, write_pairs
from trainer import build_trainer

pytestmark = pytest.mark.gpu

SETTINGS = dict(train__micro_batch_size=2, task__scale=5, ema__enabled=True, ema__decay=0.5)


def run(home, name, resume):
    def build(run, callbacks, **changes):
        return build_trainer(
            args_for(home / run, home / "pairs.jsonl", home / "bert", **SETTINGS, **changes), callbacks
        )

    return plain_runs(build, name) | (unbroken_and_resumed(build, name, **DROPOUT) if resume else {})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    save_encoder(folder / "bert")
    write_pairs(folder / "pairs.jsonl")
    return folder


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run, home, "cpu", False)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_trains_as_on_the_cpu_resumes_exactly_and_waits_once_a_step(home, cpu, ranks):
    gpu = on_gpu(ranks, run, home, f"gpu{ranks}", True)[0]
    assert_same_in_fp32(gpu, cpu)
    assert_close_in_bf16(gpu, cpu)
    assert_resumed_exactly(gpu)
    assert own_waits(gpu["bf16"]["waits"]) == {"sums.py": 1}
