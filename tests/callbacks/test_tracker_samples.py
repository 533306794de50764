"""Samples in TensorBoard, W&B and MLflow, as each one's own reader finds them."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from callbacks import delivery, wandb_tracker
from callbacks.mlflow_tracker import MlflowTracker
from callbacks.tensorboard_tracker import _preformatted
from tests.callbacks.readers import (
    assert_each_tracker_has_each_step_once,
    crash_in,
    in_mlflow,
    in_wandb,
    mlflow_run,
    tracker_on,
    wait_until,
)
from tests.callbacks.test_samples import CHAT, ODD, Sampler
from tests.runs import At, recipe, train
from trainer import BaseTrainer


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts_in_tensorboard(run, tag):
    """By the reader of its server. The older `event_accumulator` forgets scalars after a restart, but no text."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload().Tensors(f"{tag}/text_summary")
    return [(event.step, event.tensor_proto.string_val[0].decode()) for event in events]


def artifacts_in_mlflow(store, name):
    client, run = mlflow_run(store, name)
    paths = [
        client.download_artifacts(run.info.run_id, each.path)
        for each in client.list_artifacts(run.info.run_id, "samples")
    ]
    texts = {int(Path(path).stem.removeprefix("step_")): Path(path).read_text(encoding="utf-8") for path in paths}
    return {step: json.loads(text, parse_constant=pytest.fail) for step, text in sorted(texts.items())}


def tables_in_wandb(run, key):
    files = [(step, next(run.glob(f"wandb/offline-run-*/files/{path}"))) for step, path in in_wandb(run, f"{key}.path")]
    return [(step, json.loads(file.read_text())) for step, file in files]


def test_each_tracker_has_each_steps_samples_once_after_a_late_start_a_crash_and_a_rollback(
    tmp_path, data, mlflow_store
):
    run, steps = tmp_path / "sampled", [1, 2, 4, 5, 7, 8]
    odd_rows = [{"prompt": CHAT, ODD: ODD, "mixed": 1, "reward": math.nan}, {"mixed": "text"}]

    def odd(step):
        return At("on_step_end", step, lambda trainer: trainer.log_samples("../" + ODD, odd_rows))

    common = dict(train__max_steps=8, checkpoint__save_steps=2)
    train(recipe(run, data, train__stop_after_steps=2, **common), [Sampler(steps), odd(1)])
    args = recipe(run, data, **common, **tracker_on(mlflow_store))
    crash_in(6, args, [Sampler(steps), odd(3)])
    train(args, [Sampler(steps), At("on_step_end", 8, BaseTrainer.request_rollback)])

    assert_each_tracker_has_each_step_once(run, mlflow_store, range(1, 9))
    shown = "<pre>completion: step {0}\nreward: 0</pre>\n\n<pre>completion: step {0}\nreward: 1</pre>"
    assert texts_in_tensorboard(run, "samples/train") == [(step, shown.format(step)) for step in steps]
    tables = [{"columns": ["completion", "reward"], "data": [[f"step {n}", 0], [f"step {n}", 1]]} for n in steps]
    assert tables_in_wandb(run, "samples/train") == list(zip(steps, tables, strict=True))
    odd_tables = tables_in_wandb(run, "samples/_2e__2e__2f__d800__0__a__2028__22_é")
    assert [(step, table["data"][0][0]) for step, table in odd_tables] == [(1, "user: 2 + 2?"), (3, "user: 2 + 2?")]
    stored = artifacts_in_mlflow(mlflow_store, "sampled")
    completions = {step: each["train"][1]["completion"] for step, each in stored.items() if "train" in each}
    assert completions == {step: f"step {step}" for step in steps}
    assert stored[1]["../" + ODD] == stored[3]["../" + ODD] == [odd_rows[0] | {"reward": None}, odd_rows[1]]


@pytest.mark.parametrize("markdown", [True, False])
def test_tensorboard_shows_a_sample_as_it_was_written(markdown):
    from tensorboard.plugins.text.text_plugin import text_array_to_html

    text = "</pre><img src=x> &amp; **a** [b](c)\n\n```\nd\n```\n\n~~~\ne\n~~~\n\n# f\n\n    g\n\n|h|\n|-|\n|i|\n<!--"
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(text_array_to_html(np.array(_preformatted([{"a": text + "\0\u202e\ud800"}, {"<b>": 1}])), markdown))
    assert tags == ["pre", "pre"]
    assert [each for each in texts if each.strip()] == [f"a: {text}\\x00\\u202e\\ud800", "<b>: 1"]


def test_an_mlflow_outage_and_a_full_queue_lose_no_sample(tmp_path, data, mlflow_store, monkeypatch):
    send, failures = MlflowTracker.send, [ConnectionError("down")]

    def flaky(self, records):
        if failures:
            raise failures.pop()
        send(self, records)

    monkeypatch.setattr(MlflowTracker, "send", flaky)
    monkeypatch.setattr(delivery, "FIRST_PAUSE", 60)
    monkeypatch.setattr(delivery, "QUEUE_SAMPLES", 3)
    queued = []

    def look(trainer):
        queued.extend(len(each.delivery.queue) for each in trainer.callbacks if isinstance(each, MlflowTracker))

    callbacks = [At("on_step_begin", 2, lambda trainer: wait_until(lambda: not failures)), At("on_log", 5, look)]
    settings = dict(train__max_steps=5, mlflow__enabled=True, mlflow__tracking_uri=mlflow_store)
    train(recipe(tmp_path / "outage", data, **settings), [Sampler(), *callbacks])
    assert queued == [2] and list(artifacts_in_mlflow(mlflow_store, "outage")) == [1, 2, 3, 4, 5]


def refuse(*args, **options):
    raise PermissionError("no access")


def test_a_failing_artifact_store_holds_up_no_figure_and_gets_the_samples_later(
    tmp_path, data, mlflow_store, monkeypatch, caplog
):
    from mlflow import MlflowClient

    settings = dict(checkpoint__save_steps=2, mlflow__enabled=True, mlflow__tracking_uri=mlflow_store)
    args = recipe(tmp_path / "no-store", data, train__max_steps=5, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_text", refuse)
        crash_in(4, args, [Sampler()])
        assert caplog.text.count("mlflow's artifact store failed: PermissionError: no access") == 1
        train(args, [Sampler()])
    assert [step for step, _ in in_mlflow(mlflow_store, "no-store")] == [1, 2, 3, 4, 5]
    assert mlflow_run(mlflow_store, "no-store")[1].info.status == "FINISHED"
    assert "may lack records: ConnectionError: its artifact store does not take the samples" in caplog.text
    train(args, [Sampler()])
    assert list(artifacts_in_mlflow(mlflow_store, "no-store")) == [1, 2, 3, 4, 5]


def test_wandb_gets_the_figures_when_it_keeps_refusing_tables(tmp_path, data, monkeypatch, caplog):
    monkeypatch.setattr(wandb_tracker, "_table", refuse)
    monkeypatch.setattr(delivery, "FIRST_PAUSE", 0)
    wait = At("on_step_begin", 3, lambda trainer: wait_until(lambda: "wandb failed" in caplog.text))
    train(recipe(tmp_path / "run", data, wandb__enabled=True), [Sampler(), wait])
    assert [step for step, _ in in_wandb(tmp_path / "run")] == [1, 2, 3]
    assert caplog.text.count("wandb does not take the samples") == 1
