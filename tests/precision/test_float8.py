"""fp8 against arithmetic, against torchao's own in a plain loop, and in one layout against another."""

import copy
import logging

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tests.optim.test_adamw_8bit import unfreeze
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_identical, count_labels, recipe, save_model, train, write_rows
from trainer import BaseTrainer, UserError
from trainer.model.float8 import Float8Product

FP8 = PLAIN_SGD | dict(train__precision="fp8", checkpoint__save_hf_weights=False)


def rounded(matrix):
    scale = 2 ** (448 / matrix.double().abs().amax(1, keepdim=True)).log2().floor()
    return (matrix * scale).to(torch.float8_e4m3fn).double() / scale


def operands(tokens=37, inputs=48, outputs=32):
    draw = torch.Generator().manual_seed(0)
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    return [
        (torch.randn(shape, generator=draw) * torch.logspace(-3, 1, shape[0])[:, None]).bfloat16() for shape in shapes
    ]


def with_gradients(product, tokens, weight, upstream):
    tokens, weight = tokens.clone().requires_grad_(), weight.clone().requires_grad_()
    output = product(tokens, weight)
    return output.detach(), *torch.autograd.grad(output, (tokens, weight), upstream)


def torchaos_config():
    float8 = pytest.importorskip("torchao.float8")
    rowwise = float8.Float8LinearConfig.from_recipe_name("rowwise")
    plain = float8.CastConfig(scaling_type=float8.ScalingType.DISABLED, target_dtype=torch.float8_e4m3fn)
    return float8.Float8LinearConfig(
        cast_config_input=rowwise.cast_config_input,
        cast_config_weight=rowwise.cast_config_weight,
        cast_config_grad_output=rowwise.cast_config_grad_output,
        cast_config_input_for_grad_weight=plain,
        cast_config_grad_output_for_grad_weight=plain,
        round_scales_to_power_of_2=True,
        emulate=True,
    )


@pytest.mark.parametrize("sizes", [(37, 48, 32), (1, 16, 16), (32, 24, 40)])
def test_the_three_products_are_those_of_rounded_rows_and_of_bf16_for_the_weight(sizes):
    tokens, weight, upstream = operands(*sizes)
    expected = rounded(tokens) @ rounded(weight).T, rounded(upstream) @ rounded(weight.T).T, upstream.T @ tokens
    for ours, theirs in zip(with_gradients(Float8Product.apply, tokens, weight, upstream), expected, strict=True):
        torch.testing.assert_close(ours, theirs.bfloat16(), atol=1e-9, rtol=2**-7)


@pytest.mark.parametrize("tokens", [32, 37])
def test_a_model_may_change_the_product_in_place(tokens):
    ours = with_gradients(lambda *factors: Float8Product.apply(*factors).relu_(), *operands(tokens))
    expected = with_gradients(lambda *factors: Float8Product.apply(*factors).relu(), *operands(tokens))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_a_token_does_not_depend_on_its_neighbours_and_a_value_that_is_not_finite_shows():
    tokens, weight, upstream = operands()
    alone = with_gradients(Float8Product.apply, tokens[:3], weight, upstream[:3])
    tokens[5, 0], tokens[6, 0], tokens[7] = torch.inf, torch.nan, 0
    together = with_gradients(Float8Product.apply, tokens, weight, upstream)
    assert torch.equal(together[0][:3], alone[0]) and torch.equal(together[1][:3], alone[1])
    assert together[0][5:7].isnan().all() and not together[0][7].any()


def test_a_part_of_a_row_rounds_as_within_the_whole_row():
    tokens, identity = operands()[0], torch.eye(48).bfloat16()
    parts = [Float8Product.apply(part, identity[:24, :24]) for part in tokens.chunk(2, 1)]
    gap = (torch.cat(parts, 1) - Float8Product.apply(tokens, identity)).abs()
    assert (gap <= 2**-17 * tokens.abs().amax(1, keepdim=True)).all()


def plain_fp8_loop(folder, rows, convert):
    """One example at a time in bf16, with fp32 masters."""
    masters = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = copy.deepcopy(masters).train()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    convert(model.model.layers)
    for row in rows:
        logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1].float()
        loss = nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")
        gradients = torch.autograd.grad(loss / count_labels(rows), list(model.parameters()))
        for master, gradient in zip(masters.parameters(), gradients, strict=True):
            master.data -= 0.1 * gradient.float()
    return dict(masters.named_parameters())


