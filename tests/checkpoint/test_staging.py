"""Background saves from the simulated accelerator, whose non-blocking copies arrive only at the next wait."""

import gc
import threading

import pytest
import torch
from torch.distributed.checkpoint import filesystem

from tests import simulated_device
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, recipe, weights_of, write_rows
from trainer import BaseTrainer
from trainer.checkpoint import manager, shard_writer, staging
from trainer.checkpoint.shards import ShardReader
from trainer.parallel.dtensor import to_local


def stored_weights(folder, names):
    reader = ShardReader(folder)
    tensors = {f"model.{name}": reader.empty(f"model.{name}", None) for name in names}
    reader.read_into(tensors)
    return {name: tensors[f"model.{name}"] for name in names}


def save_twice(home, name):
    """Each save is held back until the weights on the device have been spoilt."""
    trainer, seen = BaseTrainer(recipe(home / name, home / "rows.jsonl", train__max_steps=1)), []
    trainer.train()
    spoilt = threading.Event()

    def write_shards(tensors, folder, ranks, remote):
        spoilt.wait(60)
        parts = [to_local(tensor) for tensor in tensors.values()]
        seen[-1].update(device=str(simulated_device.current_device()), addresses=[part.data_ptr() for part in parts])
        seen[-1].update(pinned={simulated_device.is_pinned(part) for part in parts})
        shard_writer.write_shards(tensors, folder, ranks, remote)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "write_shards", write_shards)
        patch.delattr(filesystem, "_OverlappingCpuLoader")  # which would use a stream of the accelerator
        for step in (2, 3):
            seen.append({"weights": {key: value.cpu() for key, value in weights_of(trainer).items()}})
            spoilt.clear()
            contents = trainer.checkpoint_manager.snapshot()  # which reads the optimizer's scalars
            with simulated_device.counting() as counts:
                trainer.checkpoint_manager.begin_save(contents, step, background=True)
            with torch.no_grad():
                for parameter in trainer.model.parameters():
                    to_local(parameter).add_(1)
            spoilt.set()
            with simulated_device.counting() as later:
                trainer.checkpoint_manager.finish_save(block=True)
            seen[-1].update(waits=counts.waits + later.waits)
    return seen


def run_all(home):
    gc.freeze()  # or each forked rank would copy all that was imported, page by page
    simulated_device.install()
    results = {"pinned": save_twice(home, "pinned")}

    def refuse(_):
        raise RuntimeError("CUDA error: out of memory")

    staging.pinned_like = refuse
    return results | {"pageable": save_twice(home, "pageable")}


@pytest.fixture(
    scope="module", params=[pytest.param(1, marks=pytest.mark.slow), 2], ids=lambda count: f"{count} rank(s)"
)
def saved(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("staging")
    write_rows(home / "rows.jsonl")
    return home, run_on_ranks(request.param, run_all, home)


@pytest.mark.parametrize("memory", ["pinned", "pageable"])
def test_a_checkpoint_holds_the_weights_of_the_moment_when_it_was_asked_for(saved, memory):
    home, ranks = saved
    for step, save in zip((2, 3), ranks[0][memory], strict=True):
        folder = home / memory / "checkpoints" / f"step_{step}"
        assert_identical(stored_weights(folder, save["weights"]), save["weights"])
        assert save["pinned"] == {memory == "pinned"}


def test_staging_the_shards_waits_for_the_device_once_and_reuses_its_buffers(saved):
    for first, second in (rank["pinned"] for rank in saved[1]):
        assert first["addresses"] == second["addresses"]
        for save in (first, second):
            assert [(place.rpartition("/")[2].partition(":")[0], n) for place, n in save["waits"].items()] == [
                ("staging.py", 1)
            ]


def test_the_writing_thread_has_its_own_ranks_device(saved):
    for number, rank in enumerate(saved[1]):
        assert [save["device"] for save in rank["pinned"]] == [f"sim:{number}"] * 2


def test_on_a_cpu_the_copies_are_not_kept():
    weight, copier = torch.ones(3), staging.Staging()
    copy = copier.copy_to_host({"weight": weight})["weight"]
    weight.zero_()
    assert copy.tolist() == [1, 1, 1] and not copier.buffers
