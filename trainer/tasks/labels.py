"""A classifier's classes: which there are, and the id of each."""

import json
import re
from collections.abc import Collection, Iterable

from transformers import PreTrainedConfig

from trainer import Recipe, UserError
from trainer.data import RowError, read_rows
from trainer.tasks.label_cells import LIST, SCORE, name_of

LIST_THEM = "If each value really is a class of its own, list them:"


class Labels:
    def __init__(self, names: Iterable[str]) -> None:
        self.ids = {name: number for number, name in enumerate(names)}
        # Data may give a named class by its id, unless a name could be taken for one.
        ids_are_clear = not any(map(_is_number, self.ids))
        self.known = self.ids | {str(number): number for number in self.ids.values() if ids_are_clear}

    def id_of(self, label: object) -> int:
        if (name := name_of(label)) not in self.known:
            some = ", ".join(map(repr, list(self.ids)[:5])) + (", ..." if len(self.ids) > 5 else "")
            advice = "Correct it, or list all the classes in task.labels."
            if LIST.fullmatch(name):
                advice = "For several classes to a text, set task.problem_type: multi_label_classification"
            raise RowError(f"the label {name!r:.60} is not among the {len(self.ids)} classes ({some}). {advice}")
        return self.known[name]


def choose_classes(args: Recipe, config: PreTrainedConfig, found: dict[str, str], advice: str | None) -> list[str]:
    """The training data's labels, sorted; or the model's own, if it is a classifier that has them all.

    With `advice`, scores and lists are refused: each would become a class, with nothing to say that two are close.
    """
    if len(found) >= 2 and found.keys() <= set(own_labels(config)):
        return own_labels(config)
    if advice and (name := next((name for name in found if SCORE.fullmatch(name) or LIST.fullmatch(name)), None)):
        listed = json.dumps(sorted(found), ensure_ascii=False) if len(found) <= 20 else "[...]"
        problem = f"the label {name!r:.60} looks like a score or a list, and not like a class."
        raise UserError(f"{found[name]}: {problem} {advice}  task.labels: {listed}")
    if len(found) < 2:
        raise args.error("data.train", f"has only the labels {sorted(found)}. A classifier needs two or more.")
    return sort_labels(found)


def read_labels(args: Recipe) -> dict[str, str]:
    """Each label of the training data, and where it first stands."""
    found: dict[str, str] = {}
    for row in read_rows(args, args.data.train):
        try:
            if "label" not in row:
                row.refuse(("text", "label"))
            if isinstance(row["label"], str) and not row["label"].strip():
                continue  # `encode` names its row, and knows by then what should stand there.
            found.setdefault(name_of(row["label"]), row.origin)
        except RowError as error:
            if not args.data.skip_bad_rows:
                raise UserError(f"{row.origin}: {error}") from None
    return found


def own_labels(config: PreTrainedConfig) -> list[str]:
    return [name for _, name in sorted((config.id2label or {}).items())]


def sort_labels(names: Collection[str]) -> list[str]:
    return sorted(sorted(names), key=int) if all(map(_is_number, names)) else sorted(names)


def _is_number(name: str) -> bool:
    return re.fullmatch(r"-?\d{1,18}", name) is not None
