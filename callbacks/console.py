"""A line on the console for each record."""

from __future__ import annotations

import logging
import re
from typing import TYPE_CHECKING

from callbacks.base import Callback, Metrics

if TYPE_CHECKING:
    from trainer import TrainerState

FORMATS = {
    "loss": ".4f",
    "grad_norm": ".3g",
    "lr": ".2e",
    "tokens_per_sec": ",.0f",
    "examples_per_sec": ",.1f",
    "mfu": ".1%",
}
ROLLOUT_FORMATS = {
    "completion_length": ",.1f",
    "entropy": ".3f",
    "kl": ".3g",
    "truncated_ratio": ".0%",
    "zero_std_ratio": ".0%",
}
"""For a run that trains on rewards. Its loss is near zero however it does, so these come before it."""
LEFT_TO_THE_FILE = re.compile(
    r"step|epoch|tokens|examples|step_time|data_wait|tflops(_6n)?|mfu_6n|(memory|moe|telemetry)/.*"
)


class ConsoleLogger(Callback):
    def on_log(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        formats = FORMATS
        if "reward" in metrics and "completion_length" in metrics:
            parts = [name for name in metrics if name.startswith("reward/")]
            formats = dict.fromkeys(["reward", *parts], ".4f") | ROLLOUT_FORMATS | FORMATS
        names = [name for name in formats if name in metrics]
        names += [name for name in metrics if name not in formats and not LEFT_TO_THE_FILE.fullmatch(name)]
        figures = "  ".join(f"{name} {metrics[name]:{formats.get(name, '.4f')}}" for name in names)
        logging.getLogger("surefoot").info(f"step {state.global_step}/{state.max_steps}  {figures}")
