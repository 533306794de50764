"""What cannot be exact is refused by name, and the advice works."""

import logging

import pytest
import torch
from torch import nn

from tests.exact.families import Denoiser, Noisy
from tests.ranks import run_on_ranks
from tests.runs import recipe, write_rows
from trainer import BaseTrainer, UserError, load_config


class WithBatchNorm(Noisy):
    def build_model(self):
        model = Denoiser()
        model.inputs = nn.Sequential(model.inputs, nn.BatchNorm1d(13))
        return model


class WithFixedBatchNorm(WithBatchNorm):
    def build_model(self):
        model = super().build_model()
        model.train = lambda mode=True: nn.Module.train(model, mode).inputs.eval() and model
        return model


class Counter(nn.Identity):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, values):
        self.mean.data += values.detach().mean()
        return values - self.mean


class WithRunningMean(Noisy):
    def build_model(self):
        model = Denoiser()
        model.inputs = nn.Sequential(model.inputs, Counter())
        return model


class WithOwnBackward(Noisy):
    def compute_loss(self, batch):
        self.model(batch["values"]).sum().backward()
        return super().compute_loss(batch)


class Splitting(Noisy):
    def prepare(self, sequences):
        return super().prepare([[example] for sequence in sequences for example in sequence])


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad.sign()


def attempt(kind, folder, **changes):
    settings = dict(model__config={}, data__max_seq_len=8, train__exact=True, train__max_steps=2)
    settings |= dict(train__micro_batch_size=2, checkpoint__save_hf_weights=False) | changes
    try:
        kind(recipe(folder, "none", trainer=f"{__file__}:{kind.__name__}", **settings)).train()
    except UserError as error:
        return str(error)
    return "trained"


def attempt_all(home):
    kinds = (WithBatchNorm, WithFixedBatchNorm, WithRunningMean, WithOwnBackward, Splitting)
    found = {kind.__name__: attempt(kind, home / kind.__name__) for kind in kinds}
    found["not exact"] = attempt(WithRunningMean, home / "not exact", train__exact=False)
    for name in ("torch.optim:Adafactor", f"{__file__}:Lion"):
        found[name.rpartition(":")[2]] = attempt(Noisy, home / name.rpartition(":")[2], optimizer__name=name)
    attempt(Noisy, home / "resumed", train__stop_after_steps=1)
    found["resized"] = attempt(Noisy, home / "resumed", train__micro_batch_size=1)
    found["advice"] = attempt(Noisy, home / "resumed", train__micro_batch_size=1, train__exact=False)
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """In a process of its own, since an exact run changes torch's settings for good."""
    return run_on_ranks(1, attempt_all, tmp_path_factory.mktemp("refusals"))[0]


@pytest.mark.parametrize(
    "case, expected",
    [
        ("WithBatchNorm", "inputs.1 is a BatchNorm1d"),
        ("WithRunningMean", "changes the buffer inputs.1.mean of a Counter"),
        ("WithOwnBackward", "two backward passes through one weight"),
        ("Splitting", "`prepare` made 2 micro-batches of one"),
        ("Adafactor", "the update of Adafactor depends on where a weight's shards end"),
        ("resized", "train.micro_batch_size is 1, but"),
    ],
)
def test_what_cannot_be_exact_is_named(found, case, expected):
    assert expected in found[case] and "train.exact" in found[case]


@pytest.mark.parametrize("case", ["WithFixedBatchNorm", "not exact", "Lion", "advice"])
def test_what_can_be_exact_or_need_not_be_trains(found, case):
    assert found[case] == "trained"


def test_compiled_blocks_are_refused_with_the_recipe():
    with pytest.raises(UserError, match=r"train\.compile picks its kernels"):
        load_config("configs/quickstart.yaml", ["train.exact=true", "train.compile=true"])


def start_up_lines(home):
    said = {}
    for size in (4, 2):
        lines = said[size] = []
        settings = dict(train__exact=True, train__micro_batch_size=size, train__max_steps=3)
        trainer = BaseTrainer(recipe(home / f"run-{size}", home / "rows.jsonl", **settings))
        handler = logging.Handler()
        handler.emit = lambda record, lines=lines: lines.append(record.getMessage())
        logging.getLogger("surefoot").addHandler(handler)
        trainer.train()
        logging.getLogger("surefoot").removeHandler(handler)
    return said, attempt(WithOwnBackward, home / "twice")


def test_a_line_says_once_that_ranks_idle_and_two_ranks_refuse_a_second_backward_pass(tmp_path):
    write_rows(tmp_path / "rows.jsonl", count=9)
    said, refusal = run_on_ranks(2, start_up_lines, tmp_path)[0]
    idle = {size: [line for line in lines if "too few" in line] for size, lines in said.items()}
    assert len(idle[4]) == 1 and "1 micro-batch, too few to keep 2 data-parallel ranks busy" in idle[4][0]
    assert not idle[2] and "two backward passes" in refusal


def threads_after_start(home):
    torch.set_num_threads(2)
    attempt(Noisy, home)
    return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def test_one_process_computes_as_a_rank_under_torchrun_does(tmp_path):
    assert run_on_ranks(1, threads_after_start, tmp_path) == [(1, True)]
