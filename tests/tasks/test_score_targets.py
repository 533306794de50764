"""Regression and multi-label targets: how cells are read, and the figures against numpy's arithmetic."""

import json
import logging

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.runs import recipe, records
from tests.tasks.inputs import write_jsonl
from trainer import UserError
from trainer.build_options import BuildOptions, Stage
from trainer.tasks import build_partly

FAMILY = dict(trainer="sequence_classification")
SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
TEXTS = ["a", "b c", "d e f", "g h a b", "c c", "h", "e d"]


@pytest.fixture
def read(home, tmp_path):
    """The problem type, the outputs' names and each row's target, for cells of a table."""

    def build(cells, **changes):
        data = tmp_path / "cells.csv"
        data.write_text("text,label\n" + "".join('a,"{}"\n'.format(cell.replace('"', '""')) for cell in cells))
        args = recipe(tmp_path / "run", data, home / "bert", model__tokenizer=None, **FAMILY, **changes)
        trainer = build_partly(args, BuildOptions(Stage.TOKENIZER))
        examples = trainer.build_dataset(args.data.train, train=True)
        targets = [np.asarray(each.fields.get("targets", each.fields.get("labels"))).tolist() for each in examples]
        return trainer.model_config.problem_type, list(trainer.model_config.id2label.values()), targets

    return build


ASK_MULTI, ASK_SCORES = {"task__problem_type": MULTI}, {"task__problem_type": REGRESSION}


@pytest.mark.parametrize(
    ("cells", "changes", "expected"),
    [
        (["4.5", "0.25", "-100"], {}, (REGRESSION, ["score"], [[4.5], [0.25], [-100]])),
        (["5", "1.0", "3"], {}, (SINGLE, ["1", "3", "5"], [2, 0, 1])),
        (["5", "1"], ASK_SCORES, (REGRESSION, ["score"], [[5], [1]])),
        (["5", "1"], {"model__config__num_labels": 1}, (REGRESSION, ["score"], [[5], [1]])),
        (["4,5", "2"], ASK_SCORES, (REGRESSION, ["score"], [[4.5], [2]])),
        (["[1.5, 2]", "[0 -1.]"], ASK_SCORES, (REGRESSION, ["score_0", "score_1"], [[1.5, 2], [0, -1]])),
        (["4.5", "2"], {"task__problem_type": SINGLE}, (SINGLE, ["2", "4.5"], [1, 0])),
        (["[1, 0]", "[1. 1.]", "[False, True]"], {}, (MULTI, ["LABEL_0", "LABEL_1"], [[1, 0], [1, 1], [0, 1]])),
        (["[1, 0]", "[0, 0]"], ASK_MULTI | {"task__labels": ["y", "x"]}, (MULTI, ["y", "x"], [[1, 0], [0, 0]])),
        (["[0.5, 1]"], ASK_MULTI, (MULTI, ["LABEL_0", "LABEL_1"], [[0.5, 1]])),
        (["[1, 0]", "[10]", "[]"], {}, (MULTI, ["0", "1", "10"], [[1, 1, 0], [0, 0, 1], [0, 0, 0]])),
        (["[1, 0]"], {"task__multi_hot": False}, (MULTI, ["0", "1"], [[1, 1]])),
        (['["x", "y, z"]', "['y, z' 'x']", "x"], {}, (MULTI, ["x", "y, z"], [[1, 1], [1, 1], [1, 0]])),
        (["x y, z", "z|w", "[w; z]"], ASK_MULTI, (MULTI, ["w", "x y", "z"], [[0, 1, 1], [1, 0, 1], [1, 0, 1]])),
        (["('x', 'y')", "('y',)", "()"], {}, (MULTI, ["x", "y"], [[1, 1], [0, 1], [0, 0]])),
        (["{'x', 'y'}", "set()"], {}, (MULTI, ["x", "y"], [[1, 1], [0, 0]])),
        (["[np.str_('x'), np.str_('y (z)')]", "[]"], {}, (MULTI, ["x", "y (z)"], [[1, 1], [0, 0]])),
        (["[np.int64(1), np.int64(0)]", "[np.True_, np.True_]"], {}, (MULTI, ["LABEL_0", "LABEL_1"], [[1, 0], [1, 1]])),
        (["[1.e+00 0.e+00]", "[0.e+00 1.e+00]"], {}, (MULTI, ["LABEL_0", "LABEL_1"], [[1, 0], [0, 1]])),
        (["(2, 3)", "[3.]"], ASK_MULTI, (MULTI, ["2", "3"], [[1, 1], [0, 1]])),
        (["(a) x, y (b)"], ASK_MULTI, (MULTI, ["(a) x", "y (b)"], [[1, 1]])),
        (["1.1; 1.10", "038; 1.10"], ASK_MULTI, (MULTI, ["038", "1.1", "1.10"], [[0, 1, 1], [1, 0, 1]])),
        (['["1", "0"]', "['0', '1']"], {}, (MULTI, ["LABEL_0", "LABEL_1"], [[1, 0], [0, 1]])),
        (["1.5", "n/a", "2"], {"data__skip_bad_rows": True}, (REGRESSION, ["score"], [[1.5], [2]])),
    ],
)
def test_cells_are_read_as_users_save_them(read, cells, changes, expected):
    assert read(cells, **changes) == expected


