"""`trainer.log_samples`, from the call to `on_log` and `samples.jsonl`."""

import math

import numpy as np
import pytest
import torch

from callbacks import Callback
from tests.runs import recipe, train, write_rows
from trainer.step.record import Record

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
