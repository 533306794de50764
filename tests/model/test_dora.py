"""DoRA on one process. peft gives the expected values."""

import peft
import pytest
import torch

from tests.model.lora_cases import DORA, IDS, assert_matches_peft, assert_same_logits, peft_loop, run
from tests.model.test_adapters import merge
from tests.parallel.cases import furnish, load, make_recipe
from tests.runs import save_model
from trainer import BaseTrainer, UserError, load_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("dora"), "tied")
    for name, architecture in (("gpt2", "gpt2"), ("biases", "head_bias")):
        with_biases(save_model(home / name, architecture))
    return home


def with_biases(folder):
    """They start at zero."""
    model = load(folder)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.detach().normal_(std=0.2)
    model.save_pretrained(folder)


def build(home, model, name, **changes):
    return BaseTrainer(make_recipe(home, name, model, "", **changes))


@pytest.mark.parametrize("model", ["biases", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_run_is_pefts_and_its_adapter_loads_and_merges(home, tmp_path, model):
    ours = run(home, model + "-run", model, "", DORA[0])
    theirs, records = peft_loop(home, model + "-run", model, DORA[1])
    assert_matches_peft(home, model + "-run", ours, theirs, records)
    adapter = home / f"{model}-run/hf/latest"
    assert_same_logits(peft.PeftModel.from_pretrained(load(home / model), adapter), theirs)
    assert_same_logits(merge(adapter, tmp_path / "merged"), theirs)
    values = {"model": {"name_or_path": str(adapter), "tokenizer": "bytes"}, "data": {"train": f"{home}/rows.jsonl"}}
    with pytest.raises(UserError, match=r"model\.lora\.dora is False, but the adapter .* has True"):
        BaseTrainer(load_config(values, [f"output_dir={tmp_path}/other", "model.lora.dora=false"]))


def test_with_dropout_the_outputs_are_pefts_for_the_same_masks(home, tmp_path):
    trainer = build(home, "biases", "dropout", model__lora=dict(DORA[0], dropout=0.3))
    trainer.train()
    theirs = peft.PeftModel.from_pretrained(load(home / "biases"), trainer.export(tmp_path / "out"), is_trainable=True)
    logits = []
    for model in (trainer.model, theirs):
        torch.manual_seed(0)
        logits.append(model.train()(IDS).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits[0], trainer.model.eval()(IDS).logits, atol=1e-3)


def test_in_bf16_it_starts_as_the_base_and_switched_off_it_stays_that(home):
    trainer = build(home, "tied", "bf16", model__lora=DORA[0], train__precision="bf16")
    with trainer.lora.switched_off():
        base = trainer.model(IDS).logits
    torch.testing.assert_close(trainer.model(IDS).logits, base, atol=0, rtol=0)
    trainer.train()
    assert not torch.allclose(trainer.model(IDS).logits, base, atol=0.05)
    with trainer.lora.switched_off():
        assert torch.equal(trainer.model(IDS).logits, base)


@pytest.mark.slow
def test_a_row_of_zeros_stays_one(home, tmp_path):
    model = load(home / "tied")
    model.model.layers[0].mlp.up_proj.weight.detach()[3] = 0
    model.save_pretrained(tmp_path / "pruned")
    trainer = build(home, tmp_path / "pruned", "zeros", model__lora=dict(DORA[0], merge=True))
    trainer.train()
    merged = load(trainer.export(tmp_path / "out"))
    assert not merged.model.layers[0].mlp.up_proj.weight[3].any()
    assert_same_logits(merged, trainer.model)
