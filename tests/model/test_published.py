"""Checkpoints in their published layout train as in a plain loop, and come back whole."""

import json
import logging
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.architectures import build
from tests.model.published import MOST_USED, assert_same_checkpoint, load, save_published, try_type, try_type_with_lora
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, count_labels, exported, recipe, records, save_model, summed_loss, train
from tests.tasks.inputs import new_tokenizer, save_encoder, save_vision_model, write_jsonl
from trainer import BaseTrainer, Example, UserError
from trainer.cli.main import main
from trainer.config.origin import Origin
from trainer.generation import Request

# diffllama makes some of its weights on the CPU even where the default device is the meta one.
# pegasus freezes a weight itself, and falcon_mamba has norms whose `weight` is never used.
TYPES = (*MOST_USED, "diffllama", "pegasus", "falcon_mamba")
QUICK = ("qwen3_5", "mistral3", "glm4_moe")
IDS = torch.arange(3, 12)[None]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    home = tmp_path_factory.mktemp("published")
    return lambda name: home / name if (home / name).exists() else save_published(name, home / name)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in TYPES]
)
def test_a_type_matches_a_plain_loop_and_comes_back_whole(name, published, tmp_path):
    try_type(name, published(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v4", "llama4"])
def test_default_lora_leaves_out_a_subclass_of_linear_that_is_no_plain_product(name, published, tmp_path):
    try_type_with_lora(name, published(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", MOST_USED)
def test_a_type_generates_in_a_batch_what_it_predicts_for_each_prompt_alone(name, make, published):
    prompts = [[5, 6, 7, 8, 9, 10, 11], [20, 21, 22], list(range(30, 42))]
    requests = [Request(Example({"input_ids": np.array(ids)}, len(ids)), 2, 0, 4, 0, 0.0, 1.0) for ids in prompts]
    model = load(name, published(name))
    for ids, (first, second) in zip(prompts, make(published(name)).build_engine().generate(requests), strict=True):
        logits = model(input_ids=torch.tensor([ids + first.ids]), use_cache=False).logits[0, len(ids) - 1 : -1]
        assert first.ids == second.ids == logits.argmax(-1).tolist()


def test_a_source_without_weights_or_with_another_models_is_an_error(make, published, tmp_path):
    source = shutil.copytree(published("qwen3_5"), tmp_path / "source")
    (source / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors or pytorch_model\.bin"):
        make(source)
    save_file({"other.weight": torch.zeros(2)}, source / "model.safetensors")
    with pytest.raises(UserError, match="holds none of the weights of a Qwen3_5ForConditionalGeneration"):
        make(source)


class FromConfig(BaseTrainer):
    def build_model(self):
        with torch.device("meta"):
            return hf.AutoModelForCausalLM.from_config(self.model_config)


def test_a_family_whose_model_would_load_nothing_is_refused(make, published):
    with pytest.raises(
        UserError, match=r"Qwen3_5ForCausalLM that loads nothing from it\. Build it with `self\.empty_model`"
    ):
        make(published("qwen3_5"), trainer=f"{__name__}:FromConfig")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), [("qwen3_5", {}), ("gemma3", {"model__lora": {}})])
def test_a_run_that_release_1_began_goes_on_as_it_was_built(
    name, changes, make, published, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as release_1:
        release_1.setattr("trainer.checkpoint.origin.find_origin", lambda args: Origin(legacy=True))
        make(published(name), run="unbroken", **changes).train()
        make(published(name), train__stop_after_steps=1, **changes).train()
    caplog.clear()
    make(published(name), **changes).train()
    assert records(tmp_path / "run") == records(tmp_path / "unbroken")
    assert ("never loaded the weights" in caplog.text) == (name == "qwen3_5")


def test_an_encoder_gets_a_warning_whose_advice_makes_it_causal(make, tmp_path, caplog):
    save_encoder(tmp_path / "bert")
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [5, 6, 7]}])
    make(tmp_path / "bert", data__train=data)
    assert (
        "sees the tokens that it is to predict, so its loss means nothing. Set model.config.is_decoder" in caplog.text
    )
    caplog.clear()
    make(tmp_path / "bert", data__train=data, model__config={"is_decoder": True})
    assert "sees the tokens" not in caplog.text


class WithBlankImage(BaseTrainer):
    def compute_loss(self, batch):
        size = self.model.config.vision_config.image_size
        pixels = torch.zeros(len(batch["input_ids"]), 3, size, size)
        ids = batch["input_ids"] % 128  # the tokenizer's padding is not in this vocabulary
        logits = self.model(pixel_values=pixels, input_ids=ids).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.mT, batch["labels"][:, 1:], reduction="sum")


