"""Other families with `model.quantize`, against dense LoRA runs on weights that bitsandbytes has rounded."""

import math
import re
import shutil

import pytest
import torch
import transformers as hf

from tests.model.qlora import QLORA, adapters_of, load_in_4_bits, rounded_to_nf4
from tests.runs import PLAIN_SGD, lines, recipe, weights_of
from tests.tasks.image_inputs import write_image_inputs
from tests.tasks.text_families import write_text_inputs
from trainer import UserError, build_trainer
from trainer.cli.main import main
from trainer.model.quantize import packed_weights
from trainer.plan.devices import find_device
from trainer.plan.estimate import estimate

STAYS_DENSE = re.compile(r"\.wo\.|vision_tower")
PROMPTS = {"data__columns": {"text": "prompt"}}
FAMILIES = {
    "encoder": ("sequence_classification", "bert", "rows.jsonl", PROMPTS),
    "t5": ("seq2seq", "flan", "texts.jsonl", {}),
    "bart": ("seq2seq", "bart", "texts.jsonl", {"model__config__encoder_layerdrop": 0.3}),
    "vision": ("vision_language", "llava", "pictured.jsonl", {}),
}


@pytest.fixture(scope="module")
def inputs(home, tmp_path_factory):
    folder = shutil.copytree(home, tmp_path_factory.mktemp("qlora") / "inputs")
    write_text_inputs(folder)
    write_image_inputs(folder)
    return folder


def save_rounded(source, folder):
    model = getattr(hf, hf.AutoConfig.from_pretrained(source).architectures[0]).from_pretrained(source)
    kept = {name: value.clone() for name, value in model.state_dict().items() if STAYS_DENSE.search(name)}
    rounded_to_nf4(model).load_state_dict(kept, strict=False)
    model.save_pretrained(shutil.copytree(source, folder))
    shutil.copy(source / "config.json", folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_as_on_rounded_weights_and_its_exports_give_its_loss(inputs, tmp_path, score, family):
    kind, model, data, settings = FAMILIES[family]
    settings = {**PLAIN_SGD, **settings, "trainer": kind, "model__tokenizer": None, "data__eval": inputs / data}
    settings |= {"data__max_seq_len": 32} if data == "texts.jsonl" else {}

    def train(name, source, **changes):
        trainer = build_trainer(recipe(tmp_path / name, inputs / data, source, **settings | QLORA | changes))
        trainer.train()
        return trainer

    ours = train("run", inputs / model)
    expected = train("dense", save_rounded(inputs / model, tmp_path / "rounded"), model__quantize=None)
    assert len(list(packed_weights(ours.model))) >= 8
    torch.testing.assert_close(*(adapters_of(weights_of(each)) for each in (ours, expected)), atol=1e-4, rtol=0)
    logged = pytest.approx(expected.state.log_history[-1]["eval/loss"], abs=1e-4)
    assert ours.state.log_history[-1]["eval/loss"] == logged
    assert main(["export", "--merge", str(tmp_path / "run/hf/latest"), str(tmp_path / "merged")]) == 0
    assert [score(tmp_path / name)["eval/loss"] for name in ("run/hf/latest", "merged")] == [logged] * 2


def test_dpo_from_an_adapter_has_a_4_bit_reference_that_is_the_model_as_it_starts(make, tmp_path, score, home):
    build_trainer(recipe(tmp_path / "sft", home / "rows.jsonl", home / "tied", model__tokenizer=None, **QLORA)).train()
    settings = dict(trainer="dpo", model__quantize="nf4", model__lora__dropout=0.0, data__eval=home / "rows.jsonl")
    trainer = make(tmp_path / "sft/hf/latest", **settings)
    trainer.train()
    first, last = lines(tmp_path / "run/metrics.jsonl")
    assert (first["loss"], first["reward_margin"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert len(list(packed_weights(trainer.frozen["reference"].module))) == 14
    assert score(tmp_path / "run/hf/latest")["eval/reward_margin"] == pytest.approx(
        last["eval/reward_margin"], abs=1e-5
    )


@pytest.mark.slow
def test_a_teacher_that_loses_its_4_bit_base_is_named_with_advice_that_works(home, tmp_path, caplog):
    data = dict(model__tokenizer=None, data__eval=home / "rows.jsonl")
    trained = build_trainer(recipe(tmp_path / "sft", home / "rows.jsonl", home / "tied", **data, **QLORA))
    trained.train()
    adapter, merged = tmp_path / "sft/hf/latest", tmp_path / "merged"

    def divergence(teacher):
        settings = dict(data, trainer="distillation", task__teacher=teacher, model__quantize="nf4")
        args = recipe(tmp_path / "run", home / "rows.jsonl", adapter, **settings)
        return build_trainer(args).evaluate()["eval/kl_divergence"]

    assert main(["export", "--merge", str(adapter), str(merged)]) == 0
    assert divergence(merged) < 1e-6 and "4-bit" not in caplog.text
    assert divergence(adapter) > 1e-4 and "surefoot export --merge" in caplog.text


@pytest.mark.slow
def test_what_is_trained_whole_stays_dense_in_the_reference_and_the_adapter_too(make, tmp_path, score, home):
    settings = dict(trainer="dpo", model__quantize="nf4", data__eval=home / "rows.jsonl")
    trainer = make(**settings, model__lora={"train_modules": ["layers.1.mlp"]}, model__freeze=["layers.1.mlp.up_proj"])
    trainer.train()
    first, last = lines(tmp_path / "run/metrics.jsonl")
    assert first["reward_margin"] == pytest.approx(0, abs=1e-6)
    assert [len(list(packed_weights(each))) for each in (trainer.model, trainer.frozen["reference"].module)] == [11, 11]
    assert main(["export", "--merge", str(tmp_path / "run/hf/latest"), str(tmp_path / "merged")]) == 0
    for name in ("run/hf/latest", "merged"):
        assert score(tmp_path / name)["eval/reward_margin"] == pytest.approx(last["eval/reward_margin"], abs=1e-4)


@pytest.mark.slow
def test_a_teacher_that_is_stored_in_4_bits_stays_so(home, tmp_path):
    load_in_4_bits(home / "teacher").save_pretrained(shutil.copytree(home / "teacher", tmp_path / "packed"))
    teachers = tmp_path / "packed", save_rounded(home / "teacher", tmp_path / "rounded")
    settings = dict(trainer="distillation", model__tokenizer=None, data__eval=home / "rows.jsonl")
    ours, dense = (
        build_trainer(recipe(f"{each}-run", home / "rows.jsonl", home / "tied", task__teacher=each, **settings))
        for each in teachers
    )
    assert [len(list(packed_weights(each.frozen["teacher"].module))) for each in (ours, dense)] == [14, 0]
    assert ours.evaluate()["eval/kl_divergence"] == pytest.approx(dense.evaluate()["eval/kl_divergence"], abs=1e-5)

    def with_packed_teacher(**changes):
        run = tmp_path / "other"
        return recipe(run, home / "rows.jsonl", home / "tied", task__teacher=teachers[0], **settings, **changes)

    in_fp8 = build_trainer(with_packed_teacher(train__precision="fp8"))
    assert len(list(packed_weights(in_fp8.frozen["teacher"].module))) == 14
    with pytest.raises(UserError, match=r"parallel\.tensor cannot divide the 4-bit weights of .*packed"):
        estimate(with_packed_teacher(parallel={"tensor": 2}), 2, find_device("cpu"))
