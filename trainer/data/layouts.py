"""From a row in any usual layout to examples for a causal language model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.aliases import Json
from trainer.data import notes
from trainer.data.cells import as_text, list_in
from trainer.data.chat import Chat
from trainer.data.columns import has, refuse, refuse_bad_answer, refuse_media, refuse_token_masks, system_prompt
from trainer.data.conversations import chat_of, has_turns, prompt_text, read_turns, split_conversation
from trainer.data.documents import frame, language_example, split_document, tokenise_document
from trainer.data.example import IGNORE, Example
from trainer.data.long_text import tokenise_start
from trainer.data.messages import text_of_parts
from trainer.data.pairs import answer_columns
from trainer.data.row import IGNORED, Row, RowError
from trainer.data.template import Message
from trainer.data.token_rows import check_vocabulary, read_token_row

Layout = tuple[str, ...]
COMMON_LAYOUTS: tuple[Layout, ...] = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("text",),
)
LAYOUTS = (
    *COMMON_LAYOUTS,
    ("segments",),
    ("instruction", "response"),
    ("input", "output"),
    ("question", "system_prompt", "response"),
)
"""The columns of each layout. Where there are several, the first is the prompt and the last is the answer."""
IS_A_PAIR = "the row is a pair of answers, one of them to be avoided. To train on pairs, set  trainer: dpo"


def encode_text(
    row: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase,
    max_seq_len: int,
    vocab_size: int,
    *,
    template_kwargs: Json | None = None,
    split_turns: bool = False,
) -> list[Example]:
    """A document is split into as many examples as it needs. Anything else is one example, truncated if need be.

    `template_kwargs` and `split_turns` are the recipe's `data.chat_template_kwargs` and `data.split_turns`.
    """
    row = row.by_role() if isinstance(row, Row) else Row(row)
    layout = _recognise(row)
    refuse_media(row)

    def example(ids: np.ndarray, labels: np.ndarray, noted: set[str] | None = None) -> Example:
        check_vocabulary(ids, vocab_size, "token id")
        made = language_example(ids[:max_seq_len], labels[:max_seq_len], truncated=len(ids) > max_seq_len)
        made.notes = frozenset(noted or ())
        return made

    if layout == ("input_ids",):
        examples = []
        for ids, labels in read_token_row(row, vocab_size):
            examples += split_document(ids, max_seq_len, None) if labels is None else [example(ids, labels)]
        return examples
    refuse_token_masks(row)
    if layout == ("text",):
        ids = tokenise_document(row, tokenizer)
        check_vocabulary(ids, vocab_size, "token id")
        return split_document(ids, max_seq_len, tokenizer if row.part and "\n" in row["text"] else None)
    refuse_bad_answer(row)
    if layout == ("segments",):
        return [example(*_segments(row).ids_and_labels(tokenizer, max_seq_len))]
    answer = row[layout[-1]]
    if len(layout) > 1 and isinstance(answer, str) and not answer.strip() and not has(row, "history"):
        nothing = np.zeros(0, np.int64)  # a cell that nobody filled in would teach the model to say nothing
        return [example(nothing, nothing)]
    if len(layout) > 1 and not has_turns(row[layout[0]]) and (row.is_raw or not tokenizer.chat_template):
        noted = {notes.UNWRITTEN_TOOLS} if has(row, "tools") or has(row, "functions") else None
        return [example(*_plain_pair(row, layout, tokenizer, max_seq_len), noted)]
    messages = _turns_to_learn(row, layout)
    for message in messages:
        message["content"] = text_of_parts(message["content"])
    conversations = split_conversation(messages) if split_turns else [messages]
    examples = []
    for turns in conversations:
        chat = chat_of(row, turns, tokenizer, template_kwargs, max_seq_len)
        examples.append(example(*chat.ids_and_labels(tokenizer, max_seq_len), chat.notes))
        if examples[-1].truncated and not examples[-1].count_targets():
            break  # the later turns lie further out still
    return examples


def conversation_of(row: Row) -> list[Message]:
    """The turns of a row that may have images, which are the caller's to place."""
    row = row.by_role()
    layouts = [layout for layout in LAYOUTS if layout[0] not in ("input_ids", "text", "segments")]
    if not answer_columns(row) and not any(all(role in row for role in layout) for layout in layouts):
        row.refuse(("prompt", "completion"), "the row has neither messages nor a prompt and a completion")
    refuse_media(row, images=False)
    refuse_token_masks(row)
    refuse_bad_answer(row)
    return _turns_to_learn(row, _recognise(row, layouts))