@pytest.mark.parametrize(
    ("cells", "changes", "message"),
    [
        (["1.5", "nan", "2"], {}, r"cells\.csv:3: the label must be a number"),
        (["1.5", "1e300", "2"], {}, r"cells\.csv:3: the label must be a number"),
        (["1,000", "2"], ASK_SCORES, r"cells\.csv:2: the label must be a number"),
        (["1,2", "2"], {}, r"cells\.csv:2: .* Set task\.problem_type"),
        (["[0.5, 1]", "[1, 0]"], {}, r"cells\.csv:2: .* Say which"),
        (["[1, 0]", "[0, 1]", "[1, 0, 1]"], {}, r"cells\.csv:4: the label must be a list of 2 numbers"),
        (["[1, 0]", "[0, 1]", "[2, 0]"], {}, r"cells\.csv:4: the label must have a value from 0 to 1"),
        (["[1, 0]", "[null, 1]", "[0, nan]"], {}, r"cells\.csv:3: the label must be a list of 2 numbers"),
        (["[0, 0, -1]", "[1, -1, 0]"], {}, r"cells\.csv:2: .* repeats one"),
        (["[1, 0]", "[1, 0, 1]"], {}, r"cells\.csv:3: .* repeats one"),
        (["['x']", "['y']", " "], {}, r"cells\.csv:4: .*write \[\]"),
        (["[1, 0]"], {"task__labels": ["x", "y"]}, "set task.problem_type: multi_label_classification"),
        (["['q']"], ASK_MULTI | {"task__labels": ["x", "y"]}, r"cells\.csv:2: the label 'q' is not among"),
        (["1"], ASK_SCORES | {"task__multi_hot": True}, "task.multi_hot is set"),
    ],
)
def test_a_cell_that_does_not_fit_is_named(read, cells, changes, message):
    with pytest.raises(UserError, match=message):
        read(cells, **changes)


def test_a_run_that_release_1_began_keeps_labels_with_fractions_as_classes(read, tmp_path):
    (checkpoint := tmp_path / "run/checkpoints/step_1").mkdir(parents=True)
    (checkpoint / "surefoot.json").write_text('{"frozen": []}')  # It has no `origin`.
    assert read(["1.1", "1.10", "2.3"]) == (SINGLE, ["1.1", "1.10", "2.3"], [0, 1, 2])


def test_a_guess_is_announced_with_the_other_way(read, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("surefoot"), "handlers", [caplog.handler])
    read(["1", "2", "5"])
    assert "one of 3 classes" in caplog.text and "task.problem_type: regression" in caplog.text
    read(["1", "2.5"])
    assert "the task is regression" in caplog.text


def trained_on(make, tmp_path, labels):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": t, "label": x} for t, x in zip(TEXTS, labels, strict=True)])
    trainer = make("bert", data, **FAMILY, data__eval=data, optimizer__lr=1e-3)
    trainer.train()
    folder = tmp_path / "run/hf/latest"
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForSequenceClassification, AutoTokenizer))
    logits = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach().numpy()
    return {name.removeprefix("eval/"): value for name, value in trainer.evaluate().items()}, logits


def test_regressions_figures_are_those_of_the_export(make, tmp_path):
    true = np.array([0.5, 2, 2, -1, 7, 0.5, 2])
    figures, logits = trained_on(make, tmp_path, true.tolist())
    predicted = logits[:, 0]
    ranks = [[(each < x).sum() + (each == x).sum() / 2 for x in each] for each in (predicted, true)]
    expected = {"mae": abs(predicted - true).mean(), "mse": ((predicted - true) ** 2).mean()}
    expected |= {"pearson": np.corrcoef(predicted, true)[0, 1], "spearman": np.corrcoef(*ranks)[0, 1]}
    assert figures == pytest.approx(expected | {"loss": expected["mse"]}, abs=1e-4)


def test_multi_label_figures_are_those_of_the_export_and_need_no_training_data(make, tmp_path, score):
    true = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0]])
    figures, logits = trained_on(make, tmp_path, true.tolist())
    chosen = logits > 0
    hits, totals = 2 * (chosen * true).sum(0), chosen.sum(0) + true.sum(0)
    expected = {"micro_f1": hits.sum() / totals.sum(), "macro_f1": (hits / totals).mean()}
    expected |= {"accuracy": (chosen == true).all(1).mean(), "loss": np.logaddexp(0, logits * (1 - 2 * true)).mean()}
    assert hits.any() and figures == pytest.approx(expected, abs=1e-5)
    moved = (tmp_path / "d.jsonl").rename(tmp_path / "moved.jsonl")
    scored = score(tmp_path / "run/checkpoints/step_2", f"data.eval={json.dumps(str(moved))}")
    assert scored["eval/loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_bf16_does_not_round_a_target(make, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"text": "a", "label": 1001.5}])
    trainer = make("bert", data, **FAMILY, train__precision="bf16", checkpoint__save_hf_weights=False)
    with torch.no_grad():
        trainer.model.classifier.weight.zero_()
        trainer.model.classifier.bias.fill_(1000)
    trainer.train()
    assert records(tmp_path / "run", ["loss"]) == [{"loss": 1.5**2}]
