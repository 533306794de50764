"""An anchor with its positive and negative texts: from a row to tokens, and from those to a batch."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from trainer import Batch, Example, Row, RowError
from trainer.forward import find_layout
from trainer.tasks.label_cells import as_number, texts_of
from trainer.tasks.tokens import SURROGATE, tokens_within


def encode_texts(
    row: Row, tokenizer: PreTrainedTokenizerBase, max_seq_len: int, query_prompt: str, document_prompt: str
) -> Example:
    """The negatives' tokens lie end to end, and `negative_lengths` divides them."""
    if marked := next((name for name in ("label", "score") if _denies(row.by_role().get(name))), None):
        problem = f"its {marked} is {row[marked]!r}, but the pair would be learnt as a match"
        raise RowError(f"{problem}. Leave such rows out, or write  data.columns: {{{marked}: ignore}}")
    texts = [("anchor", row["anchor"]), ("positive", row["positive"]), *(("negative", x) for x in _negatives(row))]
    tokens, truncated = [], False
    for role, text in texts:
        if not isinstance(text, str) or not text.strip() or SURROGATE.search(text):
            raise RowError(f"the {role} must be Unicode text that is not empty, not {text!a:.80}.")
        ids, is_cut = tokens_within(
            tokenizer, (query_prompt if role == "anchor" else document_prompt) + text, max_seq_len
        )
        truncated |= is_cut
        if not ids:
            raise RowError(f"the {role} has no tokens.")
        tokens.append(np.array(ids))
    fields = {"anchor_input_ids": tokens[0], "positive_input_ids": tokens[1]}
    if negatives := tokens[2:]:
        fields["negative_input_ids"] = np.concatenate(negatives)
        fields["negative_lengths"] = np.array([len(each) for each in negatives])
    return Example(fields, sum(map(len, tokens)), truncated)


def pad_texts(examples: Sequence[Example], pad_id: int, together: bool) -> Batch:
    """`passes` hold the anchors and then the documents, `together` if padding costs nothing.

    `document_places` [examples, most documents] says where each example's are among them all, its positive first.
    `document_ids` has the same shape, and is 0 where an example has fewer.
    """
    anchors = [example["anchor_input_ids"] for example in examples]
    by_example = [[example["positive_input_ids"], *_split_negatives(example)] for example in examples]
    documents = [text for texts in by_example for text in texts]
    places = (len(anchors) + torch.arange(len(documents))).split([len(texts) for texts in by_example])
    ids = [torch.tensor([_text_id(text) for text in texts]) for texts in by_example]
    return {
        "passes": [_pad(texts, pad_id) for texts in ([anchors + documents] if together else [anchors, documents])],
        "anchor_id": torch.tensor([_text_id(text) for text in anchors]),
        "document_places": pad_sequence(list(places), batch_first=True),
        "document_ids": pad_sequence(ids, batch_first=True),
        "lengths": [len(text) for text in anchors + documents],
    }


def _denies(mark: object) -> bool:
    """torch's cosine loss marks a pair that does not match with -1."""
    number = as_number(mark)
    return str(mark).strip().lower() in ("false", "no") if number is None else number <= 0


def _negatives(row: Row) -> list[object]:
    """`negative` or `negatives`, a text or a list, and sentence-transformers' `negative_1`, `negative_2`, and so on."""
    found: list[object] = []
    for name, value in row.by_role().items():
        if re.fullmatch(r"negative(s|_?\d+)?", name):
            if isinstance(value, str) and (texts := texts_of(value)) is not None:  # a list in a CSV cell
                value = texts
            found += value if isinstance(value, list) else [value]
    return [each for each in found if not (isinstance(each, str) and not each.strip())]


def _split_negatives(example: Example) -> list[np.ndarray]:
    if "negative_lengths" not in example:
        return []
    return np.split(example["negative_input_ids"], np.cumsum(example["negative_lengths"])[:-1])


def _text_id(tokens: np.ndarray) -> int:
    """The same for the same text, and never 0."""
    return int.from_bytes(hashlib.blake2b(tokens.astype("<i8").tobytes(), digest_size=7).digest(), "little") + 1


def _pad(texts: list[np.ndarray], pad_id: int) -> tuple[dict[str, Tensor], Batch | None]:
    rows = [torch.tensor(text) for text in texts]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    inputs = {"input_ids": pad_sequence(rows, batch_first=True, padding_value=pad_id), "attention_mask": mask}
    return inputs, find_layout(inputs)
