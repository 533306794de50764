"""Buffers that a forward pass updates, on two ranks of which one is idle at times."""

import os

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from callbacks import Callback
from tests import simulated_device
from tests.precision.families import MODELS, batch_of, build, make_rows, seeded_model, state_of, summed_loss
from tests.ranks import run_on_ranks
from tests.runs import At, assert_identical, lines

ROWS = 13
"""With six to a step, the last step has one example."""


class Tracking(nn.Module):
    """BatchNorm on the inputs, so that arithmetic gives its statistics, and buffers that must not be averaged."""

    def __init__(self):
        super().__init__()
        self.norm, self.untracked = nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False)
        self.blocks, self.head = nn.ModuleList([nn.BatchNorm1d(6)]), nn.Linear(6, 1)
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("last", None)

    def forward(self, batch):
        if self.training:
            self.seen, self.last = torch.cat([self.seen, batch["target"].float()]), batch["ids"][-1] > 9
        return self.head(self.blocks[0](self.untracked(self.norm(batch["values"]))))[:, 0]


class Notes(Callback):
    def __init__(self):
        super().__init__()
        self.buffers, self.batches = [], []

    def on_step_end(self, state, **kwargs):
        self.buffers.append({name: value.cpu().clone() for name, value in self.trainer.model.named_buffers()})
        self.batches.append([each.batch for each in self.trainer.step.micro_batches])


def run(folder, make, callbacks=(), **changes):
    notes = Notes()
    settings = dict(train__global_batch_size=6, train__precision="fp32") | changes
    trainer = build(folder, make, ROWS, callbacks=[notes, *callbacks], **settings)
    trainer.train()
    return notes.buffers, notes.batches, state_of(trainer)


def on_two_ranks(home):
    found = {"tracking": run(home / "tracking", Tracking)}
    found["recomputed"] = run(home / "recomputed", Tracking, train__activation_checkpointing=True)
    found["uneven"] = run(home / "uneven", Tracking, train__global_batch_size=5, train__micro_batch_size=2)
    found["skipped"] = run(home / "skipped", Tracking, [At("on_step_begin", 2, lambda it: it.request_skip_step())])
    scored = dict(data__eval="none", checkpoint__save_hf_weights=True, train__num_epochs=2)
    found["scored"] = run(home / "scored", MODELS["batch_norm"], **scored)
    for stop in (1, None):
        found["resumed"] = run(home / "resumed", Tracking, train__stop_after_steps=stop)
    return found


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("buffers")


@pytest.fixture(scope="module")
def ranks(home):
    return run_on_ranks(2, on_two_ranks, home)


def test_all_ranks_have_the_same_buffers_after_each_step(ranks):
    for case in ranks[0]:
        for first, second in zip(ranks[0][case][0], ranks[1][case][0], strict=True):
            assert_identical(first, second)


@pytest.mark.parametrize("case", ["tracking", "uneven"])
def test_statistics_are_the_ranks_weighted_mean_and_other_buffers_the_first_ranks_with_no_dummy(ranks, case):
    mean, seen = torch.zeros(6), []
    for step, buffers in enumerate(ranks[0][case][0]):
        by_rank = [batches for rank in ranks if (batches := rank[case][1][step])]
        counts, means = [sum(len(each["values"]) for each in batches) for batches in by_rank], []
        for batches in by_rank:
            means.append(mean)
            for values in (each["values"] for each in batches if len(each["values"]) > 1):
                means[-1] = 0.9 * means[-1] + 0.1 * values.mean(0)
        mean = sum(count * each for count, each in zip(counts, means, strict=True)) / sum(counts)
        seen += [each["target"].float() for each in by_rank[0]]
        torch.testing.assert_close(buffers["norm.running_mean"], mean)
        assert torch.equal(buffers["seen"], torch.cat(seen))
    numbers = zip(*([len(batches) for batches in rank[case][1]] for rank in ranks), strict=True)
    assert any(first != second for first, second in numbers)  # A dummy has run.


def test_activation_checkpointing_does_not_count_a_micro_batch_twice(ranks):
    assert_identical(ranks[0]["recomputed"][2], ranks[0]["tracking"][2])


def test_a_skipped_step_leaves_the_buffers_as_they_were(ranks):
    assert_identical(*ranks[1]["skipped"][0][:2])


def test_a_resume_has_the_same_bits(ranks):
    assert_identical(ranks[0]["resumed"][2], ranks[0]["tracking"][2])


def test_the_export_is_what_was_scored(ranks, home):
    model = seeded_model(MODELS["batch_norm"]).eval()
    model.load_state_dict(load_file(home / "scored" / "hf" / "latest" / "model.safetensors"))
    expected = summed_loss(model, batch_of(make_rows(ROWS))).item() / ROWS
    assert lines(home / "scored" / "metrics.jsonl")[-1]["eval/loss"] == pytest.approx(expected, rel=1e-5)


def count_waits(home):
    os.environ["LOCAL_RANK"] = "0"  # All simulated tensors are on device 0.
    simulated_device.install()
    counting, found = simulated_device.counting(), []
    begin = At("on_step_begin", 2, lambda _: found.append(counting.__enter__()))
    end = At("on_pre_optimizer_step", 2, lambda _: counting.__exit__(None, None, None))
    buffers = run(home, MODELS["resnet"], [begin, end], train__precision="bf16")[0]
    return found[0].waits, buffers[-1]


@pytest.mark.slow
def test_a_step_still_waits_for_the_device_once(tmp_path):
    (waits, first), (_, second) = run_on_ranks(2, count_waits, tmp_path)
    assert waits.total() == 1, waits
    assert_identical(first, second)


def test_an_adapter_holds_the_statistics_that_training_has_changed(tmp_path):
    config = hf.CvtConfig(embed_dim=[4], num_heads=[1], depth=[1], cls_token=[True], num_labels=1)
    seeded_model(lambda: hf.CvtForImageClassification(config)).save_pretrained(tmp_path / "base")

    def make():
        return hf.CvtForImageClassification.from_pretrained(tmp_path / "base")

    changes = dict(model__lora__r=2, model__name_or_path=tmp_path / "base", checkpoint__save_hf_weights=True)
    trainer = build(tmp_path / "run", make, train__precision="fp32", **changes)
    trainer.train()
    loaded, images = peft.PeftModel.from_pretrained(make(), tmp_path / "run/hf/latest"), batch_of(make_rows(3))["image"]
    torch.testing.assert_close(loaded(images).logits, trainer.model.eval()(images).logits)
