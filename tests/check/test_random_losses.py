"""The layout checks on families that draw noise and masks, and the check of `train.exact`."""

from pathlib import Path

import pytest
import torch

from tests.runs import recipe, save_model, write_rows
from trainer.check.chance import Chance
from trainer.check.checks import Checks
from trainer.check.draws import RowsByExample
from trainer.check.observer import Seen, Trace
from trainer.cli.stored import open_stored

FAMILIES = Path(__file__).with_name("random_families.py")
slow = pytest.mark.slow


def check(folder, until="export", ranks=2, args=None, **changes):
    settings = dict(trainer=f"{FAMILIES}:Denoising", model__config={}, train__global_batch_size=6)
    args = args or recipe(folder / "run", "unused", **settings | changes)
    verdicts = {}
    for name, verdict in Checks(args, 4, ranks, folder / "scratch").run(open_stored):
        verdicts[name] = verdict
        if name == until:
            break
    return verdicts


def not_ok(verdicts):
    return {name: verdict.outcome for name, verdict in verdicts.items() if verdict.outcome != "ok"}


def test_a_family_that_draws_from_its_examples_generators_passes_every_check(tmp_path):
    verdicts = check(tmp_path, train__exact=True, train__precision="bf16")
    assert list(verdicts) == ["repeat", "resume", "exact", "micro-batches", "ranks", "export"]
    assert not not_ok(verdicts), verdicts
    assert "instead of one process, both with train.micro_batch_size=1" in verdicts["exact"].summary
    assert not any("global generators" in verdict.summary for verdict in verdicts.values())
    assert verdicts["export"].summary == "The export loads again and gives the same loss."


def test_a_family_with_a_row_of_global_draws_for_each_example_is_checked_in_full(tmp_path):
    verdicts = check(tmp_path, task__draws="global")
    assert not not_ok(verdicts) and "exact" not in verdicts, verdicts
    assert "seeded for each example" in verdicts["micro-batches"].summary
    assert "seeded for each micro-batch" in verdicts["ranks"].summary


def test_other_global_draws_skip_only_the_micro_batches_and_the_advice_works(tmp_path):
    verdicts = check(tmp_path, "ranks", task__draws="numpy")
    assert not_ok(verdicts) == {"micro-batches": "skipped"}, verdicts
    assert "example_generators()" in verdicts["micro-batches"].summary
    assert not not_ok(check(tmp_path, "micro-batches", task__draws="examples"))


@pytest.mark.parametrize(
    ("draws", "fault", "name", "cause"),
    [
        ("examples", "mean", "micro-batches", "averaged for each micro-batch"),
        ("examples", "padding", "micro-batches", "Padding"),
        pytest.param("examples", "small_on_a_rank", "ranks", "depends on the rank", marks=slow),
        pytest.param("global", "mean", "micro-batches", "averaged for each micro-batch", marks=slow),
        pytest.param("numpy", "mean", "micro-batches", "averaged for each micro-batch", marks=slow),
        pytest.param("numpy", "small_on_a_rank", "ranks", "depends on the rank", marks=slow),
    ],
)
def test_noise_does_not_excuse_a_fault(tmp_path, draws, fault, name, cause):
    verdict = check(tmp_path, name, task__draws=draws, task__fault=fault)[name]
    assert verdict.outcome == "FAILED" and cause in verdict.cause, verdict


@slow
def test_global_draws_do_not_pass_a_fault_that_is_smaller_than_chance(tmp_path):
    verdicts = check(tmp_path, "micro-batches", task__draws="global", task__fault="padding")
    assert not_ok(verdicts) == {"micro-batches": "skipped"}


@slow
def test_a_callback_that_draws_skips_the_ranks_and_the_advice_works(tmp_path):
    drawing, own = ({"mine": {"_target_": f"{FAMILIES}:Jitter", "own": own}} for own in (False, True))
    verdicts = check(tmp_path, "ranks", callbacks=drawing)
    assert not_ok(verdicts) == {"ranks": "skipped"} and "A callback draws" in verdicts["ranks"].summary
    assert not not_ok(check(tmp_path, "ranks", callbacks=own))


