import importlib.util
import json
import math
import os
import random
import shutil
import signal
import sys
import threading
import types

import numpy as np
import psutil
import pytest

from callbacks import Callback, delivery
from callbacks.mlflow_tracker import MlflowTracker
from callbacks.wandb_tracker import WandbTracker, _last_step
from tests.callbacks.readers import (
    assert_each_tracker_has_each_step_once,
    crash_in,
    in_mlflow,
    in_tensorboard,
    in_wandb,
    mlflow_run,
    tracker_on,
    wait_until,
)
from tests.ranks import start_ranks, wait_for_ranks
from tests.runs import At, events, recipe, records, train
from trainer.errors import UserError


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kill_with_children(trainer):
    for child in psutil.Process().children(recursive=True):  # W&B's service, with all that it has buffered
        child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


class Wide(Callback):
    """So that W&B has written some steps to its file when it is killed, and not others."""

    def record_metrics(self):
        return {f"wide/{'x' * 200}{number}": 1.0 for number in range(40)}


def train_until_killed(args):
    os.environ.pop("WANDB_SERVICE", None)  # or it would use an earlier test's, which the kill does not reach
    train(args, [Wide(), At("on_step_begin", 6, kill_with_children)])


def test_each_step_is_held_once_after_a_kill_between_checkpoints(tmp_path, data, mlflow_store):
    run = tmp_path / "killed"
    args = recipe(run, data, train__max_steps=7, checkpoint__save_steps=2, **tracker_on(mlflow_store))
    assert wait_for_ranks(start_ranks(1, train_until_killed, args)) == [-signal.SIGKILL]
    assert len(in_wandb(run)) < 5
    train(args, [Wide()])
    assert_each_tracker_has_each_step_once(run, mlflow_store, range(1, 8))
    assert max(map(_last_step, run.glob("wandb/offline-run-*/*.wandb"))) == 7


def test_each_step_is_held_once_after_a_crash_before_any_checkpoint_and_a_rollback(tmp_path, data, mlflow_store):
    run = tmp_path / "rolled"
    args = recipe(run, data, train__max_steps=8, checkpoint__save_steps=4, **tracker_on(mlflow_store))
    crash_in(4, args)
    assert mlflow_run(mlflow_store, "rolled")[1].info.status == "FAILED"
    train(args, [At("on_pre_optimizer_step", 7, lambda trainer: trainer.request_rollback())])
    assert len(events(run, "rollback")) == 1
    assert_each_tracker_has_each_step_once(run, mlflow_store, range(1, 9))

    stored = mlflow_run(mlflow_store, "rolled")[1]
    assert (stored.info.status, stored.data.params["optimizer.lr"]) == ("FINISHED", "0.01")
    assert "mlflow.tracking_uri" not in stored.data.params
    wandb_id = next(run.glob("wandb/offline-run-*/*.wandb")).stem.removeprefix("run-")
    for folder in ("checkpoints/step_8", "hf/latest"):
        ids = json.loads((run / folder / "surefoot.json").read_text())["tracker_ids"]
        assert ids == {"mlflow": stored.info.run_id, "wandb": wandb_id}


def test_a_tracker_switched_on_late_catches_up_and_takes_any_name_and_value(tmp_path, data, mlflow_store):
    run, odd = tmp_path / "late", At("on_step_end", 1, lambda trainer: trainer.log({"../top@1 <b>": math.nan}))
    train(recipe(run, data, train__max_steps=4, train__stop_after_steps=2), [odd])
    train(recipe(run, data, train__max_steps=4, **tracker_on(mlflow_store)))
    assert_each_tracker_has_each_step_once(run, mlflow_store, range(1, 5))
    assert math.isnan(in_mlflow(mlflow_store, "late", "_/top_1 _b_")[0][1])


def test_tensorboard_replaces_the_steps_that_a_changed_rate_takes_again(tmp_path, data):
    common = dict(train__max_steps=6, checkpoint__save_steps=3, tensorboard__enabled=True)
    crash_in(6, recipe(tmp_path / "run", data, **common))
    train(recipe(tmp_path / "run", data, optimizer__lr=0.5, **common))
    assert in_tensorboard(tmp_path / "run", "lr") == [
        (record["step"], pytest.approx(record["lr"])) for record in records(tmp_path / "run")
    ]


def test_load_path_goes_on_with_the_tracker_run_unless_told_to_branch(tmp_path, data, mlflow_store):
    common = dict(train__max_steps=4, mlflow__enabled=True, mlflow__tracking_uri=mlflow_store)
    train(recipe(tmp_path / "trunk", data, train__stop_after_steps=2, **common))
    common["checkpoint__load_path"] = tmp_path / "trunk/checkpoints/step_2"
    train(recipe(tmp_path / "moved", data, optimizer__lr=0.02, **common))
    train(recipe(tmp_path / "branch", data, mlflow__inherit_run=False, **common))
    assert [step for step, _ in in_mlflow(mlflow_store, "trunk")] == [1, 2, 3, 4]
    assert mlflow_run(mlflow_store, "trunk")[1].data.tags["changed.optimizer.lr"] == "0.02"
    assert [step for step, _ in in_mlflow(mlflow_store, "branch")] == [3, 4]


