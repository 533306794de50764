"""The built-in callbacks, in the order in which they run. Users' callbacks follow them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from callbacks.base import Callback
from callbacks.best_model import BestModel
from callbacks.checkpoint import Checkpointer
from callbacks.console import ConsoleLogger
from callbacks.evaluation import Evaluator
from callbacks.export import Exporter
from callbacks.garbage import GarbageCollector
from callbacks.memory_advice import MemoryAdvice
from callbacks.memory_monitor import MemoryMonitor
from callbacks.metrics_file import MetricsFile
from callbacks.mlflow_tracker import MlflowTracker
from callbacks.moe_monitor import MoeMonitor
from callbacks.profiler import Profiler
from callbacks.progress import ProgressBar
from callbacks.samples_file import SamplesFile
from callbacks.spike_guard import SpikeGuard
from callbacks.step_recorder import StepRecorder
from callbacks.telemetry import Telemetry
from callbacks.tensorboard_tracker import TensorBoardTracker
from callbacks.throughput import Throughput
from callbacks.wandb_tracker import WandbTracker

if TYPE_CHECKING:
    from trainer import Recipe


def built_in_callbacks(args: Recipe) -> list[Callback]:
    wanted: list[tuple[type[Callback], object]] = [
        (GarbageCollector, args.debug.gc_steps),
        (Throughput, args.logging.report_throughput),  # whatever follows in `on_step_end` is not timed
        (StepRecorder, True),
        (Telemetry, args.telemetry.enabled),
        (MemoryMonitor, args.memory_monitor.enabled),
        (MoeMonitor, args.moe_monitor.enabled),
        (Profiler, args.profiler.enabled),
        (SpikeGuard, args.spike_guard.enabled),
        (Evaluator, True),
        (SamplesFile, True),  # a tracker that finds a record in the metrics file must find its samples
        (MetricsFile, True),
        (TensorBoardTracker, args.tensorboard.enabled),  # trackers catch up from the metrics file
        (Checkpointer, True),
        (BestModel, args.eval.best_metric),
        (Exporter, args.checkpoint.save_hf_weights or args.checkpoint.hf_steps),
        (WandbTracker, args.wandb.enabled),  # at the end they wait for their servers, so the exports come first
        (MlflowTracker, args.mlflow.enabled),
        (ConsoleLogger, True),
        (ProgressBar, True),
        (MemoryAdvice, True),
    ]
    return [kind() for kind, enabled in wanted if enabled]
