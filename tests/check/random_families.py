"""Families with random losses: right ones, and ones with one fault each."""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from callbacks import Callback
from trainer import BaseTrainer, Loss

WIDTH = 4


class Denoising(BaseTrainer):
    """Predicts the noise that was added to sequences of uneven lengths, at the places that a mask picks."""

    @dataclass
    class Task:
        draws: str = "examples"
        fault: str = ""

    calls = 0

    def build_tokenizer(self):
        return None

    def build_model(self):
        return nn.Sequential(nn.Linear(WIDTH, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, WIDTH))

    def build_dataset(self, source, train):
        draw = np.random.default_rng(0)
        return [{"values": draw.normal(size=(3 + number % 5, WIDTH)).astype(np.float32)} for number in range(24)]

    def transform(self, example):
        shift = random.random() + (self.rank if self.task.fault == "rank_in_transform" else 0)
        return replace(example, fields={"values": example["values"] + np.float32(shift)})

    def collate(self, examples):
        values = super().collate(examples)["values"]
        lengths = torch.tensor([len(example["values"]) for example in examples])
        real = torch.arange(values.shape[1]) < lengths[:, None]
        if self.task.draws == "global":
            picked = torch.bernoulli(torch.full(real.shape, 0.8)).bool()
        else:
            picked = self._own(torch.rand, lengths) < 0.8
        return {"values": values, "lengths": lengths, "picked": picked & real}

    def count_targets(self, batch):
        return int(batch["picked"].sum())

    def compute_loss(self, batch):
        values, picked, fault = batch["values"], batch["picked"], self.task.fault
        noise = self._noise(batch)
        errors = (self.model(values + noise).float() - noise).square().mean(-1)[picked]
        if fault == "state":
            self.calls += 1
            errors = errors * (1 + self.calls / 100)
        if fault == "small_on_a_rank":
            errors = errors * (1 + self.rank / 100)
        total = errors.sum() / max(1, len(errors)) if fault == "mean" else errors.sum()
        if fault == "padding":
            total = total + (~picked).sum() / 100
        return Loss(total, metrics={"ranks": torch.tensor(float(self.rank))} if fault == "rank_in_metric" else {})

    def _noise(self, batch):
        values = batch["values"]
        if self.task.fault == "rank_in_seed":
            seed = 1000 * self.rank + self.state.global_step
            return torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
        if self.task.draws == "global":
            return torch.randn_like(values) * torch.randint(2, 5, (len(values), 1, 1)) / 3
        if self.task.draws == "numpy":
            return torch.from_numpy(np.random.normal(size=values.shape)).float()
        return self._own(torch.randn, batch["lengths"], WIDTH)

    def _own(self, draw, lengths, *shape):
        pairs = zip(lengths.tolist(), self.example_generators(), strict=True)
        return nn.utils.rnn.pad_sequence([draw(length, *shape, generator=each) for length, each in pairs], True)


class Jitter(Callback):
    """Changes the rate at random, and in another way on each rank unless it has a generator of its `own`."""

    def __init__(self, own):
        super().__init__()
        self.own = own

    def on_pre_optimizer_step(self, state, **kwargs):
        draw = random.Random(state.global_step) if self.own else random
        self.trainer.optimizer.param_groups[0]["lr"] = draw.uniform(0, 0.1)


class CountsRanks(Callback):
    def __init__(self, key):
        super().__init__()
        self.key = key

    def record_metrics(self):
        return {self.key: self.trainer.world_size}
