"""Tiles, selective checkpointing and offloaded activations on a GPU."""

import functools

import pytest
import torch

from tests.forward.test_tiles import count_tiled, shrink
from tests.gpu.launch import each_apart, on_gpu
from tests.gpu.runs import WaitCounter, assert_resumed_exactly, finish, own_waits, unbroken_and_resumed
from tests.parallel.cases import assert_same_run, furnish, make_recipe, reference
from tests.runs import assert_identical
from trainer import BaseTrainer
from trainer.parallel import offload

pytestmark = pytest.mark.gpu

OFFLOAD = dict(train__offload=["activations"])
SAVINGS = {
    "none": {},
    "selective": dict(train__activation_checkpointing="selective"),
    "offloaded": dict(train__activation_checkpointing=True, **OFFLOAD),
    "both": dict(train__activation_checkpointing="selective", **OFFLOAD),
}
NOISY = dict(
    train__precision="bf16",
    train__micro_batch_size=2,
    debug__deterministic=True,
    model__config__attention_dropout=0.2,
    model__lora={"r": 8, "dropout": 0.2},
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("long"), "qwen3")


def run_case(home, layout, name, **changes):
    counter, pinned, pin = WaitCounter(), [], offload.pinned_like
    offload.pinned_like = lambda like: pinned.append(len(like)) or pin(like)
    trainer = BaseTrainer(make_recipe(home, f"{name}-{layout}", "qwen3", layout, **changes), [counter])
    result = count_tiled(lambda: finish(trainer))
    offload.pinned_like = pin
    return result | {"waits": dict(counter.waits), "pinned": sum(pinned)}


def run_cases(home, layout, names):
    shrink()
    offload.LARGEST_BUFFER = 1024
    run = functools.partial(run_case, home, layout)
    cases = {name: functools.partial(run, name, **NOISY, **SAVINGS[name]) for name in names}
    cases["fp32"] = functools.partial(run, "fp32", **SAVINGS["both"])

    def build(name, callbacks, **changes):
        return BaseTrainer(make_recipe(home, name, "qwen3", layout, **NOISY | SAVINGS["both"] | changes), callbacks)

    if not layout:
        cases["resume"] = functools.partial(unbroken_and_resumed, build, "resume")
    return each_apart(cases)


@pytest.mark.parametrize(("ranks", "layout", "names"), [(1, "", list(SAVINGS)), (2, "shard2", ["none", "both"])])
def test_they_change_no_bit_even_with_dropout_and_add_no_wait(home, ranks, layout, names):
    results = on_gpu(ranks, run_cases, home, layout, names)[0]
    for name in names:
        ours = results[name]
        assert_identical(ours["weights"], results["none"]["weights"])
        assert ours["tiled"] and bool(ours["pinned"]) == ("train__offload" in SAVINGS[name])
        assert own_waits(ours["waits"]) == {"sums.py": 1}
    expected = reference(home / "qwen3")
    figures = [{name: record[name] for name in ("loss", "grad_norm")} for record in expected["records"]]
    assert_same_run(results["fp32"], expected | {"records": figures})
    assert not torch.equal(
        *(results["none"][when]["model.layers.0.mlp.up_proj.lora_B.default.weight"] for when in ("start", "weights"))
    )
    if not layout:
        assert_resumed_exactly(results["resume"])
