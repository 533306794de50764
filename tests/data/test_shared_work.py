"""What many ranks need is done once: hashing, tokenising and planning. And lanes that read only their own files."""

import gzip
import json
import multiprocessing
import os
import random
import signal
import socket
import time
import tracemalloc
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from tests.data.samples import dataset_of, loaders_of, move, recipe, take_steps, write_rows
from tests.data.test_cache_damage import flip
from trainer import progress
from trainer.build_options import BuildOptions, Stage
from trainer.cli import prepare
from trainer.config import load_config
from trainer.data import (
    Encoding,
    Example,
    cache_entry,
    cache_parts,
    file_hashes,
    open_dataset,
    order,
    shared_work,
    steps,
    store,
    stored_arrays,
    streaming,
)
from trainer.data.row import RowError
from trainer.errors import UserError
from trainer.tasks import build_partly

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr(shared_work, "TICK", 0.02)
    monkeypatch.setattr(cache_parts, "PART_BYTES", 300)
    monkeypatch.setattr(cache_entry, "CHUNK_BYTES", 150)
    monkeypatch.setattr(stored_arrays, "STORED_ABOVE", 0)
    monkeypatch.setattr(stored_arrays, "PAGE", 100)
    monkeypatch.setattr(store, "CHECKED_AT_ONCE", 0)


