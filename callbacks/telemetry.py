"""Each rank's timings and sensors, in `telemetry/`."""

from __future__ import annotations

import logging
import socket
import time
from collections import defaultdict
from statistics import median
from typing import TYPE_CHECKING, Any

from callbacks.base import Callback, Metrics, StateDict
from callbacks.gpu_sensors import GpuSensors, nvidia_uuid
from callbacks.micro_batch_timer import MicroBatchTimer

if TYPE_CHECKING:
    from trainer import TrainerState

STEPS, EPOCHS = "telemetry/steps.jsonl", "telemetry/epochs.jsonl"


class Telemetry(Callback):
    """The slowest rank is the one with the most time of its own, in which it does not wait for another."""

    timer: MicroBatchTimer | None = None
    sensors: GpuSensors | None = None
    epoch_time = 0.0

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        trainer = self.trainer
        trainer.world.run_on_rank0(lambda: (trainer.run_folder.path / "telemetry").mkdir(exist_ok=True))
        if trainer.args.telemetry.gpu_sensors and (uuid := nvidia_uuid(trainer.device)):
            try:
                self.sensors = GpuSensors(uuid)
            except ImportError:
                problem = "needs nvidia-ml-py. Run `pip install nvidia-ml-py`, or set it to false."
                raise trainer.args.error("telemetry.gpu_sensors", problem) from None
        blocks = trainer.blocks if trainer.world_size > 1 else []
        self.timer = MicroBatchTimer(trainer.device, trainer.model, blocks)
        self.named: set[int] = set()
        self.on_load(state)

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        self.window: dict[str, float] = defaultdict(float)
        if self.timer:
            self.trainer.run_folder.rewind(STEPS, state.global_step, keys=["slowest_rank", "ranks"])
            self.trainer.run_folder.rewind(EPOCHS, state.global_step, keys=["whole", "seconds"])

    def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
        assert self.timer
        self.began = time.perf_counter() - self.trainer.step.data_wait
        self.timer.begin_step()

    def on_substep_end(self, state: TrainerState, **kwargs: object) -> None:
        assert self.timer
        self.timer.end_micro_batch()

    def on_pre_optimizer_step(self, state: TrainerState, **kwargs: object) -> None:
        assert self.timer
        self.in_passes, self.own = self.timer.end_step()

    def on_step_end(self, state: TrainerState, **kwargs: object) -> None:
        step, seconds = self.trainer.step, time.perf_counter() - self.began
        times = {"step_time": seconds, "data_wait": step.data_wait, "own_time": self.own + step.data_wait}
        for name, value in {**times, "in_passes": self.in_passes, "passes": step.num_micro_batches, "steps": 1}.items():
            self.window[name] += value
        self.epoch_time += seconds
        # Not in `on_epoch_end`, which a resume from this step's checkpoint would call again.
        if step.ends_epoch or state.global_step == state.max_steps:
            line = {"step": state.global_step, "epoch": state.epoch, "whole": step.ends_epoch}
            self.trainer.run_folder.append(
                EPOCHS, {**line, "seconds": self.trainer.world.all_gather_object(self.epoch_time)}
            )
            self.epoch_time = 0.0 if step.ends_epoch else self.epoch_time

    def record_metrics(self) -> Metrics:
        if not self.trainer.state.global_step:
            return {}
        trainer, window, self.window = self.trainer, self.window, defaultdict(float)
        own = {name: window[name] / max(1, window["steps"]) for name in ("step_time", "data_wait", "own_time")}
        own["micro_batch_time"] = window["in_passes"] / max(1, window["passes"])
        own |= self.sensors.read() if self.sensors else {}
        ranks: list[dict[str, Any]] = trainer.world.all_gather_object(
            {"rank": trainer.rank, "host": socket.gethostname(), **own}
        )
        *others, slowest = sorted(ranks, key=lambda rank: rank["own_time"])
        usual = median(rank["own_time"] for rank in others or ranks)
        ratio = slowest["own_time"] / usual if usual else 1.0
        line = {"step": trainer.state.global_step, "slowest_rank": slowest["rank"], "ranks": ranks}
        trainer.run_folder.append(STEPS, line)
        if ratio > trainer.args.telemetry.slow_factor and slowest["rank"] not in self.named:
            self.named.add(slowest["rank"])
            who = f"Rank {slowest['rank']} on {slowest['host']}"
            logging.getLogger("surefoot").warning(f"{who} is the slowest: {ratio:.1f} times the others. See {STEPS}.")
        figures = {"slowest_rank": slowest["rank"], "slowest_ratio": ratio}
        for name in ("micro_batch_time", "gpu_celsius", "gpu_watts"):
            if values := [rank[name] for rank in ranks if name in rank]:
                figures[name] = max(values)
        return {f"telemetry/{name}": value for name, value in figures.items()}

    def on_train_end(self, state: TrainerState, **kwargs: object) -> None:
        if self.timer:
            self.timer.remove()
        if self.sensors:
            self.sensors.close()
        self.timer = self.sensors = None

    on_exception = on_train_end

    def state_dict(self) -> StateDict:
        return {"epoch_time": self.epoch_time}

    def load_state_dict(self, state: StateDict) -> None:
        self.epoch_time = state["epoch_time"]
