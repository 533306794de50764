"""`trainer.log_samples`, from the call to `on_log` and `samples.jsonl`."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

from callbacks import Callback
from callbacks.console import ConsoleLogger
from tests.callbacks.readers import crash_in
from tests.ranks import run_on_ranks
from tests.replay.replaying import replay
from tests.runs import At, lines, recipe, train, write_rows
from trainer import BaseTrainer, TrainerState
from trainer.run.sample_log import FALLBACK, SampleLog
from trainer.step.record import Record
from trainer.storage import atomic

ODD = '\ud800\0\n\u2028"é'
CHAT = [{"role": "user", "content": [{"type": "text", "text": "2 + 2?"}]}]


class Sampler(Callback):
    """Two rows in each of `steps`, or in every step."""

    def __init__(self, steps=None, text="step"):
        super().__init__()
        self.steps, self.text, self.seen = steps, text, {}

    def on_step_end(self, state, **kwargs):
        if self.steps is None or state.global_step in self.steps:
            rows = [{"completion": f"{self.text} {state.global_step}", "reward": each} for each in (0, 1)]
            self.trainer.log_samples("train", rows)

    def on_log(self, state, *, samples, **kwargs):
        self.seen[state.global_step] = samples


@pytest.fixture
def rows(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    return tmp_path / "rows.jsonl"


def test_a_record_gets_the_last_rows_of_each_name_also_across_a_resume(tmp_path, rows):
    class Release1(Callback):
        def on_log(self, state, metrics):
            self.metrics = metrics

    class Meddler(Callback):
        def on_init_end(self, state, **kwargs):
            row = {"prompt": CHAT, "a": np.float32(0.5), "b": torch.tensor(3), "c": None, "d": math.inf, "e": "\ud800"}
            self.trainer.log_samples("first", [row])
            row.clear()

        def on_log(self, state, *, samples, **kwargs):
            for each in samples.values():
                each[0].clear()

    old, sampler = Release1(), Sampler(steps=(1, 2))
    for stop in (2, None):
        args = recipe(tmp_path / "run", rows, logging__log_steps=3, train__max_steps=6, train__stop_after_steps=stop)
        train(args, [old, Meddler(), sampler])
    first = [{"prompt": CHAT, "a": 0.5, "b": 3, "c": None, "d": math.inf, "e": "\ud800"}]
    expected = [{"completion": "step 2", "reward": 0}, {"completion": "step 2", "reward": 1}]
    assert sampler.seen == {3: {"first": first, "train": expected}, 6: {}}
    assert old.metrics["step"] == 6


@pytest.mark.parametrize(
    ("name", "given", "problem"),
    [
        ("", [], "takes a name"),
        ([{"a": 1}], "eval", "takes a name"),
        ("eval", {"prompt": ["a"]}, "list of dicts, one for each sample, not a dict"),
        ("eval", ["text"], r"rows\[0\] is a str"),
        ("eval", [{}, {"ids": [1, 2]}], r"rows\[1\]\['ids'\] is a list"),
        ("eval", [{"ids": torch.ones(2)}], "is a Tensor"),
        ("eval", [{"text": b"a"}], "is a bytes"),
        ("eval", [{"scores": {"a": 1}}], "is a dict"),
        ("eval", [{"chat": [{"role": "user", "content": [object()]}]}], r"\['chat'\]\[0\]\['content'\]\[0\] is a"),
        ("eval", [{1: "a"}], "Keys must be text"),
        ("eval", [{"step": 1}], "has the key 'step'"),
    ],
)
def test_wrong_values_are_an_error_at_the_call(name, given, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        Record().set_samples(name, given)


def in_file(run, name="samples.jsonl"):
    return [(each["step"], each["completion"]) for each in lines(run / name) if "logged_by" in each]


def twice(*texts):
    return [(int(text[-1]), text) for text in texts for _ in range(2)]


def test_each_step_is_in_the_file_once_after_a_crash_a_torn_line_and_a_rollback(tmp_path, rows):
    run = tmp_path / "run"
    args = recipe(run, rows, train__max_steps=6, checkpoint__save_steps=2)
    crash_in(4, args, [Sampler(text="old")])
    with (run / "samples.jsonl").open("a") as file:
        file.write('{"step": 9, "name": "train", "completion": "mine"}\n{"step": 4, "logged_by": "surefoot", "na')
    train(args, [Sampler(), At("on_step_end", 6, BaseTrainer.request_rollback)])
    assert in_file(run) == twice("old 1", "old 2", "step 3", "step 4", "step 5", "step 6")
    assert {"step": 9, "name": "train", "completion": "mine"} in lines(run / "samples.jsonl")
    assert not list(run.glob("*superseded*"))
    sizes = {(run / f"checkpoints/step_{step}/rank_0.pt").read_bytes().count(b"completion") for step in (4, 6)}
    assert sizes == {0}

    earlier = (run / "samples.jsonl").read_bytes()
    shutil.rmtree(run / "checkpoints")
    train(recipe(run, rows, train__max_steps=1), [Sampler(text="new")])
    assert (run / "samples.jsonl.superseded").read_bytes() == earlier
    assert len(lines(run / "samples.jsonl")) == 1 and in_file(run, FALLBACK) == twice("new 1")


def test_the_file_is_made_by_the_first_sample_is_strict_json_and_is_no_data(tmp_path, rows, monkeypatch):
    train(recipe(tmp_path, tmp_path / "*.jsonl", train__stop_after_steps=1))
    assert not list(tmp_path.glob("samples*"))

    synced, sync = [], atomic.sync
    monkeypatch.setattr(atomic, "sync", lambda path, **more: synced.append(path.name) or sync(path, **more))
    row = {"completion": ODD, "reward": math.nan, "prompt": [{"role": "tool", "content": [-math.inf]}]}
    odd = At("on_step_end", 2, lambda trainer: trainer.log_samples(ODD, [row]))
    train(recipe(tmp_path, tmp_path / "*.jsonl", train__stop_after_steps=2), [odd])
    assert synced.index("samples.jsonl") < synced.index("rank_0.pt")
    train(args := recipe(tmp_path, tmp_path / "*.jsonl"))
    (line,) = (tmp_path / "samples.jsonl").read_text(encoding="ascii").splitlines()
    stored = {"completion": ODD, "reward": None, "prompt": [{"role": "tool", "content": [None]}]}
    assert json.loads(line, parse_constant=pytest.fail) == {"step": 2, "logged_by": "surefoot", "name": ODD, **stored}
    assert replay(args, 3).is_bitwise and (tmp_path / "samples.jsonl").read_text() == line + "\n"


@pytest.mark.parametrize("theirs", [b"", b'{"step": 5, "name": "train", "completion": "mine"}\n{"step": 6, "na', None])
def test_a_users_file_of_the_same_name_is_left_alone(tmp_path, theirs):
    path, log = tmp_path / "samples.jsonl", SampleLog(tmp_path, writes=True)
    if theirs is None:
        path.symlink_to("missing")
    else:
        path.write_bytes(theirs)
    for step in (1, 2):
        log.append(step, {"train": [{"completion": "ours"}]})
    log.rewind(1)
    assert in_file(tmp_path, FALLBACK) == [(1, "ours")]
    assert not path.exists() if theirs is None else path.read_bytes() == theirs


def test_the_run_gives_way_to_a_callback_that_takes_the_file_over(tmp_path):
    log = SampleLog(tmp_path, writes=True)
    log.append(1, {"train": [{"completion": "ours"}]})
    (tmp_path / "samples.jsonl").write_text("mine\n")
    log.append(2, {"train": [{"completion": "ours"}]})
    assert (tmp_path / "samples.jsonl").read_text() == "mine\n" and in_file(tmp_path, FALLBACK) == [(2, "ours")]
    log.rewind(0)
    assert [path.name for path in tmp_path.iterdir()] == ["samples.jsonl"]


def test_a_crash_at_any_byte_leaves_the_earlier_steps_and_nothing_else(tmp_path):
    path, log = tmp_path / "samples.jsonl", SampleLog(tmp_path, writes=True)
    log.append(1, {"train": [{"completion": "kept"}]})
    kept = path.read_bytes()
    log.append(2, {"train": [{"prompt": CHAT}] * 2})
    whole = path.read_bytes()
    for length in range(len(kept), len(whole) + 1):
        for zeros in (b"", bytes(9)):
            path.write_bytes(whole[:length] + zeros)
            log.rewind(1)
            assert path.read_bytes() == kept


class Scorer(BaseTrainer):
    def evaluate(self):
        self.log_samples("eval", [{"completion": f"cut to {self.max_eval_steps}"}])
        return {"eval/reward": self.state.global_step}


def test_an_evaluation_without_a_loss_chooses_the_best_and_its_trial_leaves_no_sample(tmp_path, rows):
    train(recipe(tmp_path / "run", rows, data__eval=rows, eval__best_metric="reward"), kind=Scorer)
    assert in_file(tmp_path / "run") == [(3, "cut to None")]
    assert json.loads((tmp_path / "run/best/best.json").read_text())["value"] == 3


def test_the_console_leads_with_the_rewards(caplog):
    figures = dict(step=2, loss=0.0, entropy=1.25, kl=0.000012, lr=1e-5, reward=0.5, completion_length=3.5)
    figures |= {"reward/format": 0.25, "truncated_ratio": 0.125, "zero_std_ratio": 0.5}
    with caplog.at_level("INFO", "surefoot"):
        ConsoleLogger().on_log(TrainerState(global_step=2, max_steps=9), metrics=figures)
    assert caplog.messages == [
        "step 2/9  reward 0.5000  reward/format 0.2500  completion_length 3.5  entropy 1.250  kl 1.2e-05  "
        "truncated_ratio 12%  zero_std_ratio 50%  loss 0.0000  lr 1.00e-05"
    ]


def by_rank(trainer):
    own = [{"completion": f"rank {trainer.rank}"}] * 2
    trainer.log_samples("train", [*own, {"completion": "all", "reward": math.nan}])
    if trainer.rank == 2:
        trainer.log_samples("alone", [{"completion": "last"}])


def on_three_ranks(home):
    sampler, settings = Sampler(steps=()), dict(logging__log_steps=2, train__max_steps=2)
    for run in ("same", "moved"):
        train(
            recipe(home / run, home / "rows.jsonl", train__stop_after_steps=1, **settings),
            [At("on_step_end", 1, by_rank)],
        )
    train(recipe(home / "same", home / "rows.jsonl", **settings), [sampler])
    return [each["completion"] for each in sampler.seen[2]["train"]]


def test_the_ranks_rows_are_joined_in_order_also_after_a_move_to_one_process(tmp_path, rows):
    expected = ["rank 0", "rank 0", "all", "rank 1", "rank 1", "rank 2", "rank 2"]
    assert run_on_ranks(3, on_three_ranks, tmp_path) == [expected] * 3
    train(recipe(tmp_path / "moved", rows, logging__log_steps=2, train__max_steps=2))
    assert in_file(tmp_path / "same") == in_file(tmp_path / "moved") == [(2, each) for each in ("last", *expected)]
