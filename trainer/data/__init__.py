"""From the user's files to each rank's part of a step."""

from trainer.config.data import DataSource
from trainer.data.chat import encode_chat, render_chat
from trainer.data.conversations import chat_of, split_conversation
from trainer.data.datasets import Dataset
from trainer.data.datasets import open_dataset as open_dataset
from trainer.data.default_workers import workers_for_images
from trainer.data.encoding import Encoding as Encoding
from trainer.data.example import IGNORE, Example
from trainer.data.layouts import conversation_of, encode_text
from trainer.data.loader import LocalBatch as LocalBatch
from trainer.data.loader import StepLoader as StepLoader
from trainer.data.long_text import usable_part, usable_parts
from trainer.data.messages import Message, read_messages
from trainer.data.notes import EQUAL_PAIR, UNKNOWN_TOKENS
from trainer.data.pairs import read_pair
from trainer.data.processor import build_image_processor, build_processor
from trainer.data.prompts import read_prompt, render_prompt, with_question
from trainer.data.readers import read_rows
from trainer.data.row import Row, RowError
from trainer.data.tokenizer import build_tokenizer

__all__ = [
    "EQUAL_PAIR",
    "IGNORE",
    "UNKNOWN_TOKENS",
    "DataSource",
    "Dataset",
    "Example",
    "Message",
    "Row",
    "RowError",
    "build_image_processor",
    "build_processor",
    "build_tokenizer",
    "chat_of",
    "conversation_of",
    "encode_chat",
    "encode_text",
    "read_messages",
    "read_pair",
    "read_prompt",
    "read_rows",
    "render_chat",
    "render_prompt",
    "split_conversation",
    "usable_part",
    "usable_parts",
    "with_question",
    "workers_for_images",
]
