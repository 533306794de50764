"""The user's recipe, cut down to a few steps that leave nothing behind."""

import copy
import math
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainer.config import Recipe
from trainer.config.schema import ParallelConfig

LARGEST_BATCH = 8
SMALLEST_RATE = 1e-5
"""Below this an update may round to nothing, and a fault in it would not show."""


def short_recipe(given: Recipe, steps: int, folder: Path) -> Recipe:
    """For one process. Warm-up, decay, evaluations and the end of the run all happen within `steps`."""
    args = copy.deepcopy(given)
    args.output_dir, args.parallel = str(folder), ParallelConfig()
    args.callbacks, args.task = (_moved(each, given.output_dir, folder) for each in (args.callbacks, args.task))
    batch = min(max(2, args.train.global_batch_size), LARGEST_BATCH)
    micro = args.train.micro_batch_size and min(args.train.micro_batch_size, batch)
    args.train = replace(args.train, max_steps=steps, num_epochs=None, stop_after_steps=None, compile=False)
    args.train.global_batch_size, args.train.micro_batch_size = batch, micro
    args.optimizer.lr = max(args.optimizer.lr, SMALLEST_RATE)
    args.scheduler.warmup_steps = min(args.scheduler.warmup_steps, steps // 3)
    args.checkpoint = replace(args.checkpoint, save_steps=0, save_minutes=0, save_async=False, load_path=None)
    args.checkpoint.keep_last, args.checkpoint.hf_steps, args.checkpoint.save_hf_weights = 1, 0, False
    args.eval.eval_steps, args.logging.log_steps = min(args.eval.eval_steps, 2), 1
    args.logging.peak_tflops = args.logging.peak_tflops or 1.0  # or each trial would measure it
    for section in (args.tensorboard, args.wandb, args.mlflow, args.profiler, args.telemetry):
        section.enabled = False
    return args


def layout_for(given: Recipe, ranks: int) -> ParallelConfig:
    """The recipe's own, if that many ranks can take it. Sharding gets the ranks that are left."""
    wanted = replace(given.parallel, shard=None)
    return wanted if ranks % math.prod(filter(None, asdict(wanted).values())) == 0 else ParallelConfig()


def with_micro_batch_size(given: Recipe, size: int) -> Recipe:
    args = copy.deepcopy(given)
    args.train.micro_batch_size = size
    return args


def with_layout(given: Recipe, layout: ParallelConfig) -> Recipe:
    args = copy.deepcopy(given)
    args.parallel = layout
    return args


def exact_layouts(given: Recipe, ranks: int) -> tuple[ParallelConfig, ParallelConfig]:
    """Two for which `train.exact` promises the same bits: one with no data parallelism, and one for `ranks` ranks."""
    layout = layout_for(given, ranks)
    if model_parallel_ranks(layout) == ranks:  # none are left to differ in
        layout = ParallelConfig()
    return replace(layout, replicate=1), layout


def model_parallel_ranks(layout: ParallelConfig) -> int:
    return layout.tensor * layout.context * layout.expert


def describe_ranks(layout: ParallelConfig, ranks: int) -> str:
    degrees = [f"{name} {size}" for name, size in asdict(layout).items() if size and size > 1]
    return "one process" if ranks == 1 else f"{ranks} ranks" + f" ({', '.join(degrees)})" * bool(degrees)


def _moved(value: object, old: str, new: Path) -> Any:
    """Paths into the run folder, such as `${output_dir}/samples`, follow it."""
    if isinstance(value, dict):
        return {key: each if key == "_target_" else _moved(each, old, new) for key, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, old, new) for each in value]
    if isinstance(value, str) and (value == old or os.sep in value):
        path, home = (Path(os.path.abspath(os.path.expanduser(each))) for each in (value, old))
        if path.is_relative_to(home) and not Path.cwd().is_relative_to(home):
            return str(new / path.relative_to(home))
    return value
