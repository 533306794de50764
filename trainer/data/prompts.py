"""What a row asks, for a model to answer: the prompt's tokens, and the columns by which an answer is scored."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.aliases import Json
from trainer.config.data import DataSource
from trainer.config.schema import Recipe
from trainer.data.cache import CachedSource
from trainer.data.cells import as_text
from trainer.data.columns import IMAGES, has, read_template_kwargs, read_tools, refuse_media, system_prompt
from trainer.data.conversations import chat_of, has_turns, history_turns, prompt_text, prompt_turns, unlearnt
from trainer.data.datasets import IndexedDataset
from trainer.data.documents import frame
from trainer.data.encoding import Encoding
from trainer.data.example import Example
from trainer.data.held_out import take_side
from trainer.data.layouts import LAYOUTS, Layout, plain_prompt, refuse_lost_instruction
from trainer.data.long_text import tokenise_start
from trainer.data.messages import is_turn, read_messages, text_of_parts, turns_in_cell
from trainer.data.pairs import answer_columns, read_pair
from trainer.data.repairs import render_whole
from trainer.data.row import IGNORED, Row, RowError
from trainer.data.sources import find_sources
from trainer.data.template import ANSWER, Message, get_template
from trainer.data.token_rows import check_vocabulary
from trainer.data.tokenizer import Tokenizer
from trainer.errors import UserError

logger = logging.getLogger("surefoot")

QUESTION = "surefoot:question"
"""The field of a prompt's example that holds its `Question`, as JSON."""
UNANSWERABLE = "surefoot:unanswerable"
PROMPT_LAYOUTS = [layout for layout in LAYOUTS if layout[0] not in ("input_ids", "text", "segments")]
CONVERSATIONS = ("messages", "conversations")


class Question(NamedTuple):
    """A row as metric and reward functions get it."""

    prompt: str | list[Message]
    columns: Json
    """`completion` has the text of the row's own answer, if it has one."""

    @classmethod
    def of(cls, example: Example) -> "Question":
        if QUESTION not in example:
            raise UserError(f"{example.origin} is no prompt. Make each with `with_question(example, row)`.")
        return cls(*json.loads(example[QUESTION]))


def with_question(prompt: Example, row: Row) -> Example:
    """The example of a row's prompt, with what its answers will be scored by."""
    asked, layout = _find_prompt(row)
    columns = {name: value for name, value in row.items() if name not in (*IMAGES, "prompt")}
    turns, answer = _split(asked, layout)
    if answer is not None:
        columns["completion"] = answer
    is_conversation = len(layout) == 1 or has_turns(asked[layout[0]]) or has(asked, "history")
    question = Question(turns if is_conversation else prompt_text(asked, layout[0]), columns)
    text = json.dumps(question, default=lambda value: None if isinstance(value, bytes) else str(value))
    return replace(prompt, fields={**prompt.fields, QUESTION: text})


def read_prompt(row: Row) -> list[Message]:
    """The turns that a model is to answer: those before a conversation's last, if that is the assistant's."""
    return _split(*_find_prompt(row))[0]


def render_prompt(row: Row, turns: list[Message], tokenizer: Tokenizer, template_kwargs: Json | None = None) -> str:
    """The turns under the chat template, with the row's tools, and then the generation prompt."""
    answered = [*unlearnt(turns), ANSWER]
    chat_of(row, answered, tokenizer, template_kwargs)  # It refuses a template that leaves out a turn.
    template, tools = get_template(tokenizer, read_template_kwargs(row, template_kwargs)), read_tools(row)
    if not tools and all(turn.keys() <= {"role", "content", "weight"} for turn in turns):
        return template.render(turns, prompt=True)
    rendering = render_whole(template, answered, tools)  # in the spelling that training uses
    return template.render(rendering.messages[:-1], rendering.tools, prompt=True)


def encode_prompt(
    row: Row, tokenizer: PreTrainedTokenizerBase, limit: int, vocab_size: int, template_kwargs: Json | None
) -> Example:
    """Framed as training frames it. It is never cut, since the answer would then follow half a question."""
    refuse_media(row.by_role())
    row, layout = _find_prompt(row)
    turns, _ = _split(row, layout)
    is_text = len(layout) > 1 and not has_turns(row[layout[0]]) and not has(row, "history")
    if is_text and (row.is_raw or not tokenizer.chat_template):
        ids, _ = tokenise_start(tokenizer, plain_prompt(row, layout), [], limit)
        opening, _ = frame(tokenizer)
        ids = ids if ids[: len(opening)].tolist() == opening else np.concatenate([opening, ids]).astype(np.int64)
    else:
        turns = [{**turn, "content": text_of_parts(turn["content"])} for turn in turns]
        ids, _ = tokenise_start(tokenizer, render_prompt(row, turns, tokenizer, template_kwargs), [], limit)
    if not len(ids):
        raise RowError("the prompt has no tokens.")
    if len(ids) >= limit:
        raise RowError(f"the prompt fills all {limit:,} of the model's positions, so there is no room for an answer.")
    check_vocabulary(ids, vocab_size, "token id")
    return Example({"input_ids": ids}, len(ids))