def _turns_to_learn(row: Row, layout: Layout) -> list[Message]:
    messages = read_turns(row, layout)
    if answer_columns(row) and messages and messages[-1]["role"] != "assistant":
        raise RowError(IS_A_PAIR)
    return messages


def _recognise(row: Row, layouts: Sequence[Layout] = LAYOUTS) -> Layout:
    """Layouts that `data.columns` speaks of leave the others out."""
    mapped = {role for role, column in row.roles.items() if column != IGNORED}
    chosen = [layout for layout in layouts if mapped & {layout[0], layout[-1]}]
    if "input" in mapped and "instruction" in row:  # where it is the instruction's input, and not the prompt
        chosen = [layout for layout in layouts if layout[0] == "instruction"]
    if complete := [layout for layout in chosen or layouts if all(role in row for role in layout)]:
        # A table of several layouts has empty cells where JSON has no key.
        layout = min(complete, key=lambda layout: isinstance(row[layout[0]], str) and not row[layout[0]])
        if layout == ("input", "output") and "input" not in mapped:
            refuse_lost_instruction(row)
        return layout
    if answer_columns(row):
        raise RowError(IS_A_PAIR)
    if has(row, "completions") and has(row, "labels"):
        raise refuse("labels", "the row has a verdict on each step of its answer, which no trainer here learns from.")
    for layout in chosen or [layout for layout in COMMON_LAYOUTS if any(role in row for role in layout)]:
        row.refuse(layout)
    known = "text, prompt and completion, messages, conversations, instruction and output, or input_ids"
    row.refuse(("prompt", "completion") if len(row) > 1 else ("text",), f"the row has none of the columns {known}")


def refuse_lost_instruction(row: Row) -> None:
    """An Alpaca row whose instruction has another name looks like a row of torchtune's."""
    if name := next((name for name in ("prompt", "question", "query", "instructions") if has(row, name)), None):
        advice = f"To put it before the input, write  data.columns: {{instruction: {name}}}."
        raise refuse(name, f"the row's input and output would be learnt without its {name}. {advice}")
    if row["input"] == "" and row["output"] != "":
        row.refuse(("instruction", "input", "output"))


def _segments(row: Row) -> Chat:
    """Axolotl's template-free layout: the text is taken as it is, with no BOS or EOS added."""
    chat = Chat([""])
    for segment in list_in(row, "segments"):
        if not isinstance(segment, dict) or segment.get("label") not in (0, 1):
            raise RowError('each of the segments must be an object, such as {"label": true, "text": "..."}.')
        text = as_text(segment.get("text"), "a segment's text")
        if segment["label"]:
            chat.parts += [text, ""]
        else:
            chat.parts[-1] += text
    return chat


def plain_prompt(row: Row, layout: Layout) -> str:
    """The text before the answer, without a chat template."""
    if has(row, "history"):
        raise RowError("a row with a history needs a chat template. Set data.chat_template.")
    prompt = prompt_text(row, layout[0]) + ("" if layout[0] == "prompt" else "\n\n")
    return f"{system}\n\n{prompt}" if (system := system_prompt(row)) else prompt


def _plain_pair(
    row: Row, layout: Layout, tokenizer: PreTrainedTokenizerBase, max_seq_len: int
) -> tuple[np.ndarray, np.ndarray]:
    """A prompt and its answer, without a chat template."""
    prompt, answer = plain_prompt(row, layout), as_text(row[layout[-1]], layout[-1])
    spans = [(len(prompt), len(prompt) + len(answer))]
    ids, learnt = tokenise_start(tokenizer, prompt + answer, spans, max_seq_len)
    opening, closing = frame(tokenizer)
    opening = opening if ids[: len(opening)].tolist() != opening else []
    closing = closing if ids[-1:].tolist() != closing else []
    labels: list[Any] = [[IGNORE] * len(opening), np.where(learnt, ids, IGNORE), closing]
    return np.concatenate([opening, ids, closing]).astype(np.int64), np.concatenate(labels).astype(np.int64)
