"""Without `train.exact` too, an example's random numbers follow from the seed, the epoch and the example."""

import random

import numpy as np
import pytest
import torch

from tests.exact.families import Noisy
from tests.ranks import run_on_ranks
from tests.runs import recipe, write_rows
from trainer import BaseTrainer


class Drawing(BaseTrainer):
    """Notes what each example draws, by its row."""

    def transform(self, example):
        example.fields["drawn"] = [random.random(), np.random.rand(), float(torch.rand(()))]
        return example

    def collate(self, examples):
        masks = [float(torch.rand((), generator=each)) for each in self.example_generators()]
        notes = [(each.origin, *each["drawn"], mask) for each, mask in zip(examples, masks, strict=True)]
        return {**super().collate(examples), "notes": notes}

    def compute_loss(self, batch):
        draws = [[float(torch.rand((), generator=each)) for each in self.example_generators()] for _ in range(2)]
        for (origin, *numbers), *noise in zip(batch["notes"], *draws, strict=True):
            self.drawn.add((self.state.epoch, origin, *numbers, *noise))
        return super().compute_loss(batch)


def draw(home, run, **changes):
    settings = dict(train__num_epochs=2, checkpoint__save_hf_weights=False) | changes
    trainer = Drawing(recipe(home / run, home / "rows.jsonl", **settings))
    trainer.drawn = set()
    trainer.train()
    return set.union(*trainer.world.all_gather_object(trainer.drawn))


STREAM = dict(data__streaming=True, data__lanes=2, train__num_epochs=None, train__max_steps=5)


def draw_on_ranks(home):
    return draw(home, "ranks", data__num_workers=1), draw(home, "stream-ranks", **STREAM)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("randomness")
    write_rows(folder / "rows.jsonl", count=7)
    return folder


@pytest.fixture(scope="module")
def usual(home):
    return draw(home, "usual")


def test_every_example_epoch_and_purpose_has_numbers_of_its_own(home, usual):
    numbers = [number for each in usual | draw(home, "reseeded", train__seed=1) for number in each[2:]]
    assert len(usual) == 2 * 7 and len(set(numbers)) == len(numbers) == 2 * 2 * 7 * 6


def test_the_order_and_the_batches_change_no_number(home, usual):
    changes = dict(data__shuffle=False, data__packing=True, train__global_batch_size=2, train__micro_batch_size=1)
    assert draw(home, "rearranged", **changes) == usual


def test_ranks_and_workers_change_no_number(home, usual):
    indexed, streamed = run_on_ranks(2, draw_on_ranks, home)[0]
    assert indexed == usual
    assert streamed == draw(home, "stream", **STREAM) and len(streamed) == 5 * 4


def test_an_example_that_a_mixture_repeats_draws_anew(home):
    write_rows(home / "rare.jsonl", count=1, seed=1)
    sources = [{"path": str(home / name), "weight": 1} for name in ("rows.jsonl", "rare.jsonl")]
    drawn = draw(home, "mixed", data__train=sources, train__num_epochs=1)
    assert len([each for each in drawn if "rare" in each[1]]) == 4


class AlsoGlobal(Noisy):
    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        loss.metrics["global"] = torch.rand(()) + random.random() + np.random.rand()
        return loss


def noisy(kind, home, run, **changes):
    settings = dict(model__config={}, data__max_seq_len=8, data__eval="none", train__max_steps=7, optimizer__lr=0.0)
    return kind(recipe(home / run, "none", trainer=f"{__file__}:{kind.__name__}", **settings, **changes))


def test_every_evaluation_draws_the_same_numbers_as_the_last(home):
    trainer = noisy(AlsoGlobal, home, "evaluated")
    first = trainer.evaluate()
    trainer.train()
    assert trainer.state.epoch == 1 and trainer.evaluate() == first
    other = noisy(AlsoGlobal, home, "smaller", train__micro_batch_size=1).evaluate()
    assert other["eval/noise"] == pytest.approx(first["eval/noise"], abs=1e-6)


def test_outside_a_step_the_error_shows_the_way(home):
    trainer = noisy(Noisy, home, "outside")
    batch, _ = trainer.train_dataloader.next().micro_batches[0]
    with pytest.raises(RuntimeError, match="drawing_for"):
        trainer.compute_loss(batch)
    with trainer.example_rng.drawing_for(range(4), "loss"):
        assert trainer.compute_loss(batch).total.isfinite()
