"""What a classifier predicts: one class, a set of classes, or scores. The recipe says which, or else the data."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, cast, get_args

import numpy as np
from transformers import PreTrainedConfig

from trainer import Recipe, RowError, UserError
from trainer.tasks.label_cells import LIST, SCORE, Item, as_number, classes_of, items_of, name_of
from trainer.tasks.labels import LIST_THEM, Labels, choose_classes, own_labels, read_labels, sort_labels

logger = logging.getLogger("surefoot")

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
SINGLE, MULTI, REGRESSION = get_args(ProblemType)
MISSING = ("", "null", "none", "nan", "n/a", "na", "inf")
IF_MULTI_HOT = "If it has a 0 or a 1 for each class, give every row as many, and set task.multi_hot: true."


@dataclass
class Targets:
    problem_type: ProblemType
    labels: Labels
    """The model's outputs."""
    multi_hot: bool = False

    def vector_of(self, label: object) -> np.ndarray:
        """For regression and multi-label classification: a target for each output."""
        size = len(self.labels.ids)
        if self.problem_type == MULTI and not self.multi_hot:
            ids = [self.labels.id_of(name) for name in classes_of(label)]
            numbers = [as_number(item) for item in items_of(label)]
            if max(numbers.count(0), numbers.count(1)) > 1:
                raise RowError(f"the label {label!r:.60} is read as a list of classes, and repeats one. {IF_MULTI_HOT}")
            return np.isin(np.arange(size), ids).astype(np.float32)
        is_list = self.multi_hot or name_of(label).startswith("[")
        numbers = [as_number(item) for item in (items_of(label) if is_list else [label])]
        if len(numbers) != size or None in numbers:
            wanted = "a number, such as 4.5" if size == 1 else f"a list of {size} numbers, one for each output"
            raise RowError(f"the label must be {wanted}, not {label!r:.60}.")
        vector = np.array(numbers, np.float32)
        if self.multi_hot and not 0 <= vector.min() <= vector.max() <= 1:
            raise RowError(f"the label must have a value from 0 to 1 for each class, not {label!r:.60}.")
        return vector

    def settings(self) -> dict[str, object]:
        """The `task` section that gives these without the data. For one class it is as release 1 stored it."""
        settings: dict[str, object] = {"labels": list(self.labels.ids)}
        if self.problem_type != SINGLE:
            settings["problem_type"] = self.problem_type
        return settings | ({"multi_hot": self.multi_hot} if self.problem_type == MULTI else {})


def choose_targets(
    args: Recipe, config: PreTrainedConfig, names: list[str], problem_type: str | None, multi_hot: bool | None
) -> Targets:
    """The last three are the recipe's. The training data is read only if they leave something open."""
    if multi_hot is not None and problem_type not in (None, MULTI):
        raise args.error("task.multi_hot", f"is set, but task.problem_type is {problem_type}. Remove one of them.")
    is_single = bool(names) or args.origin.legacy  # Release 1 took every label for a class, 1.5 too.
    problem_type = problem_type or (MULTI if multi_hot is not None else SINGLE if is_single else _in_model_config(args))
    if not names or (problem_type == MULTI and multi_hot is None):
        found = read_labels(args)
        if is_guessed := problem_type is None:
            problem_type = _guess(found, own_labels(config))
        if problem_type == SINGLE:
            advice = f"Set task.problem_type to {REGRESSION} or to {MULTI}. {LIST_THEM}"
            names = choose_classes(args, config, found, advice if is_guessed else None)
        elif problem_type == MULTI:
            multi_hot = _is_multi_hot(found) if multi_hot is None else multi_hot
            names = names or _multi_label_classes(args, config, found, multi_hot)
        else:
            width = _usual_width(found) if any(name.startswith("[") for name in found) else 1
            names = ["score"] if width == 1 else [f"score_{number}" for number in range(width)]
        _announce(problem_type, names, bool(multi_hot), found, is_guessed)
    least = 2 if problem_type == SINGLE else 1
    if len(names) < least or len(set(names)) < len(names):
        raise args.error("task.labels", f"is {names}, but must be two or more different classes.")
    return Targets(cast(ProblemType, problem_type), Labels(names), bool(multi_hot))


