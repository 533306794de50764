"""In bf16, a language model's code finds its tensors in the types that transformers gives them."""

import copy

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.model.published import (
    MOST_USED,
    assert_same_checkpoint,
    load,
    save_published,
    try_type_in_bf16,
    watch_types,
)
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, count_labels, exported, recipe, records, summed_loss, write_rows
from tests.tasks.inputs import new_tokenizer, write_jsonl
from trainer import build_trainer
from trainer.model.precision import plan_precision

BF16 = torch.bfloat16
ROUTER = "model.layers.1.mlp.gate.weight"
QUICK = {
    "inkling2_text": {},  # Its router multiplies fp32 states by its weight as it finds it.
    "hunyuan_v1_moe": {"model__lora": {}},  # Its router is on no list, but is built in fp32.
    "hy_v4": {"model__lora": {}},  # Its list has the word "base", and the head.
    "minimax": {"train__activation_checkpointing": True},  # It has stored tables.
}
SLOW = (*MOST_USED, "nemotron_h", "ergo", "olmo_hybrid", "xglm", "openai-gpt")


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_a_type_runs_as_in_transformers_and_its_export_is_not_rounded(name, tmp_path):
    source = save_published(name, tmp_path / "source")
    try_type_in_bf16(name, source, tmp_path, **QUICK.get(name, {}))
    if "model__lora" not in QUICK.get(name, {}):
        assert_same_checkpoint(tmp_path / "bf16/hf/latest", source)


@pytest.mark.parametrize("changes", [{}, {"model__lora": {}}, {"model__freeze": ["gate"]}], ids=str)
def test_a_router_scores_with_the_bits_of_transformers_also_in_a_copy_of_the_model(changes, tmp_path):
    source = save_published("deepseek_v3", tmp_path / "source")
    write_rows(tmp_path / "rows.jsonl")
    args = recipe(tmp_path / "run", tmp_path / "rows.jsonl", source, train__precision="bf16", **changes)
    ours, states = build_trainer(args).model, torch.randn(5, 64).to(BF16)
    scores = []
    for model in (load("deepseek_v3", source, BF16), copy.deepcopy(ours), ours):
        router = model.get_submodule(ROUTER.removesuffix(".weight"))
        router.register_forward_pre_hook(lambda *_: (states,))
        router.register_forward_hook(lambda _module, _args, output: scores.append(output[0]))
        model(torch.tensor([[5, 6, 7, 8, 9]]), use_cache=False)
    assert len(scores) == 3 and all(torch.equal(each, scores[0]) for each in scores)


def test_a_translation_model_with_a_table_of_positions_trains(tmp_path):
    tokenizer = new_tokenizer()
    sizes = dict(d_model=32, encoder_ffn_dim=32, decoder_ffn_dim=32, encoder_layers=1, decoder_layers=1)
    still = dict(dropout=0.0, attention_dropout=0.0, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    config = hf.M2M100Config(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes, **still)
    hf.M2M100ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a b c", "completion": "b a"}] * 4)
    for precision in ("fp32", "bf16"):
        changes = dict(trainer="seq2seq", model__tokenizer=None, train__precision=precision)
        build_trainer(recipe(tmp_path / precision, data, tmp_path / "source", **changes)).train()
    assert records(tmp_path / "bf16")[0]["loss"] == pytest.approx(records(tmp_path / "fp32")[0]["loss"], abs=0.02)


def test_neither_an_embedding_that_is_built_in_fp32_nor_a_towers_stored_type_widens_a_weight():
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, dtype="float32")
    text = dict(sizes, vocab_size=64, num_key_value_heads=1, head_dim=16)
    nested = hf.T5Gemma2Config(encoder=dict(text_config=text, vision_config=sizes), decoder=text)
    with torch.device("meta"):
        models = hf.T5Gemma2ForConditionalGeneration(nested), hf.ReformerForMaskedLM(hf.ReformerConfig())
    for model in models:
        assert plan_precision(model, BF16).computed_narrow == dict(model.named_parameters()).keys()


def train_each(recipes):
    found = []
    for args in recipes:
        trainer = build_trainer(args)
        seen = watch_types(trainer.model)
        trainer.train()
        found.append(seen)
    return found


@pytest.mark.slow
def test_sharded_ranks_keep_a_router_in_fp32_and_step_as_a_plain_loop(tmp_path):
    source = save_published("deepseek_v3", tmp_path / "source")
    rows = write_rows(tmp_path / "rows.jsonl", count=4, longest=24)
    cases = {
        "shard": {"train__keep_gathered": False, "train__micro_batch_size": 1},
        "gathered": {"train__keep_gathered": True, "train__micro_batch_size": 1},
        "replicate": {"parallel__replicate": 2},
        "exact": {"train__exact": True},
        "expert": {"parallel__expert": 2},
    }
    settings = dict(PLAIN_SGD, train__precision="bf16")
    recipes = [recipe(tmp_path / name, tmp_path / "rows.jsonl", source, **settings, **cases[name]) for name in cases]
    model = load("deepseek_v3", source, BF16).train()
    (sum(summed_loss(model, row) for row in rows) / count_labels(rows)).backward()
    expected, before = model.get_parameter(ROUTER).grad, load_file(source / "model.safetensors")[ROUTER]
    for name, seen in zip(cases, run_on_ranks(2, train_each, recipes)[0], strict=True):
        assert {each for each in seen if seen[each] != BF16} == {ROUTER}, name
        gradient = (before - exported(tmp_path / name)[ROUTER]) / 0.1
        assert (gradient - expected).norm() < 0.05 * expected.norm(), name
