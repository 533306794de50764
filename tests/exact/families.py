"""Families that draw random numbers, or whose graphs are unlike a decoder's."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from trainer import BaseTrainer, Example, Loss


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(width, width) for _ in range(3))
        self.rare = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.2)

    def forward(self, hidden, memory, use_rare):
        hidden = hidden + self.dropout(self.first(hidden) * self.second(memory).tanh() + self.third(memory))
        return self.rare(hidden) if use_rare else hidden


class Denoiser(nn.Module):
    """Each block reads `memory` twice, one weight is used by few micro-batches, and one has a single row."""

    def __init__(self, width=13):
        super().__init__()
        self.inputs, self.memory, self.output = nn.Linear(5, width), nn.Linear(5, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, values, use_rare=False):
        hidden, memory = self.inputs(values), self.memory(values)
        for block in self.blocks:
            hidden = block(hidden, memory, use_rare)
        return self.output(hidden)[:, 0]


class Noisy(BaseTrainer):
    """Draws in its dataset, in `transform`, in `collate` and in its loss, and calls its model twice."""

    def build_tokenizer(self):
        return None

    def build_model(self):
        return Denoiser()

    def find_blocks(self, model):
        return list(model.blocks)

    def build_dataset(self, source, train):
        values = np.random.default_rng(train).normal(size=(23 if train else 9, 5)).astype(np.float32)
        return [{"values": row, "number": number} for number, row in enumerate(values)]

    def transform(self, example):
        jitter = random.random() + np.random.rand() + float(torch.rand(()))
        return Example({**example.fields, "values": example["values"] + np.float32(jitter / 10)}, example.length)

    def collate(self, examples):
        batch = super().collate(examples)
        kept = torch.stack([torch.rand(5, generator=each) > 0.2 for each in self.example_generators()])
        return {"values": batch["values"] * kept, "use_rare": any(each["number"] % 7 == 0 for each in examples)}

    def compute_loss(self, batch):
        noise = torch.stack([torch.randn(5, generator=each) for each in self.example_generators()]).to(self.device)
        noisy = self.model(batch["values"] + noise, batch["use_rare"]).float()
        clean = self.model(batch["values"]).float()
        total = F.mse_loss(noisy - clean, noise[:, 0], reduction="sum")
        return Loss(total, penalties={"size": clean.square().sum() / 100}, metrics={"noise": noise.sum()})
