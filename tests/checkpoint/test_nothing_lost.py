"""Random sequences of train, stop, kill, export, delete, move and edit, on a run folder with a user's files in it.

`python -m tests.checkpoint.test_nothing_lost FIRST LAST` runs more seeds than the tests do.
"""

import contextlib
import hashlib
import io
import json
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from tests.architectures import ARCHITECTURES
from tests.checkpoint.killing import contents, killed_at
from tests.ranks import run_on_ranks
from tests.runs import At, recipe, write_rows
from trainer import BaseTrainer, UserError
from trainer.cli.main import main

MODEL = dict(ARCHITECTURES["gpt2"], n_embd=8, n_layer=1, n_head=2)
WITNESS = "transformer.ln_f.bias"
"""Differs after any two different trainings, so it stands for all the weights."""


def fingerprint(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:12]


def in_export(folder):
    with contextlib.suppress(Exception):
        return fingerprint(load_file(folder / "model.safetensors")[WITNESS])


def in_checkpoint(folder):
    with contextlib.suppress(BaseException):
        dcp.load(state := {f"model.{WITNESS}": torch.empty(8)}, checkpoint_id=folder, no_dist=True)
        return fingerprint(state[f"model.{WITNESS}"])


def label_of(folder):
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / "best.json").read_text())


