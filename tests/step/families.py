"""Plain modules on float arrays, with losses and evaluations that are not sums over micro-batches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.runs import PLAIN_SGD
from trainer import BaseTrainer, Example, Loss, load_config


def plain_recipe(folder, kind, **changes):
    """With no model section and no data section. `a__b=1` sets the key a.b."""
    values = {"output_dir": str(folder), "trainer": f"{kind.__module__}:{kind.__name__}"}
    usual = dict(train__precision="fp32", logging__log_steps=1, logging__report_throughput=False)
    for key, value in (PLAIN_SGD | usual | changes).items():
        *sections, last = key.split("__")
        place = values
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return load_config(values)


def pairs(count, seed=0):
    """Of very uneven lengths, so that ranks and micro-batches take them out of order."""
    draw = np.random.default_rng(seed)
    values = draw.normal(size=(count, 2, 6)).astype(np.float32)
    return [
        Example({"left": a, "right": b, "number": n}, int(draw.integers(1, 300))) for n, (a, b) in enumerate(values)
    ]


class Towers(nn.Module):
    def __init__(self, dropout=0.0, width=10):
        super().__init__()
        self.first = nn.Linear(6, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in "ab"
        )
        self.last, self.log_scale = nn.Linear(width, 4), nn.Parameter(torch.ones(1))

    def forward(self, left, right):
        hidden = self.first(torch.stack([left, right]))
        for block in self.blocks:
            hidden = block(hidden)
        return *F.normalize(self.last(hidden).float(), dim=-1), self.log_scale.float().exp()


def contrastive(left, right, scale):
    """Summed, as CLIP's, with a term that depends on the order of the rows."""
    scores, labels = left @ right.T * scale, torch.arange(len(left), device=left.device)
    both = F.cross_entropy(scores, labels, reduction="sum") + F.cross_entropy(scores.T, labels, reduction="sum")
    return both + (left * right.roll(1, 0)).sum()


class OnPairs(BaseTrainer):
    dropout, sizes = 0.0, (33, 11)

    def build_model(self):
        return Towers(self.dropout)

    def find_blocks(self, model):
        return list(model.blocks)

    def build_dataset(self, source, train):
        return pairs(self.sizes[not train], seed=not train)


class Contrastive(OnPairs):
    def represent_examples(self, batch):
        left, right, scale = self.model(batch.pop("left").mul_(2), batch["right"])  # It edits its batch.
        return {"left": left, "right": right, "scale": scale.expand(len(left)), "number": batch["number"]}

    def compute_loss(self, batch):
        total = contrastive(batch["left"], batch["right"], batch["scale"][0])
        return Loss(total, predictions={"number": batch["number"]})

    def score_predictions(self, predictions):
        return {"in_order": predictions["number"].tolist() == list(range(self.sizes[1]))}


class ContrastiveWithDropout(Contrastive):
    dropout = 0.3


class Regression(OnPairs):
    """Counts four targets for each example, and has a metric for each example and one for a few of them."""

    def count_targets(self, batch):
        return 4 * len(batch["left"])

    def compute_loss(self, batch):
        left, right, _ = self.model(batch["left"], batch["right"])
        is_even = batch["number"] % 2 == 0
        metrics = {"all_right": torch.ones(len(left)).sum(), "even_mean": (batch["number"] * is_even).sum()}
        counts = {"all_right": len(left), "even_mean": is_even.sum()}
        return Loss((left - right).square().sum(), metrics=metrics, counts=counts)


class Predicting(Regression):
    def eval_step(self, batch):
        loss, numbers = self.compute_loss(batch), batch["number"].tolist()
        uneven = nn.utils.rnn.pad_sequence([torch.full((n + 1,), n) for n in numbers], True, -100)
        loss.predictions = {"number": batch["number"], "name": [f"row {n}" for n in numbers], "labels": uneven}
        return loss

    def score_predictions(self, predictions):
        self.scored = predictions
        return {"median": float(predictions["number"].median())}