def at_once(count, work):
    """The exit codes of `work(number)` in processes, each on a node of its own."""

    def enter(number):
        socket.gethostname = lambda: f"node{number}"
        work(number)

    processes = [FORK.Process(target=enter, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    return [process.exitcode for process in processes]


def note(log, *words):
    with open(log, "a") as stream:
        print(*words, file=stream)


def noted(log):
    return [line.split() for line in log.read_text().splitlines()]


def numbered(args, seen=lambda number: None):
    def encode(row):
        seen(number := int(row["n"]))
        return Example({"n": number}, 1 + number % 7)

    return open_dataset(args, args.data.train, Encoding(encode, None, 16), train=True)


def numbered_rows(numbers):
    return [{"n": number, "padding": random.Random(number).randbytes(20).hex()} for number in numbers]


@pytest.fixture
def args(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", numbered_rows(range(40)))
    return recipe(path, cache_dir=str(tmp_path / "cache"), cache_workers=1, packing=True)


@pytest.mark.parametrize("streamed", [False, True])
def test_ranks_hash_each_file_once_and_a_nodes_own_copy_is_hashed_too(tmp_path, monkeypatch, streamed):
    for name, value in (("REMEMBER_ABOVE", 0), ("BATCH_BYTES", 100), ("SETTLED_SECONDS", 0.05)):
        monkeypatch.setattr(file_hashes, name, value)
    name, log = "_hash_ends" if streamed else "_hash_file", tmp_path / "log"
    digest = getattr(file_hashes, name)
    monkeypatch.setattr(file_hashes, name, lambda path: note(log, path.name) or digest(path))
    (tmp_path / "data").mkdir()
    paths = [write_rows(tmp_path / f"data/{n}.jsonl", numbered_rows([n, 9])) for n in range(6)]
    args = recipe(tmp_path / "data", cache_dir=str(tmp_path / "cache"), streaming=streamed, cache_workers=1)
    assert at_once(3, lambda _: numbered(args)) == [0] * 3
    fingerprint = numbered(args).fingerprint
    assert sorted(noted(log)) == [[f"{n}.jsonl"] for n in range(6)]

    status = os.stat(paths[5])
    os.replace(write_rows(tmp_path / "copy", numbered_rows([5, 8])), paths[5])
    os.utime(paths[5], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert numbered(args).fingerprint != fingerprint and noted(log)[6:] == [["5.jsonl"]]


def test_where_no_hash_can_be_stored_a_file_is_not_hashed_again_for_each_part(args, monkeypatch):
    for name, value in (("BATCH_BYTES", 100), ("REMEMBER_ABOVE", 0), ("SETTLED_SECONDS", 0.05)):
        monkeypatch.setattr(file_hashes, name, value)
    hashed, digest = [], file_hashes._hash_file
    monkeypatch.setattr(file_hashes, "_hash_file", lambda path: hashed.append(path) or digest(path))
    os.mkdir(args.data.cache_dir)
    Path(args.data.cache_dir, "hashes").touch()
    assert len(numbered(args)) == 40 and len(hashed) == 1


def test_nodes_share_the_tokenising_of_one_file(args, tmp_path):
    log, all_have_begun = tmp_path / "log", FORK.Barrier(3)

    def build(node):
        waits = [all_have_begun]

        def seen(number):
            note(log, number, node)
            if waits:
                waits.pop().wait(30)

        assert [example["n"] for example in numbered(args, seen)] == list(range(40))

    assert at_once(3, build) == [0] * 3
    assert sorted(int(number) for number, _ in noted(log)) == list(range(40))
    assert {node for _, node in noted(log)} == {"0", "1", "2"}
    assert not list(Path(args.data.cache_dir).glob("*.partial"))


@pytest.mark.parametrize(
    "damaged, redone",
    [
        (None, []),
        ("cuts-0", []),
        *((name, [3, 4, 5]) for name in ("index-1", "part-1", "entry/examples.1")),
        ("index-[123]", range(3, 12)),
    ],
)
def test_a_killed_build_goes_on_with_the_part_that_it_had_reached(args, damaged, redone):
    def die_at_31(number):
        if number == 31:
            os.kill(os.getpid(), signal.SIGKILL)

    assert at_once(1, lambda _: numbered(args, die_at_31)) == [-signal.SIGKILL]
    for path in Path(args.data.cache_dir).glob(f"*.partial/{damaged}"):
        os.truncate(path, 10)
    again = []
    assert [example["n"] for example in numbered(args, again.append)] == list(range(40))
    # Three rows of 64 bytes fill a part.
    assert sorted(again) == [*redone, *range(30, 40)]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("error, skip, known", [(KeyError, False, 31), (RowError, False, 31), (RowError, True, 0)])
def test_no_part_outlives_an_error_in_a_row_whose_cause_may_be_mended_elsewhere(args, workers, error, skip, known):
    args.data.cache_workers, args.data.skip_bad_rows = workers, skip

    def labelled(labels):
        def encode(row):
            if row["n"] >= len(labels):
                raise error("its label is not known.")
            return Example({"label": labels[row["n"]]}, 1)

        return [each["label"] for each in open_dataset(args, args.data.train, Encoding(encode, None, 16), train=True)]

    with pytest.raises((KeyError, UserError), match="its label is not known"):
        labelled(range(known))
    assert labelled(range(1, 41)) == list(range(1, 41))


def test_a_part_of_a_file_that_changed_meanwhile_is_not_kept(args):
    path = Path(args.data.train)
    original = path.read_bytes()
    os.utime(path, (0, 0))
    changes = [lambda: write_rows(path, numbered_rows(range(1, 41)))]
    with pytest.raises(UserError, match="has changed while it was being tokenised"):
        numbered(args, lambda number: number == 7 and changes and changes.pop()())
    path.write_bytes(original)
    again = []
    assert [example["n"] for example in numbered(args, again.append)] == list(range(40))
    assert again == list(range(6, 40))


def write_formats(folder):
    rows = numbered_rows(range(60))
    lines = "".join(json.dumps(row) + "\n" * (1 + row["n"] % 3) for row in rows)
    (folder / "blank_lines.jsonl").write_text(lines, "utf-8-sig")
    (folder / "wide.jsonl").write_text(lines, "utf-16")
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder / "array.json").write_text(json.dumps(rows, indent=1))
    (folder / "table.csv").write_text("n,padding\n" + "".join(f'{row["n"]},"{row["padding"]}\n"\n' for row in rows))
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "groups.parquet", row_group_size=7)
    np.save(folder / "ids.npy", np.arange(300))
    for number in range(8):
        write_rows(folder / f"small{number}.jsonl", rows[: number % 3])


@pytest.mark.slow
def test_parts_taken_out_of_turn_give_the_entry_that_one_part_gives_in_every_format(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    write_formats(tmp_path / "data")

    def encode(row):
        return Example({"n": int(row["n"] if "n" in row else row["input_ids"][0])}, 1)

    def build(cache):
        args = recipe(tmp_path / "data", cache_dir=str(tmp_path / cache), cache_workers=1)
        dataset = open_dataset(args, args.data.train, Encoding(encode, None, 16), train=True)
        rows = np.concatenate([*dataset.stores[0].column("row")]).tolist()
        return [(example["n"], example.origin) for example in dataset], rows, dataset.fingerprint, dataset.tally

    # As if other nodes held most of the locks, and died.
    draw, try_lock = random.Random(0), shared_work.SharedWork._try_lock
    monkeypatch.setattr(shared_work.SharedWork, "_try_lock", lambda *a: try_lock(*a) if draw.random() < 0.6 else None)
    in_parts = build("parts")
    assert len(list(tmp_path.glob("parts/*/examples.*"))) > 100
    monkeypatch.setattr(cache_parts, "PART_BYTES", 1 << 30)
    assert in_parts == build("whole")


@pytest.mark.slow
def test_progress_of_a_builder_counts_for_another_run_that_waits_but_a_hang_does_not(tmp_path):
    has_begun, goes_on = FORK.Event(), FORK.Event()

    def act(number):
        progress.separate_from_parent()
        work = shared_work.SharedWork(tmp_path, "working")
        if number == 0:
            with work.turn("task"), work.working():
                has_begun.set()
                while not goes_on.wait(0.005):
                    progress.note_progress()
                time.sleep(0.6)
        else:
            has_begun.wait()
            while progress.read_progress() < 3:
                work._wait()
            goes_on.set()
            with work.turn("task"):
                assert progress.read_progress() < 10

    assert at_once(2, act) == [0, 0]


def test_ranks_plan_an_epoch_once_and_a_later_start_reads_no_lengths(args, tmp_path, monkeypatch):
    log, epoch_order = tmp_path / "log", steps.epoch_order
    monkeypatch.setattr(steps, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(steps, "epoch_order", lambda *given: note(log, given[-1]) or epoch_order(*given))
    args.data.eval_fraction, dataset = 0.1, numbered(args)
    assert at_once(3, lambda rank: loaders_of(dataset, args, 3, limit=16)[rank].count_steps(3)) == [0] * 3
    assert sorted(noted(log)) == [["0"], ["1"], ["2"]]
    with monkeypatch.context() as patched:
        patched.setattr(store.Store, "read_index", None)
        found = take_steps(loaders_of(numbered(args), args, 2, limit=16), 6)
    assert len(noted(log)) == 3
    monkeypatch.setattr(stored_arrays, "STORED_ABOVE", 100)
    assert found == take_steps(loaders_of(dataset, args, limit=16), 6)


@pytest.mark.slow
def test_a_stored_plan_follows_every_setting_that_shapes_the_order(tmp_path, monkeypatch):
    paths = [write_rows(tmp_path / f"{n}.jsonl", numbered_rows(range(n, 9))) for n in range(2)]
    mixed = [[{"path": paths[0], "weight": weight}, paths[1]] for weight in (2, 3)]
    changes = [{"seed": 1}, {"shuffle": False}, {"packing": True}, {"packing": True, "limit": 9}]
    changes += [{"eval_fraction": 0.2}, {"eval_fraction": 0.2, "seed": 1}, {"eval_fraction": 0.4}]
    changes += [{"train": paths[::-1]}, *({"train": each} for each in mixed)]

    def steps_with(train=paths, limit=16, **data):
        args = recipe(train, cache_dir=str(tmp_path / "cache"), cache_workers=1, **data)
        return take_steps(loaders_of(numbered(args), args, limit=limit), 7)

    stored = [steps_with(**change) for change in [{}, *changes]]
    monkeypatch.setattr(stored_arrays, "STORED_ABOVE", 100)
    assert stored == [steps_with(**change) for change in [{}, *changes]]


@pytest.mark.parametrize("name", ["numbers", "lengths", "bounds", "digest", "shapes.json", "index", "examples.5"])
@pytest.mark.parametrize("kind", ["flipped", "cut"])
def test_damage_to_a_plan_or_to_what_it_is_made_from_changes_no_step(args, caplog, name, kind):
    def start():
        (loader,) = loaders_of(numbered(args), args, limit=16)
        return loader.fingerprint, take_steps([loader], 5)

    expected = start()
    for path in Path(args.data.cache_dir).rglob(name):
        if kind == "cut":
            os.truncate(path, path.stat().st_size // 2)
        else:
            flip(path, 8 * 20)  # In the index, that is a length.
    if name == "index":
        for path in Path(args.data.cache_dir).rglob("shapes.json"):
            path.unlink()
    assert start() == expected and "It is being rebuilt" in caplog.text
    caplog.clear()
    assert start() == expected and "rebuilt" not in caplog.text


def test_where_no_plan_can_be_stored_it_is_held_in_memory(args, caplog):
    dataset, plans = numbered(args), Path(args.data.cache_dir, "plans")
    plans.touch()
    found = take_steps(loaders_of(dataset, args, limit=16), 5)
    assert f"{plans} cannot be written" in caplog.text
    plans.unlink()
    assert found == take_steps(loaders_of(dataset, args, limit=16), 5)


def test_a_damaged_plan_that_cannot_be_written_again_is_named(args):
    dataset = numbered(args)
    take_steps(loaders_of(dataset, args, limit=16), 1)
    (numbers,) = Path(args.data.cache_dir).rglob("numbers")
    flip(numbers, 0)
    numbers.parent.with_suffix(".partial").touch()
    with pytest.raises(UserError, match=f"{numbers.parent.name} is damaged, and cannot be written again"):
        take_steps(loaders_of(dataset, args, limit=16), 1)


def test_planning_takes_a_few_bytes_an_example(args, monkeypatch):
    class Many:
        fingerprint, lengths = "many", np.ones(400_000, np.uint8)

        def __len__(self):
            return len(self.lengths)

    monkeypatch.setattr(stored_arrays, "PAGE", 4096)
    monkeypatch.setattr(order, "BLOCK", 4096)
    monkeypatch.setattr(order, "SORTED_AT_ONCE", 4096)
    args.data.packing = False
    (loader,) = loaders_of(Many(), args)
    tracemalloc.start()
    plan = loader.steps.plan(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 400_000
    assert (plan.numbers[:] == order.permutation(400_000, 0, "epoch", 0)).all()


def sharded(tmp_path, counts, lanes, batch=None, window=1_000, **data):
    (tmp_path / "data").mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        write_rows(tmp_path / f"data/{number}.jsonl", [{"text": f"{row:04}"} for row in range(count)])
    data |= dict(streaming=True, shard_files=True, lanes=lanes, window=window)
    args = recipe(tmp_path / "data", batch or lanes, **data)
    return dataset_of(args), args


@pytest.mark.parametrize("counts, lanes", [([9, 30, 0, 14, 22, 5, 40, 3] * 2, 4), ([70, 30], 7), ([90], 3)])
def test_sharded_lanes_take_each_row_once_a_lap_evenly_and_open_few_files(tmp_path, monkeypatch, counts, lanes):
    stream, _ = sharded(tmp_path, counts, lanes)
    opened, read_records = [], streaming.read_records
    monkeypatch.setattr(streaming, "read_records", lambda *given: opened.append(1) or read_records(*given))
    every_row = [f"{tmp_path}/data/{n}.jsonl:{line + 1}" for n, count in enumerate(counts) for line in range(count)]
    all_lanes = [streaming._Lane(stream, lane, None) for lane in range(lanes)]
    for _ in range(2):  # A window is a lap here.
        opened.clear()
        by_lane = [[lane.take()[0].origin] for lane in all_lanes]
        for lane, origins in zip(all_lanes, by_lane, strict=True):
            origins += [lane.take()[0].origin for _ in range(len(lane.window()) - 1)]
        assert Counter(origin for origins in by_lane for origin in origins) == Counter(every_row)
        assert all(abs(len(origins) - sum(counts) / lanes) <= 3 for origins in by_lane)
        assert len(opened) < len(counts) + lanes


@pytest.mark.parametrize("counts", [[9, 30, 0, 14, 22], [1], [0, 2]])
def test_sharded_lanes_keep_their_steps_through_stops_and_resizes(tmp_path, counts):
    stream, args = sharded(tmp_path, counts, 4, batch=6, window=5)
    seen, loaders = [], loaders_of(stream, args)
    for ranks in (2, 9, 3, 4):
        loaders = move(loaders, loaders_of(stream, args, ranks))
        seen += take_steps(loaders, 4)
    assert seen == take_steps(loaders_of(stream, args), 16)


def test_lanes_do_not_shard_what_has_no_size(tmp_path):
    for name in ("cat/1.png", "dog/1.png", "dog/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    args = recipe({"path": str(tmp_path), "format": "images"}, streaming=True, shard_files=True)
    with pytest.raises(UserError, match=r"data\.shard_files.*cat has none"):
        open_dataset(args, args.data.train, Encoding(lambda row: Example({}, 1), None, 16), train=True)


def test_the_order_of_sharded_lanes_never_changes(tmp_path):
    found = take_steps(loaders_of(*sharded(tmp_path, [9, 30, 14, 22], 3, window=4)), 30)
    names = [" ".join(Path(origin).name.replace(".jsonl", "") for (origin,) in found[at]) for at in (0, 13, 29)]
    assert names == ["1:1 1:2 2:2", "1:18 2:13 3:17", "1:8 2:7 3:7"]


def test_a_run_whose_ranks_repeat_much_reading_is_told_how_to_avoid_it(tmp_path, caplog):
    stream, args = sharded(tmp_path, [1] * 32, 32)
    streaming.StreamedSteps(stream, 32, 0, 32)
    args.data.shard_files, args.data.lanes = False, 8
    streaming.StreamedSteps(stream, 32, 0, 16)
    assert "read each row" not in caplog.text
    streaming.StreamedSteps(stream, 32, 0, 32)
    assert "About 32 ranks read each row" in caplog.text and "data.lanes=32 and data.shard_files=true" in caplog.text


def test_prepare_leaves_a_run_nothing_to_plan(tmp_path, monkeypatch):
    rows = write_rows(tmp_path / "a.jsonl", [{"text": "x" * number} for number in range(1, 20)])
    data = {"train": rows, "cache_dir": str(tmp_path / "cache"), "packing": True, "max_seq_len": 32, "cache_workers": 1}
    model = {"tokenizer": "bytes", "config": {"model_type": "llama"}}
    args = load_config({"model": model, "data": data, "train": {"num_epochs": 2, "global_batch_size": 2}}, [])
    assert prepare.run(Namespace(recipe=args)) == 0
    monkeypatch.setattr(steps, "epoch_order", None)
    loader = build_partly(args, BuildOptions(Stage.TOKENIZER)).build_dataloader(rows, train=True)
    epochs = [list(loader.steps.local_sequences({"epoch": epoch, "position": 0}, 0, 1)) for epoch in range(2)]
    assert loader.count_steps(2) == len(epochs[0]) + len(epochs[1])