def _in_model_config(args: Recipe) -> str | None:
    """Where transformers' users say it."""
    given = args.model.config
    return given.get("problem_type") or (REGRESSION if given.get("num_labels") == 1 else None)


def _guess(found: dict[str, str], own: list[str]) -> str:
    if len(found) >= 2 and found.keys() <= set(own):
        return SINGLE
    if lists := [name for name in found if LIST.fullmatch(name)]:
        for name in lists:
            if any(isinstance(item, float) and not item.is_integer() for item in items_of(name)):
                raise UserError(
                    f"{found[name]}: the label {name:.60} may hold several scores, or each class's probability. Say "
                    f"which: set task.problem_type to {REGRESSION} or to {MULTI}."
                )
        return MULTI
    numbers = [name for name in found if as_number(name) is not None]
    # A few cells that are no numbers, such as "n/a", are then bad rows. "1,2" may be a score or two classes.
    has_scores = any(SCORE.fullmatch(name) and "," not in name for name in numbers)
    return REGRESSION if has_scores and 2 * len(numbers) > len(found) else SINGLE


def _is_multi_hot(found: dict[str, str]) -> bool:
    """Whether most of the different labels are equally many numbers from 0 to 1. The others are then bad rows."""
    lists = [items_of(name) for name in found]
    flags = [each for each in lists if each and all(map(_may_be_flag, each))]
    widths = Counter(map(len, flags))
    return any(width > 1 and 2 * count > len(lists) for width, count in widths.items())


def _may_be_flag(item: Item) -> bool:
    """A missing one counts, so that its row is refused, and `null` does not become a class beside `0` and `1`."""
    number = as_number(item)
    return str(item).lower() in MISSING if number is None else 0 <= number <= 1


def _multi_label_classes(args: Recipe, config: PreTrainedConfig, found: dict[str, str], multi_hot: bool) -> list[str]:
    own = own_labels(config)
    if multi_hot:
        width = _usual_width(found)
        return own if config.problem_type == MULTI and len(own) == width else [f"LABEL_{n}" for n in range(width)]
    classes: set[str] = set()
    for name in found:
        with suppress(RowError):  # `encode` names its row
            classes.update(classes_of(name))
    if len(classes) < 2:
        raise args.error("data.train", f"has only the labels {sorted(classes)}. A classifier needs two or more.")
    return own if classes <= set(own) else sort_labels(classes)


def _usual_width(found: dict[str, str]) -> int:
    """The commonest length of the lists, and of those the first."""
    return max(Counter(len(items_of(name)) for name in found).most_common(1), default=(1, 0))[0] or 1


def _announce(problem_type: str, names: list[str], multi_hot: bool, found: dict[str, str], is_guessed: bool) -> None:
    if problem_type == REGRESSION:
        task = "regression on " + ("one score" if len(names) == 1 else f"{len(names)} scores")
        other = f"If each value is a class, set task.problem_type: {SINGLE}"
    elif problem_type == MULTI:
        form = "has a 0 or a 1 for each" if multi_hot else "lists those that apply"
        task = f"multi-label classification with {len(names)} classes, where a label {form}"
        other = "task.problem_type and task.multi_hot can say otherwise."
    else:
        task = f"one of {len(names)} classes for each text"
        are_ratings = len(names) > 2 and all(as_number(name) is not None for name in found)
        other = f"If they are ratings, to be predicted as a number, set task.problem_type: {REGRESSION}" * are_ratings
    logger.info(f"Going by the labels, the task is {task}. {other}".strip() if is_guessed else f"The task is {task}.")
