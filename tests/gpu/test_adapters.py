"""LoRA on experts, DoRA and the reward model, on one GPU and on two, against one process on the CPU."""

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
from tests.model.lora_cases import DORA, EXPERTS
from tests.parallel.cases import furnish, make_recipe
from tests.tasks.inputs import save_decoder, write_jsonl
from trainer import build_trainer

pytestmark = pytest.mark.gpu

CASES = ("experts", "dora", "reward_model")


def run_case(home, case, label):
    pairs = dict(trainer="reward_model", data__train=home / "pairs.jsonl", model__tokenizer=None)
    model, settings = {
        "experts": ("all_experts", dict(model__lora=dict(EXPERTS[0]))),  # The grouped kernel, with a padded rank.
        "dora": ("tied", dict(model__lora=dict(DORA[0]))),
        "reward_model": ("chat", pairs),
    }[case]
    settings["data__eval"] = settings.get("data__train", home / "rows.jsonl")

    def build(run, callbacks, **changes):
        changes["optimizer__lr"] = 0.01
        return build_trainer(make_recipe(home, run, model, "", **settings, **changes), callbacks)

    name = f"{case}-{label}"
    return plain_runs(build, name) | (unbroken_and_resumed(build, name) if label != "cpu" else {})


def run_all(home, label):
    return each_apart({case: functools.partial(run_case, home, case, label) for case in CASES})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("adapters"), "tied", "all_experts")
    save_decoder(home / "chat")
    pairs = [{"prompt": "ab" * count, "chosen": "c" * count, "rejected": "de"} for count in range(1, 8)]
    write_jsonl(home / "pairs.jsonl", pairs)
    return home


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_all, home, "cpu")


@pytest.fixture(scope="module", params=[1, 2])
def gpu(home, request):
    return on_gpu(request.param, run_all, home, f"gpu{request.param}")[0]


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_on_the_cpu_resumes_exactly_and_waits_once_a_step(cpu, gpu, case):
    assert_same_in_fp32(gpu[case], cpu[case])
    assert_close_in_bf16(gpu[case], cpu[case])
    assert_resumed_exactly(gpu[case])
    assert own_waits(gpu[case]["bf16"]["waits"]) == {"sums.py": 1}
