"""QLoRA against dense LoRA in bf16: the blocks' weights, and each rank's peak memory. CPU and Linux only.

python scripts/measure_qlora.py --model HuggingFaceTB/SmolLM2-360M --shards 1 2

It exits with 1 unless the blocks' weights are under 0.3 of their bf16 size, and both peaks are lower.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measure_memory import take_peak

LARGEST_SHARE = 0.3
MEMORY = ("blocks' weights", "peak in loading", "peak in training")
LOSSES = ("first loss", "last loss")


def run_rank(model: str, quantize: str | None, folder: Path) -> None:
    import peft  # noqa: F401

    from trainer import BaseTrainer, load_config
    from trainer.model import nf4
    from trainer.parallel.dtensor import to_local

    nf4.levels()  # Both kinds of run start from the same imports.
    recipe = {
        "output_dir": str(folder / "run"),
        "model": {"name_or_path": model, "lora": {"r": 16}, "quantize": quantize},
        "data": {"train": str(folder / "rows.jsonl"), "max_seq_len": 128},
        "train": {"max_steps": 3, "global_batch_size": 4, "precision": "bf16", "activation_checkpointing": True},
        "optimizer": {"lr": 5e-4},
        "logging": {"report_throughput": False, "log_steps": 1},
    }
    imports = take_peak()
    trainer = BaseTrainer(load_config(recipe))
    loading = take_peak()
    frozen = (weight for block in trainer.blocks for weight in block.parameters() if not weight.requires_grad)
    weights = sum(to_local(weight).nbytes for weight in frozen) / 2**30
    trainer.train()
    figures = dict(zip(MEMORY, (weights, loading - imports, take_peak() - imports), strict=True))
    figures |= {name: trainer.state.log_history[at]["loss"] for name, at in zip(LOSSES, (0, -1), strict=True)}
    (folder / f"figures{trainer.rank}.json").write_text(json.dumps(figures))


def measure(model: str, shards: int, quantize: bool) -> dict[str, float]:
    """The most of any rank."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = (" ".join(f"{a} and {b} make {a + b}." for b in range(8)) for a in range(12))
        (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        launch += ["--nproc-per-node", str(shards), "--", __file__, "--model", model, "--worker", name]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "SUREFOOT_CACHE": str(folder / "cache")}
        environment.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**17))  # Else glibc keeps freed tensors for later.
        subprocess.run(launch + ["--quantize=nf4"] * quantize, check=True, stdout=sys.stderr, env=environment)
        ranks = [json.loads((folder / f"figures{rank}.json").read_text()) for rank in range(shards)]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--quantize", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_rank(options.model, options.quantize, options.worker)
        return 0
    print("MiB on a rank. A peak is of resident memory, less that of the imports.\n")
    print("| shards | | LoRA | QLoRA | ratio |\n|---|---|---|---|---|")
    passed = True
    for shards in options.shards:
        dense, ours = (measure(options.model, shards, quantize) for quantize in (False, True))
        for name, limit in zip(MEMORY, (LARGEST_SHARE, 1, 1), strict=True):
            ratio = ours[name] / dense[name]
            passed &= ratio < limit
            print(f"| {shards} | {name} | {dense[name] * 1024:,.0f} | {ours[name] * 1024:,.0f} | {ratio:.3f} |")
        for name in LOSSES:
            print(f"| {shards} | {name} | {dense[name]:.3f} | {ours[name]:.3f} | |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
