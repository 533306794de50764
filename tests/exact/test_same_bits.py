"""`train.exact` on one to four ranks, against itself on one process and against a plain loop."""

import pytest
import torch

from tests.exact import families
from tests.exact.outcomes import differences, outcome
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_matches, lines, plain_loop, recipe, save_model, train, write_rows
from tests.tasks.inputs import write_inputs
from tests.tasks.test_families import FAMILIES, recipe_for
from trainer.tasks import build_trainer

EXACT = dict(train__exact=True, checkpoint__save_hf_weights=False, logging__report_throughput=False)
LANGUAGE = dict(train__global_batch_size=7, train__micro_batch_size=1, train__max_steps=4, optimizer__max_grad_norm=0.5)
BF16 = dict(train__precision="bf16")
DROPOUT = dict(model__config__attention_dropout=0.2)
NOISY = dict(trainer=f"{families.__file__}:Noisy", model__config={}, data__max_seq_len=8)
CASES = {
    "adamw": (None, dict(optimizer__weight_decay=0.1)),
    "adamw_bf16": (None, BF16 | dict(train__micro_batch_size=2, train__activation_checkpointing=True)),
    "sgd": (None, dict(optimizer__name="sgd", optimizer__momentum=0.9, optimizer__weight_decay=0.1)),
    "muon": ("odd", DROPOUT | dict(optimizer__name="muon", optimizer__weight_decay=0.1)),
    "muon_bf16": ("odd", BF16 | dict(optimizer__name="muon")),
    "lora_bf16": ("odd", BF16 | dict(model__lora__r=3, model__lora__dropout=0.2)),
    "by_tokens": ("odd", DROPOUT | dict(train__micro_batch_size=None, train__global_batch_size=120)),
    "stream": (None, dict(data__streaming=True, data__packing=True, data__lanes=3, data__window=8)),
    "experts": ("mixtral", BF16 | dict(moe_monitor__enabled=True, optimizer__name="muon")),
    "noisy": (None, NOISY | dict(train__micro_batch_size=2, optimizer__options={"amsgrad": True})),
    "noisy_bf16": (None, NOISY | BF16 | dict(optimizer__name="torch.optim:RMSprop")),
}
OTHER_DEGREES = {"tensor": "odd", "context": "odd", "expert": "mixtral"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("exact"))


def furnish(folder):
    write_inputs(folder)
    write_rows(folder / "tokens.jsonl", count=130, alike=3)
    write_rows(folder / "held_out.jsonl", count=9, seed=1)
    write_rows(folder / "few.jsonl", count=11)
    save_model(folder / "odd", "tied", vocab_size=259, hidden_size=36, intermediate_size=70, head_dim=6)
    save_model(folder / "mixtral", "mixtral", intermediate_size=24, router_aux_loss_coef=0.0)
    return folder


def case_recipe(home, run, model, changes):
    settings = EXACT | LANGUAGE | {"data__eval": home / "held_out.jsonl"} | changes
    return recipe(home / run, home / "tokens.jsonl", model and home / model, **settings)


def finish(args):
    trainer = build_trainer(args)
    trainer.train()
    return outcome(trainer)


def run_cases(home, label, layout, names=tuple(CASES)):
    return {
        name: finish(case_recipe(home, f"{name}-{label}", CASES[name][0], CASES[name][1] | layout)) for name in names
    }


def run_families(home, label, precision):
    found = {}
    for name, family in FAMILIES.items():
        changes = EXACT | family.dropout | {"train__micro_batch_size": 1, "train__precision": precision}
        found[name] = finish(recipe_for(home, name, f"{name}-{label}", **changes, data__eval=home / "rows.jsonl"))
    return found


def assert_same(ours, theirs):
    assert {name: keys[:3] for name in ours if (keys := differences(ours[name], theirs[name]))} == {}


@pytest.fixture(scope="module")
def alone(home):
    return run_on_ranks(1, run_cases, home, "1", {})[0]


def test_three_ranks_give_the_bits_of_one_process(home, alone):
    for found in run_on_ranks(3, run_cases, home, "3", {}):
        assert_same(found, alone)
    assert all("step 4/eval/loss" in found for found in alone.values())


def on_four_ranks(home):
    some = ("adamw", "muon_bf16", "noisy")
    found = [run_cases(home, "hsdp", {"parallel__replicate": 2}), run_cases(home, "4", {}, some)]
    return [*found, run_cases(home, "replicas", {"parallel__replicate": 4}, some)]


@pytest.mark.slow
def test_four_ranks_in_each_layout_give_the_bits_of_one_process(home, alone):
    for found in run_on_ranks(4, on_four_ranks, home)[0]:
        assert_same(found, alone)


def on_two_ranks(home):
    some = ("adamw", "adamw_bf16", "noisy")
    layouts = {"kept": {"train__keep_gathered": True}, "copies": {"parallel__replicate": 2}}
    layouts["workers"] = {"data__num_workers": 2}
    found = [run_cases(home, label, layout, some) for label, layout in layouts.items()]
    settings = PLAIN_SGD | EXACT | dict(train__global_batch_size=5, train__micro_batch_size=2)
    return found, train(recipe(home / "plain", home / "few.jsonl", home / "odd", **settings))


@pytest.mark.slow
def test_replicas_workers_and_kept_weights_change_no_bit_and_the_result_is_the_plain_loops(home, alone):
    found, weights = run_on_ranks(2, on_two_ranks, home)[0]
    for each in found:
        assert_same(each, alone)
    assert_matches(home / "plain", weights, plain_loop(home / "odd", lines(home / "few.jsonl"), 5))


@pytest.mark.slow
@pytest.mark.parametrize("precision, ranks", [("bf16", 2), ("fp32", 3)])
def test_every_family_keeps_the_promise(home, precision, ranks):
    expected = run_on_ranks(1, run_families, home, f"{precision}-1", precision)[0]
    assert_same(run_on_ranks(ranks, run_families, home, f"{precision}-n", precision)[0], expected)


def go_on(home, stop, changes):
    return run_cases(home, "resized", {"train__stop_after_steps": stop} | changes, ("adamw", "muon", "stream", "noisy"))


@pytest.mark.slow
def test_a_run_that_is_resized_twice_ends_as_an_unbroken_one(home, alone):
    run_on_ranks(2, go_on, home, 1, {"parallel__replicate": 2})
    run_on_ranks(1, go_on, home, 2, {})
    assert_same(run_on_ranks(3, go_on, home, None, {})[0], alone)


def with_other_degrees(home, label, layout):
    found = {}
    for degree, model in OTHER_DEGREES.items():
        changes = DROPOUT | layout | {f"parallel__{degree}": 2, "train__global_batch_size": 5}
        found[degree] = finish(case_recipe(home, f"{degree}-{label}", model, changes))
        plain = PLAIN_SGD | EXACT | layout | {f"parallel__{degree}": 2, "train__micro_batch_size": 1}
        run = home / f"plain-{degree}-{label}"
        weights = train(recipe(run, home / "few.jsonl", home / model, **plain))
        if torch.distributed.get_rank() == 0:
            assert_matches(run, weights, plain_loop(home / model, lines(home / "few.jsonl"), 4))
    return found


@pytest.mark.slow
def test_beside_another_degree_shard_and_replicate_change_no_bit(home):
    expected = run_on_ranks(2, with_other_degrees, home, "2", {})[0]
    for label, layout in (("shard", {}), ("replicate", {"parallel__replicate": 2})):
        assert_same(run_on_ranks(4, with_other_degrees, home, label, layout)[0], expected)
