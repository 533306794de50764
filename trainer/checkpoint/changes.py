"""Which changes to a recipe a resume applies, and which it refuses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.aliases import Json
from trainer.config import Recipe, from_dict, to_dict
from trainer.config.data import DataConfig
from trainer.data.row import RefusedRowError
from trainer.errors import UserError

logger = logging.getLogger("surefoot")

Changes = dict[str, tuple[object, object]]
"""The old and new value of each key of the recipe that has changed."""

# These decide what the weights are, or which batch each step gets.
FIXED = ("trainer", "task", "model", "data", "train.seed", "train.global_batch_size", "optimizer.name")
FREE = ("model.fast_path", "model.lora.merge", *(f"data.{key}" for key in DataConfig.FREE_ON_RESUME))
FIXED_IF_EXACT = (
    "train.micro_batch_size",
    "model.fast_path",
    "parallel.tensor",
    "parallel.context",
    "parallel.expert",
    "generation.batch_size",
)
"""These change only the rounding, which is part of what an exact run is."""
START_ANEW = "Put it back, or start a new run in another output_dir, from an export of this one if you like."


def compare_recipes(args: Recipe, stored: Json, folder: Path) -> Changes:
    """A change that would make it another run is an error."""
    old, new = _flatten(to_dict(from_dict(stored))), _flatten(to_dict(args))
    changes = {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}
    for key, (before, now) in changes.items():
        if is_under(key, FIXED) and not is_under(key, FREE):
            raise args.error(key, f"is {now!r}, but {folder} was trained with {before!r}. {START_ANEW}")
        if key in FIXED_IF_EXACT and old["train.exact"] and new["train.exact"]:
            problem = f"is {now!r}, but {folder} was trained with {before!r}, which is part of a run with train.exact"
            raise args.error(key, f"{problem}. Put it back, or set train.exact=false to go on with other rounding.")
    return changes


def check_changed_examples(args: Recipe, stored: Json, step: int, folder: Path) -> None:
    """For a checkpoint that was trained on other examples: an error, unless the recipe says to go on."""
    if args.data.changed_at_step is not None and step <= args.data.changed_at_step:
        logger.warning(f"The examples have changed since step {step}. The run goes on with the new ones.")
        return
    problem = f"no longer gives the examples that {folder} was trained on"
    go_on = f"To go on from step {step} with the new examples, set data.changed_at_step={step}"
    if "changed_at_step" in stored["data"]:
        raise args.error("data.train", f"{problem}: the data or its encoding has changed. {START_ANEW} {go_on}")
    raise args.error(
        "data.train",
        f"{problem}. Release 1 began this run, and Surefoot has since fixed how some rows become examples: chat masks, "
        "stop tokens, reasoning, tool calls, columns that it ignored, equal pairs and code pages. Unless you changed "
        f"the data or its settings, such a fix is the cause. {go_on}",
    )


@contextmanager
def explaining_new_refusals(args: Recipe) -> Iterator[None]:
    """Around the reading of the data, for a run that has already been trained on it."""
    try:
        yield
    except RefusedRowError as error:
        if not args.origin.legacy:
            raise
        raise UserError(
            f"{error}\nRelease 1 began this run, and a fix since then refuses rows that it misread. "
            "Unless you changed the data, that is the cause."
        ) from None


def is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _flatten(values: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
