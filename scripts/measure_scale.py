"""One rank of a large job, on torch's fake process group: its start-up time, private memory and bytes received.

    python scripts/measure_scale.py               8, 128 and 1,024 ranks; 1, 10 and 100 million examples
    python scripts/measure_scale.py --millions 1 --ranks 1024

A real trainer, with a tiny model, takes two steps as rank 0. The other ranks are taken to send what it sends. The cache
entry is synthetic: a true index of log-normal lengths, for which tokens are made up as they are read. It needs 51 bytes
an example of scratch space in $TMPDIR, and Linux.
"""

import argparse
import json
import logging
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)
from transformers import LlamaForCausalLM  # noqa: F401 (or each fork would import it)

from callbacks import Callback
from trainer import BaseTrainer, Example, Recipe, TrainerState, load_config
from trainer.config.data import DataSource
from trainer.data import StepLoader
from trainer.data.cache_entry import INDEX_BLOCK, EntryBuilder
from trainer.data.encoding import Tally
from trainer.data.sealed import write_sealed
from trainer.data.store import INDEX, Store
from trainer.optim.muon import Muon
from trainer.parallel import distributed
from trainer.parallel.dtensor import Region
from trainer.parallel.owners import Owners

MAX_SEQ_LEN = 4096
LLAMA_70B_LAYER = [(8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (28672, 8192), (28672, 8192), (8192, 28672)]
LLAMA_70B_LAYERS = 80
Figures = dict[str, float]


class Traffic:
    """Joins a fake group. Counts the bytes that arrive over the groups that would be gloo's, and in all-to-alls."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.received = 0
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
        own_group = dist.new_group(backend="fake")
        with (
            patch.object(dist, "new_group", return_value=own_group),
            patch.object(distributed, "choose_gloo_interface"),
        ):
            self.world = distributed.init_distributed()

        def counting(collective: Callable[..., object]) -> Callable[..., object]:
            def counted(output: Tensor | list[Tensor], *args: object, **kwargs: object) -> object:
                if kwargs.get("group") is own_group:
                    self.received += sum(each.nbytes for each in ([output] if isinstance(output, Tensor) else output))
                    if isinstance(output, Tensor) and output.shape[1:] == (ranks,):  # of `all_gather_numbers`
                        output.copy_(output[:, rank, None].clone())
                return collective(output, *args, **kwargs)

            return counted

        def all_to_all(output: Tensor, *args: object) -> None:
            self.received += output.nbytes

        for module, name in ((dist, "all_reduce"), (dist, "broadcast"), (dist.distributed_c10d, "all_gather")):
            patch.object(module, name, counting(getattr(module, name))).start()
        patch.object(dist, "all_to_all_single", all_to_all).start()
        patch.object(dist.ProcessGroup, "set_timeout").start()  # A fake group has none.

    def take(self) -> int:
        received, self.received = self.received, 0
        return received


class PrivateMemory:
    """The peak of anonymous resident memory, sampled every 10 ms. The page cache is the node's, and can be evicted."""

    def __init__(self) -> None:
        self.process = psutil.Process()
        self.peak = self.now()
        threading.Thread(target=self._sample, daemon=True).start()

    def now(self) -> int:
        memory = self.process.memory_info()
        return memory.rss - memory.shared

    def _sample(self) -> None:
        while True:
            self.peak = max(self.peak, self.now())
            time.sleep(0.01)


def recipe(folder: Path, ranks: int) -> Recipe:
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    config = {"model_type": "llama", "max_position_embeddings": MAX_SEQ_LEN, **sizes}
    data = {"train": str(folder / "rows.jsonl"), "cache_dir": str(folder / "cache"), "max_seq_len": MAX_SEQ_LEN}
    return load_config(
        {
            "output_dir": str(folder / "run"),
            "model": {"tokenizer": "bytes", "config": config},
            "data": {**data, "packing": True},
            "train": {"global_batch_size": 2 * ranks, "num_epochs": 1, "precision": "fp32"},
            "logging": {"log_steps": 1},
        },
        [],
    )


def write_synthetic_entry(builder: EntryBuilder, examples: int) -> None:
    entry, draw = builder.folder / "entry", np.random.default_rng(0)
    entry.mkdir(parents=True)
    (entry / "examples").touch()
    blocks, tokens = [], 0
    with open(entry / "index", "wb") as index:
        for start in range(0, examples, INDEX_BLOCK):
            block = np.zeros(min(INDEX_BLOCK, examples - start), INDEX)
            block["row"] = np.arange(start, start + len(block))
            block["length"] = draw.lognormal(6.5, 1, len(block)).clip(8, MAX_SEQ_LEN)
            index.write(data := block.tobytes())
            blocks.append([len(block), zlib.crc32(data)])
            tokens += int(block["length"].sum())
    tally = asdict(Tally(rows=examples, examples=examples, tokens=tokens, targets=tokens))
    about = {"files": [builder.source.name], "tally": tally, "fingerprint": str(examples), "last_tokens": []}
    write_sealed(entry / "summary.json", {**about, "longest": MAX_SEQ_LEN, "starts": [0, 0], "index_blocks": blocks})
    builder.publish(entry, False)


def made_up_example(store: Store, number: int) -> Example:
    entry = np.frombuffer(os.pread(store._index, INDEX.itemsize, number * INDEX.itemsize), INDEX)[0]
    ids = np.arange(entry["length"]) % 256
    return Example({"input_ids": ids, "labels": ids}, len(ids), origin=f"{store.file_names[0]}:{number + 1}")


def start(folder: Path, examples: int, ranks: int, report: Callable[[Figures], None]) -> None:
    """The clocks stop while the synthetic entry is written, which stands for tokenising."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    traffic, memory = Traffic(0, ranks), PrivateMemory()
    figures: Figures = {"seconds": -time.perf_counter(), "CPU seconds": -time.process_time()}

    def build(builder: EntryBuilder) -> None:
        began, cpu_began = time.perf_counter(), time.process_time()
        write_synthetic_entry(builder, examples)
        figures["seconds"] -= time.perf_counter() - began
        figures["CPU seconds"] -= time.process_time() - cpu_began

    class Measured(BaseTrainer):
        def build_dataloader(self, source: DataSource, train: bool) -> StepLoader:
            memory.peak = before = memory.now()
            loader = super().build_dataloader(source, train)
            loader.count_steps(1)
            next(loader.steps.local_sequences(loader.position, 0, 1))
            figures["data, peak MB"] = (max(memory.peak, memory.now()) - before) / 1e6
            return loader

    class Clock(Callback):
        def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
            if state.global_step == 0:
                figures["seconds"] += time.perf_counter()
                figures["CPU seconds"] += time.process_time()
                figures["process, peak MB"] = max(memory.peak, memory.now()) / 1e6
                figures["kB at start"] = traffic.take() / 1e3
            elif state.global_step == 1:
                traffic.take()
            else:
                figures["kB a logged step"] = traffic.take() / 1e3
                report(figures)

    with patch.object(EntryBuilder, "build", build), patch.object(Store, "__getitem__", made_up_example):
        Measured(recipe(folder, ranks), [Clock()]).train()


def exchanges(ranks: int, report: Callable[[Figures], None]) -> None:
    """As the rank that gets the largest matrices. They are on the meta device, so only their shapes are real."""
    shapes = LLAMA_70B_LAYER * LLAMA_70B_LAYERS
    rank = (len(shapes) - 1) % ranks
    traffic = Traffic(rank, ranks)
    as_rank0 = distributed.CpuGroup(0, ranks, fake=True)
    as_rank0.group = traffic.world.group
    as_rank0.run_on_rank0(lambda: bytes(10_000_000))
    figures = {"10 MB from rank 0, MB": traffic.take() / 1e6}

    def regions(owners: Owners, tensor: Tensor) -> list[Region]:
        rows = tensor.shape[0] // ranks
        return [Region((rows, tensor.shape[1]), (each * rows, 0)) for each in range(ranks)]

    mesh, parameters = init_device_mesh("cpu", (ranks,)), []
    for rows, columns in shapes:
        shard = torch.empty(rows // ranks, columns, device="meta")
        parameters.append(nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)])))
        parameters[-1].grad = torch.empty_like(parameters[-1])
    muon = Muon([{"params": parameters, "muon": True}], lr=1e-3, ns_steps=1)
    muon.compute_dtype = torch.bfloat16
    with patch.object(Owners, "_regions_by_rank", regions):
        muon.step()
    figures["a Muon step of Llama 70B in bf16, MB"] = traffic.take() / 1e6
    figures["all its matrices, MB"] = sum(2 * rows * columns for rows, columns in shapes) / 1e6
    report(figures)


def show(label: str, work: Callable[..., None], *args: object) -> None:
    """In a process of its own, which ends when it has its figures: a fake group cannot save a checkpoint."""

    def report(figures: Figures) -> None:
        print(f"{label}: " + "; ".join(f"{name} {value:,.1f}" for name, value in figures.items()), flush=True)
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=work, args=(*args, report))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{label} failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--millions", type=float, nargs="*", default=[1, 10, 100], help="of examples")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024], help="powers of two, up to 1,024")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("surefoot").setLevel(logging.WARNING)
    print(f"Imports, which the times below leave out: {time.process_time():.1f} CPU seconds")
    for millions in options.millions:
        with tempfile.TemporaryDirectory() as name:
            folder, examples = Path(name), round(millions * 1e6)
            (folder / "rows.jsonl").write_text(json.dumps({"text": "stands for the data"}))
            # The plan does not depend on the ranks, so the one first start serves all the second ones.
            for which, ranks in [("first", max(options.ranks)), *(("second", ranks) for ranks in options.ranks)]:
                show(f"{examples:,} examples, {ranks:,} ranks, {which} start", start, folder, examples, ranks)
            plans = sum(path.stat().st_size for path in folder.glob("cache/plans/*/*"))
            print(f"{examples:,} examples: the stored plan has {plans / 1e6:,.0f} MB")
    for ranks in options.ranks:
        show(f"{ranks:,} ranks receive", exchanges, ranks)


if __name__ == "__main__":
    main()
