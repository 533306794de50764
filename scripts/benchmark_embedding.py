"""The `embedding` family on GSM8K's questions and answers: its losses and speed beside sentence-transformers' cached
loss, and its peak memory at two batch sizes. Linux and CPU only.

    python scripts/benchmark_embedding.py data/gsm8k/train.jsonl peer [--precision bf16] [--dropout]
    python scripts/benchmark_embedding.py data/gsm8k/train.jsonl memory
"""

import argparse
import functools
import json
import re
import tempfile
import time
from pathlib import Path

import torch

from callbacks import Callback
from trainer import Recipe, TrainerState, build_trainer, load_config
from trainer.run.processes import run_apart

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RATE = 5e-5
MEMORY_ROWS = 1024
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def make_recipe(options: argparse.Namespace, folder: str, batch: int, micro_batch: int | None) -> Recipe:
    columns = {"anchor": "question", "positive": "answer"}
    train = {"global_batch_size": batch, "micro_batch_size": micro_batch, "max_steps": options.steps}
    recipe = {
        "output_dir": folder,
        "trainer": "embedding",
        "model": {"name_or_path": MODEL, "config": {} if options.dropout else NO_DROPOUT},
        "data": {"train": str(options.data), "columns": columns, "max_seq_len": 256, "shuffle": False},
        "train": {**train, "precision": options.precision},
        "optimizer": {"lr": RATE},
        "scheduler": {"name": "constant"},
        "checkpoint": {"save_hf_weights": False},
        "logging": {"report_throughput": False},
    }
    return load_config(recipe)


class Peer:
    """sentence-transformers' model and cached loss in a bare loop. Tokenising is not timed."""

    def __init__(self, options: argparse.Namespace, mini_batch_size: int) -> None:
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

        self.name = f"sentence-transformers, mini_batch_size {mini_batch_size}"
        self.model = SentenceTransformer(MODEL, device="cpu", config_kwargs={} if options.dropout else NO_DROPOUT)
        self.loss = CachedMultipleNegativesRankingLoss(self.model.train(), mini_batch_size=mini_batch_size)
        if options.precision == "bf16":  # on the forward method, as accelerate puts it
            self.model.forward = torch.autocast("cpu", torch.bfloat16)(self.model.forward)  # type: ignore[method-assign]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=RATE, weight_decay=0.0, fused=True)

    def step(self, rows: list[dict[str, str]]) -> tuple[float, float]:
        """The loss, and the CPU seconds."""
        features = [self.model.preprocess([row[column] for row in rows]) for column in ("question", "answer")]
        began = time.process_time()
        loss = self.loss(features, None)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), time.process_time() - began


class TakingTurns(Callback):
    """After each of Surefoot's steps, each peer takes the same one, so that a busy machine slows all alike."""

    def __init__(self, peers: list[Peer], rows: list[dict[str, str]]) -> None:
        super().__init__()
        self.peers = peers
        self.rows = rows
        self.steps: dict[str, list[tuple[float, float]]] = {}
        self.began = time.process_time()

    def on_step_end(self, state: TrainerState, *, loss: float, **kwargs: object) -> None:
        self.steps.setdefault("Surefoot, defaults", []).append((loss, time.process_time() - self.began))
        size = self.trainer.args.train.global_batch_size
        rows = self.rows[(state.global_step - 1) * size : state.global_step * size]
        for peer in self.peers:
            self.steps.setdefault(peer.name, []).append(peer.step(rows))
        self.began = time.process_time()


def compare_with_peer(options: argparse.Namespace) -> None:
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    turns = TakingTurns([Peer(options, size) for size in options.mini_batch_sizes], rows)
    with tempfile.TemporaryDirectory() as folder:
        build_trainer(make_recipe(options, folder, options.batch, None), [turns]).train()
    ours = next(iter(turns.steps.values()))
    print("\n| trainer | pairs a second | Surefoot's lead | largest gap in loss | losses |\n|---|---|---|---|---|")
    for name, steps in turns.steps.items():
        seconds, our_seconds = (sum(each[1] for each in timed[1:]) for timed in (steps, ours))
        rate = options.batch * (len(steps) - 1) / seconds
        gap = max(abs(theirs[0] - own[0]) for theirs, own in zip(steps, ours, strict=True))
        losses = ", ".join(f"{loss:.5f}" for loss, _ in steps)
        print(f"| {name} | {rate:.1f} | {seconds / our_seconds:.2f} | {gap:.0e} | {losses} |")


class PeakMemory(Callback):
    """Resident, in MiB: before the first step, and the most from there to the end of the last."""

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.before = self._read()

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        self.peak = self._read()

    def _read(self) -> float:
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def measure_memory(options: argparse.Namespace, batch: int) -> tuple[float, float]:
    """Both batch sizes take the same rows, since the allocator's gaps grow with the micro-batches that have run."""
    options.steps = MEMORY_ROWS // batch
    memory = PeakMemory()
    with tempfile.TemporaryDirectory() as folder:
        build_trainer(make_recipe(options, folder, batch, micro_batch=16), [memory]).train()
    return memory.peak, memory.peak - memory.before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["peer", "memory"])
    parser.add_argument("--steps", type=int, default=4, help="beside the peer; the first is not timed")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument(
        "--mini-batch-sizes", type=int, nargs="+", default=[8, 32], help="the peer's; 32 is its default"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--dropout", action="store_true", help="keep the model's, so that the losses differ by chance")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.part == "peer":
        return compare_with_peer(options)
    peaks = {batch: run_apart(functools.partial(measure_memory, options, batch)) for batch in (64, 512)}
    print("\n| batch | peak, MiB | of which the steps added |\n|---|---|---|")
    for batch, (peak, added) in peaks.items():
        print(f"| {batch} | {peak:,.0f} | {added:,.0f} |")


if __name__ == "__main__":
    main()
