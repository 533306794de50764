"""Tiny recipes and runs, and the plain PyTorch loop that they are held against."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from callbacks import Callback
from tests.architectures import ARCHITECTURES, MAX_SEQ_LEN, VOCABULARY, build
from trainer import BaseTrainer, load_config
from trainer.parallel.dtensor import full_tensor


def write_rows(path, count=11, seed=0, longest=40, alike=0):
    """Examples of uneven lengths, with uneven shares of labelled tokens. The first `alike` of them start alike."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        ids = [draw.randrange(3, VOCABULARY) for _ in range(draw.randint(4, longest))]
        if 0 < len(rows) < alike:
            ids = (rows[0]["input_ids"][:8] + ids[8:] + ids)[: len(ids)]
        prompt = draw.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def save_model(folder, architecture="llama", **overrides):
    build(architecture, **overrides).save_pretrained(folder)
    return folder


def recipe(output_dir, data, model=None, **changes):
    """`model` is a folder, or else a GPT-2 with dropout is trained from scratch. `a__b=1` sets the key a.b."""
    dropout = dict(ARCHITECTURES["gpt2"], attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)
    values = {
        "output_dir": str(output_dir),
        "model": {"tokenizer": "bytes", **({"name_or_path": str(model)} if model else {"config": dropout})},
        "data": {"train": str(data), "max_seq_len": MAX_SEQ_LEN},
        "train": {"global_batch_size": 4, "precision": "fp32"},
        "optimizer": {"lr": 0.01},
        "logging": {"log_steps": 1},
    }
    for key, value in changes.items():
        *sections, last = key.split("__")
        place = values
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = str(value) if isinstance(value, Path) else value
    return load_config(values)


PLAIN_SGD = dict(
    optimizer__name="sgd",
    optimizer__lr=0.1,
    optimizer__max_grad_norm=0,
    scheduler__name="constant",
    data__shuffle=False,
)
"""Adam and clipping would both hide a gradient of the wrong scale."""


def weights_of(trainer):
    return {name: full_tensor(parameter).clone() for name, parameter in trainer.model.named_parameters()}


def train(args, callbacks=(), kind=BaseTrainer):
    """The final weights."""
    trainer = kind(args, callbacks=list(callbacks))
    trainer.train()
    return weights_of(trainer)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def records(run, keys=("step", "epoch", "loss", "grad_norm", "lr", "tokens")):
    return [{key: record[key] for key in keys} for record in lines(Path(run, "metrics.jsonl"))]


def events(run, kind):
    return [event for event in lines(Path(run, "events.jsonl")) if event["event"] == kind]


def exported(run):
    return load_file(Path(run, "hf", "latest", "model.safetensors"))


def assert_identical(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def summed_loss(model, row):
    """Of one example alone, from the model's own logits."""
    logits = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits.float(), torch.tensor(row["labels"][1:]), reduction="sum")


def count_labels(rows):
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def plain_loop(folder, rows, batch_size, epochs=1, optimizer=None, clip=None, skip=()):
    """Losses, gradient norms and final weights of the model in `folder`, with nothing of Surefoot's."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").train()
    optimizer = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), lr=0.1)
    losses, norms = [], []
    for start in list(range(0, len(rows), batch_size)) * epochs:
        batch = rows[start : start + batch_size]
        loss = sum(summed_loss(model, row) for row in batch) / count_labels(batch)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item())
        losses.append(loss.item())
        if len(losses) not in skip:
            optimizer.step()
        optimizer.zero_grad()
    return losses, norms, {name: parameter.detach() for name, parameter in model.named_parameters()}


def assert_matches(run, weights, reference):
    losses, norms, expected = reference
    logged = records(run)
    torch.testing.assert_close([each["loss"] for each in logged], losses, atol=1e-4, rtol=0)
    torch.testing.assert_close([each["grad_norm"] for each in logged], norms, atol=1e-4, rtol=0)
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


class At(Callback):
    """Calls `action(trainer)` in one hook of one step, counted from 1, on one rank or on all."""

    def __init__(self, hook, step, action, rank=None):
        super().__init__()

        def run(state, **kwargs):
            if self.trainer.step.number == step and rank in (None, self.trainer.rank):
                action(self.trainer)

        setattr(self, hook, run)
