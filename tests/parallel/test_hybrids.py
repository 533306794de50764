"""Hybrids, sinks and soft caps without padding, in whole runs on one and two ranks, against a plain loop."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.architectures import build
from tests.forward.reference import make_examples
from tests.parallel.cases import assert_same_run, furnish, load, make_recipe, plain_loop, reference, run
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, save_model
from trainer import BaseTrainer, Example
from trainer.forward import collate_tokens
from trainer.tasks.dpo import DpoTrainer

pytestmark = pytest.mark.slow

MODELS = ("qwen3_5", "qwen3_next", "convolution", "nemotron_h", "sinks", "capped_attention")
# Each token goes to every expert, so that rounding in bf16 cannot change its route.
SETTINGS = dict(initializer_range=0.05, num_experts_per_tok=4)
LAYOUTS = [
    *((model, "shard2") for model in MODELS),
    *((model, "context2") for model in ("qwen3_5", "nemotron_h", "sinks")),
    ("qwen3_5", "tensor2"),
]
# DPO's pairs and the rows that start alike share their prefixes.
TOGETHER = dict(model__lora=dict(r=3), data__packing=True, train__global_batch_size=2)


class Unpadded(BaseTrainer):
    def train(self):
        assert self.forward.packed == self.forward.shares_prefixes == self.args.model.fast_path
        super().train()


class SharingPairs(Unpadded, DpoTrainer):
    def encode(self, row):
        ids = row["input_ids"]
        sides = {"chosen": ids, "rejected": [*ids[:-1], 5, 6]}
        fields = {f"{side}_{name}": sides[side] for side in sides for name in ("input_ids", "labels")}
        return Example(fields, 2 * len(ids) + 1)


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "c10d" in function.namespace
        return function(*args, **kwargs or {})


def count_collectives(home, layout):
    trainer, counts = BaseTrainer(make_recipe(home, f"count-{layout}", "qwen3_5", layout)), []
    trainer.forward.shares_prefixes = False
    for lengths in ((9, 5), (9, 5), (9, 3, 4, 12, 5, 7)):  # The first call sets FSDP up.
        with Collectives() as collectives:
            trainer.forward.loss(collate_tokens(make_examples(lengths))).total.backward()
        counts.append(collectives.count)
    return counts[1:]


def run_on_two(home):
    gc.freeze()  # or each forked rank would copy all that was imported, page by page
    recomputed = dict(kind=Unpadded, train__activation_checkpointing=True)
    results = {case: run(home, *case, **recomputed) for case in LAYOUTS}
    results["dpo"] = run(
        home, "qwen3_5", "shard2", "dpo-2", kind=SharingPairs, train__activation_checkpointing="selective", **TOGETHER
    )
    results["exact"] = run(home, "qwen3_5", "shard2", "exact-2", train__exact=True, train__precision="bf16")
    return results | {"collectives": count_collectives(home, "context2")}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = furnish(tmp_path_factory.mktemp("hybrids"))
    for model in MODELS:
        save_model(folder / model, model, **SETTINGS)
    return folder


@pytest.fixture(scope="module")
def runs(home):
    return run_on_ranks(2, run_on_two, home)[0]


@pytest.mark.parametrize("model, layout", LAYOUTS)
def test_two_ranks_with_recomputed_blocks_match_a_plain_loop(runs, home, model, layout):
    assert_same_run(runs[model, layout], reference(home / model))


@pytest.mark.parametrize("model", MODELS)
def test_bf16_is_about_as_close_to_fp32_as_a_plain_loop_in_bf16(home, model):
    def distance(weights):
        return torch.cat([(weights[name] - exact[name]).flatten() for name in exact]).norm()

    exact, master = reference(home / model)["weights"], load(home / model)
    narrow = load(home / model).bfloat16()
    plain_loop(narrow, MasterWeights(narrow, master))
    rounding, change = distance(dict(master.named_parameters())), distance(build(model, **SETTINGS).state_dict())
    ours = run(home, model, "", kind=Unpadded, train__precision="bf16")
    assert distance(ours["weights"]) < 1.5 * rounding < 0.1 * change


class MasterWeights(torch.optim.SGD):
    """Steps an fp32 copy of a bf16 model."""

    def __init__(self, narrow, master):
        super().__init__(narrow.parameters())
        self.pairs = list(zip(narrow.parameters(), master.parameters(), strict=True))

    @torch.no_grad()
    def step(self):
        for narrow, master in self.pairs:
            narrow.copy_(master.sub_(narrow.grad.float(), alpha=0.1))


def test_packed_dpo_with_adapters_and_shared_prefixes_matches_the_padded_path(runs, home):
    padded = run(home, "qwen3_5", "", "dpo-1", kind=SharingPairs, model__fast_path=False, **TOGETHER)
    assert len(padded["records"]) > 1 and padded["records"][0]["grad_norm"] > 0.01
    padded["records"] = [{key: record[key] for key in ("loss", "grad_norm")} for record in padded["records"]]
    assert_same_run(runs["dpo"], padded)


def test_more_examples_take_no_more_collectives(runs):
    few, many = runs["collectives"]
    assert few == many > 0


def test_an_exact_run_has_the_same_bits_on_one_and_two_ranks(runs, home):
    alone = run(home, "qwen3_5", "", "exact-1", train__exact=True, train__precision="bf16")
    assert_identical(alone["weights"], runs["exact"]["weights"])


def test_a_run_that_began_on_the_padded_path_goes_on_without_padding(home):
    run(home, "qwen3_5", "", "moved", save=True, model__fast_path=False, train__max_steps=1)
    assert_same_run(run(home, "qwen3_5", "", "moved", kind=Unpadded, train__max_steps=3), reference(home / "qwen3_5"))
