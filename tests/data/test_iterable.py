import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from callbacks import Callback
from tests import runs
from tests.data import iterables
from tests.data.iterables import Plain, Sharded, regression
from tests.data.samples import recipe
from tests.ranks import run_on_ranks
from trainer.checkpoint.plain import from_bytes, to_bytes
from trainer.data import StepLoader
from trainer.errors import UserError

COUNT, BATCH = 150, 20
KINDS = ("Plain", "Sharded", "CountsItsEpochs", "ShufflesGlobally", "StateInIterator")
LIBRARIES = ("nodes", "hugging_face", "hugging_face_shuffled")


def loader_of(dataset, args=None, rank=0, ranks=1, gather=None, train=True, **data):
    def prepare(sequences):
        return [(example.place, example["n"], example.seed) for (example,) in sequences]

    args = args or recipe("unused", BATCH, **data)
    return StepLoader(dataset, args, max_seq_len=8, rank=rank, ranks=ranks, prepare=prepare, train=train, gather=gather)


def take(loader, count, states=None):
    """As the loop does. `states` gets each step's, as a checkpoint would give it back."""
    steps = []
    for _ in range(count):
        local_batch = loader.next()
        loader.commit()
        steps.append(local_batch.micro_batches)
        if local_batch.ends_epoch:
            loader.start_epoch(loader.epoch + 1)
            loader.commit()
        if states is not None:
            states.append(from_bytes(to_bytes(loader.state_dict()), torch.device("cpu")))
    return steps


def numbers(steps):
    return [number for step in steps for _, number, _ in step]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in LIBRARIES)])
def test_each_epoch_has_each_example_once_and_a_resume_or_rollback_gives_the_same_steps(kind, workers, caplog):
    make, states = getattr(iterables, kind), []
    unbroken = loader_of(make(range(COUNT)), num_workers=workers)
    expected = take(unbroken, 19, states)
    first, second = numbers(expected[:8]), numbers(expected[8:16])
    assert sorted(first) == sorted(second) == list(range(COUNT))
    if kind != "hugging_face":  # `set_epoch` shuffles its four shards, which may leave them as they were.
        third = numbers(expected[16:])
        assert (first == second) == (third == second[: len(third)]) == (kind in ("Plain", "StateInIterator"))
    assert [len(step) for step in expected[:8]] == [BATCH] * 7 + [10]
    assert len({seed for step in expected for _, _, seed in step}) == len(numbers(expected))

    for done in (14, 8, 7, 4, 1)[:: 2 if workers else 1]:
        for loader in [loader_of(make(range(COUNT)), num_workers=workers), unbroken][: 1 if workers else 2]:
            loader.load_state_dict(states[done - 1])
            loader.commit()
            assert take(loader, 5) == expected[done : done + 5]
            loader.close()
    unbroken.close()
    if not workers:
        assert ("are read again" in caplog.text) == (kind in ("hugging_face_shuffled", "ShufflesGlobally"))


