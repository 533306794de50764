"""Offloaded and 8-bit optimizer state, on one GPU and on two."""

import functools
import gc

import pytest
import torch

from callbacks import Callback
from tests.gpu.launch import each_apart, on_cpu, on_gpu
from tests.gpu.runs import WaitCounter, own_waits
from tests.optim.test_adamw_8bit import WIDE, stored_state, unfreeze
from tests.runs import At, assert_identical, recipe, save_model, weights_of, write_rows
from trainer import BaseTrainer
from trainer.device import claim_device, pinned_size
from trainer.optim import adamw_8bit
from trainer.parallel.dtensor import to_local

pytestmark = pytest.mark.gpu

RANKS = {"adamw": 1, "sgd": 1, "adamw_8bit": 2, "muon": 2}
OFFLOAD = dict(train__offload=["optimizer"])
EXACT = dict(optimizer__name="adamw_8bit", train__exact=True, train__micro_batch_size=1, ema__enabled=True)
EXACT |= dict(optimizer__groups=[{"params": ["lm_head"], "lr": 0.003}])


def run(home, name, callbacks=(), **changes):
    settings = dict(train__max_steps=4, train__precision="bf16", debug__deterministic=True, checkpoint__save_steps=2)
    settings |= dict(model__freeze=["layers.1.mlp"], checkpoint__save_hf_weights=False, train__global_batch_size=2)
    counter = WaitCounter()
    args = recipe(home / name, home / "rows.jsonl", home / "model", **settings | changes)
    trainer = BaseTrainer(args, [unfreeze(), *callbacks, *[counter] * ("checkpoint__load_path" not in changes)])
    trainer.train()
    values = [value for state in trainer.optimizer.state.values() for value in state.values()]
    parts = [to_local(value) for value in values if torch.is_tensor(value) and value.ndim]
    return {
        "weights": weights_of(trainer),
        "places": {"pinned" if part.device.type == "cpu" and part.is_pinned() else "elsewhere" for part in parts},
        "waits": own_waits(getattr(counter, "waits", {})),
    }


def with_and_without(home, name):
    """Each resume has the other setting than its checkpoint."""
    settings = dict(optimizer__name=name, optimizer__momentum=0.9 if name == "sgd" else None)
    runs = {"plain": run(home, f"{name}-plain", **settings)}
    runs["offloaded"] = run(
        home, f"{name}-offloaded", **settings, **OFFLOAD, checkpoint__save_async=name in ("sgd", "muon")
    )
    for source, changes in (("plain", OFFLOAD), ("offloaded", {})):
        checkpoint = home / f"{name}-{source}" / "checkpoints" / "step_2"
        runs[f"from {source}"] = run(
            home, f"{name}-{source}-2", **settings, **changes, checkpoint__load_path=checkpoint
        )
    return runs


def rolled_back(home):
    once = iter([True])
    back = At("on_pre_optimizer_step", 4, lambda trainer: next(once, False) and trainer.request_rollback())
    skip = At("on_step_begin", 4, BaseTrainer.request_skip_step)
    return run(home, "back", [back], **OFFLOAD), run(home, "skipped", [skip])


def moved_to_one(home):
    checkpoint = home / "exact-two" / "checkpoints" / "step_2"
    return run(home, "exact-moved", **EXACT, **OFFLOAD, checkpoint__load_path=checkpoint), run(home, "exact", **EXACT)


def peaks(home):
    """Of a step's device memory, and the bytes of the optimizer's state and of the pinned memory that holds it."""
    found = []
    for number, changes in enumerate(({}, OFFLOAD)):
        args = recipe(home / f"peak-{number}", home / "rows.jsonl", home / "deep", train__max_steps=2, **changes)
        args.train.global_batch_size, args.checkpoint.save_hf_weights = 1, False
        watch = PeakWatch()
        BaseTrainer(args, [watch]).train()
        found.append(watch.sizes)
    return found


