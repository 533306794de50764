import json
import logging
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import runs
from tests.data.samples import dataset_of, loaders_of, recipe, take_steps, write_rows
from trainer import BaseTrainer
from trainer.cli.main import main
from trainer.data.held_out import choose_held_out
from trainer.errors import UserError

PINNED = [0, 8, 18, 19]
"""The fifth of 20 rows that seed 0 holds out: the four least by SplitMix64."""


def side(args, train, dataset=None, ranks=1, limit=16):
    """The origins of one epoch's examples."""
    loaders = loaders_of(dataset or dataset_of(args, limit, train), args, ranks, limit, train=train)
    steps = take_steps(loaders, len(loaders[0]))
    return [origin for step in steps for sequence in step for origin in sequence]


def lines_of(origins):
    return {int(origin.rpartition(":")[2]) for origin in origins}


def test_the_split_never_changes():
    assert np.flatnonzero(choose_held_out(np.arange(20), 0.2, 0)).tolist() == PINNED


@pytest.mark.parametrize(("rows", "fraction", "count"), [(100, 0.07, 7), (10, 0.001, 1), (10, 0.999, 9), (2, 0.5, 1)])
def test_the_share_is_rounded_up_and_no_side_is_empty(rows, fraction, count):
    assert choose_held_out(np.arange(rows), fraction, 3).sum() == count


def test_whole_rows_are_held_out_whatever_the_path_the_ranks_and_the_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.data.cache_entry.CHUNK_BYTES", 500)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "word\n" * (1 + n % 9)} for n in range(40)])
    args = recipe(path, eval_fraction=0.25, cache_workers=1)
    whole = dataset_of(args, 16)
    trained, held_out = side(args, True), side(args, False)
    assert Counter(trained) + Counter(held_out) == Counter(example.origin for example in whole)
    assert len(lines_of(held_out)) == 10 < len(held_out)
    assert not lines_of(trained) & lines_of(held_out)

    moved = recipe(shutil.copy(path, tmp_path / "b.jsonl"), 3, eval_fraction=0.25, packing=True, cache_workers=1)
    assert lines_of(side(moved, False, ranks=3, limit=64)) == lines_of(held_out)
    assert lines_of(side(moved, True, ranks=2, limit=64)) == lines_of(trained)
    assert lines_of(side(recipe(path, seed=1, eval_fraction=0.25), False)) != lines_of(held_out)

    for train in (True, False):
        examples = loaders_of(whole, args, train=train)[0].examples
        assert examples.tally.targets == sum(each.length - 1 for each in examples)


def test_each_source_of_a_mixture_gives_its_share_and_keeps_its_weight(tmp_path, caplog):
    sizes = {"a": 40, "b": 10, "c": 1}
    paths = [write_rows(tmp_path / f"{name}.jsonl", [{"text": name * 3}] * size) for name, size in sizes.items()]
    args = recipe([{"path": path, "weight": w} for path, w in zip(paths, (10, 30, 1), strict=True)], eval_fraction=0.2)
    trained, held_out = side(args, True), side(args, False)
    assert Counter(origin.rpartition("/")[2][0] for origin in held_out) == {"a": 8, "b": 2}
    assert Counter(origin.rpartition("/")[2][0] for origin in trained) == {"a": 10, "b": 30, "c": 1}
    assert not set(trained) & set(held_out)
    assert "c.jsonl has only one row" in caplog.text


