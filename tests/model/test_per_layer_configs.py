"""Models whose layers differ in their heads, or use the keys of earlier layers, as Gemma 4's do."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Step3p7TextConfig, Step3p7TextModel

from tests.generation.inputs import greedy_texts, trainer_for, write_prompts
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_matches, plain_loop, recipe, train, write_rows
from tests.tasks.inputs import new_tokenizer
from trainer.forward import CausalForward, FlopCounter
from trainer.generation.batches import values_per_token
from trainer.parallel.plans import UnsupportedLayout
from trainer.parallel.tensor_parallel import plan_tp

GLOBAL = dict(attention_k_eq_v=True, hidden_size_per_layer_input=0)
LARGE = dict(GLOBAL, hidden_size=5376, num_attention_heads=32, num_key_value_heads=16, num_global_key_value_heads=4)
SMALL = dict(GLOBAL, vocab_size=258, hidden_size=32, intermediate_size=48, num_hidden_layers=2, sliding_window=8)
SMALL |= dict(
    num_attention_heads=4, num_key_value_heads=4, head_dim=8, layer_types=["sliding_attention", "full_attention"]
)
SMALL |= dict(num_global_key_value_heads=2, global_head_dim=16)
SHARING = dict(num_hidden_layers=6, layer_types=SMALL["layer_types"] * 3, num_kv_shared_layers=4)
SHARING |= dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=258)
E2B = dict(hidden_size=1536, num_key_value_heads=1, num_hidden_layers=35, num_kv_shared_layers=20)
E2B |= dict(layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7, use_double_wide_mlp=True)


@pytest.fixture(scope="module", params=[{}, pytest.param(SHARING, marks=pytest.mark.slow)], ids=["own", "shared"])
def home(tmp_path_factory, request):
    home = tmp_path_factory.mktemp("gemma4")
    config = AutoConfig.for_model("gemma4_text", **SMALL | request.param)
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
    layouts["recomputed"] = {"train__activation_checkpointing": True, "train__keep_gathered": False}
    recipes = [
        recipe(tmp_path / name, tmp_path / "rows.jsonl", home / "policy", **PLAIN_SGD, **layout)
        for name, layout in layouts.items()
    ]
    results = train_each(recipes) if ranks == 1 else run_on_ranks(ranks, train_each, recipes)[0]
    expected = plain_loop(home / "policy", rows, 4)
    for name, weights in zip(layouts, results, strict=True):
        assert_matches(tmp_path / name, weights, expected)


def train_each(recipes):
    return [train(args) for args in recipes]


def test_greedy_answers_are_those_of_transformers(home, tmp_path):
    prompts = [row["prompt"] for row in write_prompts(home / "prompts.jsonl")]
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    assert trainer_for(tmp_path, home).generate(turns, temperature=0) == greedy_texts(home / "policy", prompts)


def test_an_mlp_that_keeps_its_largest_activations_is_not_divided():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3n_text"))
    with pytest.raises(UnsupportedLayout, match=r"all the outputs of model\.layers\.0\.mlp\.gate_proj"):
        plan_tp(model, 2)


def test_the_cache_and_the_flops_go_by_each_layers_heads():
    assert values_per_token(AutoConfig.for_model("gemma4_text", **SMALL | {"global_head_dim": 32})) == 2 * 96 + 16 * 32
    sizes = {name: SMALL[name] for name in SMALL.keys() - {*GLOBAL, "num_global_key_value_heads", "global_head_dim"}}
    with torch.device("meta"):
        count = FlopCounter(Step3p7TextModel(Step3p7TextConfig(**sizes, num_sliding_attention_heads=8)))
    # Two examples of 4 tokens, against one of 8: 32 more pairs. Each has two products, forward and twice backward.
    assert count([8], 0) - count([4, 4], 0) == 32 * (4 + 8) * 8 * 2 * 2 * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma4_text", LARGE), ("gemma4_text", E2B), ("gemma4_unified_text", {}), ("gemma3n_text", {})],
)
def test_models_of_published_sizes_get_the_fast_path(model_type, settings):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    forward = CausalForward(model, max_seq_len=2048)
    # Gemma 3n's tiny copy needs 30 layers to have each kind, over which rounding outgrows what the check allows.
    assert forward.chunked and (forward.packed or model_type == "gemma3n_text")
