"""Speed over the logging window."""

from __future__ import annotations

import logging
import time
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from callbacks.base import Callback, Metrics
from callbacks.peak import peak_tflops

if TYPE_CHECKING:
    from trainer import TrainerState

logger = logging.getLogger("surefoot")


class Timed(NamedTuple):
    """One rank's view of one step."""

    seconds: float
    data_wait: float
    tokens: int
    flops: float
    flops_6n: float
    rollout_time: float


class Throughput(Callback):
    """A step is timed from asking for its data to its update, which leaves out saves, exports and evaluations."""

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        trainer = self.trainer
        self.window: list[Timed] = []
        self.warming_up = True
        peaks = trainer.world.all_gather_object(
            trainer.args.logging.peak_tflops or peak_tflops(trainer.device, trainer.dtype)
        )
        self.peak = fmean(filter(None, peaks)) if all(peaks) else None
        if self.peak is None:
            logger.info("The peak speed of this GPU is not known, so there is no MFU. Set logging.peak_tflops for it.")

    def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
        self.began = time.perf_counter() - self.trainer.step.data_wait - self.trainer.step.rollout_time

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        seconds, step = time.perf_counter() - self.began, self.trainer.step
        flops, flops_6n = self.trainer.count_flops(step)
        if per_token := self.trainer.args.logging.model_flops_per_token:
            flops = per_token * sum(step.lengths)
        self.window.append(Timed(seconds, step.data_wait, step.tokens, flops, flops_6n, step.rollout_time))

    def record_metrics(self) -> Metrics:
        trainer = self.trainer
        # A process's first step starts workers, compiles and allocates. It counts only where there is no other.
        window = self.window[1:] if self.warming_up and len(self.window) > 1 else self.window
        if not window:  # as in the record of step 0
            return {}
        self.window, self.warming_up = [], False
        steps = list(zip(*trainer.world.all_gather_object(window), strict=True))
        # The longest of each step: the other ranks' clocks start only when the last one has its data.
        seconds = sum(max(rank.seconds for rank in ranks) for ranks in steps)
        figures = {
            "step_time": seconds / len(steps),
            "data_wait": fmean(max(rank.data_wait for rank in ranks) for ranks in steps),
            f"{trainer.speed_unit}_per_sec": sum(step.tokens for step in window) / seconds,
        }
        if rollout_time := fmean(max(rank.rollout_time for rank in ranks) for ranks in steps):
            figures["rollout_time"] = rollout_time
        sharing = trainer.world_size / trainer.layout.data_ranks  # ranks that count the same examples
        for suffix in ("", "_6n"):
            flops = sum(getattr(rank, f"flops{suffix}") for ranks in steps for rank in ranks) / sharing
            figures[f"tflops{suffix}"] = flops / trainer.world_size / seconds / 1e12
            if self.peak:
                figures[f"mfu{suffix}"] = figures[f"tflops{suffix}"] / self.peak
        return figures