@pytest.mark.slow
def test_a_model_that_needs_images_is_refused_and_a_subclass_that_passes_them_trains_its_tower(
    make, published, tmp_path
):
    with pytest.raises(UserError, match=r"does not run on text alone .*pixel_values.* a subclass whose `compute_loss`"):
        make(published("blip"))
    make(published("blip"), trainer=f"{__name__}:WithBlankImage").train()
    key = "vision_model.post_layernorm.weight"
    assert not torch.equal(exported(tmp_path / "run")[key], load_file(published("blip") / "model.safetensors")[key])


def test_the_start_counts_tensors_parameters_examples_and_steps(make, published, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    source = published("mistral3")
    make(source, train__micro_batch_size=3, train__num_epochs=3, train__stop_after_steps=1).train()
    model, stored = load("mistral3", source), len(load_file(source / "model.safetensors"))
    text = sum(p.numel() for name, p in model.named_parameters() if "language_model" in name or "lm_head" in name)
    assert f"{stored - 1} tensors loaded, 0 new, 1 carried through to exports (mtp.extra.weight)." in caplog.text
    assert f"{model.num_parameters():,} parameters, {text:,} trainable" in caplog.text
    assert "8 examples, 6 steps, a batch of 4 sequences in 2 micro-batches of up to 3." in caplog.text


@pytest.mark.parametrize("name", ["qwen3_vl", "falcon_h1", pytest.param("llama4", marks=pytest.mark.slow)])
def test_default_lora_adapts_the_language_model_and_peft_loads_it(name, make, published, tmp_path):
    source = published(name)
    trainer = make(source, model__lora={})
    trainer.train()
    adapter = tmp_path / "run/hf/latest"
    assert not [key for key in load_file(adapter / "adapter_model.safetensors") if "vis" in key]
    expected = peft.PeftModel.from_pretrained(load(name, source), adapter)(input_ids=IDS).logits
    assert not torch.allclose(expected, load(name, source)(IDS).logits, atol=1e-3)
    torch.testing.assert_close(trainer.model.eval()(IDS).logits, expected, atol=1e-4, rtol=0)
    assert main(["export", "--merge", str(adapter), str(tmp_path / "merged")]) == 0
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    torch.testing.assert_close(load(name, tmp_path / "merged")(IDS).logits, expected, atol=1e-4, rtol=0)


def test_dpo_on_an_image_text_model_starts_from_the_source_and_leaves_its_tower(make, tmp_path):
    save_vision_model(tmp_path / "llava", "llava")
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "bb", "rejected": "c"}] * 8)
    make(
        tmp_path / "llava", trainer="dpo", data__train=pairs, model__tokenizer=None, optimizer__weight_decay=0.1
    ).train()
    first, second = (record["loss"] for record in records(tmp_path / "run"))
    assert first == pytest.approx(0.693147, abs=1e-5) and second < first
    before, after = load_file(tmp_path / "llava/model.safetensors"), exported(tmp_path / "run")
    assert {key for key in before if not torch.equal(before[key], after[key])} == {k for k in before if "language" in k}
    assert isinstance(hf.AutoProcessor.from_pretrained(tmp_path / "run/hf/latest"), hf.LlavaProcessor)


def test_a_checkpoint_resumes_and_exports_the_whole_source_after_that_is_gone(make, published, tmp_path):
    source = shutil.copytree(published("mistral3"), tmp_path / "source")
    settings = dict(optimizer__lr=0.0, train__precision="bf16")
    make(source, train__stop_after_steps=1, **settings).train()
    shutil.rmtree(source)
    make(source, **settings).train()
    assert_same_checkpoint(tmp_path / "run/hf/latest", published("mistral3"))
    assert main(["export", str(tmp_path / "run/checkpoints/step_2"), str(tmp_path / "out")]) == 0
    assert_same_checkpoint(tmp_path / "out", published("mistral3"))


def train_sharded(args):
    return train(args) and None


