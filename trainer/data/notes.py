"""What can happen to a row that still trains, or is left out on purpose. Each is counted, and told at the start."""

import logging

EARLIER_REASONING = "earlier_reasoning"
UNWRITTEN_TOOLS = "unwritten_tools"
UNREAD_KWARGS = "unread_kwargs"
FOREIGN_TAGS = "foreign_tags"
RESTORED = "restored"
EQUAL_PAIR = "equal_pair"
UNKNOWN_TOKENS = "unknown_tokens"

MESSAGES = {
    EARLIER_REASONING: (
        logging.WARNING,
        "in {count} rows the chat template drops the reasoning of earlier turns, so it is not learnt, the first at "
        "{first}. To learn it, set data.split_turns: true, which makes an example of each assistant turn.",
    ),
    UNWRITTEN_TOOLS: (
        logging.WARNING,
        "in {count} rows the chat template writes no tool definitions, so the model does not see them, the first at "
        "{first}. Set data.chat_template to one that writes them, or describe the tools in a system turn and add  "
        "tools: ignore  to data.columns",
    ),
    UNREAD_KWARGS: (
        logging.WARNING,
        "{count} rows have chat_template_kwargs that the chat template never reads, the first at {first}.",
    ),
    FOREIGN_TAGS: (
        logging.WARNING,
        "in {count} rows an answer starts with reasoning in <think> tags, which this chat template does not use, so "
        "they are learnt as the answer's words, the first at {first}. To teach the model's own form of reasoning, "
        "give it as the turn's reasoning_content.",
    ),
    RESTORED: (
        logging.INFO,
        "in {count} rows the chat template drops reasoning or text of the assistant's, which was put back, the first "
        "at {first}. `surefoot preview` shows the result.",
    ),
    EQUAL_PAIR: (
        logging.WARNING,
        "left out {count} pairs whose chosen and rejected answers are equal, as given or within data.max_seq_len, the "
        "first at {first}.",
    ),
    UNKNOWN_TOKENS: (
        logging.WARNING,
        "in {count} rows the completion has characters that the tokenizer lacks, so the model learns to write the "
        "unknown token in their place, the first at {first}. Add them with model.add_tokens, or take another model.",
    ),
}
