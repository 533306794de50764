"""`steps.jsonl`, and what the events say about each start."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from callbacks import Callback
from tests.replay.replaying import Poisoned, replay, target
from tests.runs import At, events, lines, recipe, records, train
from trainer import BaseTrainer
from trainer.run import conditions
from trainer.run.step_log import StepRecord
from trainer.storage import atomic


def crash(trainer):
    raise RuntimeError("crash")


def test_every_step_is_recorded_once_whatever_is_logged_and_whatever_happens(tmp_path, data):
    settings = dict(train__max_steps=7, checkpoint__save_steps=2)
    skip = At("on_step_begin", 6, BaseTrainer.request_skip_step)
    train(recipe(tmp_path / "plain", data, **settings), [skip])
    recorded = lines(tmp_path / "plain" / "steps.jsonl")
    keys = ("step", "loss", "grad_norm")
    for ours, logged in zip(recorded, records(tmp_path / "plain", keys), strict=True):
        assert {key: ours[key] for key in keys} == logged
    assert [each["step"] for each in recorded if each.get("skipped")] == [6]
    assert len({each["grad_digest"] for each in recorded}) == 7
    assert not any("optimizer_digest" in each for each in recorded)

    run, settings = tmp_path / "rough", settings | {"logging__log_steps": 5}
    with pytest.raises(RuntimeError, match="crash"):
        train(recipe(run, data, **settings), [At("on_step_end", 3, crash)])
    with (run / "steps.jsonl").open("a") as file:
        file.write('{"step": 4, "note": "mine"}\n{"step": 4, "loss": 3.')
    train(recipe(run, data, **settings), [At("on_step_end", 6, BaseTrainer.request_rollback)])
    assert lines(run / "steps.jsonl") == [*recorded[:2], {"step": 4, "note": "mine"}, *recorded[2:]]


def test_the_lines_are_synced_before_the_checkpoint_is(tmp_path, data, monkeypatch):
    seen, sync = [], atomic.sync

    def spy(path, *more, **options):
        if Path(path).name == "steps.jsonl":
            seen.append((lines(path)[-1]["step"], len(list(tmp_path.glob("run/checkpoints/*step_*")))))
        return sync(path, *more, **options)

    monkeypatch.setattr(atomic, "sync", spy)
    train(recipe(tmp_path / "run", data, train__max_steps=2, checkpoint__save_steps=1))
    assert seen == [(1, 0), (2, 1)]


@pytest.mark.parametrize("value", [0.1 + 0.2, 5e-324, math.inf, -math.inf, math.nan])
def test_a_figure_comes_back_from_strict_json_as_it_was(value):
    text = json.dumps(StepRecord(1, value, 1.0, "ab").to_json(), allow_nan=False)
    assert repr(StepRecord.from_json(json.loads(text))) == repr(StepRecord(1, value, 1.0, "ab"))


def give_up(trainer):
    raise FloatingPointError("as spike_guard does after too many spikes")


@pytest.mark.parametrize("guard", [False, True])
def test_the_step_that_ends_a_run_has_its_line_and_its_row_comes_first(tmp_path, data, guard):
    rows = data.read_text().splitlines()
    rows[6] = json.dumps({"input_ids": [5, 2, 7, 9]})
    data.write_text("\n".join(rows) + "\n")
    args = recipe(tmp_path / "run", data, trainer=target(Poisoned), data__shuffle=False)
    with pytest.raises(FloatingPointError):
        train(args, [At("on_pre_optimizer_step", 2, give_up)] if guard else [], Poisoned)
    first, last = lines(tmp_path / "run" / "steps.jsonl")
    assert "failed" not in first
    assert (last["step"], last["loss"], last["failed"]) == (2, "nan", True)
    outcome = replay(args, 2)
    assert outcome.is_bitwise, outcome.text
    assert [math.isnan(loss) for loss, _, _ in outcome.examples] == [True, False, False, False]
    assert outcome.examples[0][2].endswith("rows.jsonl:7")


class OwnLog(Callback):
    def on_train_begin(self, state, **kwargs):
        self.file = (self.trainer.run_folder.path / "steps.jsonl").open("w")

    def on_step_end(self, state, **kwargs):
        self.file.write(json.dumps({"step": state.global_step}) + "\n")

    def on_train_end(self, state, **kwargs):
        self.file.close()


def test_a_users_file_of_the_same_name_is_left_alone(tmp_path, data):
    train(recipe(tmp_path / "logged", data), [OwnLog()])
    assert lines(tmp_path / "logged" / "steps.jsonl") == [{"step": 1}, {"step": 2}, {"step": 3}]

    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(data, run / "steps.jsonl")
    train(recipe(run, run / "*.jsonl", train__stop_after_steps=1))
    train(args := recipe(run, run / "*.jsonl"))  # Its own steps must not become data, and the user's must stay so.
    assert (run / "steps.jsonl").read_bytes() == data.read_bytes()
    assert [each["step"] for each in lines(run / "steps.surefoot.jsonl")] == [1, 2, 3]
    assert replay(args, 3).is_bitwise


def test_the_file_is_no_data_and_a_run_goes_on_without_it(tmp_path, data):
    train(recipe(tmp_path, tmp_path / "*.jsonl", train__stop_after_steps=1))
    train(recipe(tmp_path, tmp_path / "*.jsonl", train__stop_after_steps=2))
    (tmp_path / "steps.jsonl").unlink()
    train(args := recipe(tmp_path, tmp_path / "*.jsonl"))
    assert [each["step"] for each in lines(tmp_path / "steps.jsonl")] == [3]
    assert replay(args, 3).is_bitwise


def test_an_exact_run_warns_when_its_bits_change(tmp_path, data, monkeypatch, caplog):
    for stop in (1, 2):
        train(recipe(tmp_path / "run", data, train__exact=True, train__stop_after_steps=stop))
    assert "bits may differ" not in caplog.text
    arithmetic = events(tmp_path / "run", "resume")[0]["arithmetic"]
    expected = {"exact": True, "layout": {"shard": 1}, "precision": "float32", "threads": 1, "torch": torch.__version__}
    assert {key: arithmetic[key] for key in expected} == expected
    monkeypatch.setattr(conditions, "device_model", lambda device: "Abacus")
    train(recipe(tmp_path / "run", data, train__exact=True))
    assert f"device model {arithmetic['device']} then, Abacus now" in caplog.text
