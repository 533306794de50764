"""Rows of text on their way to the next record."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real

from trainer.aliases import Json

RESERVED = ("step", "name", "logged_by")
"""The keys that `samples.jsonl` adds to each row."""
Pending = dict[str, list[str]]
"""Rows by name, each as JSON: a copy that any checkpoint can hold, and in which a NaN equals itself."""


def encode_rows(name: str, rows: Sequence[Mapping[str, object]]) -> list[str]:
    if not isinstance(name, str) or not name:
        raise TypeError(f"log_samples takes a name, such as 'eval', and then the rows, but the name is {name!r:.80}.")
    if isinstance(rows, (str, bytes, Mapping)) or not isinstance(rows, Iterable):
        raise TypeError(f"log_samples({name!r}) takes a list of dicts, one for each sample, not a {_kind(rows)}.")
    return [json.dumps(_plain_row(row, f"log_samples({name!r}): rows[{at}]")) for at, row in enumerate(rows)]


def join_ranks(ranks: Iterable[Pending]) -> Pending:
    """In rank order. Ranks that split a model hold the same rows, so a row that an earlier rank has is dropped."""
    joined: Pending = {}
    seen: dict[str, set[str]] = {}
    for pending in ranks:
        for name, rows in pending.items():
            earlier = seen.setdefault(name, set())
            joined.setdefault(name, []).extend(row for row in rows if row not in earlier)
            earlier.update(rows)
    return {name: joined[name] for name in sorted(joined) if joined[name]}


def decode_rows(pending: Pending) -> dict[str, list[Json]]:
    return {name: [json.loads(row) for row in rows] for name, rows in pending.items()}


def _plain_row(row: object, place: str) -> Json:
    if not isinstance(row, Mapping):
        raise TypeError(f"{place} is a {_kind(row)}. Give a dict, such as {{'completion': text}}.")
    for key, value in row.items():
        if key in RESERVED:
            raise ValueError(f"{place} has the key {key!r}, which samples.jsonl adds itself. Call it something else.")
        is_list = isinstance(value, (list, tuple))
        is_chat = is_list and all(isinstance(turn, Mapping) and "role" in turn for turn in value)
        if (is_list and not is_chat) or isinstance(value, Mapping):
            raise _wrong_value(value, f"{place}[{key!r}]")
    return _plain_mapping(row, place)


def _plain_mapping(values: Mapping[object, object], place: str) -> Json:
    plain = {}
    for key, value in values.items():
        if not isinstance(key, str):
            raise TypeError(f"{place} has the key {key!r:.80}. Keys must be text.")
        plain[key] = _plain(value, f"{place}[{key!r}]")
    return plain


def _plain(value: object, place: str) -> object:
    """A chat turn may nest lists and dicts, for its parts and its tool calls."""
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return _plain_mapping(value, place)
    if isinstance(value, (list, tuple)):
        return [_plain(each, f"{place}[{at}]") for at, each in enumerate(value)]
    if hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1:
        return _plain(value.item(), place)
    raise _wrong_value(value, place)


def _wrong_value(value: object, place: str) -> TypeError:
    allowed = "text, numbers, None, and lists of chat turns, which are dicts with a 'role'"
    return TypeError(f"{place} is a {_kind(value)}. A sample holds {allowed}. Turn anything else into text first.")


def _kind(value: object) -> str:
    return type(value).__name__
