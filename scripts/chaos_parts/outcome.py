"""What a run has left in its folder, read with torch alone."""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

TIMED = ("step_time", "data_wait", "tokens_per_sec", "tflops", "mfu", "memory/")


def logged_step(run: Path) -> int:
    lines = _whole_lines(run / "metrics.jsonl")
    return json.loads(lines[-1])["step"] if lines else 0


def start_steps(run: Path) -> list[int]:
    """The step from which each start of the run went on, if it came that far."""
    lines = _whole_lines(run / "events.jsonl")
    return [json.loads(line)["step"] for line in lines if '"event": "start"' in line or '"event": "resume"' in line]


def read_outcome(run: Path, last_step: int) -> dict[str, dict[str, object]]:
    """All that must be bit-identical, in parts that each have named items."""
    checkpoint = run / "checkpoints" / f"step_{last_step}"
    tensors = _read_tensors(checkpoint)
    scalars = torch.load(checkpoint / "rank_0.pt", weights_only=True)["optimizer"]
    exported = (run / "hf" / "latest" / "model.safetensors").read_bytes()
    return {
        "final weights": {"the export": exported, **_starting_with("model.", tensors)},
        "optimizer state": {**_starting_with("optimizer.", tensors), **_optimizer_scalars(scalars["state"])},
        "metrics.jsonl": _untimed_lines(run / "metrics.jsonl"),
        "steps.jsonl": _untimed_lines(run / "steps.jsonl"),
    }


def first_difference(ours: dict[str, object], expected: dict[str, object]) -> str | None:
    if not expected:
        return "nothing to compare"
    return next((name for name in {**expected, **ours} if ours.get(name) != expected.get(name)), None)


def _read_tensors(checkpoint: Path) -> dict[str, bytes]:
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stored.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return {name: tensor.flatten().view(torch.uint8).numpy().tobytes() for name, tensor in tensors.items()}


def _starting_with(prefix: str, tensors: dict[str, bytes]) -> dict[str, bytes]:
    return {name: bits for name, bits in tensors.items() if name.startswith(prefix)}


def _optimizer_scalars(state: dict[str, dict[str, object]]) -> dict[str, float]:
    """Such as AdamW's count of steps, which are not among the shards."""
    return {
        f"optimizer.{name}.{key}": float(value)
        for name, values in state.items()
        for key, value in values.items()
        if isinstance(value, (torch.Tensor, int, float))
    }


def _untimed_lines(path: Path) -> dict[str, object]:
    return {
        f"line {number}": {key: value for key, value in json.loads(line).items() if not key.startswith(TIMED)}
        for number, line in enumerate(_whole_lines(path), 1)
    }


def _whole_lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1] if path.exists() else []