def on_threads(datasets, sharing=1, **data):
    """One epoch's steps, each in the order of its places. A thread stands for a rank."""
    barrier, values = threading.Barrier(len(datasets), timeout=20), [None] * len(datasets)

    def work(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        loader = loader_of(datasets[rank], None, rank // sharing, len(datasets) // sharing, gather, **data)
        return [local_batch.micro_batches for local_batch in loader]

    with ThreadPoolExecutor(len(datasets)) as pool:
        by_rank = list(pool.map(work, range(len(datasets))))
    return [sorted(each for part in parts for each in part) for parts in zip(*by_rank[::sharing], strict=True)]


def test_ranks_get_one_process_s_steps_from_a_whole_or_a_striped_data_set():
    expected = take(loader_of(Plain(range(COUNT))), 8)
    assert on_threads([Plain(range(COUNT)) for _ in range(3)]) == expected
    assert on_threads([Plain(range(rank, COUNT, 3)) for rank in range(3)]) == expected
    assert on_threads([Plain(range(rank // 2, COUNT, 2)) for rank in range(4)], sharing=2) == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_that_run_out_unevenly_fill_every_step_but_the_last(drop_last, caplog):
    caplog.set_level(logging.INFO, "surefoot")
    steps = on_threads([Plain(range(3)), Plain([]), Plain(range(3, 70)), Plain(range(70, 87))], drop_last=drop_last)
    assert [len(step) for step in steps] == [BATCH] * 4 + [7] * (not drop_last)
    assert [place for step in steps for place, _, _ in step] == list(range(len(set(numbers(steps)))))
    assert ("leaves out the last 7 of epoch 1's 87" in caplog.text) == drop_last


def test_shards_that_would_repeat_or_lose_examples_are_told(caplog):
    whole = range(COUNT)
    for shards, sharing, cause in (
        ([whole[::2], whole[::2], whole[1::2]], 1, "some ranks the same examples, but not all"),
        ([whole, [*whole[:99], 0]], 1, "the same examples at first"),
        ([whole[::2], whole[1::2]], 2, "tensor- or context-parallel ranks different"),
    ):
        with pytest.raises(UserError, match=cause):
            on_threads([Plain(shard) for shard in shards], sharing)
    on_threads([Plain(random.Random(rank).choices(range(30), k=COUNT)) for rank in range(2)])
    assert "shards overlap" not in caplog.text
    on_threads([Plain(random.Random(rank).sample(whole, COUNT)) for rank in range(2)])
    assert "shards overlap" in caplog.text

    class PartsLater(Plain):
        def order(self):
            return [*self.numbers, get_worker_info().id]

    with pytest.raises(UserError, match="all workers the same examples at first"):
        take(loader_of(PartsLater(whole), num_workers=2), 8)


def test_an_item_is_copied_before_the_data_set_fills_its_array_again():
    class Refills(Plain):
        def __iter__(self):
            array = np.zeros(1)
            for item in super().__iter__():
                array[0] = item["n"]
                yield {"n": array}

    assert [each[0] for each in numbers(take(loader_of(Refills(range(5))), 1))] == list(range(5))


def test_a_resume_on_other_examples_is_refused_until_the_recipe_allows_it():
    states = []
    take(loader_of(Plain(range(COUNT))), 3, states)

    def resume(**data):
        loader = loader_of(Plain(range(1000, 1000 + COUNT)), **data)
        loader.load_state_dict(states[-1])
        loader.commit()
        return numbers(take(loader, 1))

    with pytest.raises(UserError, match=r"set data\.changed_at_step=3"):
        resume()
    assert resume(changed_at_step=3) == list(range(1060, 1080))
    with pytest.raises(UserError, match=r"data\.num_workers is 1, but the checkpoint was saved with 0"):
        resume(num_workers=1)


def test_what_an_iterable_cannot_do_is_refused_by_name(tmp_path):
    class Unplain(Plain):
        def state_dict(self):
            return {"at": self.at, "generator": random.Random()}

    shared = Plain(range(9))
    for make, changes, cause in (
        (lambda *_: ({"n": n} for n in range(9)), {}, "iterable generator with no state"),
        (lambda *_: Plain(range(9)), {"train__max_steps": None}, "train.max_steps is needed"),
        (lambda *_: Plain(range(9)), {"train__exact": True}, "train.exact is true, but Plain is iterable"),
        (lambda *_: Plain(range(9)), {"data__packing": True}, "data.packing is true"),
        (lambda *_: Plain(range(9)), {"data__eval_fraction": 0.5}, "data.eval_fraction needs to count"),
        (lambda *_: Plain(range(3)), {"data__drop_last": True}, "data.drop_last leaves epoch 1 no step"),
        (lambda *_: Plain([]), {}, "no examples for epoch 1"),
        (lambda *_: shared, {"data__eval": "unused"}, "the same iterable object"),
        (lambda *_: Unplain(range(9)), {}, "cannot go in a checkpoint"),
    ):
        args = runs.recipe(tmp_path, "unused", **{"train__max_steps": 999, "logging__peak_tflops": 1} | changes)
        with pytest.raises(UserError, match=cause), pytest.MonkeyPatch.context() as patch:
            patch.setattr("trainer.base.use_exact_arithmetic", lambda args: None)  # It would stay on in this process.
            runs.train(args, kind=regression(make))


@pytest.mark.parametrize("length", [9, 6])
def test_a_length_counts_the_epochs_and_a_wrong_one_is_told(tmp_path, caplog, length):
    sized = type("Sized", (Plain,), {"__len__": lambda self: length})
    runs.train(runs.recipe(tmp_path, "unused", train__num_epochs=2), kind=regression(lambda *_: sized(range(9))))
    assert len(runs.lines(tmp_path / "metrics.jsonl")) == 2 * -(-length // 4)
    assert ("`__len__` is 6, but epoch 1 has more" in caplog.text) == (length == 6)


class Batches(Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_step_end(self, state, **kwargs):
        own = [n for micro in self.trainer.step.micro_batches for n in micro.batch["n"].tolist()]
        self.seen.append([n for theirs in self.trainer.world.all_gather_object(own) for n in theirs])


def uneven(trainer, train):
    rank, ranks = trainer.layout.data_rank, trainer.layout.data_ranks
    if not train:
        return Plain(range(rank, 31, ranks))
    return iterables.CountsItsEpochs([range(5), range(5, 110), range(110, COUNT)][rank])


def recipe_on_ranks(run, **changes):
    settings = dict(runs.PLAIN_SGD, data__eval="unused", eval__at_start=True, checkpoint__save_steps=10)
    settings |= dict(train__max_steps=16, train__global_batch_size=BATCH, logging__peak_tflops=1)
    settings["checkpoint__save_hf_weights"] = False
    return runs.recipe(run, "unused", **settings | changes)


def train_on_ranks(folder):
    batches = Batches()
    weights = runs.train(recipe_on_ranks(folder / "plain"), [batches], regression(uneven, dropout=0.0))
    for workers, precision in ((0, "fp32"), (2, "bf16")):
        settings, kind = dict(data__num_workers=workers, train__precision=precision), regression(uneven)
        skip = runs.At("on_pre_optimizer_step", 11, lambda trainer: trainer.request_skip_step())
        rollback = runs.At("on_pre_optimizer_step", 11, lambda trainer: trainer.request_rollback())
        expected = runs.train(recipe_on_ranks(folder / f"unbroken{workers}", **settings), [skip], kind)
        for stop in (6, None) if workers else (8, None):
            args = recipe_on_ranks(folder / f"broken{workers}", train__stop_after_steps=stop, **settings)
            resumed = runs.train(args, [rollback], kind)
        runs.assert_identical(resumed, expected)
    with pytest.raises(UserError, match=r"saved on 3 rank\(s\) with parallel: \{shard: 3\}"):
        runs.train(recipe_on_ranks(folder / "broken0", parallel__replicate=3), kind=regression(uneven))
    sized = type("Sized", (Sharded,), {"__len__": lambda self: 50})
    with pytest.raises(UserError, match="may count the examples of all ranks or of one"):
        kind = regression(lambda trainer, train: sized(range(trainer.rank, COUNT, 3)))
        runs.train(runs.recipe(folder / "sized", "unused"), kind=kind)
    return batches.seen, weights


@pytest.mark.slow
def test_three_uneven_ranks_match_a_plain_loop_and_resume_bit_for_bit(tmp_path):
    batches, weights = run_on_ranks(3, train_on_ranks, tmp_path)[0]
    for epoch in (batches[:8], batches[8:]):
        assert sorted(n for batch in epoch for n in batch) == list(range(COUNT))
    model = iterables.network(0.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        (iterables.summed_error(model, torch.tensor(batch)) / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, dict(model.named_parameters()), atol=1e-5, rtol=0)
    last = runs.lines(tmp_path / "plain/metrics.jsonl")[-1]
    assert last["eval/loss"] == pytest.approx(iterables.summed_error(model, torch.arange(31)).item() / 31, abs=1e-5)
    assert last["eval/in_order"] == 1
    assert len(runs.events(tmp_path / "broken2", "rollback")) == 1
    with pytest.raises(UserError, match=r"saved on 3 rank\(s\)"):
        runs.train(recipe_on_ranks(tmp_path / "broken0"), kind=regression(uneven))
