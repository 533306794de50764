"""A label as users' files hold it: a name, a number, or a list of those."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress

from trainer.data import RowError

SCORE = re.compile(r"[-+]?(\d*[.,]\d+(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
LIST = re.compile(
    r"""\[([-\d\s.,]|true|false|e[-+]\d)*\]|\[\s*["'].*["']\s*\]|\[np\..*\]|\(['"].*['"],?\)|\{'[^:]*'\}""",
    re.IGNORECASE | re.DOTALL,
)
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")  # but not 1,000
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
NUMPY_SCALAR = re.compile(rf"({QUOTED.pattern})|\bnp\.(?:\w+\(({QUOTED.pattern}|[^()]*)\)|(True|False)_)")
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
    return _split(label, _as_item)


def classes_of(label: object) -> list[str]:
    """A code stays as it is written, since 250.00 and 250.0, or 007 and 7, may be two classes."""
    return [name_of(item) for item in _split(label, lambda word: re.sub(r"^(\d+)\.$", r"\1", word))]


def texts_of(cell: str) -> list[str] | None:
    """Those of a list of quoted texts, as JSON, Python or numpy prints it. None for any other cell."""
    if (inner := _inside(cell.strip())) is None or QUOTED.sub("", inner).replace(",", "").strip():
        return None
    with suppress(ValueError):
        return json.loads(f"[{inner}]")
    with suppress(ValueError, SyntaxError):  # One at a time, since Python would join numpy's 'a' 'b'.
        return [ast.literal_eval(each) for each in QUOTED.findall(inner)]
    return None


def _split(label: object, read: Callable[[str], Item]) -> list[Item]:
    if isinstance(label, str) and not label.strip():
        raise RowError("the label is empty. For a text that has none of the classes, write [].")
    text = name_of(label)
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return [item if isinstance(item, (str, int, float)) else json.dumps(item) for item in json.loads(text)]
    if (texts := texts_of(text)) is not None:
        return [*texts]
    text = _inside(text) or text
    words = [word for word in re.split(r"[\s,;|]+", text) if word]
    if any(isinstance(_as_item(word), str) for word in words):
        words = [part.strip() for part in re.split(r"[,;|]", text) if part.strip()]
    return [read(word) for word in words]


def _inside(text: str) -> str | None:
    """Between the brackets of a list, a tuple or a set, without the `np.int64()` that numpy puts around an item."""
    if text == "set()":
        return ""
    is_tuple_or_set = text[:1] + text[-1:] in ("()", "{}")
    if not is_tuple_or_set and text[:1] + text[-1:] != "[]":
        return None
    inner = NUMPY_SCALAR.sub(lambda found: found[found.lastindex or 0], text[1:-1])
    if is_tuple_or_set and re.search(r"[(){}]", QUOTED.sub("", inner)):  # as in "(a) late, refund (b)"
        return None
    return inner


def _as_item(word: str) -> Item:
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    return float(word) if NUMBER.fullmatch(word) else word
