"""A row's text as tokens, for the families that do not read it as a causal language model does."""

import json
import re
from collections.abc import Iterator, Sequence

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trainer import Recipe, Row, RowError
from trainer.data import usable_parts

# A tokenizer takes 150 times its text's memory. A cut before a space leaves the words' tokens as they were.
CHUNK = re.compile(r".{1,65536}(?=\s|\Z)|.{1,65536}", re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")


def require_tokens(tokenizer: PreTrainedTokenizerBase | None, kinds: Sequence[str], args: Recipe) -> None:
    for kind in kinds:
        if getattr(tokenizer, f"{kind}_token", None) is None:
            key = "model.tokenizer" if args.model.tokenizer else "model.name_or_path"
            raise args.error(key, f"gives no tokenizer with a {kind}_token, which this trainer needs. Name another.")


def with_pad_token(tokenizer: PreTrainedTokenizerBase | None, args: Recipe) -> PreTrainedTokenizerBase:
    """A decoder's tokenizer often has none."""
    if tokenizer is not None and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer is None or tokenizer.pad_token is None:
        raise args.error("model.tokenizer", "must name a tokenizer with a pad or an end-of-text token.")
    return tokenizer


def text_of(row: Row, column: str) -> str:
    value = row[column]
    if isinstance(value, (int, float)):
        return json.dumps(value)
    if not isinstance(value, str) or SURROGATE.search(value):
        raise RowError(f"{column} must be Unicode text, not {value!a:.80}.")
    return value


def check_vocabulary(ids: Sequence[int], config: PreTrainedConfig) -> None:
    size = getattr(config.get_text_config(), "vocab_size", None)  # CANINE hashes characters, and has none.
    if size and (largest := max(ids, default=0)) >= size:
        raise RowError(f"the token id {largest} is outside the model's vocabulary. Use the model's own tokenizer.")


def tokens_within(
    tokenizer: PreTrainedTokenizerBase, text: str, limit: int, target: bool = False
) -> tuple[list[int], bool]:
    """At most `limit` ids, with the tokenizer's special tokens around them, and whether any were cut off."""
    given = {"text_target" if target else "text": usable_parts(tokenizer, [text], limit)[0]}
    ids = tokenizer(**given, verbose=False)["input_ids"]
    if len(ids) <= limit:
        return ids, False
    return tokenizer(**given, truncation=True, max_length=limit)["input_ids"], True


def split_text(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> Iterator[tuple[list[int], int]]:
    """All of `text` in pieces of at most `limit` ids, special tokens included, each with the lines that precede it."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    added = sample["special_tokens_mask"]
    opening, closing = sample["input_ids"][: added.index(0)], sample["input_ids"][len(added) - added[::-1].index(0) :]
    room = limit - len(opening) - len(closing)
    if room < 1:
        raise RowError(f"the special tokens alone fill data.max_seq_len, which is {limit}. Raise it.")
    lines = counted_to = 0
    for chunk in CHUNK.finditer(text):
        encoded = tokenizer(chunk[0], add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids = encoded["input_ids"]
        for start in range(0, len(ids), room):
            position = chunk.start() + (encoded.token_to_chars(start).start if tokenizer.is_fast else 0)
            lines += text.count("\n", counted_to, position)
            counted_to = position
            yield [*opening, *ids[start : start + room], *closing], lines
