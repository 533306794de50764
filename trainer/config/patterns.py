"""The patterns by which a recipe names parts of a model."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from trainer.config.schema import Recipe


def matches(name: str, pattern: str) -> bool:
    """By whole parts: `layers.1` matches `model.layers.1.mlp`, but not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def select(names: Iterable[str], patterns: Iterable[str], key: str, what: str, args: Recipe) -> list[str]:
    """The names that one of the patterns matches. Each must match some."""
    names, chosen = list(names), set()
    for pattern in patterns:
        found = [name for name in names if matches(name, pattern)]
        if not found:
            parts = list(dict.fromkeys(part for name in names for part in name.split(".") if not part.isdigit()))
            near = difflib.get_close_matches(pattern, parts, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"Their names are made of: {', '.join(parts[:40])}."
            raise args.error(key, f"has {pattern!r}, which matches no {what} of the model. {hint}")
        chosen.update(found)
    return [name for name in names if name in chosen]
