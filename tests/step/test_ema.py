"""`ema`, against torch's AveragedModel in a plain loop."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModelForCausalLM

from tests.ranks import run_on_ranks
from tests.runs import (
    PLAIN_SGD,
    At,
    assert_identical,
    count_labels,
    exported,
    lines,
    recipe,
    save_model,
    summed_loss,
    train,
    write_rows,
)
from trainer import BaseTrainer
from trainer.cli.main import main
from trainer.parallel.dtensor import full_tensor, to_local

EMA = dict(ema__enabled=True, ema__decay=0.6)


def args_for(home, run, **changes):
    settings = PLAIN_SGD | EMA | dict(data__eval=home / "rows.jsonl", eval__eval_steps=1, checkpoint__save_steps=1)
    return recipe(home / run, home / "rows.jsonl", home / "model", **settings | changes)


def plain_loop(home, skip=()):
    """The last weights, and for each step the average's weights and held-out loss."""
    model, rows = AutoModelForCausalLM.from_pretrained(home / "model"), lines(home / "rows.jsonl")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    average, steps = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6)), []
    average.update_parameters(model)
    for start in range(0, len(rows), 4):
        batch = rows[start : start + 4]
        (sum(summed_loss(model, row) for row in batch) / count_labels(batch)).backward()
        if len(steps) + 1 not in skip:
            optimizer.step()
            average.update_parameters(model)
        optimizer.zero_grad()
        held_out = sum(summed_loss(average, row) for row in rows).item() / count_labels(rows)
        steps.append(({name: x.detach().clone() for name, x in average.module.named_parameters()}, held_out))
    return {name: weight.detach() for name, weight in model.named_parameters()}, steps


def on_three_ranks(home):
    trainer = BaseTrainer(args_for(home, "3"))
    trainer.train()
    held = sum(to_local(each).numel() for each in trainer.parallel_model.average.values.values())
    weights = {name: full_tensor(weight) for name, weight in trainer.model.named_parameters()}
    train(args_for(home, "bf16", train__precision="bf16"))
    train(
        args_for(home, "bf16-resumed", train__precision="bf16", checkpoint__load_path=home / "bf16/checkpoints/step_1")
    )
    return weights, held


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ema")
    write_rows(folder / "rows.jsonl")
    save_model(folder / "model")
    return folder


@pytest.fixture(scope="module")
def sharded(home):
    return run_on_ranks(3, on_three_ranks, home)[0]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_average_is_sharded_evaluated_and_exported_and_training_goes_on_from_the_weights(home, sharded):
    (weights, held), (expected, steps) = sharded, plain_loop(home)
    assert_close(weights, expected)
    assert_close(exported(home / "3"), steps[-1][0])
    assert_close([record["eval/loss"] for record in lines(home / "3/metrics.jsonl")], [loss for _, loss in steps])
    assert held < 0.4 * sum(weight.numel() for weight in weights.values())


@pytest.mark.slow
def test_it_resumes_bit_identically_and_on_another_number_of_ranks(home, sharded):
    assert_identical(exported(home / "bf16-resumed"), exported(home / "bf16"))
    train(args_for(home, "moved", checkpoint__load_path=home / "3/checkpoints/step_1"))
    assert_close(exported(home / "moved"), plain_loop(home)[1][-1][0])


@pytest.mark.slow
def test_a_checkpoint_exports_its_average_or_on_request_its_weights(home, sharded, tmp_path):
    checkpoint, (weights, steps) = str(home / "3/checkpoints/step_3"), plain_loop(home)
    assert main(["export", checkpoint, str(tmp_path / "average")]) == 0
    assert main(["export", checkpoint, str(tmp_path / "raw"), "ema.enabled=false"]) == 0
    assert_close(load_file(tmp_path / "average/model.safetensors"), steps[-1][0])
    assert_close(load_file(tmp_path / "raw/model.safetensors"), weights)


def test_a_skipped_step_leaves_it_and_a_rollback_takes_it_back(home):
    train(args_for(home, "rolled"), [At("on_step_end", 2, lambda trainer: trainer.request_rollback())])
    assert_close(exported(home / "rolled"), plain_loop(home, skip=[2])[1][-1][0])


def test_a_lost_best_export_is_written_again_from_its_checkpoints_average(home):
    worst = dict(eval__best_metric="loss", eval__greater_is_better=True)
    train(args_for(home, "best", **worst, train__stop_after_steps=2))
    shutil.rmtree(home / "best/best")
    train(args_for(home, "best", **worst))
    steps = plain_loop(home)[1]
    assert_close(load_file(home / "best/best/model.safetensors"), steps[0][0])
    assert_close(exported(home / "best"), steps[-1][0])


def test_no_checkpoint_is_saved_or_loaded_while_the_weights_and_their_averages_have_changed_places(home):
    trainer = BaseTrainer(args_for(home, "swapped", train__stop_after_steps=1))
    trainer.train()
    for action in (trainer.save_checkpoint, lambda: trainer.load_checkpoint(home / "swapped/checkpoints/step_1")):
        with trainer.averaged_weights(), pytest.raises(RuntimeError, match="inside averaged_weights"):
            action()


def test_in_bf16_a_slow_average_moves_and_evaluating_changes_no_bit(home):
    slow = dict(train__precision="bf16", ema__decay=0.9999)
    weights = train(args_for(home, "slow", **slow))
    assert_identical(weights, train(args_for(home, "none", **slow, ema__enabled=False)))
    name, start = "model.embed_tokens.weight", load_file(home / "model/model.safetensors")
    moved = (exported(home / "slow")[name] - start[name]).norm() / (weights[name] - start[name]).norm()
    assert 1e-4 < moved < 3e-4


def test_an_adapters_export_is_what_was_scored(home):
    train(args_for(home, "lora", model__lora__r=2))
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(home / "model"), home / "lora/hf/latest"
    )
    rows = lines(home / "rows.jsonl")
    loss = sum(summed_loss(model, row) for row in rows).item() / count_labels(rows)
    assert lines(home / "lora/metrics.jsonl")[-1]["eval/loss"] == pytest.approx(loss, abs=1e-5)
