"""Outputs of the model and of its blocks that are views, and are then edited in place."""

import pytest
import torch
from torch import nn

from tests.ranks import run_on_ranks
from tests.runs import train
from tests.step.families import OnPairs, plain_recipe


class Layers(nn.Module):
    """On a sequence, a linear layer with a bias returns a view. The last block returns one of its input."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 8), nn.Flatten(0, 1)])
        self.last = nn.Linear(8, 3)

    def forward(self, hidden):
        for block in self.blocks[:2]:
            hidden = block(hidden).mul_(1.5)
        return self.last(self.blocks[2](hidden))[:, 0]


class WithBlocks(OnPairs):
    sizes = (16, 0)

    def build_model(self):
        return Layers()

    def compute_loss(self, batch):
        guess = self.model(torch.stack([batch["left"], batch["right"]], 1))
        guess /= 2
        return guess.square().sum()


class Whole(WithBlocks):
    def find_blocks(self, model):
        return []


CASES = {
    "whole": (Whole, {}),
    "blocks": (WithBlocks, dict(train__keep_gathered=False)),
    "exact": (WithBlocks, dict(train__exact=True)),
}


def run_all(folder):
    return {
        name: train(plain_recipe(folder / name, kind, train__micro_batch_size=2, **changes), kind=kind)
        for name, (kind, changes) in CASES.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return [run_on_ranks(ranks, run_all, tmp_path_factory.mktemp("edited"))[0] for ranks in (1, 2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_as_one_process_does(runs, case):
    torch.testing.assert_close(runs[1][case], runs[0][case], atol=0 if case == "exact" else 1e-6, rtol=0)
