"""What to tell someone who wrote a key that is not a setting."""

import difflib
import reprlib
from typing import Any

from trainer.config.foreign import OTHER_ADVICE, OUR_NAMES
from trainer.config.keys import all_keys, keys_of
from trainer.config.layer import join
from trainer.config.schema import Recipe

CORE_SECTIONS = (
    "",
    "model",
    "data",
    "train",
    "optimizer",
    "scheduler",
    "parallel",
    "checkpoint",
    "eval",
    "logging",
    "debug",
)


def explain_unknown(cls: Any, section: str, name: str) -> str:
    siblings = [key.name for key in keys_of(cls, section).values()]
    everywhere = [key.name for key in all_keys(Recipe)]
    key = join(section, name)
    if "." in name and key in everywhere:
        head, _, rest = name.partition(".")
        return f"is written with dots only on the command line. In a file, indent `{rest}` under `{head}:`."

    word = name.strip().lower().replace("-", "_").replace(" ", "_")
    # A user's own dataclass has its own words, so a near miss among them beats another trainer's key.
    built_in = section.partition(".")[0] != "task"
    advice = _foreign(join(section, word), everywhere)
    advice = advice or _nearest(word, siblings, 1.0 if built_in else 0.6) or _foreign(word, everywhere)
    related = [other for other in everywhere if _may_be_misplaced(other, section)]
    advice = advice or _nearest(word, related, 1.0) or _nearest(word, siblings, 0.65 if built_in else 0.6)
    advice = advice or _nearest(word, related, 0.85)
    listed = ", ".join(sibling.rpartition(".")[2] for sibling in siblings) or "nothing"
    return f"is not a setting. {advice or f'Here you can set: {listed}.'}"


def explain_non_section(cls: Any, section: str, value: object) -> str:
    problem = f"is {reprlib.repr(value)}, but is a section with keys of its own."
    names = list(keys_of(cls))
    if isinstance(value, list):
        return f"{problem} Remove the dashes before its keys."
    if isinstance(value, str) and value.replace("=", ":").partition(":")[0].strip() in names:
        return f"{problem} Write each as `key: value`, with a space after the colon."
    if names and names[0] in ("name", "name_or_path", "train", "enabled"):
        return f"{problem} Write `{section}: {{{names[0]}: {value}}}`, or {section}.{names[0]}={value} as an override."
    return f"{problem} They are: {', '.join(names)}."


def _may_be_misplaced(key: str, section: str) -> bool:
    """Whether someone who wants `key` might write it under `section`.

    A tracker's `group` or an adapter's `alpha` is a common word, which under another section means another thing.
    """
    home = key.rpartition(".")[0]
    if home.partition(".")[0] not in CORE_SECTIONS:
        return section in ("", "logging")
    if key == "optimizer.groups":
        return section in ("", "train", "scheduler")
    return home != "model.lora" or "_" in key or section in ("", "model")


def _foreign(key: str, everywhere: list[str]) -> str | None:
    for ours, theirs in OUR_NAMES.items():
        if key in theirs.split() and ours in everywhere:
            return f"Did you mean {ours}?"
    return next((advice for theirs, advice in OTHER_ADVICE.items() if key in theirs.split()), None)


def _nearest(word: str, keys: list[str], cutoff: float) -> str | None:
    near = difflib.get_close_matches(word, [key.rpartition(".")[2] for key in keys], n=1, cutoff=cutoff)
    matches = [key for key in keys if key.rpartition(".")[2] in near]
    return f"Did you mean {' or '.join(matches[:3])}?" if matches else None
