"""Damage to the token cache, and data files that change or move."""

import logging
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest

from tests import runs
from tests.data.samples import EOS, dataset_of, loaders_of, recipe, write_rows
from tests.ranks import run_on_ranks
from trainer.data import Encoding, Example, cache_entry, open_dataset, stored_arrays
from trainer.errors import UserError

TEXTS = [f"row {number} " * (1 + number % 3) for number in range(12)]
EXPECTED = [[*text.encode(), EOS] for text in TEXTS]


@pytest.fixture
def args(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    return recipe(path, cache_dir=str(tmp_path / "cache"), shuffle=False)


def ids_in(dataset):
    return [example["input_ids"].tolist() for example in dataset]


def flip(path, bit):
    """In place, as a disk would, so that a process that has the file open sees it."""
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, bit // 8)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)


def entry_file(args, name):
    (path,) = Path(args.data.cache_dir).glob(f"*/{name}")
    return path


@pytest.mark.parametrize("name", ["examples", "index", "summary.json"])
def test_a_flipped_bit_anywhere_is_named_and_rebuilt(args, caplog, name):
    draw = random.Random(0)
    fingerprint = dataset_of(args).fingerprint
    for _ in range(15):
        path = entry_file(args, name)
        flip(path, draw.randrange(8 * path.stat().st_size))
        caplog.clear()
        dataset = dataset_of(args)
        assert (ids_in(dataset), dataset.fingerprint) == (EXPECTED, fingerprint)
        assert [example.origin for example in dataset] == [f"{args.data.train}:{n}" for n in range(1, 13)]
        assert dataset.lengths.tolist() == list(map(len, EXPECTED))
        assert caplog.text.count(f"a.jsonl: its cache entry {path.parent} is damaged") == 1


@pytest.mark.parametrize("name", ["examples", "index"])
@pytest.mark.parametrize("kind", ["zeroed", "cut"])
def test_damage_to_an_open_entry_is_repaired_once_for_all_that_have_it_open(args, caplog, name, kind):
    one, other = dataset_of(args), dataset_of(args)
    path = entry_file(args, name)
    size = path.stat().st_size
    os.truncate(path, 0 if kind == "zeroed" else size // 2)
    if kind == "zeroed":
        os.truncate(path, size)
    assert ids_in(one) == ids_in(other) == ids_in(pickle.loads(pickle.dumps(other))) == EXPECTED
    assert caplog.text.count("is damaged") == 1
    assert [path.suffix for path in sorted(Path(args.data.cache_dir).iterdir())] == ["", ".lock"]


def test_loader_workers_repair_the_cache_on_several_cores(args, monkeypatch):
    monkeypatch.setattr(cache_entry, "CHUNK_BYTES", 200)
    args.data.num_workers = args.data.cache_workers = 2
    (loader,) = loaders_of(dataset_of(args), args, prepare=lambda sequences: ids_in(s[0] for s in sequences))
    path = entry_file(args, "examples")
    sound = path.read_bytes()
    for place in (0.5, 0.9):  # a step of each worker
        flip(path, int(8 * len(sound) * place))
    assert [ids for local_batch in loader for ids in local_batch.micro_batches] == EXPECTED
    assert path.read_bytes() == sound


def test_a_repair_never_brings_other_examples_into_the_run(args):
    dataset = dataset_of(args)
    flip(entry_file(args, "examples"), 5)
    write_rows(Path(args.data.train), [{"text": "other"}] * 12)
    with pytest.raises(UserError, match=r"a\.jsonl has changed since the run began"):
        dataset[0]

    shutil.rmtree(args.data.cache_dir)
    draw = random.Random(0)
    encoding = Encoding(lambda row: Example({"n": draw.random()}, 1), None, 8)
    dataset = open_dataset(args, args.data.train, encoding, train=True)
    flip(entry_file(args, "examples"), 5)
    with pytest.raises(UserError, match="tokenising again gave other examples"):
        dataset[0]


def resume_with_damage(home):
    """Rank 1 damages the examples between the two halves of a run."""
    home, rank = Path(home), os.environ["RANK"]
    os.dup2(os.open(home / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    common = dict(data=home / "rows.jsonl", train__max_steps=5, data__cache_dir=home / "cache", data__num_workers=1)
    unbroken = runs.train(runs.recipe(home / "unbroken", **common))
    stored_arrays.STORED_ABOVE = 0  # The other run reads its order from the cache.
    runs.train(runs.recipe(home / "run", train__stop_after_steps=2, **common))
    if rank == "1":
        (path,) = home.glob("cache/*/examples")
        for bit in range(4001, 8 * path.stat().st_size, 4001):
            flip(path, bit)
    runs.assert_identical(runs.train(runs.recipe(home / "run", **common)), unbroken)

    runs.write_rows(own := home / f"copy{rank}.jsonl", seed=int(rank))
    with pytest.raises(UserError, match="gives rank 1 other examples than rank 0"):
        runs.train(runs.recipe(home / "copies", own))


def test_two_ranks_resume_over_a_damaged_cache_to_the_same_weights_and_refuse_different_files(tmp_path):
    runs.write_rows(tmp_path / "rows.jsonl")
    run_on_ranks(2, resume_with_damage, tmp_path)
    assert (tmp_path / "stderr").read_text().count("is damaged") == 1 and list(tmp_path.glob("cache/plans/*/bounds"))


@pytest.mark.parametrize("change", ["append", "half a row", "undone"])
def test_a_file_that_changes_while_it_is_tokenised_is_not_cached(tmp_path, monkeypatch, change):
    monkeypatch.setattr(cache_entry, "CHUNK_BYTES", 1)
    path = tmp_path / "a.jsonl"
    args = recipe(write_rows(path, [{"n": 1}, {"n": 2}]), cache_dir=str(tmp_path / "cache"), cache_workers=1)
    original, changes = path.read_text(), [change]
    os.utime(path, (0, 0))

    def encode(row):
        if changes and changes.pop():
            with open(path, "a") as file:
                file.write('{"n": ' if change == "half a row" else '{"n": 3}\n')
        if row["n"] == 3 and change == "undone":
            path.write_text(original)
        return Example({"n": row["n"]}, 1)

    def numbers():
        return [example["n"] for example in open_dataset(args, str(path), Encoding(encode, None, 8), train=True)]

    with pytest.raises(UserError, match=r"a\.jsonl has changed while it was being tokenised"):
        numbers()
    path.write_text(original)
    assert numbers() == [1, 2]


def test_the_same_content_under_any_path_is_tokenised_once_and_named_as_it_is_now(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "surefoot")
    (tmp_path / "data/inner").mkdir(parents=True)
    write_rows(tmp_path / "data/a.jsonl", [{"prompt": "x", "completion": "y"}, {"other": 1}])
    write_rows(tmp_path / "a.jsonl", [{"text": "not this one"}])
    (tmp_path / "link").symlink_to("data")
    (tmp_path / "deep").symlink_to("data/inner")
    shutil.copy("data/a.jsonl", "copy.json")
    for name in ("data/a.jsonl", "./data/a.jsonl", "link/a.jsonl", "deep/../a.jsonl", "copy.json"):
        (example,) = dataset_of(recipe(name, skip_bad_rows=True, cache_dir="cache"))
        assert (example["input_ids"].tolist(), example.origin) == ([120, 121, EOS], f"{name}:1")
        assert f"The first is {name}:2: " in caplog.text
    assert caplog.text.count("Tokenising") == 1
    assert len(dataset_of(recipe({"path": "copy.json", "format": "text"}, cache_dir="cache"))[0]["input_ids"]) > 40


def test_examples_made_from_a_files_name_are_not_shared_with_its_copy(tmp_path):
    encoding = Encoding(lambda row: Example({"label": Path(row.origin).stem}, 1), None, 8)
    for name in ("cats", "dogs", "cats"):
        path = write_rows(tmp_path / f"{name}.jsonl", [{"text": "x"}])
        assert open_dataset(recipe(path), path, encoding, train=True)[0]["label"] == name
