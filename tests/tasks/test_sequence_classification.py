import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, CanineConfig, CanineModel, CanineTokenizer

from tests.runs import recipe
from tests.tasks.inputs import CLASSES, SMALL, write_jsonl
from trainer import Example, UserError, build_trainer
from trainer.step.collate import split_by_length

FAMILY = dict(trainer="sequence_classification")


def labelled(path, labels):
    return write_jsonl(path, [{"text": "a b", "label": label} for label in labels])


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_accuracy_and_macro_f1_are_those_of_the_export_on_a_padded_batch(make, home, rows, tmp_path, model):
    columns = dict(data__columns={"label": "category"}, task__labels=[*CLASSES, "never"])
    trainer = make(model, "rows.csv", **FAMILY, **columns, data__eval=home / "rows.csv", optimizer__lr=1e-3)
    trainer.train()
    folder = tmp_path / "run/hf/latest"
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    logits = model(**tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")).logits
    chosen, true = [model.config.id2label[n] for n in logits.argmax(-1).tolist()], [row["label"] for row in rows]
    right = [one for one, other in zip(chosen, true, strict=True) if one == other]
    scores = [2 * right.count(name) / (chosen.count(name) + true.count(name)) for name in {*chosen, *true}]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([CLASSES.index(name) for name in true]))
    expected = {"loss": loss.item(), "accuracy": len(right) / 7, "macro_f1": sum(scores) / len(scores)}
    assert 0 < len(right) < 7
    assert trainer.evaluate() == pytest.approx({f"eval/{name}": value for name, value in expected.items()}, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "given", "names", "ids"),
    [
        ([10, "2", 1.0], [], ["1", "2", "10"], [2, 1, 0]),
        ([True, False], [], ["false", "true"], [1, 0]),
        ([1, "bad", " good "], ["bad", "good"], ["bad", "good"], [1, 0, 1]),
    ],
)
def test_labels_may_be_names_or_numbers(make, tmp_path, labels, given, names, ids):
    trainer = make("bert", labelled(tmp_path / "train.jsonl", labels), **FAMILY, task__labels=given)
    assert trainer.model.config.id2label == dict(enumerate(names))
    assert [example["labels"] for example in trainer.train_dataloader.examples] == ids


def test_a_classifier_keeps_its_order_of_classes_and_needs_no_training_data_to_be_scored(make, tmp_path, score):
    data, held_out = (labelled(tmp_path / name, "xyz") for name in ("train.jsonl", "eval.jsonl"))
    trainer = make("bert", data, **FAMILY, task__labels=["z", "x", "y"], data__eval=held_out)
    trainer.train()
    assert make(tmp_path / "run/hf/latest", data, **FAMILY).model.config.label2id == {"z": 0, "x": 1, "y": 2}
    data.unlink()
    assert score(tmp_path / "run/checkpoints/step_1") == pytest.approx(trainer.evaluate())


def test_a_long_pair_is_truncated_and_keeps_its_separators(make, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "a " * 9, "text_pair": "b", "label": n} for n in (0, 1)])
    example = make("bert", data, **FAMILY, data__max_seq_len=6).train_dataloader.examples[0]
    assert example.truncated and example["input_ids"].tolist() == [2, 5, 5, 3, 6, 3]


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        ("xy", "xq", r"eval\.jsonl:2: the label 'q' is not among the 2 classes"),
        ([1, 2], [0], r"eval\.jsonl:1: the label '0' is not among"),
        (["x", "y", 0.5], [0], r"train\.jsonl:3: the label '0.5' looks like a score"),
        ([0, None], [0], r"train\.jsonl:2: the row has no value for 'label'"),
        ("xx", "x", "A classifier needs two or more"),
    ],
)
def test_a_bad_label_is_named_by_file_and_line(make, tmp_path, train, held_out, message):
    data, held_out = labelled(tmp_path / "train.jsonl", train), labelled(tmp_path / "eval.jsonl", held_out)
    with pytest.raises(UserError, match=message):
        make("bert", data, **FAMILY, data__eval=held_out)


def test_a_batch_is_split_only_where_that_saves_more_padding_than_a_pass_costs():
    examples = [Example({}, length) for length in (10, 50, 11, 12, 48)]
    for cost, expected in ((113, [[50, 48], [12, 11, 10]]), (114, [[50, 48, 12, 11, 10]])):
        assert [[each.length for each in group] for group in split_by_length(examples, cost)] == expected


@pytest.mark.parametrize("cells", [["4.5", "0.25", "2.8"], ['"4,5"', "1", "2"], ['"[1, 0]"', "[0 1]"]])
def test_scores_and_lists_that_are_listed_as_classes_stay_classes_and_are_stored_as_release_1_did(
    make, tmp_path, cells
):
    data, names = tmp_path / "scores.csv", [cell.strip('"') for cell in cells]
    data.write_text("text,label\n" + "".join(f"a,{cell}\n" for cell in cells))
    trainer = make("bert", data, **FAMILY, task__labels=names)
    named = [trainer.model.config.id2label[example["labels"]] for example in trainer.train_dataloader.examples]
    assert named == names and trainer.args.task == {"labels": names}


def test_a_model_of_characters_has_no_vocabulary_to_check(tmp_path):
    config = CanineConfig(**SMALL, num_hash_buckets=64, max_position_embeddings=64, hidden_dropout_prob=0.0)
    CanineModel(config).save_pretrained(tmp_path / "canine")
    CanineTokenizer().save_pretrained(tmp_path / "canine")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": "größer 漢字", "label": label} for label in "xyxy"])
    build_trainer(recipe(tmp_path / "run", data, tmp_path / "canine", **FAMILY, model__tokenizer=None)).train()
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/hf/latest").num_labels == 2