@pytest.mark.parametrize(
    ("fault", "symptom", "cause"),
    [
        ("state", "the loss is", "a value of its own for `calls` of the trainer Denoising."),
        ("rank_in_seed", "the loss is", "depends on the rank, as a draw that is seeded with it does"),
        pytest.param("rank_in_transform", "another batch", "`transform` or `collate` depends on the rank", marks=slow),
        pytest.param("rank_in_metric", "its record has ranks =", "logs what one rank has seen", marks=slow),
    ],
)
def test_a_family_that_breaks_the_promise_of_exactness_fails(tmp_path, fault, symptom, cause):
    verdict = check(tmp_path, "exact", train__exact=True, task__fault=fault)["exact"]
    assert verdict.outcome == "FAILED" and "at step 1" in verdict.summary, verdict
    assert symptom in verdict.summary and cause in verdict.cause, verdict


@slow
def test_a_figure_about_the_machine_is_exempt_under_the_name_that_is_advised(tmp_path):
    plain, exempt = ({"mine": {"_target_": f"{FAMILIES}:CountsRanks", "key": key}} for key in ("n", "telemetry/n"))
    assert "name with telemetry/" in check(tmp_path, "exact", train__exact=True, callbacks=plain)["exact"].cause
    assert not not_ok(check(tmp_path, "exact", train__exact=True, callbacks=exempt))


@slow
def test_global_draws_and_a_logged_clock_are_exact_on_three_ranks(tmp_path):
    sound = {"_target_": f"{FAMILIES.with_name('faults.py')}:Sound", "path": str(tmp_path / "notes.txt")}
    settings = dict(train__exact=True, train__micro_batch_size=2, task__draws="numpy", callbacks={"mine": sound})
    verdicts = check(tmp_path, "exact", ranks=3, **settings)
    assert not not_ok(verdicts) and verdicts["exact"].summary.startswith("On 3 ranks instead of one process, the")


@slow
@pytest.mark.parametrize(
    ("ranks", "compared"), [(2, "On 2 ranks instead of one process"), (4, "(tensor 2) instead of 2 ranks (tensor 2)")]
)
def test_exactness_is_checked_between_layouts_with_the_same_tensor_parallelism(tmp_path, ranks, compared):
    write_rows(rows := tmp_path / "rows.jsonl")
    settings = dict(train__exact=True, parallel__tensor=2, model__config__attention_dropout=0.2)
    args = recipe(tmp_path / "run", rows, save_model(tmp_path / "model"), data__eval=rows, **settings)
    verdicts = check(tmp_path, "exact", ranks, args)
    assert not not_ok(verdicts) and compared in verdicts["exact"].summary, verdicts
    assert ("needs another --world-size" in verdicts["exact"].summary) == (ranks == 2)


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda shape: torch.rand(shape), 1 / 2, 1 / 12),
        (lambda shape: torch.empty(shape).uniform_(-1, 5), 2, 3),
        (lambda shape: torch.randn_like(torch.empty(shape)), 0, 1),
        (lambda shape: torch.empty(shape).normal_(3, 2), 3, 4),
        (lambda shape: torch.normal(torch.full(shape, 3.0), 2.0), 3, 4),
        (lambda shape: torch.randint(4, shape), 1.5, 15 / 12),
        (lambda shape: torch.randint_like(torch.empty(shape), -2, 2), -0.5, 15 / 12),
        (lambda shape: torch.bernoulli(torch.full(shape, 0.2)), 0.2, 0.16),
        (lambda shape: torch.empty(shape).bernoulli_(0.2), 0.2, 0.16),
        (lambda shape: torch.zeros(shape).bernoulli_(), 0.5, 0.25),
    ],
)
def test_a_row_that_is_tied_to_its_example_keeps_its_distribution_and_ignores_the_rest(draw, mean, variance):
    with RowsByExample([7, 8]):
        together, again = draw((2, 20_000)).float(), draw((2, 20_000)).float()
    with RowsByExample([8]):
        alone = draw((1, 21)).float()
    assert torch.equal(alone[0], together[1, :21])
    assert not torch.equal(together[0], together[1]) and not torch.equal(together, again)
    assert (together.mean(), together.var()) == pytest.approx((mean, variance), rel=0.03, abs=0.03)


def trace(*losses):
    return Trace({step: Seen([], 1, 1, loss=loss, grad_norm=1.0) for step, loss in enumerate(losses, 1)})


@pytest.mark.parametrize(
    ("losses", "explained"),
    [((5.3, 4.6, 5.1), True), ((5.0, 6.1, 5.0), False), ((4.7, 4.7, 4.7), False), ((5.0, float("nan"), 5.0), False)],
)
def test_chance_explains_neither_a_leap_nor_a_steady_shift(losses, explained):
    chance = Chance(trace(5.0, 5.0, 5.0), lambda number: trace(5.1, 4.9, 5.05))
    assert chance.explains(trace(*losses)) == explained
