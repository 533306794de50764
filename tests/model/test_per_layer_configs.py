"""Models whose layers differ in their heads, as the larger Gemma 4 models' do."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Step3p7TextConfig, Step3p7TextModel

from tests.generation.inputs import greedy_texts, trainer_for, write_prompts
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_matches, plain_loop, recipe, train, write_rows
from tests.tasks.inputs import new_tokenizer
from trainer.forward import CausalForward, FlopCounter
from trainer.generation.batches import values_per_token

GLOBAL = dict(attention_k_eq_v=True, hidden_size_per_layer_input=0)
LARGE = dict(GLOBAL, hidden_size=5376, num_attention_heads=32, num_key_value_heads=16, num_global_key_value_heads=4)
SMALL = dict(GLOBAL, vocab_size=258, hidden_size=32, intermediate_size=48, num_hidden_layers=2, sliding_window=8)
SMALL |= dict(
    num_attention_heads=4, num_key_value_heads=4, head_dim=8, layer_types=["sliding_attention", "full_attention"]
)
SMALL |= dict(num_global_key_value_heads=2, global_head_dim=16)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("gemma4")
    config = AutoConfig.for_model("gemma4_text", **SMALL)
    assert config.per_layer_attributes == {"head_dim", "num_key_value_heads"}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for layer in model.model.layers:  # as small as published ones, which attention's scale relies on
        layer.self_attn.q_norm.weight.data *= 0.25
    model.save_pretrained(home / "policy")
    new_tokenizer().save_pretrained(home / "policy")
    return home


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_training_matches_a_plain_loop(home, tmp_path, ranks):
    rows = write_rows(tmp_path / "rows.jsonl", count=8)
    layouts = {"alone": {}} if ranks == 1 else {name: {f"parallel__{name}": 2} for name in ("shard", "context")}
    recipes = [
        recipe(tmp_path / name, tmp_path / "rows.jsonl", home / "policy", **PLAIN_SGD, **layout)
        for name, layout in layouts.items()
    ]
    results = train_each(recipes) if ranks == 1 else run_on_ranks(ranks, train_each, recipes)[0]
    for name, weights in zip(layouts, results, strict=True):
        assert_matches(tmp_path / name, weights, plain_loop(home / "policy", rows, 4))


def train_each(recipes):
    return [train(args) for args in recipes]


def test_greedy_answers_are_those_of_transformers(home, tmp_path):
    prompts = [row["prompt"] for row in write_prompts(home / "prompts.jsonl")]
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    assert trainer_for(tmp_path, home).generate(turns, temperature=0) == greedy_texts(home / "policy", prompts)


def test_the_cache_and_the_flops_go_by_each_layers_heads():
    assert values_per_token(AutoConfig.for_model("gemma4_text", **SMALL | {"global_head_dim": 32})) == 2 * 96 + 16 * 32
    sizes = {name: SMALL[name] for name in SMALL.keys() - {*GLOBAL, "num_global_key_value_heads", "global_head_dim"}}
    with torch.device("meta"):
        count = FlopCounter(Step3p7TextModel(Step3p7TextConfig(**sizes, num_sliding_attention_heads=8)))
    # Two examples of 4 tokens, against one of 8: 32 more pairs. Each has two products, forward and twice backward.
    assert count([8], 0) - count([4, 4], 0) == 32 * (4 + 8) * 8 * 2 * 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings"), [("gemma4_text", LARGE), ("gemma4_unified_text", {})])
def test_models_of_published_sizes_get_the_fast_path(model_type, settings):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    forward = CausalForward(model, max_seq_len=2048)
    assert forward.packed and forward.chunked
