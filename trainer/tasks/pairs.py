"""A preference row as one example that holds both answers."""

from collections.abc import Callable, Sequence

import numpy as np

from trainer import Example, Row, RowError
from trainer.data import EQUAL_PAIR, read_pair

SIDES, FIELDS = ("chosen", "rejected"), ("input_ids", "labels")


def encode_pair(
    row: Row, encode: Callable[[Row], Example | list[Example]], names: Sequence[str] = FIELDS
) -> Example | list[Example]:
    """`encode` takes a prompt with one answer. Each side keeps the fields in `names`, as `chosen_input_ids`."""
    answers: list[Example] = []
    for columns in read_pair(row):
        encoded = encode(columns)
        answer, *more = [encoded] if isinstance(encoded, Example) else encoded
        if more:
            raise RowError("an answer of several turns is scored as a whole. Set data.split_turns: false")
        if not answer.count_targets():
            return [answer]  # which is left out, and counted with the reason
        answers.append(answer)
    chosen, rejected = answers
    if all(np.array_equal(chosen[name], rejected[name]) for name in names):  # it would have no gradient
        return [Example({name: chosen[name][:0] for name in FIELDS}, 0, notes=frozenset({EQUAL_PAIR}))]
    fields = {f"{side}_{name}": answer[name] for side, answer in zip(SIDES, answers, strict=True) for name in names}
    truncated = chosen.truncated or rejected.truncated
    return Example(fields, chosen.length + rejected.length, truncated, notes=chosen.notes | rejected.notes)