def test_a_run_that_starts_anew_and_keeps_its_old_results_gets_a_new_tracker_run(tmp_path, data, mlflow_store):
    run, losses = tmp_path / "anew", {}
    for name, seed in (("before", 0), ("after", 1)):
        tracker = dict(mlflow__enabled=True, mlflow__tracking_uri=mlflow_store, mlflow__name=name)
        train(recipe(run, data, train__max_steps=2, train__seed=seed, **tracker))
        losses[name] = [(record["step"], record["loss"]) for record in records(run)]
        shutil.rmtree(run / "checkpoints")
    assert {name: in_mlflow(mlflow_store, name) for name in losses} == losses


def test_mlflow_defaults_to_a_store_in_the_run_folder_whatever_its_name(tmp_path, data, mlflow_store):
    (run := tmp_path / "lr?0.1 #2 %41").mkdir()
    with open(mlflow_store.removeprefix("sqlite:///"), "rb") as made:
        (run / "mlflow.db").write_bytes(made.read())
    train(recipe(run, data, train__max_steps=2, mlflow__enabled=True, mlflow__experiment="own"))
    assert [path.name for path in tmp_path.iterdir()] == [run.name]
    assert len(in_mlflow(f"sqlite:///{run.rename(tmp_path / 'plain')}/mlflow.db", run.name)) == 2


def test_trackers_that_cannot_start_warn_and_training_goes_on(tmp_path, data, caplog):
    (run := tmp_path / "run").mkdir()
    (run / "tensorboard").touch()
    train(recipe(run, data, train__max_steps=5, wandb__project="not/allowed", **tracker_on("no-such-store:")))
    assert len(records(run)) == 5
    for name in ("tensorboard", "wandb", "mlflow"):
        assert caplog.text.count(f"{name} failed") == caplog.text.count(f"{name} may lack records") == 1


@pytest.mark.parametrize("pause", [0, 60])
def test_a_tracker_that_fails_for_a_while_gets_every_record(tmp_path, data, mlflow_store, monkeypatch, caplog, pause):
    send, failures = MlflowTracker.send, [ConnectionError("down")]

    def flaky(self, records):
        send(self, records[:1])
        if failures:
            raise failures.pop()
        send(self, records[1:]) if records[1:] else None

    monkeypatch.setattr(MlflowTracker, "send", flaky)
    monkeypatch.setattr(delivery, "FIRST_PAUSE", pause)
    wait = At("on_step_begin", 3, lambda trainer: wait_until(lambda: not failures))
    settings = dict(train__max_steps=5, mlflow__enabled=True, mlflow__tracking_uri=mlflow_store)
    train(recipe(tmp_path / f"flaky{pause}", data, **settings), [wait])
    assert "mlflow failed: ConnectionError: down" in caplog.text
    assert [step for step, _ in in_mlflow(mlflow_store, f"flaky{pause}")] == [1, 2, 3, 4, 5]


def test_trackers_draw_none_of_the_runs_random_numbers(tmp_path, data, mlflow_store):
    draws = []
    for name, settings in (("tracked", tracker_on(mlflow_store)), ("plain", {})):
        train(recipe(tmp_path / name, data, train__max_steps=3, **settings))
        draws.append((random.random(), np.random.rand()))
    assert draws[0] == draws[1]


def test_a_send_that_hangs_holds_up_no_step_and_the_queue_stays_bounded(tmp_path, data, mlflow_store, monkeypatch):
    send, answers, queued = MlflowTracker.send, threading.Event(), []
    monkeypatch.setattr(MlflowTracker, "send", lambda self, records: answers.wait() and send(self, records))
    monkeypatch.setattr(delivery, "QUEUE_LENGTH", 2)

    def look(trainer):
        queued.extend(len(each.delivery.queue) for each in trainer.callbacks if isinstance(each, MlflowTracker))
        answers.set()

    settings = dict(train__max_steps=9, mlflow__enabled=True, mlflow__tracking_uri=mlflow_store)
    train(recipe(tmp_path / "stuck", data, **settings), [At("on_step_end", 8, look)])
    assert queued == [2]
    assert [step for step, _ in in_mlflow(mlflow_store, "stuck")] == list(range(1, 10))


def test_a_finish_that_hangs_comes_after_the_export_and_is_given_up(tmp_path, data, monkeypatch, caplog):
    import wandb

    over, exports = threading.Event(), []

    def finish(exit_code):
        exports.append((tmp_path / "run/hf/latest/model.safetensors").exists())
        over.wait()

    monkeypatch.setattr(wandb, "init", lambda **_: types.SimpleNamespace(step=0, log=lambda *_, **__: 0, finish=finish))
    monkeypatch.setattr(WandbTracker, "end_seconds", 2)
    train(recipe(tmp_path / "run", data, train__max_steps=2, wandb__enabled=True))
    over.set()
    assert exports == [True] and len(events(tmp_path / "run", "finish")) == 1
    assert "wandb may lack records: it did not answer in time" in caplog.text


@pytest.mark.parametrize("name", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_tracker_is_an_error_when_the_recipe_loads(tmp_path, data, monkeypatch, name):
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=f"{name}.enabled needs {name}.*pip install {name}"):
        recipe(tmp_path, data, **{f"{name}__enabled": True})
