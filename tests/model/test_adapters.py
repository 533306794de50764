"""An adapter, ours or peft's, as the model to train on or to merge. peft itself gives the expected values."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from tests.model.published import save_published
from tests.runs import PLAIN_SGD, count_labels, records, summed_loss
from tests.tasks.inputs import save_decoder, save_encoder, write_jsonl
from trainer import UserError
from trainer.cli.main import main

IDS = torch.arange(3, 12)[None]
KINDS = {
    "plain": ("llama", dict(r=4, lora_alpha=6)),
    "patterns": ("llama", dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"layers.0.*q_proj": 3})),
    "conv1d": ("gpt2", dict(fan_in_fan_out=True)),
    "dora": ("gpt2", dict(fan_in_fan_out=True, use_dora=True, use_rslora=True)),
    "tied_head_saved": ("tied", dict(modules_to_save=["lm_head"])),
    "tied_both_saved": ("tied", dict(modules_to_save=["lm_head", "embed_tokens"])),
    "tied_head_adapted": ("tied", dict(target_modules=["q_proj", "lm_head"])),
}


def save_adapter(folder, base, auto_class=hf.AutoModelForCausalLM, task_type="CAUSAL_LM", **settings):
    """Returns peft's model, with every trainable weight moved from where it started."""
    base = auto_class.from_pretrained(base) if not isinstance(base, torch.nn.Module) else base
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=task_type, **settings))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    return model.eval()


def point_at(adapter, base):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "base_model_name_or_path": str(base)}))


def merge(adapter, out, auto_class=hf.AutoModelForCausalLM):
    assert main(["export", "--merge", str(adapter), str(out)]) == 0
    return auto_class.from_pretrained(out)


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours.eval()(input_ids=IDS).logits, theirs(input_ids=IDS).logits, atol=1e-4, rtol=0)


@pytest.fixture
def base(tmp_path):
    save_decoder(tmp_path / "base", "llama")
    return tmp_path / "base"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_pefts_adapter_merges_and_trains_on_as_in_a_plain_loop(kind, make, rows, tmp_path):
    architecture, settings = KINDS[kind]
    save_decoder(tmp_path / "base", architecture)
    theirs = save_adapter(tmp_path / "adapter", tmp_path / "base", **settings)
    assert_same_logits(merge(tmp_path / "adapter", tmp_path / "merged"), theirs)

    make(tmp_path / "adapter", **PLAIN_SGD, model__tokenizer=None).train()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
    for batch, record in zip((rows[:4], rows[4:]), records(tmp_path / "run"), strict=True):
        loss = sum(summed_loss(theirs, row) for row in batch) / count_labels(batch)
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/hf/latest"), theirs)
    shutil.rmtree(tmp_path / "adapter")
    assert_same_logits(merge(tmp_path / "run/hf/latest", tmp_path / "merged_again"), theirs)


def test_our_adapter_trains_on_and_resumes_and_another_base_under_it_is_refused(make, base, tmp_path):
    first = make(base, run="first", model__lora=dict(r=2, train_modules="model.norm"))
    first.train()
    adapter = tmp_path / "first/hf/latest"
    assert_same_logits(make(adapter).model, first.model.eval())
    make(adapter, train__stop_after_steps=1).train()
    make(adapter).train()
    make(adapter, run="unbroken").train()
    assert records(tmp_path / "run") == records(tmp_path / "unbroken")
    save_decoder(base, "llama", seed=1)
    with pytest.raises(UserError, match=r"trained on other weights than its base has\..* delete its surefoot\.json"):
        make(adapter, run="other")
    (adapter / "surefoot.json").unlink()
    assert_same_logits(make(adapter, run="other").model, peft.AutoPeftModelForCausalLM.from_pretrained(adapter))


def test_frozen_layers_of_an_adapter_come_back_unrounded_from_bf16(make, base, tmp_path):
    save_adapter(tmp_path / "adapter", base)
    make(tmp_path / "adapter", model__freeze=["layers.0"], train__precision="bf16").train()
    before, after = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "run/hf/latest"))
    assert {key for key in before if torch.equal(before[key], after[key])} == {k for k in before if "layers.0" in k}


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_a_merge_has_the_processors_template_unless_the_recipe_replaced_it(make, base, tmp_path, template):
    (base / "chat_template.json").write_text('{"chat_template": "{{ images }}"}')
    (base / "tekken.json").write_text("{}")
    make(base, model__lora={}, model__tokenizer=None, data__chat_template=template).train()
    make(tmp_path / "run/hf/latest", run="next", model__tokenizer=None).train()
    for number, folder in enumerate(["run/hf/latest", "run/checkpoints/step_2", "next/hf/latest"]):
        merge(tmp_path / folder, out := tmp_path / f"merged{number}")
        assert (out / "tekken.json").exists()
        assert (out / "chat_template.json").exists() == (template is None)


