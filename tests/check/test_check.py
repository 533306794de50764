import os
from pathlib import Path

import pytest

from tests.runs import recipe
from tests.tasks.image_inputs import image_recipe, write_image_inputs
from tests.tasks.inputs import write_inputs
from trainer.check.checks import Checks
from trainer.cli.main import main
from trainer.cli.stored import open_stored
from trainer.config import to_yaml

FAULTS = Path(__file__).with_name("faults.py")


@pytest.fixture(autouse=True)
def other_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def own(folder, fault="", callback=None, **arguments):
    callbacks = {"mine": {"_target_": f"{FAULTS}:{callback}", **arguments}} if callback else {}
    settings = dict(trainer=f"{FAULTS}:Own", task__fault=fault, model__config={}, callbacks=callbacks)
    return recipe(folder / "run", "unused", **settings)


def verdict_of(name, args, folder):
    """Every check before it must pass."""
    for found, verdict in Checks(args, 4, 2, folder / "scratch").run(open_stored):
        if found == name:
            return verdict
        assert verdict.outcome == "ok", verdict
    raise AssertionError(f"{name} was not checked")


def command(args, folder, capsys, *words):
    (folder / "recipe.yaml").write_text(to_yaml(args))
    code = main(["check", "--config", str(folder / "recipe.yaml"), *words])
    return code, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("callback", "arguments", "symptom", "attribute"),
    [
        ("Forgetful", {"shows": "weights"}, "the weights differ", "count"),
        ("Forgetful", {"shows": "record"}, "count = 1 instead of 3", "count"),
        ("Forgetful", {"shows": "late"}, "a callback's state", "count"),
        ("Global", {}, "a callback's state", "STEPS_SEEN"),
    ],
)
def test_a_callback_with_unsaved_state_is_named(tmp_path, callback, arguments, symptom, attribute):
    verdict = verdict_of("resume", own(tmp_path, "", callback, **arguments), tmp_path)
    assert verdict.outcome == "FAILED" and "at step 3" in verdict.summary and symptom in verdict.summary
    assert f"mine ({callback}) has unsaved state: `{attribute}`." in verdict.cause


@pytest.mark.parametrize(
    ("fault", "name", "symptom", "cause"),
    [
        ("urandom", "repeat", "at step 1", "dataset is unseeded"),
        ("set_order", "repeat", "at step 1", "dataset is unseeded"),
        ("own_generator", "resume", "at step 3", "a generator of its own"),
        ("rank", "ranks", "at step 1", "depends on the rank"),
        ("export", "export", "fails", "head.bias"),
    ],
)
def test_a_fault_in_a_subclass_fails_its_own_check(tmp_path, fault, name, symptom, cause):
    verdict = verdict_of(name, own(tmp_path, fault), tmp_path)
    assert verdict.outcome == "FAILED" and symptom in verdict.summary and cause in verdict.cause


@pytest.mark.slow
def test_batch_norm_in_a_transformers_model_is_held_so_that_the_rest_is_checked(tmp_path):
    write_image_inputs(tmp_path)
    args = image_recipe(tmp_path / "run", tmp_path / "pictures", tmp_path / "resnet", train__global_batch_size=4)
    found = dict(Checks(args, 2, 2, tmp_path / "scratch").run(open_stored))
    assert [verdict.outcome for verdict in found.values()] == ["ok"] * 5, found
    told = [name for name, verdict in found.items() if "BatchNorm used its running statistics" in verdict.summary]
    assert told == ["micro-batches", "ranks"]


def test_a_loss_averaged_for_each_micro_batch_exits_with_1(tmp_path, capsys):
    code, text = command(own(tmp_path, "mean"), tmp_path, capsys, "--steps", "2")
    assert code == 1 and "first differs at step 1" in text and "The loss is averaged for each micro-batch" in text
    assert text.endswith("Failed: micro-batches.\n")


def test_a_collective_on_one_rank_is_reported_and_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.check.checks.SHORTEST_WAIT", 3)
    verdict = verdict_of("ranks", own(tmp_path, "", "Lonely"), tmp_path)
    assert "hangs" in verdict.summary and "Rank 1: 1 steps done, phase: mine.on_step_end" in verdict.cause


def test_a_loss_that_draws_noise_is_not_called_wrong(tmp_path):
    assert verdict_of("micro-batches", own(tmp_path, "noise"), tmp_path).outcome == "ok"


def test_sound_code_with_dropout_of_its_own_passes_and_the_run_folder_is_left_alone(tmp_path, capsys):
    args = own(tmp_path, "", "Sound", path=str(tmp_path / "run" / "notes.txt"))
    args.mlflow.enabled, args.mlflow.tracking_uri = True, f"sqlite:///{tmp_path}/tracker.db"
    code, text = command(args, tmp_path, capsys, "--steps", "4")
    assert (code, text.count("\nok ")) == (0, 5), text
    assert os.listdir(tmp_path) == ["recipe.yaml"]


def test_a_mistake_in_the_recipe_exits_with_2(tmp_path, capsys):
    code, text = command(recipe(tmp_path / "run", tmp_path / "absent.jsonl"), tmp_path, capsys)
    assert code == 2 and "absent.jsonl" in text and "Traceback" not in text


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_inputs(folder)
    return folder


@pytest.mark.parametrize(
    ("trainer", "model", "changes"),
    [
        ("causal_lm", "tied", {"model__lora__dropout": 0.2, "model__lora__merge": True, "parallel__tensor": 2}),
        ("sequence_classification", "bert", {"data__columns": {"text": "prompt"}}),
        ("distillation", "tied", {"train__precision": "bf16", "model__config__attention_dropout": 0.2}),
        ("dpo", "tied", {"train__micro_batch_size": 1}),
        ("vision_language", "idefics3", {"data__max_seq_len": 256}),
    ],
)
@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_built_in_family_passes(home, tmp_path, capsys, trainer, model, changes, exact):
    changes = {"train__exact": exact, **changes}
    changes = {"task__teacher": home / "teacher", **changes} if trainer == "distillation" else changes
    rows = home / ("pictured.jsonl" if trainer == "vision_language" else "rows.jsonl")
    args = recipe(tmp_path, rows, home / model, trainer=trainer, model__tokenizer=None, data__eval=rows, **changes)
    code, text = command(args, tmp_path, capsys, "--steps", "3")
    assert (code, text.count("\nok ")) == (0, 5 + exact), text
