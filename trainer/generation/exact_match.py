"""The built-in metric and reward."""

import json
import re
from collections.abc import Sequence

from trainer.data import Message
from trainer.data.row import column_name

REFERENCES = ("completion", "answer", "solution")


def exact_match(
    completions: Sequence[str | list[Message]],
    *,
    pattern: str | None = None,
    ignore: str | None = None,
    column: str | None = None,
    **columns: Sequence[object],
) -> list[float]:
    """1 where a completion is the reference, or one of a list of them, apart from white space at the ends.

    With a `pattern`, only its last match counts, or that match's first group. A reference in which it finds nothing
    counts whole. What `ignore` matches is then taken out of both. The reference is in `column`.
    """
    names = [column_name(column)] if column else [name for name in REFERENCES if name in columns]
    if not names or names[0] not in columns:
        raise LookupError(f"the row has no {column or ' or '.join(REFERENCES)} to compare with. Name it as `column`")

    def part(text: str, or_else: str | None) -> str | None:
        if pattern is not None:
            matches = list(re.finditer(str(pattern), text))
            found = (matches[-1].group(1 if matches[-1].re.groups else 0) or "") if matches else or_else
            if found is None:
                return None
            text = found
        return (text if ignore is None else re.sub(str(ignore), "", text)).strip()

    scores = []
    for completion, reference in zip(completions, columns[names[0]], strict=True):
        references = [_as_text(each) for each in (reference if isinstance(reference, list) else [reference])]
        answer = part(completion if isinstance(completion, str) else completion[-1]["content"], None)
        scores.append(float(answer in [part(each, each) for each in references]))
    return scores


def _as_text(value: object) -> str:
    """A table with an empty cell somewhere stores the 7 of every other row as 7.0."""
    if isinstance(value, dict):
        raise TypeError(
            f"its reference, {value!r:.80}, is an object. Pick the text out of it in a function of your own"
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)
