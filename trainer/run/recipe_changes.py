"""Telling how a start's recipe differs from the last one's."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from trainer.aliases import Json
from trainer.checkpoint.changes import Changes, is_under
from trainer.config import Recipe, from_dict, to_dict, to_yaml

logger = logging.getLogger("surefoot")

SHAPE_RESULTS = (
    "trainer",
    "task",
    "model",
    "data",
    "train",
    "optimizer",
    "scheduler",
    "ema",
    "eval",
    "generation",
    "spike_guard",
    "callbacks",
    "checkpoint.load_path",
)
ONLY_FOR_STEPS = ("train", "optimizer", "scheduler", "ema", "eval", "generation", "spike_guard")
"""The sections that change nothing once a run has ended."""


def changes_since(path: Path, args: Recipe) -> Changes:
    """Against the `config.yaml` at `path`, which tells of a start that saved no checkpoint."""
    try:
        old = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, yaml.YAMLError):
        return {}
    new = yaml.safe_load(to_yaml(args))
    return dict(_differences(old, new, to_dict(Recipe()), "")) if isinstance(old, dict) else {}


def may_change_results(changes: Changes) -> bool:
    """A stop that is lifted changes none. A new one may come before the steps that were taken last time."""
    lifted = {key for key, (_, new) in changes.items() if key == "train.stop_after_steps" and new is None}
    return any(is_under(key, SHAPE_RESULTS) for key in changes.keys() - lifted)


def warn_if_too_late(changes: Changes, step: int) -> None:
    late = [key for key in changes if is_under(key, (*ONLY_FOR_STEPS, "data.eval")) and key != "train.stop_after_steps"]
    if late:
        advice = "Lengthen the run to go on with the new values, or name another output_dir to start anew."
        logger.warning(f"The run has ended at step {step}, so its results do not reflect {', '.join(late)}. {advice}")


@contextmanager
def as_trained(args: Recipe, stored: Json) -> Iterator[None]:
    """What an ended run writes must name the settings that its weights were trained with."""
    trained, given, held_out = from_dict(stored), {name: getattr(args, name) for name in ONLY_FOR_STEPS}, args.data.eval
    vars(args).update({name: getattr(trained, name) for name in ONLY_FOR_STEPS})
    args.data.eval = trained.data.eval
    try:
        yield
    finally:
        vars(args).update(given)
        args.data.eval = held_out


def _differences(old: object, new: object, default: object, key: str) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """A key that the old recipe lacks, as one of an earlier release may, had its default value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            usual = default.get(name) if isinstance(default, dict) else None
            yield from _differences(old.get(name, usual), new.get(name), usual, f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, (old, new)
