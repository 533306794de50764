"""The planned figures of configs/long_context.yaml, against real steps with random weights."""

import argparse
import importlib
import json
import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import yaml

from gpu_parts.processes import Failed, Task
from gpu_parts.workloads import TOY, Settings, generate_long_rows, save_random_model

RECIPE = Path(__file__).resolve().parents[2] / "configs" / "long_context.yaml"
GIB = 2**30
CONTEXT = GIB
"""What CUDA itself takes of a card, beside torch's allocator."""


class Claim(NamedTuple):
    tokens: int
    card: str
    """As `surefoot plan --device` names it."""
    layers: int | None = None
    """Fewer than the model's, unless --full-depth. Only the weights and the host's memory depend on it."""


CLAIMS = (Claim(80_000, "24GiB"), Claim(400_000, "h100", layers=2))  # 32 layers would take minutes for each step.
TOY_CLAIM = Claim(256, "24GiB")


def run_long_context(options: argparse.Namespace, _deadline: float) -> dict[str, object]:
    """Each claim has --minutes to itself."""
    config: Settings = yaml.safe_load(RECIPE.read_text())["model"]["config"]
    results = {}
    for claim in [TOY_CLAIM] if options.simulate else CLAIMS:
        sizes = config | (TOY if options.simulate else {})
        if claim.layers and not options.full_depth:
            sizes["num_hidden_layers"] = claim.layers
        deadline = time.monotonic() + 60 * options.minutes
        with tempfile.TemporaryDirectory() as model:
            try:
                Task(partial(_save, sizes, Path(model))).result(deadline)
                result = Task(partial(_measure, claim, model, options.simulate)).result(deadline)
            except Failed as failure:
                result = {"passed": False, "error": str(failure)}
        name = f"{claim.tokens:,} tokens on {claim.card}, {sizes['num_hidden_layers']} layers"
        print(f"{name}: {json.dumps(result)}", flush=True)
        results[name] = result
    measured = {name: each for name, each in results.items() if "skipped" not in each}
    confirmed = [
        name for name, each in measured.items() if each["passed"] and each["quantized"] and not options.simulate
    ]
    return {"passed": all(each["passed"] for each in measured.values()), "confirmed": confirmed, **results}


def _save(config: Settings, model: Path, _folder: Path) -> None:
    save_random_model(config, model)


def _measure(claim: Claim, model: str, simulate: bool, folder: Path) -> dict[str, object]:
    import torch

    from trainer import build_trainer, load_config
    from trainer.config.extras import missing_extra
    from trainer.device import claim_device
    from trainer.forward import tiles
    from trainer.plan.devices import find_device
    from trainer.plan.estimate import estimate

    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in generate_long_rows(2, claim.tokens)))
    changes = [f"output_dir={folder / 'run'}", f"model.name_or_path={model}", f"data.train={rows}"]
    changes += [f"data.max_seq_len={claim.tokens}", "train.global_batch_size=1", "logging.log_steps=1"]
    args = load_config(RECIPE, [*changes, "checkpoint.save_hf_weights=false", "logging.peak_tflops=1000"])
    args.model.config = {}
    card = find_device(claim.card)
    if missing_extra("bitsandbytes", "bitsandbytes"):  # The activations can still be measured, beside dense weights.
        args.model.quantize = None
    if simulate:
        tiles.LONG_SEQUENCE["cuda"], tiles.TILE["cuda"] = 128, 64
    plan = estimate(args, 1, card)  # It forks, so before this process has touched the GPU.
    if simulate:
        importlib.import_module("tests.simulated_device").install()
    device = claim_device()
    gpu = torch.get_device_module(device)
    total = gpu.get_device_properties(device).total_memory
    result: dict[str, object] = {
        "quantized": bool(args.model.quantize),
        "planned_gib": plan.peak_bytes_per_rank / GIB,
        "planned_host_gib": plan.host_bytes_per_rank / GIB,
    }
    if plan.peak_bytes_per_rank > 0.9 * total or plan.host_bytes_per_rank > 0.9 * psutil.virtual_memory().available:
        return result | {"skipped": "this machine's GPU or its host has too little memory"}
    # A larger card must do with the smaller one's memory, gaps between allocations included.
    if args.model.quantize and not simulate:
        assert card.memory is not None
        gpu.set_per_process_memory_fraction(min(1.0, (card.memory - CONTEXT) / total))
    trainer = build_trainer(args)
    loading = gpu.max_memory_allocated()
    gpu.reset_peak_memory_stats()
    trainer.train()
    peak, last = gpu.max_memory_allocated(), trainer.state.log_history[-1]
    return result | {
        "passed": abs(plan.peak_bytes_per_rank - peak) <= 0.15 * peak and math.isfinite(last["loss"]),
        "measured_gib": peak / GIB,
        "reserved_gib": gpu.max_memory_reserved() / GIB,
        "loading_gib": loading / GIB,
        "step_seconds": last["step_time"],
    }
