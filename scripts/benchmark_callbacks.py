"""Time the default callbacks inside real training steps, and fail if they take 1% of a step or more.

    python scripts/benchmark_callbacks.py [--model HuggingFaceTB/SmolLM2-135M] [--steps 6] [key=value ...]

Two whole runs differ by more than the callbacks cost, so this times the calls themselves. A record is made in every
step, ten times as often as by default.
"""

import argparse
import functools
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from trainer import BaseTrainer, load_config

LIMIT = 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6, help="steps to time, after one to warm up")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as telemetry.enabled=true")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        recipe = {
            "output_dir": str(Path(folder, "run")),
            "model": {"name_or_path": options.model},
            "data": {"train": {"path": "${stdlib:argparse.py}", "format": "text"}, "max_seq_len": 128},
            "train": {"max_steps": options.steps + 2, "global_batch_size": 4},
            "logging": {"log_steps": 1},
        }
        trainer = BaseTrainer(load_config(recipe, [f"data.cache_dir={folder}", *options.overrides]))
        spent = run_timed(trainer, last=options.steps + 1)

    step = fmean(record["step_time"] for record in list(trainer.state.log_history)[1:])
    for name, seconds in sorted(spent.items(), key=lambda item: -item[1]):
        print(f"{name:24} {1000 * seconds / options.steps:8.3f} ms a step")
    cost = sum(spent.values()) / options.steps
    print(f"The callbacks take {1000 * cost:.2f} ms of a {1000 * step:.0f} ms step: {cost / step:.3%}.")
    return int(cost / step >= LIMIT)


class Enough(Exception):
    """Leaves the run before its last step, whose checkpoint and export would take longer than all the rest."""


def run_timed(trainer: BaseTrainer, last: int) -> dict[str, float]:
    """Seconds in steps 2 to `last`, for each hook with the loop over the callbacks, and for making the record."""
    spent: dict[str, float] = defaultdict(float)

    def timed(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        number = trainer.step.number if trainer.step else 0
        if number > last:
            raise Enough
        began = time.perf_counter()
        result = function(*args, **kwargs)
        if number > 1:
            spent[name] += time.perf_counter() - began
        return result

    def wrap(owner: object, method: str, name: str) -> None:
        setattr(owner, method, functools.partial(timed, name, getattr(owner, method)))

    call = trainer.hooks.call
    trainer.hooks.call = lambda hook, **details: timed(hook, call, hook, **details)  # type: ignore[method-assign]
    wrap(trainer.requests, "agree", "agreeing on requests")
    wrap(trainer.record, "finish", "making the record")
    for callback in trainer.callbacks:
        wrap(callback, "record_metrics", "record_metrics")
    try:
        trainer.train()
    except Enough:
        return spent
    raise RuntimeError("The run ended before all steps were timed.")


if __name__ == "__main__":
    sys.exit(main())
