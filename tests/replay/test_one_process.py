"""Replaying runs of one process, through all that can happen to a run."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.replay.replaying import (
    Flaky,
    Noting,
    Pairwise,
    Reading,
    Saving,
    Steering,
    flip_a_bit,
    replay,
    snapshot,
    target,
)
from tests.runs import PLAIN_SGD, At, lines, plain_loop, recipe, save_model, summed_loss, train, write_rows
from trainer import BaseTrainer
from trainer.replay import scratch
from trainer.run import conditions
from trainer.tasks import build_trainer


def test_each_examples_loss_is_that_of_a_plain_loop_before_the_update(tmp_path, data):
    folder, rows = save_model(tmp_path / "model"), lines(data)
    train(args := recipe(tmp_path / "run", data, folder, **PLAIN_SGD))
    outcome = replay(args, 2)
    assert outcome.is_bitwise, outcome.text
    assert "from the initial weights" in outcome.text

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(plain_loop(folder, rows[:4], 4)[2], strict=False)
    expected = []
    for line, row in enumerate(rows[4:8], 5):
        targets = sum(label != -100 for label in row["labels"][1:])
        expected.append((summed_loss(model, row).item() / targets, targets, f"{data}:{line}"))
    expected.sort(reverse=True)
    assert outcome.examples == [(pytest.approx(loss, abs=2e-4), *rest) for loss, *rest in expected]


def test_the_run_folder_is_unchanged_and_callbacks_steer_as_they_did(tmp_path, data, monkeypatch):
    run = tmp_path / "run"
    run.mkdir()
    (run / "factor.txt").write_text("2")
    monkeypatch.setenv("EXPORT_TO", str(run / "mine"))
    steering = {"_target_": target(Steering), "factor": str(run / "factor.txt"), "notes": str(run / "notes.txt")}
    args = recipe(run, data, train__max_steps=7, checkpoint__save_steps=2, callbacks__steering=steering, **PLAIN_SGD)
    args.data.eval, args.data.cache_dir = str(data), str(run / "cache")
    args.eval.eval_steps, args.eval.best_metric, args.tensorboard.enabled = 3, "loss", True
    outcomes = []

    def replay_live(trainer):
        before = snapshot(run)
        outcomes.append(replay(args, 4))
        assert snapshot(run) == before

    build_trainer(args, [At("on_step_end", 7, replay_live)]).train()
    assert outcomes[0].is_bitwise, outcomes[0].text

    (run / "checkpoints" / "step_6" / "rank_0.pt").write_bytes(b"damaged")
    shutil.rmtree(run / "cache")
    before = snapshot(run)
    monkeypatch.chdir(run)
    outcome = replay(args, 7)
    assert outcome.is_bitwise, outcome.text
    assert "step_6 is damaged" in outcome.text and f"steps 5 to 7 from {run}/checkpoints/step_4" in outcome.text
    assert snapshot(run) == before

    outcome = replay(args, 5, "callbacks.steering=null")
    assert outcome.code == 1
    assert "Step 5 differs" in outcome.text and "otherwise than in the run: At, steering." in outcome.text


def test_a_familys_path_into_the_run_folder_is_redirected_too(tmp_path, data):
    run = tmp_path / "run"
    args = recipe(run, data, trainer=target(Noting), task__notes=run / "notes.txt", checkpoint__save_steps=2)
    build_trainer(args).train()
    before = snapshot(run)
    for step in (2, 3):  # from the initial weights, and from a checkpoint
        outcome = replay(args, step)
        assert outcome.is_bitwise, outcome.text
    assert snapshot(run) == before


def test_a_model_that_a_callback_saves_in_the_run_folder_is_not_overwritten(tmp_path, data):
    run = tmp_path / "run"
    train(args := recipe(run, data, callbacks__saving={"_target_": target(Saving), "folder": str(run / "mine")}))
    before = snapshot(run)
    assert replay(args, 2).is_bitwise
    assert snapshot(run) == before


def test_a_callback_that_is_given_the_run_folder_finds_its_files_or_is_told_why_not(tmp_path, data, monkeypatch):
    run = tmp_path / "run"
    (run / "notes").mkdir(parents=True)
    (run / "notes" / "mine.txt").write_text("mine")
    train(args := recipe(run, data, callbacks__reading={"_target_": target(Reading), "folder": str(run)}))
    outcome = replay(args, 2)
    assert outcome.is_bitwise, outcome.text
    monkeypatch.setattr(scratch, "LARGEST_COPY", 3)
    outcome = replay(args, 2)
    assert outcome.code == 2 and "copy it out of the run folder" in outcome.text
    shutil.copytree(run / "notes", tmp_path / "notes")
    assert replay(args, 2, f"callbacks.reading.folder={tmp_path}").is_bitwise


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), SystemExit(0)], ids=repr)
def test_a_replay_that_fails_has_no_verdicts_exit_code(tmp_path, data, monkeypatch, error):
    def fail(trainer, batch):
        raise error

    train(args := recipe(tmp_path / "run", data, train__max_steps=1))
    monkeypatch.setattr(BaseTrainer, "compute_loss", fail)
    outcome = replay(args, 1)
    assert outcome.code == 2
    assert "says nothing about the run" in outcome.text and f"{type(error).__name__}: {error}" in outcome.text


def test_a_loss_that_cannot_take_one_example_still_gets_its_verdict(tmp_path, data):
    build_trainer(args := recipe(tmp_path / "run", data, trainer=target(Pairwise))).train()
    outcome = replay(args, 2)
    assert outcome.is_bitwise, outcome.text
    assert "cannot be scored one at a time: ValueError('it takes two')" in outcome.text


def test_a_run_in_bf16_can_be_replayed_in_fp32(tmp_path, data):
    lora = dict(model__lora__r=2, train__precision="bf16", checkpoint__save_steps=2)
    train(args := recipe(tmp_path / "run", data, save_model(tmp_path / "model"), **lora))
    for step in (2, 3):  # from the initial weights, and from a checkpoint
        outcome = replay(args, step, "train.precision=fp32")
        assert outcome.code == 0 and "precision bfloat16 then, float32 now" in outcome.text, outcome.text


def test_skips_and_rollbacks_are_followed(tmp_path, data):
    args = recipe(tmp_path / "run", data, train__max_steps=7, checkpoint__save_steps=2)
    train(
        args,
        [At("on_step_begin", 2, BaseTrainer.request_skip_step), At("on_step_end", 6, BaseTrainer.request_rollback)],
    )
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    outcome = replay(args, 7)
    assert outcome.is_bitwise, outcome.text
    assert [line.split()[1] for line in outcome.text.splitlines() if "(skipped)" in line] == ["2", "6"]
    assert replay(args, 6).is_bitwise


def test_each_step_gets_the_settings_that_it_had(tmp_path, data):
    run, kept = tmp_path / "run", dict(checkpoint__keep_last=1)
    train(recipe(run, data, train__max_steps=3, **kept))
    train(recipe(run, data, train__max_steps=9, train__stop_after_steps=5, train__micro_batch_size=1, **kept))
    train(args := recipe(run, data, train__max_steps=9, optimizer__lr=0.003, train__precision="bf16", **kept))
    for step in (3, 8):
        outcome = replay(args, step)
        assert outcome.is_bitwise, outcome.text
    assert "From step 1 the run had train.max_steps=3" in outcome.text
    assert "From step 6 the run had optimizer.lr=0.003" in outcome.text


def test_other_arithmetic_is_named_and_compared_within_the_tolerance(tmp_path, data, monkeypatch):
    args = recipe(tmp_path / "run", data, save_model(tmp_path / "model"), trainer=target(Flaky), **PLAIN_SGD)
    with monkeypatch.context() as faulty:
        faulty.setenv("FAULTY_STEP", "3")
        faulty.setenv("FAULT", "1.01")
        build_trainer(args).train()
    outcome = replay(args, 2, "train.micro_batch_size=1")
    assert outcome.code == 0
    assert "micro-batch size 1024 tokens then, 1 now" in outcome.text
    assert "within the tolerance (at step 2, 0.01% of the loss and 0.14% of the gradient norm)" in outcome.text
    monkeypatch.setattr(conditions, "device_model", lambda device: "Abacus")
    outcome = replay(args, 3)
    assert outcome.code == 1
    assert "then, Abacus now" in outcome.text and "Step 3 differs: the gradient norm was" in outcome.text


def test_a_flipped_bit_is_found_at_its_step_in_a_run_that_is_not_exact(tmp_path, data):
    train(args := recipe(tmp_path / "run", data), [At("on_pre_optimizer_step", 2, flip_a_bit)])
    assert replay(args, 1).is_bitwise
    outcome = replay(args, 3)
    assert outcome.code == 1
    assert "Step 2 differs: the backward pass gives the same gradients, but the optimizer got others" in outcome.text
    assert len(outcome.examples) == 3


def test_a_run_from_load_path_is_replayed_from_there(tmp_path, data):
    train(recipe(tmp_path / "first", data, train__max_steps=2))
    start = tmp_path / "first" / "checkpoints" / "step_2"
    train(args := recipe(tmp_path / "run", data, train__max_steps=5, checkpoint__load_path=start))
    assert replay(args, 4).is_bitwise
    start.rename(tmp_path / "moved")
    outcome = replay(args, 4, "checkpoint.load_path=null")
    assert outcome.code == 2 and "checkpoint.load_path=FOLDER" in outcome.text
    assert replay(args, 4, f"checkpoint.load_path={tmp_path / 'moved'}").is_bitwise


def test_the_steps_are_replayed_from_the_weights_that_they_followed_and_no_others(tmp_path, data):
    def run(name, **changes):
        train(args := recipe(tmp_path / name, data, train__max_steps=5, checkpoint__save_steps=2, **changes))
        return args

    run("other", optimizer__lr=0.05)
    own, others = tmp_path / "run" / "checkpoints", tmp_path / "other" / "checkpoints"
    args = run("run", train__stop_after_steps=3)
    shutil.rmtree(own)
    shutil.copytree(others / "step_2", own / "step_2")
    outcome = replay(args, 3)
    assert outcome.code == 2 and "is from another run" in outcome.text
    shutil.rmtree(own)
    assert replay(args, 3).is_bitwise

    run("run", checkpoint__load_path=others / "step_2", train__stop_after_steps=3)
    shutil.rmtree(own)
    args = run("run", checkpoint__load_path=others / "step_4")
    for step, start in ((2, "the initial weights"), (3, others / "step_2"), (5, others / "step_4")):
        outcome = replay(args, step)
        assert outcome.is_bitwise and f"from {start}," in outcome.text, outcome.text


def test_mistakes_are_exit_code_2(tmp_path, data):
    run = tmp_path / "run"
    train(args := recipe(run, data, save_model(tmp_path / "model"), checkpoint__save_steps=2))

    def refusal(step, *overrides):
        outcome = replay(args, step, *overrides)
        assert outcome.code == 2, outcome.text
        return outcome.text

    assert "no run has been started" in refusal(1, f"output_dir={tmp_path / 'none'}")
    assert not (tmp_path / "none").exists()
    assert "1 or more" in refusal(0)
    assert "has steps 1 to 3" in refusal(4)
    write_rows(tmp_path / "other.jsonl", seed=1)
    for step in (1, 3):  # from the initial weights, and from a checkpoint
        assert "train.global_batch_size is 5, but" in refusal(step, "train.global_batch_size=5")
        assert "no longer gives the examples" in refusal(step, f"data.train={tmp_path / 'other.jsonl'}")
    save_model(tmp_path / "model", seed=1)
    assert "other weights" in refusal(1)
    (run / "steps.jsonl").write_text(json.dumps(lines(run / "steps.jsonl")[1]) + "\n")
    assert "step 1 is not recorded" in refusal(2)
    (run / "steps.jsonl").unlink()
    assert "has no step recorded" in refusal(2)


def test_a_files_name_cannot_drive_the_terminal(tmp_path, data):
    data = data.rename(tmp_path / "a\x1b[2J\nb.jsonl")
    train(args := recipe(tmp_path / "run", data, train__max_steps=1))
    outcome = replay(args, 1)
    assert len(outcome.examples) == 4
    assert all("a\\x1b[2J\\nb.jsonl:" in origin for _, _, origin in outcome.examples)