class PeakWatch(Callback):
    """Above what was allocated before the first step, when there was no state."""

    def on_step_begin(self, state, **kwargs):
        self.device = torch.get_device_module(self.trainer.device)
        if state.global_step == 0:
            gc.collect()
            self.before = self.device.memory_allocated()
            self.device.reset_peak_memory_stats()

    def on_step_end(self, state, **kwargs):
        moments = [each[key] for each in self.trainer.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in moments}
        peak = self.device.max_memory_allocated() - self.before
        self.sizes = peak, sum(each.nbytes for each in moments), sum(map(pinned_size, storages.values()))


def run_all(home, ranks):
    cases = {name: functools.partial(with_and_without, home, name) for name in RANKS if RANKS[name] == ranks}
    if ranks == 1:
        cases |= {"rollback": functools.partial(rolled_back, home), "peaks": functools.partial(peaks, home)}
    else:
        cases |= {"exact": functools.partial(run, home, "exact-two", **EXACT, **OFFLOAD)}
    return each_apart(cases)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimizer_state")
    write_rows(folder / "rows.jsonl", longest=12)
    save_model(folder / "model", **WIDE)
    save_model(folder / "deep", **WIDE, num_hidden_layers=8)
    return folder


@pytest.fixture(scope="module")
def gpu(home):
    return functools.cache(lambda ranks: on_gpu(ranks, run_all, home, ranks)[0])


@pytest.mark.parametrize(("optimizer", "ranks"), RANKS.items())
def test_offloading_changes_no_bit_and_no_checkpoint_and_may_change_at_a_resume(home, gpu, ranks, optimizer):
    runs = gpu(ranks)[optimizer]
    for name in ("offloaded", "from plain", "from offloaded"):
        assert_identical(runs[name]["weights"], runs["plain"]["weights"])
    assert runs["offloaded"]["places"] == runs["from plain"]["places"] == {"pinned"}
    assert runs["plain"]["places"] == runs["from offloaded"]["places"] == {"elsewhere"}
    ends = (home / f"{optimizer}-{name}" / "checkpoints" / "step_4" for name in ("plain", "offloaded"))
    assert_identical(*map(stored_state, ends))


def test_an_exact_run_with_offloaded_state_keeps_its_bits_from_two_ranks_to_one(home, gpu):
    on_two = gpu(2)["exact"]
    moved, unbroken = on_gpu(1, moved_to_one, home)[0]
    assert on_two["places"] == moved["places"] == {"pinned"}
    assert_identical(moved["weights"], unbroken["weights"])
    assert_identical(*(stored_state(home / name / "checkpoints" / "step_4") for name in ("exact-moved", "exact")))


def test_a_step_waits_once_and_at_most_once_more_for_offloaded_state(gpu):
    for optimizer, ranks in RANKS.items():
        assert gpu(ranks)[optimizer]["plain"]["waits"] == {"sums.py": 1}
        assert gpu(ranks)[optimizer]["offloaded"]["waits"] in ({"sums.py": 1}, {"sums.py": 1, "transfer.py": 1})


def test_a_rollback_reaches_the_offloaded_state(gpu):
    back, skipped = gpu(1)["rollback"][:]
    assert_identical(back["weights"], skipped["weights"])


def test_most_of_the_state_never_is_on_the_device_and_little_more_is_pinned(gpu):
    (plain, state, _), (offloaded, _, pinned) = gpu(1)["peaks"][:]
    assert plain - offloaded > 0.8 * state
    assert pinned < 1.15 * state


def eight_bit_steps():
    device = claim_device()
    draw = torch.Generator().manual_seed(0)
    weights = [torch.nn.Parameter(torch.zeros(shape, device=device)) for shape in ((67, 66), (3, 50, 41))]
    optimizer = adamw_8bit.AdamW8bit(weights, lr=0.1)
    for _ in range(5):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=draw).to(device)
        optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights]), list(
        map(bool, adamw_8bit._UPDATE.compiled.values())
    )


def test_the_8_bit_update_compiles_to_one_kernel_that_rounds_as_the_cpu_does():
    (ours, compiled), (expected, _) = on_gpu(1, eight_bit_steps, compiles=True)[0], on_cpu(eight_bit_steps)
    assert compiled == [True]
    assert ((ours - expected).abs() > 1e-5).float().mean() < 0.01
