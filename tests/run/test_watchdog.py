"""What the watchdog takes for progress, and where it watches."""

import gzip
import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from callbacks import Callback
from tests.ranks import start_ranks, wait_for_ranks
from tests.run.test_stopping import command, on_ranks, run_command
from tests.runs import events
from trainer import BaseTrainer
from trainer.data.readers import read_records
from trainer.data.record import Mark
from trainer.data.sources import File
from trainer.progress import note_progress, read_progress
from trainer.run.activity import Activity
from trainer.run.failure import RunEnded
from trainer.run.watchdog import TICK, watched

LIMIT = 1.5


def repeat(work, pause=0.05, seconds=2 * LIMIT):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        work()
        time.sleep(pause)


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()


def compute():
    """In many places, as real code does."""
    exec("\n".join(["sum(range(20_000))"] * 50))


@pytest.mark.parametrize(
    "work",
    [
        lambda: repeat(lambda: Path(os.devnull).write_bytes(bytes(50_000))),
        lambda: in_a_child(lambda: repeat(note_progress)),
        lambda: repeat(compute, pause=0),
        lambda: in_a_child(lambda: repeat(compute, pause=0)),
    ],
    ids=["a download", "a loader worker", "the user's code", "the user's processes"],
)
def test_long_work_at_start_up_is_no_hang(work, capsys):
    with watched(LIMIT):
        work()
    assert capsys.readouterr().err == ""


def test_a_wait_that_only_writes_a_log_is_a_hang(tmp_path, capsys):
    with pytest.raises(RunEnded, match=r"no progress for 1\.5 seconds"), watched(LIMIT):
        repeat(lambda: (tmp_path / "log").write_text("still waiting"), seconds=20)
    assert "in repeat" in capsys.readouterr().err


def test_the_store_traffic_of_many_ranks_is_not_taken_for_progress():
    store = dist.PrefixStore(f"{'0' * 32}/default_pg/watch1", dist.TCPStore("127.0.0.1", 0, is_master=True))
    activity = Activity(threading.get_ident(), hang_seconds=4, count_computing=False, ranks_served=64)
    for _ in range(64 * round(4 / TICK)):
        store.add("progress", 0), store.check(["hung"]), store.check(["failed"])
    assert not activity.has_progressed()


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl.gz"])
def test_the_rows_that_a_streams_resume_passes_over_are_progress(tmp_path, name):
    line = ("x" * 1000 if name == "rows.csv" else json.dumps({"text": "x" * 1000})) + "\n"
    data = (("text\n" if name == "rows.csv" else "") + line * 1000).encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    file, notes = File(str(tmp_path / name)), []
    last = next(itertools.islice(read_records(file, 8), 998, None))
    for mark in (Mark(), Mark(999, last.line, last.end)):
        before = read_progress()
        next(read_records(file, 8, mark))
        notes.append(read_progress() - before)
    assert notes[1] > notes[0] + 10


class SlowWriter(Callback):
    """Rank 0 writes for twice the limit, as in an export, while the other rank waits for it."""

    def on_save(self, state, **kwargs):
        self.trainer.world.run_on_rank0(lambda: repeat(lambda: Path(os.devnull).write_bytes(bytes(50_000)), seconds=8))


def test_one_ranks_slow_writing_is_progress_for_all(tmp_path):
    callbacks = {"slow": {"_target_": f"{__name__}:SlowWriter"}}
    codes, errors = on_ranks(2, command(tmp_path, "run", callbacks=callbacks, debug__hang_seconds=4), tmp_path)
    assert codes == [0, 0], errors
    assert len(events(tmp_path / "run", "finish")) == 1


class Stuck(BaseTrainer):
    def build_model(self):
        if self.rank == self.world_size - 1 and os.environ.get("STUCK"):
            time.sleep(600)
        return super().build_model()


def test_start_up_eval_and_export_are_watched(tmp_path, monkeypatch):
    target = f"{__name__}:Stuck"
    train = command(tmp_path, "run", trainer=target, data__eval=tmp_path / "rows.jsonl", debug__hang_seconds=3)
    assert on_ranks(1, train, tmp_path)[0] == [0]
    monkeypatch.setenv("STUCK", "1")
    stored = [str(tmp_path / "run/checkpoints/step_6"), "--trainer", target]
    for ranks, arguments in ((2, train), (1, ["eval", *stored]), (1, ["export", *stored, str(tmp_path / "out")])):
        codes, errors = on_ranks(ranks, arguments, tmp_path)
        assert codes == [1] * ranks and errors.count("The run hangs") == 1 and "time.sleep(600)" in errors


class Interrupted(BaseTrainer):
    def encode(self, row):
        if row["n"] == 3:
            for group in Path(self.args.data.train).parent.glob("*.group"):
                os.killpg(int(group.stem), signal.SIGINT)  # as a terminal does: to the tokenising workers too
        time.sleep(0.1)
        return super().encode(row)


def run_in_own_group(arguments, log):
    os.setpgid(0, 0)
    log.with_name(f"{os.getpid()}.group").touch()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    run_command(arguments, log)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_while_tokenising_is_one_line_and_leaves_no_entry(tmp_path, ranks):
    rows = (json.dumps({"n": n, "text": "x", "ballast": "y" * 100_000}) + "\n" for n in range(20))
    (tmp_path / "rows.jsonl").write_text("".join(rows))
    settings = dict(trainer=f"{__name__}:Interrupted", data__cache_dir=tmp_path / "cache", data__cache_workers=2)
    arguments = command(tmp_path, "run", **settings)
    codes = wait_for_ranks(start_ranks(ranks, run_in_own_group, arguments, tmp_path / "stderr"), 180)
    assert codes == [130] * ranks
    assert (tmp_path / "stderr").read_text() == "Interrupted.\n"
    assert [path.suffix for path in (tmp_path / "cache").iterdir() if path.is_dir()] == [".partial"]  # to go on from
