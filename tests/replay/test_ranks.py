"""Runs and replays on other numbers of ranks."""

import json
import os
import random
import shutil

import pytest

from tests.ranks import run_on_ranks
from tests.replay.replaying import Flaky, flip_a_bit, replay, snapshot, target
from tests.runs import PLAIN_SGD, At, recipe, save_model, train, write_rows
from trainer.tasks import build_trainer

POISONED_LINE = 59
EXACT = dict(train__exact=True, train__global_batch_size=5, train__max_steps=12, checkpoint__save_steps=9)


def exact(home, name, **changes):
    settings = EXACT | dict(data__shuffle=False, train__micro_batch_size=1, parallel__shard=3, logging__log_steps=100)
    return recipe(home / name, home / "counting.jsonl", **settings | changes)


def train_on_three(home):
    train(exact(home, "healthy"))
    flip = [At("on_pre_optimizer_step", 2, flip_a_bit)] if os.environ["RANK"] == "1" else []
    train(exact(home, "flipped", train__max_steps=3), flip)
    os.environ.update(FAULTY_STEP="2", FAULT=str(1 + 2**-20))
    build_trainer(exact(home, "flaky", train__max_steps=3, trainer=target(Flaky))).train()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Exact runs of three ranks, with dropout, on rows that count in a circle. One row is noise."""
    home, draw = tmp_path_factory.mktemp("exact"), random.Random(0)
    rows = [[3 + (start + at) % 6 for at in range(draw.randint(10, 30))] for start in range(60)]
    rows[POISONED_LINE - 1] = [draw.randrange(10, 50) for _ in range(15)]
    (home / "counting.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    run_on_ranks(3, train_on_three, home)
    return home


def test_one_process_confirms_a_step_of_three_ranks_and_puts_the_poisoned_row_first(home):
    before = snapshot(home / "healthy")
    outcome = replay(exact(home, "healthy"), 12)
    assert outcome.is_bitwise, outcome.text
    assert "steps 10 to 12" in outcome.text
    (worst, _, origin), (second, _, _), *_ = outcome.examples
    assert origin.endswith(f"counting.jsonl:{POISONED_LINE}") and worst > 1.5 * second
    assert sorted(int(origin.rpartition(":")[2]) for _, _, origin in outcome.examples) == [56, 57, 58, 59, 60]
    assert snapshot(home / "healthy") == before


def test_one_process_finds_a_bit_that_was_flipped_on_one_rank(home):
    args = exact(home, "flipped", train__max_steps=3)
    assert replay(args, 1).is_bitwise
    outcome = replay(args, 3)
    assert outcome.code == 1
    assert "Step 2 differs: the backward pass gives the same gradients" in outcome.text


def test_one_process_finds_a_backward_pass_that_was_slightly_wrong(home):
    outcome = replay(exact(home, "flaky", train__max_steps=3, trainer=target(Flaky)), 3)
    assert outcome.code == 1
    (verdict,) = (line for line in outcome.text.splitlines() if line.startswith("Step 2 differs"))
    assert "the gradients' digest was" in verdict and "the loss was" not in verdict


def inexact(home, name, **changes):
    return recipe(home / name, home / "rows.jsonl", **{"train__global_batch_size": 5, "train__max_steps": 4} | changes)


def resized(home, **changes):
    return inexact(home, "resized", model=home / "model", checkpoint__keep_last=1, **PLAIN_SGD, **changes)


def work_on_two(home):
    train(inexact(home, "dropout", checkpoint__save_steps=2))
    train(resized(home, train__stop_after_steps=2))
    os.environ.update(FAULTY_STEP="2", FAULT="10")
    build_trainer(inexact(home, "wrong", trainer=target(Flaky))).train()
    return replay(exact(home, "healthy"), 12), replay(inexact(home, "dropout"), 3)


@pytest.fixture(scope="module")
def on_two(home):
    write_rows(home / "rows.jsonl")
    save_model(home / "model")
    return run_on_ranks(2, work_on_two, home)


def test_two_ranks_confirm_three_and_list_the_same_examples_as_one(home, on_two):
    (outcome, _), (other_rank, _) = on_two
    assert outcome.is_bitwise, outcome.text
    assert other_rank == (0, "")
    assert outcome.examples == replay(exact(home, "healthy"), 12).examples


def test_a_run_that_is_not_exact_has_the_same_bits_on_its_own_layout(on_two):
    outcome = on_two[0][1]
    assert outcome.is_bitwise, outcome.text
    assert len(outcome.examples) == 1  # The other rank had none.


def test_other_dropout_masks_are_told_and_are_no_fault_but_do_not_hide_a_gross_one(home, on_two):
    outcome = replay(inexact(home, "dropout"), 4)
    assert outcome.code == 0, outcome.text
    assert "layout {shard: 2} then, {shard: 1} now" in outcome.text and "dropout masks" in outcome.text
    outcome = replay(inexact(home, "wrong", trainer=target(Flaky)), 2)
    assert outcome.code == 1
    assert "Step 2 differs: the gradient norm was" in outcome.text and "dropout masks" in outcome.text


def test_steps_after_a_resize_have_the_same_bits_only_from_a_checkpoint_after_it(home, on_two):
    train(resized(home, train__stop_after_steps=3))
    shutil.copytree(home / "resized" / "checkpoints", home / "kept")
    train(args := resized(home))
    outcome = replay(args, 4)
    assert outcome.code == 0 and "within the tolerance" in outcome.text, outcome.text
    assert "From step 1 the same bits cannot be expected" in outcome.text and "random numbers" not in outcome.text
    (home / "kept" / "step_3").rename(home / "resized" / "checkpoints" / "step_3")
    assert replay(args, 4).is_bitwise


def tensor_parallel(home):
    return inexact(
        home, "tensor", model=home / "model", parallel__tensor=2, checkpoint__save_steps=1, train__exact=True
    )


def work_in_tensor_parallel(home):
    train(tensor_parallel(home))
    return replay(tensor_parallel(home), 2)


@pytest.mark.slow
def test_tensor_parallel_ranks_list_each_example_once_and_one_process_falls_back_to_the_tolerance(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    save_model(tmp_path / "model")
    own = run_on_ranks(2, work_in_tensor_parallel, tmp_path)[0]
    assert own.is_bitwise, own.text
    alone = replay(tensor_parallel(tmp_path), 2)
    assert alone.code == 0 and "layout {tensor: 2} then" in alone.text, alone.text
    assert len(alone.examples) == 5
    assert own.examples == [(pytest.approx(loss, abs=2e-4), *rest) for loss, *rest in alone.examples]
