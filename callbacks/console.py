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
LEFT_TO_THE_FILE = re.compile(
    r"step|epoch|tokens|examples|step_time|data_wait|tflops(_6n)?|mfu_6n|(memory|moe|telemetry)/.*"
)


class ConsoleLogger(Callback):
    def on_log(self, state: TrainerState, *, metrics: Metrics, **kwargs: object) -> None:
        names = [name for name in FORMATS if name in metrics]
        names += [name for name in metrics if name not in FORMATS and not LEFT_TO_THE_FILE.fullmatch(name)]
        figures = "  ".join(f"{name} {metrics[name]:{FORMATS.get(name, '.4f')}}" for name in names)
        logging.getLogger("surefoot").info(f"step {state.global_step}/{state.max_steps}  {figures}")
