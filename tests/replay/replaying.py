"""Calling `surefoot replay`, reading what it prints, and the faults that it must find."""

import contextlib
import io
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from callbacks import Callback
from trainer import BaseTrainer
from trainer.cli.main import main
from trainer.config import to_yaml
from trainer.parallel.dtensor import to_local


class Outcome(NamedTuple):
    code: int
    text: str

    @property
    def examples(self):
        """Each one's loss, targets and origin, in the order printed."""
        found = re.findall(r"^ +(\S+) +(\d+)  (.+:\d+)$", self.text, re.MULTILINE)
        return [(float(loss), int(targets), origin) for loss, targets, origin in found]

    @property
    def is_bitwise(self):
        return self.code == 0 and self.text.endswith(", bit for bit.\n") and "cannot be expected" not in self.text


def replay(args, step, *overrides):
    printed = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(to_yaml(args))
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            code = main(["replay", "--config", f"{folder}/recipe.yaml", "--step", str(step), *overrides])
    return Outcome(code, printed.getvalue())


def snapshot(folder):
    """Every name, content and time of modification."""
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (os.lstat(path).st_mtime_ns, path.read_bytes() if path.is_file() else None) for path in paths}


def target(kind):
    return f"{kind.__module__}:{kind.__name__}"


def flip_a_bit(trainer):
    """The lowest of one element of one gradient."""
    gradient = to_local(next(each for each in trainer.model.parameters() if each.ndim == 1).grad)
    gradient.view(torch.int32)[0] ^= 1


class Flaky(BaseTrainer):
    """Stands for hardware that computes one step's backward pass wrongly, on the last rank."""

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        if self.step.number == int(os.environ.get("FAULTY_STEP", 0)) and self.rank == self.world_size - 1:
            loss.total.register_hook(lambda gradient: gradient * float(os.environ["FAULT"]))
        return loss


class Poisoned(BaseTrainer):
    """The token 2, which `write_rows` never draws, makes the loss NaN."""

    def compute_loss(self, batch):
        return super().compute_loss(batch).total * (torch.nan if (batch["input_ids"] == 2).any() else 1)


class Pairwise(BaseTrainer):
    def compute_loss(self, batch):
        if len(batch["input_ids"]) < 2:
            raise ValueError("it takes two")
        return super().compute_loss(batch)


class Noting(BaseTrainer):
    """A family whose settings name a file in the run folder."""

    @dataclass
    class Task:
        notes: str = ""

    def compute_loss(self, batch):
        with open(self.task.notes, "a") as file:
            file.write("loss\n")
        return super().compute_loss(batch)


class Saving(Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_step_end(self, state, **kwargs):
        self.trainer.model.save_pretrained(self.folder)


class Reading(Callback):
    def __init__(self, folder):
        super().__init__()
        Path(folder, "notes", "mine.txt").read_text()


class Steering(Callback):
    """Changes training through a file that it reads, saved state and an evaluation, and writes a file of its own."""

    def __init__(self, factor, notes):
        super().__init__()
        self.factor, self.notes, self.scale = float(Path(factor).read_text()), Path(notes), 1.0

    def on_pre_optimizer_step(self, state, **kwargs):
        for parameter in self.trainer.model.parameters():
            parameter.grad *= self.scale

    def on_evaluate(self, state, *, metrics, **kwargs):
        self.scale = self.factor / metrics["eval/loss"]
        with self.notes.open("a") as file:
            file.write(f"{state.global_step}\n")
        self.trainer.export(os.environ["EXPORT_TO"])

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]