def test_dpos_reference_is_the_base_with_the_adapter(make, base, tmp_path):
    save_adapter(tmp_path / "adapter", base)
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "bb", "rejected": "c"}])
    make(tmp_path / "adapter", trainer="dpo", data__train=pairs).train()
    assert records(tmp_path / "run")[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
def test_an_adapter_with_a_resized_embedding_merges_and_loads(make, base, tmp_path, whole):
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(264)
    theirs = save_adapter(tmp_path / "adapter", model, modules_to_save=whole)
    assert_same_logits(make(tmp_path / "adapter").model, theirs)
    assert_same_logits(merge(tmp_path / "adapter", tmp_path / "merged"), theirs)


def test_a_classifiers_adapter_merges_with_its_head(tmp_path):
    save_encoder(tmp_path / "bert")
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bert", num_labels=3)
    theirs = save_adapter(tmp_path / "adapter", model, task_type="SEQ_CLS")
    assert_same_logits(merge(tmp_path / "adapter", tmp_path / "merged", hf.AutoModelForSequenceClassification), theirs)


def test_an_adapter_of_the_language_model_alone_merges_into_the_whole_model(tmp_path):
    source = save_published("qwen3_5", tmp_path / "source")
    theirs = save_adapter(tmp_path / "adapter", source, target_modules=["q_proj", "up_proj"])
    point_at(tmp_path / "adapter", source)
    assert_same_logits(merge(tmp_path / "adapter", tmp_path / "merged", hf.AutoModelForImageTextToText), theirs)
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(source / "model.safetensors").keys()


@pytest.mark.parametrize("lora", [{"r": 16}, {"target_modules": ["up_proj"]}])
def test_settings_that_differ_from_the_adapters_are_refused_and_a_merge_is_the_way(make, base, tmp_path, lora):
    theirs = save_adapter(tmp_path / "adapter", base, r=4)
    with pytest.raises(UserError, match=r"model\.lora\..* Remove the key .* `surefoot export --merge ADAPTER OUT`"):
        make(tmp_path / "adapter", model__lora=lora)
    assert_same_logits(make(tmp_path / "adapter", model__lora={}).model, theirs)
    merge(tmp_path / "adapter", tmp_path / "merged")
    assert_same_logits(make(tmp_path / "merged", model__lora=lora).model, theirs)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"target_modules": ["embed_tokens", "q_proj"]}])
def test_an_adapter_that_is_not_plain_lora_is_refused_and_pefts_merge_is_the_way(make, base, tmp_path, settings):
    theirs = save_adapter(tmp_path / "adapter", base, **settings)
    with pytest.raises(UserError, match="merge_and_unload"):
        make(tmp_path / "adapter")
    theirs.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same_logits(make(tmp_path / "merged").model, theirs)


def test_a_folder_with_a_model_and_an_adapter_is_refused_until_one_is_moved(make, base, tmp_path):
    save_adapter(base, base)
    with pytest.raises(UserError, match="holds both a model and an adapter"):
        make(base)
    (base / "adapter_model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    assert make(base).lora is None


def test_a_qlora_adapter_trains_on_the_unquantized_base_whatever_config_lies_beside_it(make, base, tmp_path):
    quantized = shutil.copytree(base, tmp_path / "quantized")
    theirs = save_adapter(tmp_path / "adapter", quantized)
    config = {**json.loads((base / "config.json").read_text()), "quantization_config": {"load_in_4bit": True}}
    for folder in (quantized, tmp_path / "adapter"):
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"which is quantized\. Name the unquantized model as base_model_name_or_path"):
        make(tmp_path / "adapter")
    point_at(tmp_path / "adapter", base)
    assert_same_logits(make(tmp_path / "adapter").model, theirs)


def test_a_base_that_has_moved_is_named_and_the_adapter_can_be_pointed_at_it(make, base, tmp_path):
    theirs = save_adapter(tmp_path / "adapter", base)
    base.rename(tmp_path / "moved")
    with pytest.raises(
        UserError, match=r"is an adapter for .*base, but there is no such folder\. Correct base_model_name"
    ):
        make(tmp_path / "adapter")
    point_at(tmp_path / "adapter", tmp_path / "moved")
    assert_same_logits(make(tmp_path / "adapter").model, theirs)
