"""A GRPO step beside TRL's `GRPOTrainer`: 2 of GSM8K's questions, with 8 samples of exactly 32 tokens each.

    python scripts/benchmark_grpo.py data/gsm8k/train.jsonl [--precision fp32] [--clock cpu]

Each contender runs in a process of its own, on one thread, with fp32 master weights and fused AdamW. Linux only.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:  # What Surefoot sets on import must not reach the peer.
    from trainer.aliases import Json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, TOKENS, RATE = 2, 8, 32, 1e-6
OURS = "Surefoot, defaults"
PLAIN: "Json" = {"gradient_checkpointing": False}
TRL: dict[str, "Json"] = {
    "TRL, defaults": {},
    "TRL, no checkpointing, micro-batch 8": PLAIN,
    "TRL, no checkpointing, micro-batch 2": PLAIN | {"per_device_train_batch_size": 2},
    "TRL, no checkpointing, micro-batch 8, eager attention": PLAIN | {"attention": "eager"},
    "TRL, no checkpointing, micro-batch 4, eager attention": (
        PLAIN | {"per_device_train_batch_size": 4, "attention": "eager"}
    ),
    "TRL, no checkpointing, micro-batch 4, static cache": (
        PLAIN | {"per_device_train_batch_size": 4, "cache_implementation": "static"}
    ),
}
ON_GPU = torch.cuda.is_available()


def reward(completion_ids: list[list[int]], **columns: object) -> list[float | None]:
    """Arbitrary, so that every group has a signal."""
    if any(len(ids) != TOKENS for ids in completion_ids):
        raise ValueError(f"A completion does not have {TOKENS} tokens.")
    return [sum(ids) % 101 / 100 for ids in completion_ids]


class Stopwatch:
    """Notes the end of each step, and the peak memory up to there."""

    def __init__(self, clock: str) -> None:
        self.clock = time.process_time if clock == "cpu" else time.perf_counter
        self.ends: list[float] = []
        self.peak = 0

    def step_done(self) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.ends.append(self.clock())
        resident = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        self.peak = torch.cuda.max_memory_allocated() if ON_GPU else resident


def run_surefoot(rows: list[dict[str, object]], folder: Path, precision: str, watch: Stopwatch) -> None:
    from callbacks import Callback
    from trainer import TrainerState, build_trainer, load_config

    class Timed(Callback):
        def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
            watch.step_done()

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "output_dir": str(folder / "run"),
        "trainer": "grpo",
        "task": {"rewards": {"arbitrary": f"{__file__}:reward"}, "group_size": SAMPLES},
        "model": {"name_or_path": MODEL},
        "data": {"train": str(folder / "rows.jsonl"), "shuffle": False, "cache_dir": str(folder / "cache")},
        "generation": {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS},
        "train": {"global_batch_size": PROMPTS, "precision": precision},
        "optimizer": {"lr": RATE},
        "checkpoint": {"save_hf_weights": False},
    }
    build_trainer(load_config(recipe), [Timed()]).train()


def run_trl(rows: list[dict[str, object]], folder: Path, precision: str, watch: Stopwatch, name: str) -> None:
    import datasets
    import transformers
    import trl

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            watch.step_done()

    settings = {"per_device_train_batch_size": 8, **TRL[name]}
    loading = {"dtype": torch.float32, "attn_implementation": settings.pop("attention", None)}
    config = trl.GRPOConfig(
        str(folder / "run"),
        model_init_kwargs=loading,
        num_generations=SAMPLES,
        gradient_accumulation_steps=PROMPTS * SAMPLES // settings["per_device_train_batch_size"],
        max_completion_length=TOKENS,
        generation_kwargs={"min_new_tokens": TOKENS},
        num_train_epochs=1,
        shuffle_dataset=False,
        learning_rate=RATE,
        bf16=precision == "bf16",
        use_cpu=not ON_GPU,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    trl.GRPOTrainer(MODEL, reward, config, datasets.Dataset.from_list(rows), callbacks=[Timed()]).train()


def contend(options: argparse.Namespace) -> None:
    lines = options.data.read_text(encoding="utf-8").splitlines()[: PROMPTS * options.steps]
    rows: list[dict[str, object]] = [
        {"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines
    ]
    watch = Stopwatch(options.clock)
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # for the peer too: it plans anew for each shape
    with tempfile.TemporaryDirectory() as folder:
        if options.contender == OURS:
            run_surefoot(rows, Path(folder), options.precision, watch)
        else:
            run_trl(rows, Path(folder), options.precision, watch, options.contender)
    assert len(watch.ends) == options.steps, f"{options.contender} took {len(watch.ends)} steps"
    print("\n" + json.dumps([(watch.ends[-1] - watch.ends[0]) / (options.steps - 1), watch.peak]))


def measure(name: str) -> tuple[float, int]:
    """The seconds of a step, and the peak in bytes."""
    done = subprocess.run([sys.executable, *sys.argv, "--contender", name], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed:\n{done.stderr[-4000:]}")
    seconds, peak = json.loads(done.stdout.splitlines()[-1])
    print(f"{name}: {seconds:.2f} s, {peak / 1e9:.2f} GB", file=sys.stderr)
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu suits a busy machine")
    parser.add_argument("--contender", choices=[OURS, *TRL], help="run this one alone")
    options = parser.parse_args()
    if options.contender:
        return contend(options)
    first, peers, last = measure(OURS), {name: measure(name) for name in TRL}, measure(OURS)
    ours = statistics.fmean([first[0], last[0]]), max(first[1], last[1])
    print("| trainer | seconds a step | Surefoot's lead | peak GB |\n|---|---|---|---|")
    for name, (seconds, peak) in {OURS: ours, **peers}.items():
        print(f"| {name} | {seconds:.2f} | {seconds / ours[0]:.2f} | {peak / 1e9:.2f} |")


if __name__ == "__main__":
    main()
