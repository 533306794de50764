"""A sample's values as text for people to read, in the trackers and the report."""

import json
import re
from collections.abc import Iterable, Mapping

# Control characters but for tab and line feed, the marks that reorder a line, and what UTF-8 cannot encode.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """With the characters that would hide or move other text written as escapes. A model may write any."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_text(value: object) -> str:
    """A chat has a paragraph for each turn."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        return visible("\n\n".join(map(_turn, value)))
    return visible(str(value))


def columns_of(rows: Iterable[Mapping[str, object]]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _turn(turn: Mapping[str, object]) -> str:
    content = turn.get("content")
    parts = content if isinstance(content, list) else [content]
    others = {key: value for key, value in turn.items() if key not in ("role", "content") and value is not None}
    return f"{turn.get('role')}: " + "\n".join(_part(part) for part in (*parts, others or None) if part is not None)


def _part(part: object) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)