@pytest.mark.slow
def test_sharded_ranks_train_the_text_and_weight_decay_spares_the_tower(published, rows, tmp_path):
    source = published("gemma3")
    args = recipe(tmp_path / "run", tmp_path / "rows.jsonl", source, **PLAIN_SGD, optimizer__weight_decay=0.1)
    run_on_ranks(2, train_sharded, args)
    model = load("gemma3", source)
    loss = sum(summed_loss(model, row) for row in rows[:4]) / count_labels(rows[:4])
    assert records(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    before, after = load_file(source / "model.safetensors"), exported(tmp_path / "run")
    assert {key for key in before if not torch.equal(before[key], after[key])} == {k for k in before if "language" in k}


@pytest.mark.slow
def test_a_model_that_takes_a_view_of_its_attention_divides_its_tokens(published, rows, tmp_path):
    args = recipe(tmp_path / "run", tmp_path / "rows.jsonl", published("afmoe"), **PLAIN_SGD, parallel__context=2)
    run_on_ranks(2, train_sharded, args)
    model = load("afmoe", published("afmoe"))
    loss = sum(summed_loss(model, row) for row in rows[:4]) / count_labels(rows[:4])
    assert records(tmp_path / "run")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_names_types_and_a_second_copy_of_a_tied_weight_stay_as_the_source_has_them(make, tmp_path):
    model = build("gpt2").bfloat16()
    model.save_pretrained(tmp_path / "source")
    stored = {name: value.clone() for name, value in model.transformer.state_dict().items()}
    stored |= {
        "lm_head.weight": stored["wte.weight"].clone(),
        "ln_f.weight": torch.rand(32),
        "h.0.attn.bias": torch.ones(2),
    }
    save_file(stored, tmp_path / "source/model.safetensors")
    make(tmp_path / "source", optimizer__lr=0.0).train()
    assert_same_checkpoint(tmp_path / "run/hf/latest", tmp_path / "source")


def test_layers_that_the_recipe_cuts_away_are_named_and_not_carried(make, tmp_path, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    make(save_model(tmp_path / "source"), model__config={"num_hidden_layers": 1}).train()
    assert "12 tensors loaded, 0 new, 9 left out (model.layers.1." in caplog.text
    assert len(exported(tmp_path / "run")) == 12


def test_a_pickle_from_before_the_zip_format_loads_and_a_damaged_one_is_named(make, tmp_path):
    model = build("llama")
    model.config.save_pretrained(tmp_path / "source")
    path = tmp_path / "source/pytorch_model.bin"
    torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False)
    make(path.parent, optimizer__lr=0.0).train()
    torch.testing.assert_close(exported(tmp_path / "run"), model.state_dict(), atol=0, rtol=0)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"pytorch_model\.bin is damaged"):
        make(path.parent, run="other")


BUFFERS = {
    "phase": torch.tensor([1 + 2j, 3 - 1j]),
    "scale": torch.tensor([0.5, 3.0]).to(torch.float8_e4m3fn),
    "range": torch.tensor([0.5, 6.0]).to(torch.float8_e5m2),
}


class WithBuffers(BaseTrainer):
    def build_model(self):
        model = torch.nn.Sequential(torch.nn.Embedding(258, 4), torch.nn.Linear(4, 258))
        for name, value in BUFFERS.items():
            model.register_buffer(name, value.clone())
        return model


def test_complex_and_float8_buffers_are_exported_and_read_back(rows, tmp_path):
    train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", data__eval=tmp_path / "rows.jsonl"), kind=WithBuffers)
    stored = exported(tmp_path / "run")
    assert all(
        stored[name].dtype == value.dtype and stored[name].tolist() == value.tolist() for name, value in BUFFERS.items()
    )
    assert main(["eval", str(tmp_path / "run/hf/latest"), "--trainer", f"{__name__}:WithBuffers"]) == 0


def test_a_classifier_made_of_a_regression_model_says_so_and_a_resume_does_not_call_it_random(make, tmp_path, caplog):
    save_encoder(tmp_path / "bert")
    hf.BertForSequenceClassification.from_pretrained(
        tmp_path / "bert", num_labels=1, problem_type="regression"
    ).save_pretrained(tmp_path / "bert")
    data = write_jsonl(tmp_path / "labels.jsonl", [{"text": "a b", "label": label} for label in "xyz" * 3])
    settings = dict(trainer="sequence_classification", data__train=data, model__tokenizer=None)
    make(tmp_path / "bert", train__stop_after_steps=1, **settings).train()
    assert "no weights for classifier.weight, classifier.bias. They start from random values" in caplog.text
    caplog.clear()
    make(tmp_path / "bert", **settings).train()
    assert "random" not in caplog.text
    config = json.loads((tmp_path / "run/hf/latest/config.json").read_text())
    assert (config["problem_type"], len(config["id2label"])) == ("single_label_classification", 3)


class OwnTokenizer(BaseTrainer):
    def build_tokenizer(self):
        return hf.AutoTokenizer.from_pretrained(self.args.model.name_or_path)


def test_a_family_that_reads_name_or_path_finds_it_in_export_and_eval(make, tmp_path):
    new_tokenizer().save_pretrained(save_model(tmp_path / "source"))
    target = f"{__name__}:OwnTokenizer"
    make(tmp_path / "source", trainer=target, data__eval=tmp_path / "rows.jsonl").train()
    checkpoint = str(tmp_path / "run/checkpoints/step_2")
    assert main(["export", checkpoint, str(tmp_path / "out"), "--trainer", target]) == 0
    assert_same_checkpoint(tmp_path / "out", tmp_path / "run/hf/latest")
    assert main(["eval", checkpoint, "--trainer", target]) == 0


def test_key_value_heads_that_do_not_divide_the_heads_are_one_line_whose_advice_works(make):
    config = dict(model_type="llama", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(UserError, match=r"^model\.config\.num_key_value_heads is 3, .* 2 attention heads\. .* 1, 2\.$"):
        make(None, model__config={**config, "num_key_value_heads": 3})
    make(None, model__config={**config, "num_key_value_heads": 1}).train()
