"""Runs that are under way rely on these orders and fingerprints. They were recorded before any plan was stored."""

import hashlib
import random
from pathlib import Path

import pytest

from tests.data.samples import loaders_of, recipe, take_steps, write_rows
from trainer.data import Encoding, Example, cache_entry, cache_parts, open_dataset, order, stored_arrays

SIZES = (3100, 1500, 7)
PINNED = {
    "shuffled": ({}, None, "caecde7feded3d23"),
    "in order, packed": ({"shuffle": False, "packing": True}, None, "3a7025a672414ad7"),
    "packed": ({"packing": True, "drop_last": True}, None, "f282ad22522a2e12"),
    "mixed": ({"packing": True}, (0.3, 0.77, 0.1), "783add9ae9986a74"),
    "mixed, in order": ({"shuffle": False}, (1, 1, 2), "9181dcb3c784aba0"),
    "split": ({"packing": True, "eval_fraction": 0.1}, (3, 1, 0.01), "5b0d461c5413face"),
    "streamed": ({"streaming": True, "packing": True, "lanes": 3, "window": 500}, None, "06e59141d84b8290"),
    "streamed, mixed": ({"streaming": True, "window": 100}, (3, 1, 1), "9c1e5989ef4a1efc"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("pinned"), random.Random(0)
    # A row gives up to two examples, so that rows and examples are numbered differently.
    rows = [[{"lengths": [draw.randint(1, 90) for _ in range(draw.randrange(3))]} for _ in range(n)] for n in SIZES]
    return [write_rows(folder / f"{number}.jsonl", each) for number, each in enumerate(rows)]


def digest_of_steps(files, data, weights, **more):
    sources = [{"path": path} | ({"weight": weights[n]} if weights else {}) for n, path in enumerate(files)]
    args = recipe(sources, 500, seed=3, **data, **more)
    encoding = Encoding(lambda row: [Example({"n": n}, n) for n in row["lengths"]], None, 128)
    dataset = open_dataset(args, args.data.train, encoding, train=True)

    def describe(sequences):
        return [[(e.origin.rpartition("/")[2], e.length, e.seed, e.place) for e in each] for each in sequences]

    seen = []
    for train in (True, False) if "eval_fraction" in data else (True,):
        loaders = loaders_of(dataset, args, 2, limit=128, prepare=describe, train=train)
        seen += [loaders[0].fingerprint, loaders[0].count_steps(2)]
        seen.append([[each.micro_batches for each in (loader.next() for loader in loaders)], take_steps(loaders, 10)])
    return hashlib.sha256(repr(seen).encode()).hexdigest()[:16]


@pytest.mark.slow
@pytest.mark.parametrize("name", PINNED)
def test_steps_and_fingerprints_never_change(files, name):
    data, weights, expected = PINNED[name]
    assert digest_of_steps(files, data, weights) == expected


@pytest.mark.parametrize("name", [name for name in PINNED if "streamed" not in name])
def test_they_are_the_same_from_a_cache_in_parts_and_a_stored_plan(files, name, monkeypatch):
    monkeypatch.setattr(stored_arrays, "STORED_ABOVE", 0)
    monkeypatch.setattr(stored_arrays, "PAGE", 1000)
    monkeypatch.setattr(order, "BLOCK", 1300)
    monkeypatch.setattr(order, "SORTED_AT_ONCE", 700)
    monkeypatch.setattr(cache_parts, "PART_BYTES", 20_000)
    monkeypatch.setattr(cache_entry, "INDEX_BLOCK", 100)
    data, weights, expected = PINNED[name]
    cache = Path(files[0]).with_name("cache")
    assert digest_of_steps(files, data, weights, cache_dir=str(cache), cache_workers=1) == expected
    assert list(cache.glob("plans/*/bounds")) and list(cache.glob("*/examples.9"))
