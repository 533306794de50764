"""LoRA on experts, and DoRA, in each layout of two ranks."""

import gc

import pytest
import torch

from tests.model.lora_cases import DORA, EXPERTS, assert_matches_peft, assert_same_logits, peft_loop, run
from tests.model.qlora import rounded_to_nf4
from tests.model.test_adapters import merge
from tests.model.test_dora import with_biases
from tests.parallel.cases import furnish, load
from tests.ranks import run_on_ranks
from tests.runs import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = {"experts": ("qwen3_moe", *EXPERTS), "dora": ("biases", *DORA), "gathered": ("joined", *DORA)}
LAYOUTS = [
    *(("experts", layout) for layout in ("shard2", "expert2", "tensor2")),
    *(("dora", layout) for layout in ("shard2", "tensor2")),
    ("gathered", "tensor2"),
]
RECOMPUTED = dict(train__activation_checkpointing=True, train__micro_batch_size=1)
EXACT = dict(RECOMPUTED, train__exact=True, train__precision="bf16", optimizer__name="adamw", optimizer__lr=0.01)


NF4 = dict(RECOMPUTED, model__quantize="nf4")
NF4_LAYOUTS = [("experts", "expert2"), ("experts", "shard2"), ("dora", "shard2")]


def run_case(home, case, label, layout, lora=None, **changes):
    model, settings, _ = CASES[case]
    return run(home, f"{case}-{label}", model, layout, settings | (lora or {}), **changes)


def run_all(home):
    gc.freeze()
    results = {(case, layout): run_case(home, case, layout, layout, **RECOMPUTED) for case, layout in LAYOUTS}
    for case, layout in (("experts", "expert2"), ("dora", "tensor2")):
        run_case(home, case, "merged", layout, {"merge": True})
        run_case(home, case, "moved", "shard2", train__stop_after_steps=1, **EXACT)
    for case, layout in NF4_LAYOUTS:
        results[case, f"nf4-{layout}"] = run_case(home, case, f"nf4-{layout}", layout, **NF4)
    return results


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("adapters"), "qwen3_moe", "biases", "joined")
    with_biases(home / "biases")
    return home


@pytest.fixture(scope="module")
def results(home):
    return run_on_ranks(2, run_all, home)[0]


@pytest.mark.parametrize(("case", "layout"), LAYOUTS)
def test_each_layout_trains_as_peft_does(home, results, case, layout):
    (model, _, settings), name = CASES[case], f"{case}-{layout}"
    theirs, records = peft_loop(home, name, model, settings)
    assert_matches_peft(home, name, results[case, layout], theirs, records)
    if layout == "shard2":
        assert_same_logits(load(home / f"{case}-merged/hf/latest"), theirs)


@pytest.mark.parametrize(("case", "layout"), [("experts", ""), ("dora", ""), *NF4_LAYOUTS])
def test_on_4_bit_weights_it_trains_and_merges_as_peft_does_on_their_values(home, results, tmp_path, case, layout):
    (model, _, settings), label = CASES[case], f"nf4-{layout}"
    ours = results[case, label] if layout else run_case(home, case, label, "", model__quantize="nf4")
    theirs, records = peft_loop(home, f"{case}-{label}", model, settings, rounded_to_nf4(load(home / model)))
    assert_matches_peft(home, f"{case}-{label}", ours, theirs, records)
    if not layout:
        assert_same_logits(merge(home / f"{case}-{label}/hf/latest", tmp_path / "merged"), theirs)


@pytest.mark.parametrize("case", ["experts", "dora"])
def test_an_exact_run_that_moves_from_two_ranks_to_one_keeps_its_bits(home, results, case):
    unbroken = run_case(home, case, "unbroken", "", **EXACT)
    assert_identical(run_case(home, case, "moved", "", **EXACT)["weights"], unbroken["weights"])
    losses = ([record["loss"] for record in each["records"][:1]] for each in (unbroken, results[case, "shard2"]))
    torch.testing.assert_close(*losses, rtol=0.02, atol=0)