def open_prompts(
    args: Recipe, spec: DataSource, encoding: Encoding, encode: Callable[[Row], Example]
) -> tuple[IndexedDataset, list[int]]:
    """An example for each row of an evaluation set, and the numbers of those that have a prompt.

    They are the very rows of which `encoding` makes examples, or `data.eval_fraction` would hold out others.
    """

    def encode_row(row: Row) -> list[Example]:
        made = encoding.encode(row)
        if all(each.count_targets() == 0 for each in ([made] if isinstance(made, Example) else made)):
            return []
        try:
            return [with_question(encode(row), row)]
        except RowError as error:
            return [Example({UNANSWERABLE: str(error)}, 0)]

    for_prompts = replace(encoding, encode=encode_row, settings={**encoding.settings, "prompts": True})
    sources = find_sources(args, spec, train=bool(args.data.eval_fraction))
    dataset = IndexedDataset([CachedSource(args, source, for_prompts) for source in sources], None)
    if args.data.eval_fraction:
        side = take_side(dataset, args, train=False)
        assert isinstance(side, IndexedDataset)
        dataset = side
    if len(without := np.flatnonzero(dataset.lengths == 0)):
        first = dataset[int(without[0])]
        reason = f"{first.origin}: {first[UNANSWERABLE]}"
        if len(without) == len(dataset):
            raise args.error("eval.metrics", f"scores answers, but no row has a prompt to answer. {reason}")
        logger.warning(f"eval.metrics leaves out {len(without):,} rows with no prompt to answer. The first is {reason}")
    return dataset, np.flatnonzero(dataset.lengths).tolist()


def _find_prompt(row: Row) -> tuple[Row, Layout]:
    """As for training, but the answer may be missing. Of a pair, it is the chosen one."""
    row = row.by_role()
    if answer_columns(row) and "completion" not in row:
        with suppress(RowError):
            row = read_pair(row)[0]
    mapped = {role for role, column in row.roles.items() if column != IGNORED}
    layouts = [layout for layout in PROMPT_LAYOUTS if layout[0] in row and row[layout[0]] not in ("", [])]
    layouts = [layout for layout in layouts if layout[0] in ("prompt", "instruction") or set(layout) <= row.keys()]
    if not layouts:
        row.refuse(("prompt",), "the prompt is empty" if "prompt" in row else "the row has no prompt or messages")

    def doubts(layout: Layout) -> tuple[bool, bool, bool]:
        """The weightiest first. `input` may be a part of an instruction, or a test of a program."""
        is_chosen = layout[0] in mapped.intersection(("prompt", "instruction", *CONVERSATIONS))
        return not is_chosen, layout[0] == "input" and mapped.isdisjoint(layout), layout[-1] not in row

    layout = min(layouts, key=doubts)
    if layout[0] not in mapped:
        _refuse_another_prompt(row, layout)
    return row, layout


def _refuse_another_prompt(row: Row, layout: Layout) -> None:
    """One that `layout` would leave out, such as turns to which a system prompt has been added."""
    if layout == ("input", "output"):
        refuse_lost_instruction(row)
    if len(layout) == 1 and has(row, "prompt") and has_turns(row["prompt"]):
        turns = read_messages(row["prompt"])
        if unlearnt(turns) != unlearnt(read_messages(row[layout[0]])[: len(turns)]):
            ways = f"add  {layout[0]}: {IGNORED}  or  prompt: {IGNORED}  to data.columns"
            raise RowError(f"the row's {layout[0]} do not begin with its prompt. To choose which is answered, {ways}")


def _split(row: Row, layout: Layout) -> tuple[list[Message], str | None]:
    """The turns to answer, and the text of the row's own answer."""
    answer = None
    if len(layout) == 1:
        turns = read_messages(row[layout[0]])
        last = max((at for at, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
        if last is not None and turns[-1]["role"] == "assistant":
            turns, answer = turns[:last], _text_of(turns[last:])
    else:
        turns = history_turns(row) + prompt_turns(row, layout[0])
        answer = _read_answer(row, layout)
    if not turns:
        raise RowError("the conversation has no turn before the assistant's.")
    if (system := system_prompt(row)) and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    return turns, answer


def _read_answer(row: Row, layout: Layout) -> str | None:
    """None if there is none, or if it is neither text nor turns, such as a list of accepted answers."""
    given = row.get(layout[-1])
    if has_turns(row[layout[0]]):
        given = turns_in_cell(given) or given
    if isinstance(given, list) and all(map(is_turn, given)):
        return _text_of(read_messages(given))
    return as_text(given, layout[-1]) if isinstance(given, (str, int, float)) else None


def _text_of(turns: list[Message]) -> str:
    return text_of_parts(turns[-1]["content"]) if turns else ""
