"""Where a recipe names a user's metric and reward functions."""

from collections.abc import Mapping

from trainer.config.schema import Recipe

METRICS = "eval.metrics"
REWARDS = "task.rewards"


def named_functions(args: Recipe, section: str) -> dict[str, str]:
    """Each `path/file.py:function` in `METRICS` or `REWARDS`, by its whole key. Nothing is imported."""
    entries = args.eval.metrics if section == METRICS else args.task.get("rewards")
    found = {}
    for name, entry in entries.items() if isinstance(entries, Mapping) else ():
        key, target = f"{section}.{name}", entry
        if isinstance(entry, Mapping):
            key, target = f"{key}._target_", entry.get("_target_")
        if isinstance(target, str) and ":" in target:
            found[key] = target
    return found
