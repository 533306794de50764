"""The largest example that a recipe allows, for a plan that lacks the data."""

import base64
import io
from typing import NamedTuple

import numpy as np

from trainer.base import BaseTrainer
from trainer.data import Example, Row
from trainer.tasks.dpo import FIELDS, SIDES, DpoTrainer
from trainer.tasks.embedding import EmbeddingTrainer
from trainer.tasks.image_classification import ImageClassificationTrainer
from trainer.tasks.masked_lm import MaskedLmTrainer
from trainer.tasks.problem_types import SINGLE
from trainer.tasks.seq2seq import Seq2SeqTrainer
from trainer.tasks.sequence_classification import SequenceClassificationTrainer


class MadeUp(NamedTuple):
    example: Example
    assumption: str


def make_up_example(trainer: BaseTrainer) -> MadeUp:
    if (own := trainer.largest_example()) is not None:
        return MadeUp(own, "every example is the trainer's `largest_example`")
    if isinstance(trainer, ImageClassificationTrainer):
        row = Row({"image": _blank_image(), "label": next(iter(trainer.labels.ids))})
        height, width = trainer.images.shape[-2:]
        return MadeUp(trainer.encode(row), f"the images are blank ones, of the processor's {height} x {width} pixels")
    length = trainer.max_seq_len
    ids, tokens = np.ones(length, np.int64), f"{length:,} tokens"
    if isinstance(trainer, DpoTrainer):
        sides = {f"{side}_{name}": ids for side in SIDES for name in FIELDS}
        return MadeUp(Example(sides, 2 * length), f"each side of every pair is {tokens}, all of them labelled")
    if isinstance(trainer, EmbeddingTrainer):
        pair = Example({"anchor_input_ids": ids, "positive_input_ids": ids}, 2 * length)
        return MadeUp(pair, f"every anchor and positive is {tokens}, and there are no negatives")
    if isinstance(trainer, Seq2SeqTrainer):
        pair = Example({"input_ids": ids, "decoder_labels": ids}, 2 * length)
        return MadeUp(pair, f"every prompt and every completion is {tokens}")
    if isinstance(trainer, MaskedLmTrainer):
        ordinary = np.full_like(ids, trainer.is_ordinary.argmax())
        return MadeUp(Example({"input_ids": ordinary}, length), f"every text is {tokens}")
    if isinstance(trainer, SequenceClassificationTrainer):
        scores = np.zeros(len(trainer.labels.ids), np.float32)
        target = {"labels": 0} if trainer.targets.problem_type == SINGLE else {"targets": scores}
        return MadeUp(Example({"input_ids": ids, **target}, length), f"every text is {tokens}")
    fields: dict[str, object] = {"input_ids": ids, "labels": ids}
    if hasattr(trainer.tokenizer, "image_processor"):
        fields["images"] = []
    return MadeUp(Example(fields, length), f"every sequence is {tokens} of text, all of them labelled")


def _blank_image() -> str:
    from PIL import Image

    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "png")
    return f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