def distance(first, second):
    return torch.cat([(first[name] - second[name]).detach().flatten() for name in first]).norm()


def test_a_step_is_torchaos_in_a_plain_loop(tmp_path):
    config = torchaos_config()
    from torchao.float8 import convert_to_float8_training

    rows = write_rows(tmp_path / "rows.jsonl", count=4)
    model = save_model(tmp_path / "model", attention_bias=True)
    settings = FP8 | dict(train__micro_batch_size=1, model__fast_path=False)  # Fused norms would round otherwise.
    ours = train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, **settings))
    theirs = plain_fp8_loop(model, rows, lambda blocks: convert_to_float8_training(blocks, config=config))
    in_bf16 = plain_fp8_loop(model, rows, lambda blocks: None)
    assert distance(ours, theirs) < 0.1 * distance(in_bf16, theirs)


def in_layouts(home, layouts):
    settings = FP8 | dict(train__max_steps=1)
    return {
        name: train(recipe(home / name, home / "rows.jsonl", home / "model", **settings | changes), [unfreeze()])
        for name, changes in layouts.items()
    }


@pytest.mark.slow
def test_no_layout_changes_the_result_beyond_bf16s_rounding_and_exact_runs_keep_their_bits(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    save_model(tmp_path / "model")
    exact = dict(train__exact=True, train__micro_batch_size=1, train__max_steps=4, model__freeze=["layers.1.mlp"])
    exact |= dict(optimizer__name="muon", optimizer__lr=0.01, ema__enabled=True, checkpoint__save_steps=2)
    one = {"whole": {}, "bf16": dict(train__precision="bf16"), "singly": dict(train__micro_batch_size=1)}
    one |= {"recomputed": dict(train__activation_checkpointing=True), "exact 1": exact}
    two = {"fsdp": {}, "hsdp": dict(parallel__replicate=2), "context": dict(parallel__context=2), "exact 2": exact}
    two |= {"tensor": dict(parallel__tensor=2)}  # Each rank has 24 of the 48 columns, and 8 of the 16.
    runs = in_layouts(tmp_path, one) | run_on_ranks(2, in_layouts, tmp_path, two)[0]
    moved = exact | dict(checkpoint__load_path=tmp_path / "exact 2" / "checkpoints" / "step_2")
    runs |= in_layouts(tmp_path, {"moved": moved})
    rounding = distance(runs["bf16"], runs["whole"])
    for name in ("singly", "fsdp", "hsdp", "context"):
        assert distance(runs[name], runs["whole"]) < 0.05 * rounding, name
    assert distance(runs["tensor"], runs["whole"]) < rounding
    assert_identical(runs["recomputed"], runs["whole"])
    assert_identical(runs["exact 2"], runs["exact 1"])
    assert_identical(runs["moved"], runs["exact 1"])


@pytest.mark.parametrize(
    ("architecture", "overrides", "changes", "count", "left"),
    [
        ("llama", dict(intermediate_size=40), {}, 8, "layers.*.mlp.down_proj (a width that is no multiple of 16)"),
        ("mixtral", {}, {}, 8, "mlp.gate (a router); model.layers.*.mlp.experts (not a plain linear layer)"),
        ("gpt2", {}, {}, 8, None),
        ("llama", {}, dict(model__lora={"r": 16}), 14, None),
    ],
)
def test_it_says_what_multiplies_in_fp8_and_what_does_not(
    tmp_path, caplog, monkeypatch, architecture, overrides, changes, count, left
):
    write_rows(tmp_path / "rows.jsonl", count=4)
    model = save_model(tmp_path / "model", architecture, **overrides)
    calls, product = [], Float8Product.apply
    monkeypatch.setattr(Float8Product, "apply", lambda *operands: calls.append(1) or product(*operands))
    with caplog.at_level(logging.INFO, "surefoot"):
        train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, **FP8, **changes, train__micro_batch_size=4))
    assert len(calls) == count and f"fp8: {count} linear layers" in caplog.text
    assert "fp8 is emulated on a CPU" in caplog.text
    assert left in caplog.text if left else "stay in bf16" not in caplog.text


def test_what_cannot_run_in_fp8_is_refused(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    model = save_model(tmp_path / "model", hidden_size=24)
    with pytest.raises(UserError, match=r"no layer in the blocks .* no multiple of 16\)\. Set train\.precision=bf16"):
        BaseTrainer(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, **FP8))
    with pytest.raises(UserError, match=r"is fp8, but model\.quantize"):
        recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, **FP8, model__quantize="nf4", model__lora={})
