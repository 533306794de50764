"""The plans that transformers' models carry for dividing themselves."""

import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel


class UnsupportedLayout(Exception):
    """The model cannot be divided in this way. The message says why, and follows the word "but"."""


def read_plan(model: nn.Module, kind: str) -> dict[str, str]:
    """The style of each module and parameter that `tp_plan` or `ep_plan` names, by its path in `model`."""
    styles: dict[str, str] = {}
    for prefix, part in _outermost(model, ""):
        for pattern, style in (getattr(part, kind) or {}).items():
            matches = re.compile(re.escape(pattern).replace(r"\*", "[^.]+") + "(_nf4)?").fullmatch  # or in 4 bits
            names = (name for name, _ in (*part.named_modules(), *part.named_parameters()))
            styles |= {prefix + name: style for name in names if matches(name)}
    return styles


def _outermost(module: nn.Module, prefix: str) -> Iterator[tuple[str, PreTrainedModel]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{prefix}{name}.")