def test_items_of_a_users_data_set_keep_their_numbers_and_their_groups():
    class Episodes(list):
        split_groups = tuple(f"episode {n // 5}" for n in range(30))

    args, dataset = recipe("unused", eval_fraction=0.3), Episodes({"x": n} for n in range(30))
    trained, held_out = ({int(each[8:-1]) for each in side(args, train, dataset)} for train in (True, False))
    assert trained | held_out == set(range(30))
    assert (len(held_out), len({n // 5 for n in held_out})) == (10, 2)


def test_what_cannot_be_split_is_refused(tmp_path):
    (tmp_path / "book.txt").write_text("line\n" * 99)
    with pytest.raises(UserError, match=r"data\.eval_fraction holds out whole rows"):
        side(recipe(tmp_path / "book.txt", eval_fraction=0.1), True)
    for changes, cause in (({"eval": "b.jsonl"}, "both give"), ({"streaming": True}, "data.streaming")):
        with pytest.raises(UserError, match=cause):
            recipe("a.jsonl", eval_fraction=0.1, **changes)
    with pytest.raises(UserError, match="nothing to train on"):
        recipe("a.jsonl", eval_fraction=1)

    class OwnTestSet(BaseTrainer):
        def build_dataset(self, source, train):
            return [{"input_ids": [3, 4]}] * (9 if train else 4)

    with pytest.raises(UserError, match="9 items with train=True and 4 with"):
        OwnTestSet(runs.recipe(tmp_path / "run", "unused", data__eval_fraction=0.5))


def test_a_held_out_view_in_another_order_is_told(tmp_path, caplog):
    class Views(BaseTrainer):
        def build_dataset(self, source, train):
            items = [{"input_ids": [3, 4 + train], "id": n} for n in range(9)]
            return items if train or source == "same" else items[::-1]

    for source in ("same", "reversed"):
        Views(runs.recipe(tmp_path / source, source, data__eval_fraction=0.5))
        assert ("has another 'id' with train=False" in caplog.text) == (source == "reversed")


def test_a_data_set_that_shuffles_with_the_global_generator_keeps_its_sides_apart(tmp_path):
    class Shuffles(BaseTrainer):
        def build_dataset(self, source, train):
            return [{"input_ids": [3, n]} for n in torch.randperm(40).tolist()]

    trainer = Shuffles(runs.recipe(tmp_path, "unused", data__eval_fraction=0.5))
    sides = trainer.train_dataloader.examples, trainer.eval_dataloaders[""].examples
    assert sorted(example["input_ids"][1] for examples in sides for example in examples) == list(range(40))


def test_a_run_trains_on_one_side_and_it_and_eval_score_the_other(tmp_path, capsys, caplog):
    rows, model = runs.write_rows(tmp_path / "rows.jsonl", 20), runs.save_model(tmp_path / "model")
    settings = dict(runs.PLAIN_SGD, data__eval_fraction=0.2, eval__best_metric="loss")
    run, held_out = tmp_path / "run", [rows[n] for n in PINNED]
    weights = runs.train(runs.recipe(run, tmp_path / "rows.jsonl", model, **settings))
    runs.assert_matches(run, weights, runs.plain_loop(model, [row for row in rows if row not in held_out], 4))

    def score(rows):
        best = AutoModelForCausalLM.from_pretrained(run / "best")
        with torch.no_grad():
            return pytest.approx(sum(runs.summed_loss(best, row) for row in rows).item() / runs.count_labels(rows))

    def evaluate(*overrides):
        capsys.readouterr()
        assert main(["eval", str(run / "best"), *overrides]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])["eval/loss"]

    assert runs.lines(run / "metrics.jsonl")[-1]["eval/loss"] == score(held_out) == evaluate()
    assert evaluate(f"data.eval={tmp_path / 'rows.jsonl'}") == score(rows)
    assert "may have seen" not in caplog.text
    evaluate("train.seed=1")
    assert "may have seen" in caplog.text
    with pytest.raises(UserError, match=r"data\.eval_fraction is 0\.3, but"):
        runs.train(runs.recipe(run, tmp_path / "rows.jsonl", model, **settings | {"data__eval_fraction": 0.3}))


@pytest.mark.parametrize("packing", [False, True])
def test_drop_last_leaves_out_only_the_short_step_of_training_and_says_so(packing, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    dataset = [{"input_ids": [0] * (3 + n * 7 % 13)} for n in range(23)]
    (keeping,) = loaders_of(dataset, recipe("unused", packing=packing), limit=16)
    steps = take_steps([keeping], keeping.count_steps(3))
    full, short = [step for step in steps if len(step) == 4], next(step for step in steps if len(step) < 4)

    args = recipe("unused", packing=packing, drop_last=True)
    dropping = loaders_of(dataset, args, ranks=3, limit=16)
    assert take_steps(dropping, dropping[0].count_steps(3)) == full
    assert f"leaves out the last {len(short)} of" in caplog.text
    assert len(side(args, False, dataset)) == 23
    with pytest.raises(UserError, match=r"data\.drop_last leaves epoch 1 no step"):
        loaders_of(dataset, recipe("unused", 24, packing=packing, drop_last=True), limit=16)
