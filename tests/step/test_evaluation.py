"""A family's own evaluation step, counts and predictions, callbacks' metrics, and losses that wrap the built-in one."""

import json
import logging
import math

import pytest
import torch
import torch.nn.functional as F

from callbacks import Callback, rank_zero_only
from tests.ranks import run_on_ranks
from tests.runs import lines, recipe, save_model, write_rows
from tests.step.families import OnPairs, Predicting, plain_recipe
from trainer import BaseTrainer, Loss, UserError, build_trainer
from trainer.step.autograd_graph import looks_like_a_mean

SCORES = [0.1, 0.7, 0.3, 0.2, 0.9]


class Scoring(Callback):
    @rank_zero_only
    def on_evaluate(self, state, *, metrics, predictions, **kwargs):
        metrics["bleu"], metrics["sample"] = SCORES[state.global_step - 1], "text is not recorded"
        metrics["eval/rows"] = torch.tensor([len(predictions[""]["name"])])
        metrics["eval/loss"] = 0.0  # Nor is an edit.


def predict(folder):
    watching = dict(eval__eval_steps=1, eval__best_metric="bleu", eval__patience=2, data__eval={"a": "x", "b": "x"})
    trainer = build_trainer(plain_recipe(folder, Predicting, train__micro_batch_size=2, **watching), [Scoring])
    trainer.train()
    return trainer.scored


@pytest.fixture(scope="module", params=[1, 3])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    scored = [predict(folder)] if request.param == 1 else run_on_ranks(3, predict, folder)
    return folder, lines(folder / "metrics.jsonl"), scored


def test_a_metric_is_divided_by_its_own_count(run):
    first = run[1][0]
    assert (first["all_right"], first["even_mean"]) == (1, (0 + 2 + 4 + 6) / 4)
    assert (first["eval/all_right"], first["eval/a/even_mean"]) == (1, (0 + 2 + 4 + 6 + 8 + 10) / 6)
    assert not [name for name in first if "count" in name or "surefoot" in name or "perplexity" in name]


def test_every_rank_gets_each_prediction_once_in_the_order_of_the_set(run):
    for predictions in run[2]:
        assert predictions["number"].tolist() == list(range(11))
        assert predictions["name"] == [f"row {n}" for n in range(11)]
        assert predictions["labels"].tolist() == [[n] * (n + 1) + [-100] * (10 - n) for n in range(11)]
    assert (run[1][0]["eval/b/median"], run[1][0]["eval/rows"]) == (5, 22)


def test_a_callbacks_metric_is_recorded_chooses_best_and_ends_the_run(run):
    folder, records, _ = run
    assert [record["bleu"] for record in records] == SCORES[:4]
    assert all(record["eval/loss"] > 0 and "sample" not in record for record in records)
    best = json.loads((folder / "best/best.json").read_text())
    assert (best["step"], best["value"]) == (2, 0.7)


def test_a_metric_that_no_callback_gives_is_an_error_at_the_first_evaluation(tmp_path):
    args = plain_recipe(tmp_path, Predicting, eval__eval_steps=1, eval__best_metric="blue", data__eval="x")
    with pytest.raises(UserError, match="is blue, which evaluation does not give"):
        build_trainer(args, [Scoring]).train()


class OnlyLoss(Predicting):
    def eval_step(self, batch):
        return self.compute_loss(batch).total


class Silent(Callback):
    def on_evaluate(self, state, **kwargs):
        pass


class Clashing(Callback):
    def on_evaluate(self, state, *, metrics, **kwargs):
        metrics["even_mean"] = 100.0


@pytest.mark.parametrize("callback", [Silent, Clashing])
def test_a_figure_of_training_never_chooses_best(tmp_path, callback, caplog, monkeypatch):
    args = plain_recipe(tmp_path, OnlyLoss, eval__eval_steps=1, eval__best_metric="even_mean", data__eval="x")
    trainer = build_trainer(args, [callback])
    monkeypatch.setattr(logging.getLogger("surefoot"), "propagate", True)
    with pytest.raises(UserError, match="is even_mean, which evaluation does not give"):
        trainer.train()
    assert ("'even_mean' is not recorded" in caplog.text) == (callback is Clashing)


class Doubled(BaseTrainer):
    def compute_loss(self, batch):
        return Loss(2 * super().compute_loss(batch).total)


class ModelsMean(BaseTrainer):
    def compute_loss(self, batch):
        return self.model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=batch["labels"]).loss


class Remedied(ModelsMean):
    def compute_loss(self, batch):
        return super().compute_loss(batch) * self.count_targets(batch)


@pytest.fixture
def language(tmp_path, caplog, monkeypatch):
    write_rows(rows := tmp_path / "rows.jsonl")
    model = save_model(tmp_path / "model", vocab_size=258)

    def first_record(kind):
        settings = dict(data__eval=rows, optimizer__lr=0, train__max_steps=1, checkpoint__save_hf_weights=False)
        trainer = kind(recipe(tmp_path / kind.__name__, rows, model, **settings))
        monkeypatch.setattr(logging.getLogger("surefoot"), "propagate", True)
        caplog.clear()
        trainer.train()
        return trainer.state.log_history[0], "returned a mean" in caplog.text

    return first_record


def test_perplexity_stays_the_models_when_the_loss_is_wrapped(language):
    (plain, _), (doubled, warned) = language(BaseTrainer), language(Doubled)
    assert doubled["eval/loss"] == pytest.approx(2 * plain["eval/loss"]) and not warned
    assert doubled["eval/perplexity"] == pytest.approx(math.exp(plain["eval/loss"]))


def test_a_mean_loss_is_warned_of_and_the_advice_gives_the_true_loss(language):
    assert language(ModelsMean)[1]
    (plain, plain_warned), (remedied, warned) = language(BaseTrainer), language(Remedied)
    assert remedied["loss"] == pytest.approx(plain["loss"], abs=1e-5) and not warned and not plain_warned


LOSSES = {
    "mse": (True, lambda x: F.mse_loss(x, x.detach() + 1)),
    "cross_entropy": (True, lambda x: F.cross_entropy(x, torch.zeros(5).long()).double()),
    "binary": (True, lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x))),
    "mean": (True, lambda x: -x.mean()),
    "by_hand": (True, lambda x: x.sum() / 5),
    "two_means": (True, lambda x: x.mean() + 0.1 * x.square().mean()),
    "sum": (False, lambda x: F.mse_loss(x, x.detach() + 1, reduction="sum")),
    "sum_of_means": (False, lambda x: x.mean(1).sum()),
    "loop_of_means": (False, lambda x: sum(row.mean() for row in x)),
    "times_the_count": (False, lambda x: x.mean() * 5),
    "over_the_width": (False, lambda x: x.sum() / 3),
    "no_graph": (False, lambda x: x.detach().mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_is_told_from_a_sum(name):
    is_mean, loss = LOSSES[name]
    assert looks_like_a_mean(loss(torch.randn(5, 3, requires_grad=True)), targets=5) == is_mean


class NoiseInTheLoss(OnPairs):
    def compute_loss(self, batch):
        return self.model(batch["left"] + torch.randn_like(batch["left"]), batch["right"])[0].sum()


def test_noise_in_the_loss_is_the_same_in_each_evaluation(tmp_path):
    build_trainer(plain_recipe(tmp_path, NoiseInTheLoss, optimizer__lr=0, eval__eval_steps=1, data__eval="x")).train()
    losses = [record["eval/loss"] for record in lines(tmp_path / "metrics.jsonl")]
    assert len(losses) == 5 and len(set(losses)) == 1
