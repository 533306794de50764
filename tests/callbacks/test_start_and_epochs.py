import json
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM

from callbacks import Callback
from tests.callbacks.readers import crash_in, in_mlflow, in_tensorboard, in_wandb, tracker_on
from tests.runs import At, assert_identical, count_labels, events, lines, recipe, summed_loss, train
from trainer import BaseTrainer
from trainer.errors import UserError
from trainer.report.runs import read_run


def evaluations(run):
    return [(each["step"], each["eval/loss"]) for each in lines(run / "metrics.jsonl") if "eval/loss" in each]


def checkpoints(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step_*"))


class TerminatedInEvaluation(BaseTrainer):
    def eval_step(self, batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return super().eval_step(batch)


def test_the_start_is_scored_as_transformers_scores_it_and_can_stay_the_best(home, data, rows, tmp_path):
    settings = dict(eval__at_start=True, eval__best_metric="loss", optimizer__lr=5.0, checkpoint__save_steps=1)
    for stop in (1, None):
        train(recipe(tmp_path, data, home / "llama", data__eval=data, train__stop_after_steps=stop, **settings))
    model, best = (AutoModelForCausalLM.from_pretrained(each) for each in (home / "llama", tmp_path / "best"))
    with torch.no_grad():
        expected = sum(summed_loss(model, row) for row in rows).item() / count_labels(rows)
    assert evaluations(tmp_path)[0] == (0, pytest.approx(expected))
    assert read_run(tmp_path).metrics["eval/loss"].steps.tolist() == [0, 3]
    assert json.loads((tmp_path / "best/best.json").read_text())["step"] == 0
    assert_identical(best.state_dict(), model.state_dict())


def test_step_0_is_recorded_once_whatever_breaks_and_changes_no_bit(data, tmp_path):
    run = tmp_path / "run"
    settings = dict(data__eval=data, checkpoint__save_steps=2, train__precision="bf16", telemetry__enabled=True)
    expected = train(recipe(tmp_path / "plain", data, **settings))
    args = recipe(run, data, eval__at_start=True, tensorboard__enabled=True, **settings)
    with pytest.raises(SystemExit, match="143"):
        train(args, kind=TerminatedInEvaluation)
    crash_in(1, args)
    assert ([step for step, _ in evaluations(run)], checkpoints(run)) == ([0], [])
    crash_in(3, args)
    (run / "metrics.jsonl").unlink()
    assert_identical(train(args), expected)
    assert [each["step"] for each in lines(run / "metrics.jsonl")] == [0, 1, 2, 3]
    assert [each["step"] for each in lines(run / "telemetry/steps.jsonl")] == [1, 2, 3]
    assert in_tensorboard(run, "eval/loss") == [(step, pytest.approx(loss)) for step, loss in evaluations(run)]
    assert (checkpoints(run), events(run, "set_aside")) == ([2, 3], [])


def test_a_start_with_another_recipe_keeps_no_old_record_of_step_0(data, tmp_path):
    crash_in(1, recipe(tmp_path, data, data__eval=data, eval__at_start=True))
    train(recipe(tmp_path, data, data__eval=data))
    assert [step for step, _ in evaluations(tmp_path)] == [3]


def test_a_rollback_or_a_stop_at_step_0_leaves_one_record(data, tmp_path):
    class StopAtOnce(Callback):
        def on_evaluate(self, state, **kwargs):
            self.trainer.request_stop()

    rollback = [At("on_pre_optimizer_step", 2, lambda trainer: trainer.request_rollback())]
    first, second = (recipe(tmp_path / name, data, data__eval=data, eval__at_start=True) for name in "ab")
    trainer = BaseTrainer(first, rollback)
    trainer.save_checkpoint()
    trainer.train()
    train(second, [StopAtOnce()])
    assert checkpoints(tmp_path / "b") == [0]
    train(second, rollback)
    assert evaluations(tmp_path / "a") == evaluations(tmp_path / "b")
    assert [step for step, _ in evaluations(tmp_path / "a")] == [0, 3]


@pytest.mark.slow
def test_each_tracker_has_step_0_once(data, tmp_path, mlflow_store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "from_step_0"
    args = recipe(run, data, data__eval=data, eval__at_start=True, **tracker_on(mlflow_store))
    with pytest.raises(SystemExit):
        train(args, kind=TerminatedInEvaluation)
    crash_in(1, args)
    train(args)
    expected = [(step, pytest.approx(loss)) for step, loss in evaluations(run)]
    assert [step for step, _ in expected] == [0, 3]
    assert in_tensorboard(run, "eval/loss") == expected
    assert in_mlflow(mlflow_store, run.name, "eval/loss") == expected
    assert in_wandb(run, "eval/loss") == expected


def test_each_epoch_evaluates_and_saves_and_needs_epochs(data, tmp_path):
    settings = dict(data__eval=data, eval__each_epoch=True, checkpoint__each_epoch=True, train__max_steps=7)
    train(recipe(tmp_path, data, **settings))
    assert [step for step, _ in evaluations(tmp_path)] == checkpoints(tmp_path) == [3, 6, 7]
    for section in ("eval", "checkpoint"):
        with pytest.raises(UserError, match=f"{section}.each_epoch is true, but data.streaming"):
            recipe(tmp_path, data, data__streaming=True, **settings | {"eval__each_epoch": section == "eval"})
