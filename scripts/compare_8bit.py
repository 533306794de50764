"""How far adamw_8bit and bitsandbytes' AdamW8bit stray from AdamW on the same noisy gradients, and a step's time.

python scripts/compare_8bit.py
"""

import argparse
import json
import time

import torch
from torch.optim import Optimizer

from trainer.config import require_extra
from trainer.optim.adamw_8bit import AdamW8bit

SHAPE = (64, 256)


def errors(kinds: dict[str, type[Optimizer]], steps: int, spread: float) -> dict[str, dict[str, float]]:
    """Rows and columns have log-normal scales, whose logarithms have the standard deviation `spread`."""
    torch.manual_seed(0)
    scale = 1e-4 * (spread * (torch.randn(SHAPE[0], 1) + torch.randn(SHAPE[1]))).exp()
    mean = 0.1 * torch.randn(SHAPE)
    weights = {name: torch.zeros(SHAPE, requires_grad=True) for name in kinds}
    optimizers = [kind([weights[name]], weight_decay=0.0) for name, kind in kinds.items()]  # type: ignore[call-arg]
    for _ in range(steps):
        gradient = scale * (mean + torch.randn(SHAPE))
        for weight, optimizer in zip(weights.values(), optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    moves = {name: weight.detach() for name, weight in weights.items()}
    exact = moves.pop("adamw")
    return {
        name: {
            "error": round(float((move - exact).norm() / exact.norm()), 3),
            "length": round(float(move.norm() / exact.norm()), 3),
        }
        for name, move in moves.items()
    }


def nanoseconds(kinds: dict[str, type[Optimizer]]) -> dict[str, float]:
    """Of CPU time, for an element in a step."""
    weight = torch.zeros(2048, 2048, requires_grad=True)
    weight.grad = torch.randn(weight.shape)
    times = {}
    for name, kind in kinds.items():
        optimizer = kind([weight], **{"fused": True} if name == "adamw" else {})  # type: ignore[arg-type]
        optimizer.step()
        began = time.process_time()
        for _ in range(5):
            optimizer.step()
        times[name] = round((time.process_time() - began) / 5 / weight.numel() * 1e9, 1)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()

    torch.set_num_threads(1)
    theirs = require_extra("bitsandbytes", "bitsandbytes", "This comparison").optim.AdamW8bit
    kinds = {"adamw": torch.optim.AdamW, "adamw_8bit": AdamW8bit, "bitsandbytes": theirs}
    for spread in (0.3, 1.5):
        print(json.dumps({"spread": spread, **errors(kinds, options.steps, spread)}))
    print(json.dumps({"nanoseconds": nanoseconds(kinds)}))


if __name__ == "__main__":
    main()
