"""A hybrid's training steps on GSM8K, without padding and on its padded path, in one run on a CPU.

    python scripts/benchmark_hybrids.py data/gsm8k/train.jsonl [--model lfm2] [--micro-batch-size 8]

Each path has a process of its own, and they take each step in turn, so that a busy machine slows all alike. The model
has a published model's width, a part of its depth and random weights. No template is applied, so no prefix is shared.
"""

import argparse
import multiprocessing
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from callbacks import Callback
from trainer import TrainerState, build_trainer, load_config
from trainer.forward import CausalForward, causal_probe

TOKENIZER = "HuggingFaceTB/SmolLM2-360M"
COMMON = {"hidden_size": 1024, "num_hidden_layers": 4, "vocab_size": 49152, "tie_word_embeddings": True}
MODELS = {
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", "conv", "full_attention", "conv"],
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
}
UNPADDED, PADDED, PLAIN = PATHS = "no padding", "padded, chunked loss", "model.fast_path: false"


class Timed(NamedTuple):
    seconds: float
    loss: float
    tokens: int
    slots: int
    """Tokens and padding."""


class TakeTurns(Callback):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self.pipe = pipe
        self.began = 0.0

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        self._wait()

    def on_step_end(self, state: TrainerState, *, loss: float, **kwargs: object) -> None:
        seconds = time.process_time() - self.began
        step, forward = self.trainer.step, self.trainer.forward
        assert step and forward
        batches = [micro.batch["packed"]["lengths"] for micro in step.micro_batches]
        slots = sum(sum(lengths) if forward.packed else len(lengths) * max(lengths) for lengths in batches)
        self.pipe.send(Timed(seconds, loss, step.tokens, slots))
        self._wait()

    def _wait(self) -> None:
        self.pipe.recv()
        self.began = time.process_time()


def train(path: str, options: argparse.Namespace, folder: Path, pipe: Connection) -> None:
    config = COMMON | MODELS[options.model]
    recipe = {
        "output_dir": str(folder),
        "model": {"config": config, "tokenizer": TOKENIZER, "fast_path": path != PLAIN},
        "data": {"train": str(options.data), "columns": {"prompt": "question", "completion": "answer"}},
        "train": {
            "global_batch_size": 16,
            "micro_batch_size": options.micro_batch_size,
            "max_steps": options.steps,
            "precision": options.precision,
        },
        "optimizer": {"lr": 1e-4},
        "logging": {"report_throughput": False},
    }
    if path == PADDED:  # the path that the model would get if it failed the start-up check
        mock.patch.object(causal_probe._CausalProbe, "_unpackable", return_value="it is benchmarked so").start()
    trainer = build_trainer(load_config(recipe), [TakeTurns(pipe)])
    assert trainer.device.type == "cpu", "This script reads CPU time. Hide the GPUs from it."
    assert isinstance(trainer.forward, CausalForward)
    assert (trainer.forward.packed, trainer.forward.chunked) == (path == UNPADDED, path != PLAIN)
    trainer.train()


def take_turns(options: argparse.Namespace, folder: Path) -> dict[str, list[Timed]]:
    context = multiprocessing.get_context("fork")
    pipes: dict[str, Connection] = {}
    steps: dict[str, list[Timed]] = {path: [] for path in PATHS}
    processes = []
    try:
        for _ in range(options.steps):
            for number, path in enumerate(PATHS):
                if path not in pipes:
                    pipes[path], theirs = context.Pipe()
                    processes.append(context.Process(target=train, args=(path, options, folder / str(number), theirs)))
                    processes[-1].start()
                    theirs.close()  # so that its failure ends the wait below
                pipes[path].send(None)
                steps[path].append(pipes[path].recv())
    finally:
        for process in processes:  # before they save
            process.kill()
            process.join()
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", choices=MODELS, default="qwen3_5")
    parser.add_argument("--steps", type=int, default=4, help="of 16 examples; the first is not timed")
    parser.add_argument("--micro-batch-size", type=int, help="default: by tokens, and for padding by length too")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        steps = take_turns(options, Path(folder))
    ours = steps[UNPADDED][1:]
    print("\n| path | padding | tokens/s | its time over no padding's | in single steps | largest gap in loss |")
    print("|---|---|---|---|---|---|")
    for path, (_, *timed) in steps.items():
        seconds, _, tokens, slots = map(sum, zip(*timed, strict=True))
        ratio = seconds / sum(each.seconds for each in ours)
        ratios = [theirs.seconds / own.seconds for theirs, own in zip(timed, ours, strict=True)]
        gap = max(abs(theirs.loss - own.loss) for theirs, own in zip(timed, ours, strict=True))
        figures = f"{1 - tokens / slots:.0%} | {tokens / seconds:.0f} | {ratio:.2f}"
        print(f"| {path} | {figures} | {min(ratios):.2f} to {max(ratios):.2f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
