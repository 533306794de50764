"""What seq2seq and masked_lm make of rows, what `preview` shows of them, and what a step is counted as."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from tests.runs import assert_identical, lines, weights_of
from tests.tasks.inputs import write_jsonl
from tests.tasks.text_families import BART, T5, recipe_for, write_text_inputs
from trainer import BaseTrainer, Example, UserError
from trainer.build_options import BuildOptions, Stage
from trainer.cli.main import main
from trainer.config import to_yaml
from trainer.data import UNKNOWN_TOKENS
from trainer.tasks import build_partly, build_trainer

CLS, SEP, MASK = 2, 3, 4


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_text_inputs(tmp_path_factory.mktemp("texts"))


def examples_of(home, name, data, **changes):
    trainer = build_partly(recipe_for(home, name, "unused", data, **changes), BuildOptions(Stage.TOKENIZER))
    return trainer, trainer.build_dataset(trainer.args.data.train, train=True)


def test_a_truncated_prompt_or_completion_keeps_its_end_token_and_is_counted(home, tmp_path):
    pairs = [("a b c d e", "a"), ("a", "b c d e f"), ("a b c", 1), ("a", " ")]
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    _, examples = examples_of(home, "t5", data, data__max_seq_len=4)
    assert examples[0]["input_ids"].tolist() == [4, 5, 6, 1] and examples[1]["decoder_labels"].tolist() == [5, 6, 7, 1]
    assert (examples.tally.truncated, examples.tally.empty, len(examples)) == (2, 1, 3)


def test_a_model_from_scratch_learns_an_end_token_that_its_tokenizer_does_not_add(home, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a", "completion": "bcdef"}])
    config = {key: value for key, value in T5.items() if not key.endswith(("_id", "vocab_size"))} | {"model_type": "t5"}
    model = dict(model__name_or_path=None, model__tokenizer="bytes", model__config=config)
    trainer = build_trainer(recipe_for(home, "t5", tmp_path / "run", data, data__max_seq_len=3, **model))
    trainer.train()
    assert trainer.step.micro_batches[0].batch["labels"].tolist() == [[*b"bc", 256]]
    exported = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "run/hf/latest")
    assert exported.generate(torch.tensor([[97]]), max_new_tokens=1)[0, 0] == 257


@pytest.mark.parametrize("kind", [hf.MBartTokenizer, hf.MBart50Tokenizer])
def test_an_export_generates_in_the_target_language(home, tmp_path, kind):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{letter}" for letter in "abcdefgh")]
    tokenizer = kind(vocab=[(piece, -1.0) for piece in pieces])
    ids = dict(vocab_size=len(tokenizer), pad_token_id=1, eos_token_id=2, decoder_start_token_id=2)
    for part in (tokenizer, hf.MBartForConditionalGeneration(hf.MBartConfig(**BART | ids))):
        part.save_pretrained(tmp_path / "model")

    def build(**task):
        return build_trainer(
            recipe_for(home, "mbart", tmp_path / "run", model__name_or_path=tmp_path / "model", **task)
        )

    with pytest.raises(UserError, match=r"task\.tgt_lang is 'German', but must be one of"):
        build(task__tgt_lang="German")
    trainer = build(task__src_lang="fr_XX", task__tgt_lang="de_DE")
    trainer.train()
    french, german = tokenizer.convert_tokens_to_ids(["fr_XX", "de_DE"])
    example, folder = trainer.train_dataloader.examples[0], tmp_path / "run/hf/latest"
    assert french in example["input_ids"] and german in example["decoder_labels"]
    inputs = hf.AutoTokenizer.from_pretrained(folder)(lines(home / "texts.jsonl")[0]["prompt"], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == example["input_ids"].tolist()
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
    learnt = model.prepare_decoder_input_ids_from_labels(torch.tensor(example["decoder_labels"])[None])[0].tolist()
    start = learnt[: learnt.index(german) + 1]
    assert model.generate(**inputs, max_new_tokens=3)[0, : len(start)].tolist() == start


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("bart", {"model__config__encoder_layerdrop": 0.1, "train__activation_checkpointing": True}, "LayerDrop"),
        ("t5", {"task__tgt_lang": "de"}, "has no language tokens"),
        ("t5", {"data__columns": {"prompt": "tags"}}, r"texts\.jsonl:1: prompt must be Unicode text"),
        ("t5", {"trainer": "masked_lm"}, "no tokenizer with a mask_token"),
        ("bert", {"trainer": "seq2seq", "model__tokenizer": "bytes"}, "must have an encoder and a decoder"),
    ],
)
def test_what_cannot_work_is_refused(home, tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        build_trainer(recipe_for(home, name, tmp_path, **changes))


def test_a_text_file_is_split_into_framed_pieces_that_lose_no_token_and_know_their_lines(home, tmp_path):
    text = "a b c d e f g\n" * 6000
    (tmp_path / "long.txt").write_text(text)
    trainer, examples = examples_of(home, "roberta_lora", tmp_path / "long.txt", data__max_seq_len=None)
    pieces = [example["input_ids"].tolist() for example in examples]
    assert {(piece[0], piece[-1]) for piece in pieces} == {(CLS, SEP)}
    assert [token for piece in pieces for token in piece[1:-1]] == trainer.tokenizer(text)["input_ids"][1:-1]
    starts = np.cumsum([0, *(len(piece) - 2 for piece in pieces[:-1])])
    assert [int(example.origin.rpartition(":")[2]) for example in examples] == (starts // 7 + 1).tolist()
    assert max(map(len, pieces)) == 65  # of 66 positions, which RoBERTa counts from its pad token on


def test_rows_with_nothing_to_mask_are_counted(home, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": text} for text in ("a", "", "zzz [SEP]")])
    _, examples = examples_of(home, "bert", data)
    assert (len(examples), examples.tally.empty) == (1, 2)


@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_masks_have_the_rate_and_the_80_10_10_split_and_spare_special_tokens(home, rate):
    trainer, _ = examples_of(home, "bert", "texts.jsonl", task__mask_rate=rate)
    ids = np.array([CLS, *[5] * 15, SEP, 1, *[5] * 15, SEP])
    examples = [Example({"input_ids": ids}, len(ids), seed=seed) for seed in range(1500)]
    batch = trainer.make_micro_batch(examples).batch
    inputs, chosen = batch["input_ids"].numpy(), batch["labels"].numpy() != -100
    assert not chosen[:, ids != 5].any() and (inputs == ids)[~chosen].all() and (batch["labels"][chosen] == 5).all()
    assert chosen[:, ids == 5].mean() == pytest.approx(rate, abs=0.003)
    assert chosen[:, ids == 5].mean(0) == pytest.approx(rate, abs=0.05)
    assert set(inputs[chosen]) == set(range(MASK, 13))  # of the tokenizer's ordinary tokens, and not the spare rows
    shares = [(inputs[chosen] == token).mean() for token in (MASK, 5)]
    assert shares == pytest.approx([0.8, 0.1 + 0.1 / 8], abs=0.015)


@pytest.fixture
def preview(tmp_path, capsys):
    def run(args, *options):
        (tmp_path / "recipe.yaml").write_text(to_yaml(args))
        capsys.readouterr()
        assert main(["preview", "--config", str(tmp_path / "recipe.yaml"), *options]) == 0
        return capsys.readouterr().out

    return run


def test_masks_are_new_each_epoch_the_same_in_each_evaluation_and_those_that_preview_shows(home, tmp_path, preview):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "a b c d e f g h " * 3}])
    settings = dict(train__num_epochs=2, data__eval=data, task__mask_rate=0.5, checkpoint__save_hf_weights=False)
    args = recipe_for(home, "bert", tmp_path / "run", data, **settings)
    shown = [re.findall(r"\| (.*)", preview(args, "--step", step)) for step in "12"]
    trainer = build_trainer(args)
    trainer.train()
    batch = trainer.step.micro_batches[0].batch
    tokens = trainer.tokenizer.convert_ids_to_tokens(batch["input_ids"][0])
    masked, restored = shown[1]
    assert shown[0] != shown[1] and re.sub("[⟦⟧]", "", masked).split() == tokens
    learnt = trainer.tokenizer.convert_ids_to_tokens(batch["labels"][batch["labels"] != -100])
    assert " ".join(re.findall("⟦(.*?)⟧", restored)).split() == learnt
    assert trainer.evaluate() == trainer.evaluate()


def test_preview_shows_a_prompt_and_its_target_and_the_names_of_a_rows_classes(home, tmp_path, preview):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "a b", "completion": "c d", "text": "a", "tags": ["y", "x"]}])
    shown = preview(recipe_for(home, "t5", "unused", data))
    assert ":1 (6 tokens, learnt between ⟦ and ⟧)\n  | a b</s>\n  decoder_labels:\n  | ⟦c d</s>⟧\n\n" in shown
    assert "labelled tokens" not in shown
    assert "  targets: x, y\n" in preview(recipe_for(home, "multi_label", "unused", data))


def test_preview_shows_each_text_of_an_embeddings_row(home, tmp_path, preview):
    data = write_jsonl(tmp_path / "d.jsonl", [{"anchor": "a", "positive": "b", "negative": ["c d", "e"]}])
    shown = preview(recipe_for(home, "bert", "unused", data, trainer="embedding"))
    assert shown.partition("(13 tokens)\n")[2].partition("\n\n")[0].split("\n") == [
        *("  anchor_input_ids:", "  | [CLS] a [SEP]", "  positive_input_ids:", "  | [CLS] b [SEP]"),
        *("  negative_input_ids:", "  | [CLS] c d [SEP]", "  | [CLS] e [SEP]"),
    ]


class Policy(BaseTrainer):
    def build_dataset(self, source, train):
        return [{"state": np.ones(2, np.float32)}] * 3

    def transform(self, example):
        return replace(example, fields={"state": example["state"] * 2})

    def collate(self, examples):
        return super().collate(examples) | {"noise": torch.randn(len(examples), 20)}

    def compute_loss(self, batch):
        raise AssertionError("a preview runs no model")


class NeedsItsModel(Policy):
    def collate(self, examples):
        return self.model(examples)


def test_preview_without_text_has_no_tokens_and_says_what_it_cannot_show(home, preview):
    no_model = dict(model__name_or_path=None, data__train=None)
    args = recipe_for(home, "t5", "unused", trainer=f"{__file__}:Policy", **no_model)
    shown = preview(args) + preview(args, "--step", "1")
    assert "  state: [2. 2.]\n  noise: float32 array of shape (20,)\n  (collate draws from the global" in shown
    assert "token" not in shown and "steps in an epoch" in shown
    shown = preview(replace(args, trainer=f"{__file__}:NeedsItsModel"))
    assert "  state: [2. 2.]\n  (shown before collate" in shown


@pytest.mark.parametrize("name", ["flan", "flan_lora", "bart", "bert", "distilbert", "modernbert"])
def test_a_step_is_counted_within_five_percent_of_torchs_flops(home, tmp_path, name):
    rows = [{"prompt": "a " * 25, "completion": "b " * 6, "text": "c " * 25}]
    settings = {"model__config__attn_implementation": "eager", "train__activation_checkpointing": False}
    settings |= {"model__config__local_attention": 64} if name == "modernbert" else {}
    settings |= {"checkpoint__save_hf_weights": False}
    trainer = build_trainer(recipe_for(home, name, tmp_path, write_jsonl(tmp_path / "d.jsonl", rows), **settings))
    trainer.train()
    with FlopCounterMode(display=False) as counter:
        trainer.compute_loss(trainer.step.micro_batches[0].batch).total.backward()
    assert trainer.count_flops(trainer.step)[0] == pytest.approx(counter.get_total_flops(), rel=0.05)


def test_new_tokens_keep_a_masked_models_head(home, tmp_path):
    source = hf.AutoModelForMaskedLM.from_pretrained(home / "masked_bert")
    torch.nn.init.normal_(source.cls.predictions.bias)
    source.save_pretrained(tmp_path / "model")
    model = dict(model__name_or_path=tmp_path / "model", model__tokenizer=home / "masked_bert")
    trainer = build_trainer(
        recipe_for(home, "bert", tmp_path / "run", **model, model__add_tokens=list("ijklmnopqrstuvwxyz123"))
    )
    bias = trainer.model.cls.predictions.bias
    assert len(bias) == 34 and torch.equal(bias[:32], source.cls.predictions.bias)


def test_a_completion_that_the_tokenizer_cannot_write_is_counted_and_the_advice_works(home, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "{", "completion": "a"}, {"prompt": "a", "completion": "a {"}])
    assert examples_of(home, "t5", data)[1].tally.noted == {UNKNOWN_TOKENS: 1}
    assert examples_of(home, "t5", data, model__add_tokens=["{"])[1].tally.noted == {}


def test_a_masked_models_adapter_trains_on(home, tmp_path):
    first = build_trainer(recipe_for(home, "bert", tmp_path / "first", model__lora__r=2, train__max_steps=1))
    first.train()
    second = build_trainer(
        recipe_for(home, "bert", tmp_path / "second", model__name_or_path=tmp_path / "first/hf/latest")
    )
    assert_identical(weights_of(second), weights_of(first))
