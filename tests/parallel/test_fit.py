"""Layouts that cannot be right are refused, with ones that would work. No second rank is needed to tell."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.architectures import MAX_SEQ_LEN, build
from tests.parallel.cases import degrees
from tests.runs import recipe
from trainer import UserError
from trainer.data import LocalBatch
from trainer.forward import CausalForward
from trainer.parallel.dims import ParallelDims, _read_degrees
from trainer.parallel.model_parallel import check_fit
from trainer.step.micro_batches import Step


def refusal(model, layout, ranks, fast=True):
    args = recipe("run", "rows.jsonl", parallel=degrees(layout))
    forwards = [CausalForward(model, max_seq_len=MAX_SEQ_LEN, fast=fast)] if model.can_generate() else []
    with pytest.raises(UserError) as caught:
        check_fit(model, forwards, _read_degrees(args, ranks), ranks, args)
    return str(caught.value)


@pytest.mark.parametrize(
    ("layout", "ranks", "expected"),
    [
        ("", 8, {"shard": 8}),
        ("", 1, {"shard": 1}),
        ("tensor2-replicate2", 16, {"replicate": 2, "shard": 4, "tensor": 2}),
        ("context1-expert4", 4, {"shard": 1, "expert": 4}),
    ],
)
def test_shard_takes_the_remaining_ranks(layout, ranks, expected):
    assert _read_degrees(recipe("run", "rows.jsonl", parallel=degrees(layout)), ranks) == expected


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        ("shard2", 4, "parallel.shard is 2, which needs 2 rank(s), but the run has 4. These fit: {shard: 4}."),
        ("tensor2", 1, "is 2, which needs a multiple of 2 rank(s), but the run has 1. These fit: {shard: 1}."),
        ("tensor4", 6, "These fit: {shard: 2, tensor: 3} or {tensor: 6} or {shard: 3, tensor: 2}."),
        (
            "shard2-tensor2",
            8,
            "is {shard: 2, tensor: 2}, which needs 4 rank(s), but the run has 8. These fit: {shard: 4,",
        ),
    ],
)
def test_degrees_that_do_not_multiply_to_the_ranks_are_refused(layout, ranks, message):
    with pytest.raises(UserError) as caught:
        ParallelDims(recipe("run", "rows.jsonl", parallel=degrees(layout)), SimpleNamespace(size=ranks))
    assert message in str(caught.value)


def test_a_clusters_recipe_can_be_looked_at_in_one_process():
    args = recipe("run", "rows.jsonl", parallel=degrees("tensor8"))
    assert ParallelDims(args, SimpleNamespace(size=1, rank=0), trains=False).degrees == {"shard": 1}


@pytest.mark.parametrize(
    ("name", "layout", "ranks", "cause", "first"),
    [
        ("gpt2", "tensor2", 2, "no tensor-parallel plan for the layers of GPT2LMHeadModel", "{shard: 2}"),
        ("llama", "tensor4", 4, "k_proj has 2 head(s), which 4 ranks cannot share", "{shard: 2, tensor: 2}"),
        ("llama", "context3", 3, "the model has 4 attention heads", "{shard: 3}"),
        (
            "llama",
            "context4-tensor2",
            8,
            "4 x 2 context- and tensor-parallel ranks",
            "{shard: 2, context: 2, tensor: 2}",
        ),
        ("alibi", "context2", 2, "BloomForCausalLM cannot divide its tokens: it runs on the padded", "{shard: 2}"),
        ("long_rope", "context2", 2, "its rotary scaling depends on the longest position", "{shard: 2}"),
        ("llama", "expert2", 2, "LlamaForCausalLM has no experts", "{shard: 2}"),
        ("mixtral", "expert8", 8, "has 4 experts, which 8 ranks cannot share", "{shard: 2, expert: 4}"),
    ],
)
def test_a_layout_that_does_not_fit_the_model_is_refused(name, layout, ranks, cause, first):
    message = refusal(build(name), layout, ranks)
    assert cause in message and f"These would work: {first}" in message


def test_an_unknown_style_is_refused_by_name():
    model = build("llama")
    model._tp_plan["model.layers.*.mlp.up_proj"] = "diagonal"
    assert "gives model.layers.0.mlp.up_proj the style 'diagonal'" in refusal(model, "tensor2", 2)


def test_a_weight_among_divided_layers_that_the_plan_leaves_out_is_refused():
    model = build("llama", hidden_act="prelu")
    assert "does not say what becomes of model.layers.0.mlp.act_fn.weight" in refusal(model, "tensor2", 2)


def test_experts_with_a_weight_that_the_plan_leaves_out_are_refused():
    model = build("mixtral")
    model.model.layers[1].mlp.experts.gain = torch.nn.Parameter(torch.ones(4))
    assert "model.layers.1.mlp.experts, with the style" in refusal(model, "expert2", 2)


def test_context_is_refused_for_what_never_runs_unpadded():
    classifier = AutoModelForSequenceClassification.from_config(build("llama").config)
    assert "this is a LlamaForSequenceClassification" in refusal(classifier, "context2", 2)
    assert "padded path" in refusal(build("llama"), "context2", 2, fast=False)


def test_context_is_refused_for_a_model_that_counts_positions_by_itself(monkeypatch):
    """Rotary attention sees only distances, so such a model passes for unpadded all the same."""
    model = build("llama")
    kind, forward = type(model.model.rotary_emb), type(model.model.rotary_emb).forward
    monkeypatch.setattr(kind, "forward", lambda self, x, position_ids: forward(self, x, torch.arange(x.shape[1])[None]))
    assert "it depends on a token's place in the row" in refusal(model, "context2", 2)


def test_ranks_that_should_share_a_batch_and_do_not_are_stopped():
    world = SimpleNamespace(all_gather_numbers=lambda counts: [[1, 1], [5, 5], [9, 8]])
    local_batch = LocalBatch(micro_batches=[], origins=[], lengths=[], dummy_example=None, ends_epoch=False)
    with pytest.raises(RuntimeError, match="different batches"):
        Step(local_batch, 1, SimpleNamespace(world=world, sharing=2), prepare=None)
