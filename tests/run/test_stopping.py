"""Signals, failures and hangs, on real processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from callbacks import Callback
from tests.ranks import start_ranks, wait_for_ranks
from tests.runs import assert_identical, events, exported, lines, recipe, records, write_rows
from trainer.cli.main import main
from trainer.config import to_yaml

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


class Trouble(Callback):
    """Makes trouble once, on the last rank, at the start of step 3. Notes each rank's `on_exception`."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def on_step_begin(self, state, **kwargs):
        trainer = self.trainer
        marker = Path(trainer.args.output_dir, "troubled")
        if state.global_step != 2 or trainer.rank != trainer.world_size - 1 or marker.exists():
            return
        marker.touch()
        if self.kind == "raise":
            raise ValueError("the first error")
        if self.kind == "sleep":
            time.sleep(600)
        elif self.kind == "launcher":
            os.kill(os.getppid(), signal.SIGTERM)
            while "terminate" not in trainer.requests.asked:
                time.sleep(0.01)
        else:
            for process in (psutil.Process(), *psutil.Process().children()):  # as a scheduler does: workers too
                process.send_signal(getattr(signal, self.kind))

    def on_exception(self, state, *, exception, **kwargs):
        Path(self.trainer.args.output_dir, f"exception{self.trainer.rank}").write_text(repr(exception))


def command(home, name, kind=None, **changes):
    if not (home / "rows.jsonl").exists():
        write_rows(home / "rows.jsonl")
    if kind:
        changes["callbacks"] = {"trouble": {"_target_": f"{__name__}:Trouble", "kind": kind}}
    (home / f"{name}.yaml").write_text(to_yaml(recipe(home / name, home / "rows.jsonl", train__max_steps=6, **changes)))
    return ["train", "--config", str(home / f"{name}.yaml")]


def run_command(arguments, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.exit(main(arguments))


def on_ranks(count, arguments, home):
    """Exit codes, and what all ranks wrote to stderr."""
    (home / "stderr").unlink(missing_ok=True)
    return wait_for_ranks(start_ranks(count, run_command, arguments, home / "stderr"), 180), (
        home / "stderr"
    ).read_text()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    home = tmp_path_factory.mktemp("stopping")
    assert on_ranks(2, command(home, "run"), home)[0] == [0, 0]
    return home / "run"


def assert_same_run(run, unbroken):
    assert_identical(exported(run), exported(unbroken))
    assert records(run) == records(unbroken)


@pytest.mark.parametrize("kind, code", [("SIGTERM", 143), ("SIGINT", 0)])
def test_a_signal_to_one_rank_saves_on_all_at_the_end_of_the_step(tmp_path, unbroken, kind, code):
    arguments = command(tmp_path, "run", kind, data__num_workers=1)
    codes, errors = on_ranks(2, arguments, tmp_path)
    assert codes == [code, code] and "Traceback" not in errors
    assert [event["step"] for event in events(tmp_path / "run", "save")] == [3]
    assert on_ranks(2, arguments, tmp_path)[0] == [0, 0]
    assert_same_run(tmp_path / "run", unbroken)


def test_an_error_on_one_rank_is_shown_alone_and_ends_all(tmp_path):
    codes, errors = on_ranks(3, command(tmp_path, "run", "raise"), tmp_path)
    assert codes == [1, 1, 1] and errors.count("Traceback") == 1
    assert "Rank 2 failed" in errors and "ValueError: the first error" in errors
    assert "the first error" in (tmp_path / "run" / "exception2").read_text()
    assert all((tmp_path / "run" / f"exception{rank}").exists() for rank in (0, 1))
    assert "rank 2 failed with ValueError" in events(tmp_path / "run", "error")[0]["reason"]


def test_a_rank_that_sleeps_is_reported_with_every_ranks_step_phase_and_stack(tmp_path):
    codes, errors = on_ranks(2, command(tmp_path, "run", "sleep", debug__hang_seconds=6), tmp_path)
    report = (tmp_path / "run" / "hang_report.txt").read_text()
    assert codes == [1, 1] and errors.count(report) == 1
    first, second = report.split("Rank ")[1:]
    assert first.startswith("0: 2 steps done, phase: forward") and "compute_loss" in first
    assert second.startswith("1: 2 steps done, phase: trouble.on_step_begin") and "time.sleep(600)" in second
    assert len(events(tmp_path / "run", "hang")) == 1 and (tmp_path / "run" / "exception1").exists()


def test_a_mistake_in_the_data_is_told_once_without_a_traceback(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [3, 4]}\n{"input_ids": [3, 9999]}\n')
    codes, errors = on_ranks(2, command(tmp_path, "run"), tmp_path)
    assert codes == [2, 2] and errors.count("rows.jsonl:2") == 1 and "Traceback" not in errors


def torchrun(*arguments):
    return subprocess.run([*TORCHRUN, "--nproc-per-node", "2", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_sigterm_to_torchrun_saves(tmp_path):
    torchrun("train.py", *command(tmp_path, "run", "launcher")[1:])
    last = lines(tmp_path / "run" / "events.jsonl")[-2:]
    assert [(event["event"], event["step"]) for event in last] == [("save", 3), ("stop", 3)]


@pytest.mark.slow
def test_torchrun_restarts_a_run_whose_rank_was_killed(tmp_path, unbroken):
    arguments = command(tmp_path, "run", "SIGKILL", checkpoint__save_steps=1)
    result = torchrun("--max-restarts", "1", "train.py", *arguments[1:])
    assert result.returncode == 0, result.stderr
    assert "checkpoints/step_2 at step 2" in result.stdout
    assert_same_run(tmp_path / "run", unbroken)


def chaos(folder, *options):
    script = [sys.executable, ROOT / "scripts" / "chaos.py", *options, "--folder", folder]
    result = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("identical") == 4, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_a_short_exact_chaos_run_on_one_to_four_ranks_ends_as_one_process_does(tmp_path):
    report = chaos(tmp_path / "chaos", "--exact", "--kills", "8")
    kept = re.findall(r"^[1-9]\d* of the 80 steps were taken on replicate (\d), shard (\d)", report, re.MULTILINE)
    assert len({int(replicate) * int(shard) for replicate, shard in kept}) >= 3, report
    assert "steps.jsonl, 80 items: identical" in report


@pytest.mark.slow
def test_a_short_chaos_run_ends_as_an_unbroken_one(tmp_path):
    assert "3 kills, with cold starts" in chaos(tmp_path / "chaos", "--kills", "3")
    assert json.loads((tmp_path / "chaos" / "broken" / "hf" / "latest" / "surefoot.json").read_text())["step"] == 55
