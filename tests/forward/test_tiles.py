import logging

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama.modeling_llama import LlamaMLP

from tests.architectures import build
from tests.parallel.cases import assert_same_run, furnish, make_recipe, reference, run
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, recipe, save_model, train, weights_of, write_rows
from tests.test_compile import compiled_run
from trainer import BaseTrainer
from trainer.forward import tiles

LONG, TILE = 8, 5


def shrink():
    for kind in ("cpu", "cuda"):
        tiles.LONG_SEQUENCE[kind], tiles.TILE[kind] = LONG, TILE


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "LONG_SEQUENCE", {})
    monkeypatch.setattr(tiles, "TILE", {})
    shrink()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("tiles"), "tied", "biases", "qwen3_moe", "sinks", "all_experts")


class Rows(TorchDispatchMode):
    """The most tokens in an activation of this width, which is no weight's."""

    def __init__(self, width):
        super().__init__()
        self.width, self.most = width, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.ndim == 3 and each.shape[::2] == (1, self.width):
                self.most = max(self.most, each.shape[1])
        return result


def count_tiled(trainer):
    """Train, and return how many calls were tiled."""
    calls, repeating = [], tiles._Call.repeating
    tiles._Call.repeating = lambda call: calls.append(None) or repeating(call)
    try:
        result = trainer()
    finally:
        tiles._Call.repeating = repeating
    return result | {"tiled": len(calls)}


@pytest.mark.parametrize(
    ("model", "checkpointing"), [("tied", True), ("biases", False), ("qwen3_moe", "selective"), ("sinks", True)]
)
def test_tiles_give_a_plain_loops_losses_and_weights(home, small_tiles, model, checkpointing):
    ours = count_tiled(lambda: run(home, model, "", train__activation_checkpointing=checkpointing))
    assert ours["tiled"] >= 4
    assert_same_run(ours, reference(home / model))


def test_no_wide_activation_has_more_tokens_than_a_tile(home, small_tiles):
    def widest(name, **changes):
        trainer = BaseTrainer(make_recipe(home, name, "tied", "", **changes))
        with Rows(48) as rows:
            trainer.train()
        return rows.most

    assert widest("wide") == TILE < 20 < widest("whole", model__fast_path=False, train__micro_batch_size=1)


@pytest.mark.parametrize("architecture", ["llama", "convolution"])
def test_many_short_examples_have_the_bits_that_they_have_with_no_tiles(tmp_path, small_tiles, architecture):
    write_rows(tmp_path / "rows.jsonl", count=8, longest=LONG)
    model = save_model(tmp_path / "model", architecture)
    settings = dict(train__precision="bf16", checkpoint__save_hf_weights=False, logging__report_throughput=False)
    with_tiles = train(recipe(tmp_path / "a", tmp_path / "rows.jsonl", model, **settings))
    tiles.LONG_SEQUENCE["cpu"] = 10**6
    assert_identical(with_tiles, train(recipe(tmp_path / "b", tmp_path / "rows.jsonl", model, **settings)))


@pytest.mark.parametrize(
    ("model", "changes", "tolerance"),
    [
        ("tied", dict(model__lora={"r": 4, "dora": True}, model__quantize="nf4"), 1e-4),
        ("qwen3_moe", dict(model__lora={"r": 4, "target_modules": ["experts"]}, model__quantize="nf4"), 1e-4),
        ("tied", dict(train__precision="fp8"), 0.01),  # Each tile's gradient is rounded to bf16.
    ],
)
def test_converted_and_adapted_layers_take_the_same_step_in_tiles(
    home, tmp_path, small_tiles, model, changes, tolerance
):
    def update(name, **more):
        trainer = BaseTrainer(make_recipe(home, tmp_path / name, model, "", train__max_steps=1, **changes, **more))
        trainer.run.saves.save = lambda background: None
        before = weights_of(trainer)
        trainer.train()
        return {key: each - before[key] for key, each in weights_of(trainer).items() if each.is_floating_point()}

    ours = count_tiled(lambda: update("tiled", train__activation_checkpointing="selective"))
    assert ours.pop("tiled") == 2
    tiles.LONG_SEQUENCE["cpu"] = 10**6
    whole = update("whole")
    assert any(each.any() for key, each in whole.items() if ".mlp." in key)
    for key, expected in whole.items():
        assert (ours[key] - expected).norm() <= tolerance * expected.norm(), key


