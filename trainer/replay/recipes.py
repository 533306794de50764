"""The user's recipe as the run had it at a step, for the ranks at hand and with nothing that leaves a trace."""

import copy
import math
import os

from trainer.aliases import Json
from trainer.checkpoint.changes import FIXED, FREE, is_under
from trainer.config import Recipe, from_dict, to_dict
from trainer.config.read import COMMAND_LINE
from trainer.config.schema import ParallelConfig
from trainer.data.cache import cache_folder
from trainer.parallel.dims import Degrees
from trainer.replay.history import History
from trainer.replay.scratch import Scratch
from trainer.run.conditions import MEMORY_SETTINGS, Arithmetic
from trainer.run.folder import RECIPE, Event
from trainer.run.recipe_changes import changes_since
from trainer.urls import as_url

PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float8": "fp8"}
KNOWN_BY_CONTENT = ("model.name_or_path", "model.revision", "model.tokenizer")
"""These may name the same thing in another way. The digests in the run's events tell."""


def recorded_settings(given: Recipe, start: Event) -> Json:
    """The values that replace the recipe's. The command line has the last word on memory and precision."""
    arithmetic = Arithmetic.from_event(start)
    settings = start["settings"] | {"train.precision": PRECISIONS[arithmetic.precision]}
    chosen = [key for key in MEMORY_SETTINGS if given.places.get(key) == COMMAND_LINE]
    if given.places.get("train.precision") == COMMAND_LINE and given.train.precision != "auto":
        chosen.append("train.precision")
    return {key: value for key, value in settings.items() if key not in chosen}


def recipe_at(given: Recipe, start: Event, ranks: int) -> Recipe:
    """For the steps that the process of `start` took."""
    values = to_dict(given)
    for key, value in recorded_settings(given, start).items():
        section, _, name = key.partition(".")
        values[section][name] = value
    args = from_dict(values)
    args.places = given.places
    args.parallel = _fit_layout(Arithmetic.from_event(start).layout, ranks)
    return args


def without_traces(recipe: Recipe, history: History, scratch: Scratch) -> Recipe:
    """All ranks call this together."""
    args = copy.deepcopy(recipe)
    args.output_dir = str(scratch.path)
    args.callbacks = scratch.redirect(args.callbacks, models_too=True)  # A callback may have saved that model.
    args.task = scratch.redirect(args.task, models_too=False)  # A teacher is only read, and may be large.
    if scratch.within_run(cache_folder(args)) is not None:
        args.data.cache_dir = str(scratch.path / "cache")
    args.checkpoint.load_path = as_url(history.checkpoint) if history.checkpoint else None
    args.checkpoint.save_async = args.checkpoint.save_hf_weights = False
    args.checkpoint.hf_steps = args.debug.gc_steps = 0
    args.checkpoint.keep_last = 1
    args.checkpoint.extra_files = []
    args.eval.best_metric = args.eval.patience = None
    if not args.callbacks and ":" not in args.trainer:  # Only a user's code could let an evaluation steer training.
        args.data.eval = None
    args.logging.peak_tflops = args.logging.peak_tflops or 1.0  # or it would be measured
    for section in (args.tensorboard, args.wandb, args.mlflow, args.profiler, args.telemetry, args.spike_guard):
        section.enabled = False
    return args


def check_same_run(args: Recipe, history: History) -> None:
    """Where no checkpoint is loaded, which would refuse another run's recipe. `args` are the built trainer's."""
    for key, (old, new) in changes_since(history.folder / RECIPE, args).items():
        if not is_under(key, FIXED) or is_under(key, (*FREE, *KNOWN_BY_CONTENT)):
            continue
        if key in ("trainer", "optimizer.name") and str(old).rpartition(":")[2] == str(new).rpartition(":")[2]:
            continue  # The class's file has moved.
        is_folder = isinstance(new, str) and os.path.isdir(os.path.expanduser(new))
        if is_under(key, ("task",)) and (is_folder or args.output_dir in str(new)):
            continue  # A frozen model has moved, or the path is redirected.
        raise args.error(key, f"is {new!r}, but {history.folder} was trained with {old!r}. Put it back.")


def _fit_layout(recorded: Degrees, ranks: int) -> ParallelConfig:
    """The run's own on as many ranks. On others, those of its degrees that fit, and sharding for the rest."""
    if math.prod(recorded.values()) == ranks:
        return ParallelConfig(**recorded)
    for left_out in (("shard",), ("shard", "replicate")):
        degrees = {name: size for name, size in recorded.items() if name not in left_out}
        if ranks % math.prod(degrees.values()) == 0:
            return ParallelConfig(**degrees)
    return ParallelConfig()