class Scenario:
    """Keeps its own account of the user's files and of the results, from the disk alone."""

    def __init__(self, seed):
        self.draw, self.run, self.steps, self.rate = random.Random(seed), Path("run"), 2, 0.01
        self.keep_last, self.log = self.draw.choice([0, 1, 2]), []
        self.run.mkdir()
        write_rows("rows.jsonl")
        self.added, self.edited = {}, set()
        self.results = set()
        """The weights of each export that a completed command has left in `hf/` or where it was told to."""
        self.losses = set()
        """Of each step that a completed run has recorded."""
        self.best = None
        """The weights and label of `best/` when the run last ended."""
        self.add(self.run)

    def start(self, callbacks=(), **changes):
        changes |= dict(train__max_steps=self.steps, optimizer__lr=self.rate, scheduler__name="constant")
        changes |= dict(checkpoint__save_steps=2, checkpoint__keep_last=self.keep_last, model__config=MODEL)
        changes |= dict(data__eval="rows.jsonl", eval__eval_steps=1, eval__best_metric="loss", model__fast_path=False)
        try:
            trainer = BaseTrainer(recipe(self.run, "rows.jsonl", **changes), callbacks)
        except UserError as error:
            if "every checkpoint is damaged" in str(error):
                self.rename(self.run / "checkpoints")  # as the message advises
            elif "is not a run folder" in str(error) and not any(map(Path.exists, self.proofs())):
                self.abandon()
            else:
                raise
            trainer = BaseTrainer(recipe(self.run, "rows.jsonl", **changes), callbacks)
        with contextlib.suppress(SystemExit):
            trainer.train()
        return trainer

    def proofs(self):
        """While any of these is left, the folder must be known for a run's."""
        return [self.run / "events.jsonl", *self.checkpoints()]

    def abandon(self):
        """Name another folder, as the message advises. The old one must stay as it is."""
        self.run, self.best = Path(f"run{len(self.log)}"), None

    def vary(self):
        """Often the same length at another rate, which writes other weights under the same names."""
        self.steps += self.draw.choice([0, 0, 0, 1, 2])
        self.rate = self.draw.choice([self.rate, 0.003, 0.01, 0.03, 0.3])

    def train(self, **changes):
        self.vary()
        trainer = self.start(**changes)
        self.check()
        live, step = fingerprint(trainer.model.get_parameter(WITNESS).detach()), trainer.state.global_step
        assert in_export(self.run / "hf/latest") == in_export(self.run / f"hf/step_{step}") == live
        assert in_checkpoint(self.run / f"checkpoints/step_{step}") == live
        lines = (self.run / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line)["step"] for line in lines if line.startswith("{")] == list(range(1, step + 1))
        self.results.add(live)
        self.losses |= {(record["step"], record["loss"]) for record in map(json.loads, lines)}
        if label_of(self.run / "best") and in_export(self.run / "best"):
            self.best = in_export(self.run / "best"), label_of(self.run / "best")

    def stop(self):
        step = self.draw.randint(1, self.steps + 1)
        if self.draw.random() < 0.5:
            self.train(train__stop_after_steps=step)
        else:
            self.vary()
            self.start([At("on_step_begin", step, lambda _: os.kill(os.getpid(), signal.SIGTERM))])

    def kill(self):
        self.vary()
        killed_at(self.draw.randint(1, 200), self.start_or_refuse)

    def start_or_refuse(self):
        self.rename = self.abandon = lambda *_: os._exit(0)  # in a child, which cannot tell its parent of a move
        self.start()

    def export(self):
        if not (checkpoints := self.checkpoints()):
            return
        folders = [Path("out"), Path("out"), self.run / "out", self.run / "hf/latest", self.run / "best", self.run]
        arguments = ["export", str(self.draw.choice(checkpoints)), str(self.draw.choice(folders))]
        self.log.append(arguments)
        old = in_export(Path(arguments[2]))
        if self.draw.random() < 0.3:
            killed_at(self.draw.randint(1, 40), lambda: main(arguments))
        elif main(arguments) == 0:
            assert in_export(Path(arguments[2])) == in_checkpoint(Path(arguments[1]))
            self.results.add(in_export(Path(arguments[2])))
        # The user has asked to replace that export, and a checkpoint from which it can be made again is a copy.
        if old in {in_checkpoint(path.parent) for path in Path().rglob("rank_0.pt")}:
            self.results -= {old} - self.lasting()
            self.best = None if self.best and self.best[0] == old and old not in self.exported() else self.best

    def delete(self):
        if path := self.pick(
            "checkpoints", "checkpoints/step_*", "hf", "hf/step_*", "hf/*/*", "best", "*.jsonl", ".lock"
        ):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            self.accept_losses()

    def move(self):
        if self.draw.random() < 0.4:
            self.run = self.rename(self.run)
        elif path := self.pick("checkpoints", "checkpoints/step_*", "hf", "hf/step_*", "best"):
            self.rename(path)

    def edit(self):
        files = ("config.yaml", "best/*config.json", "hf/step_*/*config.json", "out/*.json")
        files += ("checkpoints/[!.]*/config.*",)  # A hidden one is half written, and Surefoot's to delete.
        if self.draw.random() < 0.4 and (path := self.pick(*files)):
            self.edited.discard(path.read_bytes())
            path.write_bytes(data := path.read_bytes() + b" " * self.draw.randint(1, 10**4) + b"\n")
            self.edited.add(data)
        else:
            self.add(self.pick(".", "hf", "hf/step_*", "best", "checkpoints", "checkpoints/step_*", "out", "../out"))

    def add(self, folder):
        if folder and folder.is_dir():
            path = Path(os.path.normpath(folder / self.draw.choice(["README.md", ".git/HEAD", ".notes.partial"])))
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data := self.draw.randbytes(16))
            self.added[path] = data

    def rename(self, path):
        new = path.rename(path.with_name(f"moved{len(self.log)}-{path.name}"[:40]))
        self.added = {
            new / old.relative_to(path) if old.is_relative_to(path) else old: data for old, data in self.added.items()
        }
        return new

    def pick(self, *patterns):
        for pattern in self.draw.sample(patterns, len(patterns)):
            found = sorted(self.run.glob(pattern)) if "*" in pattern else [self.run / pattern]
            if found and found[0].exists():
                self.log.append(path := self.draw.choice([found[-1], self.draw.choice(found)]))  # often the newest
                return path

    def checkpoints(self):
        return sorted(path.parent for path in self.run.glob("checkpoints/step_*/rank_0.pt") if not path.parent.suffix)

    def exported(self):
        """Also in a hidden folder that is complete, which the next command moves into place."""
        paths = Path().rglob("model.safetensors")
        return {in_export(path.parent) for path in paths if not path.parent.name.endswith("partial")}

    def recorded(self):
        lines = (line for path in Path().glob("*/metrics.jsonl*") for line in path.read_text().splitlines())
        return {(record["step"], record["loss"]) for record in map(json.loads, lines)}

    def lasting(self):
        """Without the copies in `best/` and in hidden folders, which a run may replace as it goes on."""
        folders = (path.parent for path in Path().rglob("model.safetensors"))
        plain = (each for each in folders if not any(part == "best" or part[0] == "." for part in each.parts))
        return {in_export(each) for each in plain if (each / "surefoot.json").exists()}

    def accept_losses(self):
        self.added = {path: data for path, data in self.added.items() if path.exists()}
        self.edited &= set(contents(".").values())
        self.results &= self.lasting()
        self.losses &= self.recorded()
        self.best = self.best if self.best and in_export(self.run / "best") == self.best[0] else None

    def check(self):
        now = contents(".")
        for path, data in list(self.added.items()):
            if now.get(path.as_posix()) != data:  # a checkpoint is set aside whole, with what was added to it
                (moved,) = (Path(name) for name in now if now[name] == data)
                assert path.parts[1] == "checkpoints" and moved.parts[2].startswith(f"{path.parts[2]}."), path
                self.added[moved] = self.added.pop(path)
        assert self.edited <= set(now.values())
        exported = self.exported()
        assert self.results <= exported and self.losses <= self.recorded()
        if self.best and self.best[0] not in exported:  # only a better model may take its place
            labels = filter(None, (label_of(path.parent) for path in Path().rglob("best.json")))
            unlabelled = any(
                not label_of(path) for path in (self.run / "best", self.run / ".best.surefoot.ready") if path.exists()
            )
            assert unlabelled or any(each["value"] < self.best[1]["value"] for each in labels)


def play(seeds, rounds):
    """Each round is some of the user's doings, and then a command."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), contextlib.redirect_stdout(io.StringIO()):
            scenario = Scenario(seed)
            moves = ["train", "export"]
            for _ in range(rounds):
                moves += scenario.draw.choices(["delete", "delete", "move", "edit", "edit"], k=3)
                moves += scenario.draw.choices(["train", "train", "stop", "kill", "kill", "export", "export"])
            try:
                for kind in [*moves, "train"]:
                    scenario.log.append(kind)
                    getattr(scenario, kind)()
                    scenario.check()
            except BaseException as error:
                error.add_note(f"seed {seed}: {' '.join(map(str, scenario.log))}")
                raise


def test_no_users_file_changes_and_no_result_is_lost():
    run_on_ranks(1, play, range(2), 8)


@pytest.mark.slow
def test_nor_on_more_seeds():
    run_on_ranks(1, play, range(2, 10), 10)


if __name__ == "__main__":
    play(range(int(sys.argv[1]), int(sys.argv[2]) + 1), 10)