@pytest.mark.parametrize("autocast", [False, True])
def test_the_backward_pass_repeats_each_tiles_dropout_and_leaves_the_generator_alone(autocast):
    layer = nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 16), nn.GELU(), nn.Dropout(0.3), nn.Linear(16, 6))
    inputs, upstream = torch.randn(2, 11, 6, requires_grad=True), torch.randn(2, 11, 6)

    def differentiate(function):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            output = function()
        between = torch.rand(1)
        gradients = torch.autograd.grad(output, [inputs, *layer.parameters()], upstream.to(output.dtype))
        return output, between, torch.rand(1), gradients

    ours = differentiate(lambda: tiles._in_tiles(layer, layer.forward, 4, inputs))
    plain = differentiate(lambda: torch.cat([layer(x) for x in inputs.flatten(0, 1).split(4)]).view(2, 11, 6))
    torch.testing.assert_close(ours, plain)


def test_in_bf16_the_last_tiles_count_as_much_as_the_first():
    layer = nn.Linear(1, 1, bias=False).bfloat16()
    tiles._in_tiles(layer, layer.forward, 1, torch.ones(1, 512, 1).bfloat16()).sum().backward()
    assert layer.weight.grad.item() == 512  # A sum in bf16 stops at 256.


def test_an_mlp_that_mixes_tokens_or_is_patched_or_watched_is_left_whole(home, small_tiles, monkeypatch, caplog):
    trainer = BaseTrainer(make_recipe(home, "watched", "tied", ""))
    args, rank, seen = trainer.args, trainer.world, []
    trainer.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[1]))
    trainer.model(torch.ones(1, 30, dtype=torch.long)).logits.sum().backward()
    assert seen == [30]

    model = build("llama")
    model.model.layers[0].mlp.up_proj.forward = lambda inputs: inputs
    assert tiles.prove_tiles(model, args, rank) == [model.model.layers[1].mlp]

    own = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: own(mlp, x - x.mean(1, keepdim=True)))
    with caplog.at_level(logging.INFO, "surefoot"):
        assert tiles.prove_tiles(build("llama"), args, rank) == []
    assert "take a long sequence whole" in caplog.text


LORA = dict(model__lora={"r": 4, "dropout": 0.2})
EXACT = dict(LORA, train__exact=True, train__precision="bf16", train__micro_batch_size=1)
LAYOUTS = [("tied", "shard2"), ("biases", "tensor2"), ("tied", "context2"), ("qwen3_moe", "shard2")]


def run_on_two(home):
    shrink()
    selective = dict(train__activation_checkpointing="selective", train__keep_gathered=False)
    results = {case: count_tiled(lambda case=case: run(home, *case, **selective)) for case in LAYOUTS}
    results["expert"] = count_tiled(lambda: run(home, "qwen3_moe", "expert2", **selective))
    results["lora"] = count_tiled(lambda: run(home, "tied", "tensor2", "lora-2", model__lora={"r": 4}))
    results["exact"] = count_tiled(lambda: run(home, "tied", "shard2", "exact-2", **EXACT, **selective))
    return results


@pytest.mark.slow
def test_tiles_and_selective_checkpointing_hold_in_each_layout(home, small_tiles):
    ours, _ = run_on_ranks(2, run_on_two, home)
    for model, layout in LAYOUTS:
        assert ours[model, layout]["tiled"]
        assert_same_run(ours[model, layout], reference(home / model))
    assert ours["lora"]["tiled"] and ours["exact"]["tiled"] and not ours["expert"]["tiled"]
    assert_same_run(ours["expert"], reference(home / "qwen3_moe"))
    assert_identical(ours["exact"]["weights"], run(home, "tied", "", "exact-1", **EXACT)["weights"])
    whole = run(home, "tied", "", "lora-1", model__lora={"r": 4}, model__fast_path=False)
    torch.testing.assert_close(ours["lora"]["weights"], whole["weights"], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_compiled_block_is_tiled_too(home, small_tiles):
    changes = dict(train__activation_checkpointing=True, train__max_steps=1)
    ours = count_tiled(lambda: compiled_run(home, "tied", name="compiled", **changes)[0])
    assert ours["tiled"] == 2
    torch.testing.assert_close(ours["weights"], run(home, "tied", "", "eager", **changes)["weights"])
