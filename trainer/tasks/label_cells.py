"""A label as users' files hold it: a name, a number, or a list of those."""

import ast
import json
import re
from contextlib import suppress

from trainer.data import RowError

SCORE = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
LIST = re.compile(r"""\[([-\d\s.,]|true|false)*\]|\[\s*["'].*["']\s*\]""", re.IGNORECASE | re.DOTALL)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # but not 1,000
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
LARGEST = 1e18
"""The square of a larger error would not fit in fp32."""

Item = str | float


def name_of(label: object) -> str:
    if isinstance(label, float) and label.is_integer():  # as pandas writes a column that has gaps
        label = int(label)
    if isinstance(label, (int, float, list)):
        return json.dumps(label, default=str, ensure_ascii=False)
    if not isinstance(label, str) or not label.strip():
        raise RowError(f"the label must be a name or a whole number, not {label!r:.60}.")
    return re.sub(r"^(-?\d+)\.0$", r"\1", label.strip())


def as_number(value: object) -> float | None:
    """None for what is not a number, or not a finite one."""
    if isinstance(value, str):
        text = value.strip()
        text = text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text
        value = float(text) if NUMBER.fullmatch(text) else None
    return float(value) if isinstance(value, (int, float)) and abs(value) < LARGEST else None


def items_of(label: object) -> list[Item]:
    """From JSON, from a list as Python or numpy prints it, or from a cell such as `a, b`, `a; b` or `a|b`."""
    if isinstance(label, str) and not label.strip():
        raise RowError("the label is empty. For a text that has none of the classes, write [].")
    text = name_of(label)
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return [item if isinstance(item, (str, int, float)) else json.dumps(item) for item in json.loads(text)]
        text = text[1:-1]
        if not QUOTED.sub("", text).replace(",", "").strip():
            with suppress(ValueError, SyntaxError):  # One at a time, since Python would join numpy's 'a' 'b'.
                return [ast.literal_eval(each) for each in QUOTED.findall(text)]
    words = [_as_item(word) for word in re.split(r"[\s,;|]+", text) if word]
    if not any(isinstance(word, str) for word in words):
        return words
    return [_as_item(part.strip()) for part in re.split(r"[,;|]", text) if part.strip()]


def _as_item(word: str) -> Item:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return float(word) if NUMBER.fullmatch(word) else word
