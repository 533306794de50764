"""FSDP, the other layouts and their collectives on GPUs, against one process on the CPU.

Ranks share cards where there are too few, through NCCL's sockets.
"""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from tests.exact import test_same_bits as exact
from tests.exact.outcomes import outcome
from tests.gpu import test_families
from tests.gpu.launch import each_apart, is_simulated, on_cpu, on_gpu
from tests.gpu.runs import (
    WaitCounter,
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.parallel.cases import furnish, make_recipe
from tests.tasks.inputs import write_inputs
from trainer import BaseTrainer, build_trainer
from trainer.device import claim_device, collective_backend

pytestmark = pytest.mark.gpu

DIMENSIONS = ("replicate", "shard", "expert", "context", "tensor")
SMALL_PASSES = dict(train__micro_batch_size=1, train__activation_checkpointing=True)
ALONE = {f"{name}2": {} for name in DIMENSIONS}
ALONE["shard2-replicate1"] = dict(SMALL_PASSES, train__keep_gathered=False)
PAIRS = {f"{outer}2-{inner}2": {} for outer, inner in itertools.combinations(DIMENSIONS, 2)}
LAYOUTS = ALONE | PAIRS
FAMILIES = ("lora", "encoder", "distillation", "dpo", "vision", "own")


def model_for(layout):
    return "all_experts" if "expert" in layout else "tied"


def builder(home, model, layout):
    def build(run, callbacks, **changes):
        settings = dict(LAYOUTS.get(layout, {}), data__eval=home / "rows.jsonl", **changes)
        return BaseTrainer(make_recipe(home, run, model, layout, **settings), callbacks)

    return build


def run_layout(home, layout):
    build = builder(home, model_for(layout), layout)
    return plain_runs(build, layout) | unbroken_and_resumed(build, layout, model__config__attention_dropout=0.2)


def run_layouts(home, layouts):
    return each_apart({layout: functools.partial(run_layout, home, layout) for layout in layouts})


def run_families(home):
    return each_apart({name: functools.partial(test_families.run_family, home, name) for name in FAMILIES})


def run_on_cpu(home, families):
    models = {model: plain_runs(builder(home, model, ""), model) for model in ("tied", "all_experts")}
    return models | {name: plain_runs(test_families.builder(families, name), f"{name}-cpu") for name in FAMILIES}


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    families = tmp_path_factory.mktemp("families")
    write_inputs(families)
    return furnish(tmp_path_factory.mktemp("layouts"), "tied", "all_experts"), families


@pytest.fixture(scope="module")
def cpu(homes):
    return on_cpu(run_on_cpu, *homes)


@pytest.fixture(scope="module")
def two_ranks(homes):
    return on_gpu(2, run_layouts, homes[0], ALONE, compiles=not is_simulated())[0]


@pytest.fixture(scope="module")
def four_ranks(homes):
    return on_gpu(4, run_layouts, homes[0], PAIRS)[0]


@pytest.fixture(scope="module")
def families(homes):
    return on_gpu(2, run_families, homes[1])[0]


def check(result, expected, waits=frozenset()):
    assert_same_in_fp32(result, expected)
    assert_close_in_bf16(result, expected)
    assert_resumed_exactly(result)
    counted = own_waits(result["bf16"]["waits"])
    assert counted.pop("sums.py") == 1 and counted.keys() == waits


def add_up_alone():
    device = claim_device()
    dist.init_process_group(collective_backend(device), store=dist.HashStore(), rank=0, world_size=1)
    values = torch.arange(4.0).to(device)
    dist.all_reduce(values)
    dist.destroy_process_group()
    return values


def test_the_collective_library_starts():
    assert on_gpu(1, add_up_alone)[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("layout", ALONE)
def test_two_ranks_in_each_layout(two_ranks, cpu, layout):
    check(two_ranks[layout], cpu[model_for(layout)], {"expert_parallel.py"} if "expert" in layout else set())


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_under_fsdp(families, cpu, name):
    check(families[name], cpu[name])


@pytest.mark.parametrize("layout", PAIRS)
def test_four_ranks_in_each_pair_of_layouts(four_ranks, cpu, layout):
    check(four_ranks[layout], cpu[model_for(layout)], {"expert_parallel.py"} if "expert" in layout else set())


def run_exactly(home, label, layout):
    found, waits = {}, {}
    for name in ("adamw_bf16", "muon", "lora_bf16", "noisy"):
        model, changes = exact.CASES[name]
        counter = WaitCounter()
        trainer = build_trainer(exact.case_recipe(home, f"{name}-{label}", model, changes | layout), [counter])
        trainer.train()
        found[name], waits[name] = outcome(trainer), own_waits(counter.waits)
    return found, waits


def test_an_exact_run_has_the_same_bits_on_one_gpu_and_on_two_and_waits_once_a_step(tmp_path):
    exact.furnish(tmp_path)
    alone, waits = on_gpu(1, run_exactly, tmp_path, "1", {}, compiles=not is_simulated())[0]
    assert waits["adamw_bf16"] == {"sums.py": 1}
    for label, layout in (("shard", {}), ("replicate", {"parallel__replicate": 2})):
        found, waits = on_gpu(2, run_exactly, tmp_path, label, layout, compiles=not is_simulated())[0]
        exact.assert_same(found, alone)
        assert waits["adamw_bf16"] == {"sums.py": 1}
