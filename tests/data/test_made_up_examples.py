"""Data sets that draw their examples from the global generators, as synthetic tasks do."""

import pytest
import torch

from tests.step.families import Regression, plain_recipe
from trainer import build_trainer


class Indexed:
    def __len__(self):
        return 16

    def __getitem__(self, number):
        return {"left": torch.randn(6), "right": torch.randn(6), "number": number}


class InOrder:
    def __iter__(self):
        return (Indexed()[number] for number in range(16))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class MadeUp(Regression):
    def build_dataset(self, source, train):
        self.seen = {True: set(), False: set()}
        return InOrder() if self.args.data.train == "in order" else Indexed()

    def compute_loss(self, batch):
        self.seen[self.model.training].update(batch["left"][:, 0].tolist())
        return super().compute_loss(batch)


@pytest.mark.parametrize(
    "data, held_out",
    [
        (dict(data__eval="x"), 16),
        (dict(data__eval_fraction=0.25), 4),
        (dict(data__eval="x", data__train="in order"), 16),
    ],
)
def test_each_evaluation_has_the_same_examples_and_none_that_is_trained_on(tmp_path, data, held_out):
    trainer = build_trainer(plain_recipe(tmp_path, MadeUp, train__max_steps=2, eval__eval_steps=1, **data))
    trainer.train()
    assert len(trainer.seen[False]) == held_out and trainer.seen[False].isdisjoint(trainer.seen[True])
