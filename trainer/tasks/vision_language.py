"""Conversations with images, through the model's own processor."""

import functools
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText, BatchFeature, PreTrainedModel, ProcessorMixin

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, UserError, setting
from trainer.data import (
    IGNORE,
    Message,
    build_processor,
    chat_of,
    read_prompt,
    render_prompt,
    split_conversation,
    usable_part,
    workers_for_images,
)
from trainer.forward import CausalForward, apply_activation_checkpointing, collate_tokens
from trainer.tasks.images import count_images, open_images, read_conversation

BY_TOKEN = ("type_ids", "cross_attention_mask")
"""The processor's outputs that have a value for each token, and so are truncated with them."""


class VisionLanguageTrainer(BaseTrainer):
    @dataclass
    class Task:
        processor: dict[str, Any] = setting({}, "Settings of the processor, such as {do_image_splitting: false}.")

    tokenizer: ProcessorMixin
    forward: CausalForward

    def build_tokenizer(self) -> ProcessorMixin:
        processor = build_processor(self.args)
        for key, value in self.task.processor.items():
            owners = [each for each in (processor, processor.image_processor) if hasattr(each, key)]
            if not owners:
                raise self.args.error(f"task.processor.{key}", f"is not a setting of {type(processor).__name__}.")
            for owner in owners:
                setattr(owner, key, value)
        return processor

    def build_model(self) -> nn.Module:
        model = self.empty_model(AutoModelForImageTextToText)
        if model.config.is_encoder_decoder:
            raise self.args.error("model", "is an encoder-decoder, but vision_language trains decoders.")
        # Or, with all below it frozen, a block would have a backward pass only on the ranks that have images.
        model.get_input_embeddings().register_forward_hook(_needing_gradient)
        if self.args.train.activation_checkpointing:
            for block in set(super().find_blocks(model)) - set(self.find_blocks(model)):
                apply_activation_checkpointing(block)
        return model

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        """Layers that run only for images are gathered with the model's root, which every rank runs."""
        language = set(cast(PreTrainedModel, model).get_decoder().modules())
        blocks = super().find_blocks(model)
        return [block for block in blocks if block in language and "CrossAttention" not in type(block).__name__]

    def build_forward(self) -> CausalForward:
        forward = CausalForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)
        forward.cp_unsupported_reason = "the vision_language trainer pads its batches"
        return forward

    @functools.cached_property
    def num_workers(self) -> int:
        """A subclass's own loading code may keep state, which workers would lose."""
        overridden = (type(self).collate, type(self).transform) != (
            VisionLanguageTrainer.collate,
            BaseTrainer.transform,
        )
        return self.args.data.num_workers if overridden else workers_for_images(self.args, self.device)

    def encode(self, row: Row) -> Example | list[Example]:
        messages, images = read_conversation(row)
        if not self.args.data.split_turns:
            return self._encode_turns(row, messages, images)
        return [self._encode_turns(row, turns, images[: count_images(turns)]) for turns in split_conversation(messages)]

    def _encode_turns(self, row: Row, messages: list[Message], images: list[str]) -> Example:
        chat = chat_of(row, messages, self.tokenizer, self.args.data.chat_template_kwargs)
        text, spans = chat.text_and_spans()
        done = self._process([text], [images], return_offsets_mapping=True, return_text_replacement_offsets=True)
        # The processor writes out each image's placeholder as many tokens, which moves all that follows it.
        places = done.get("text_replacement_offsets", [[]])[0]
        if len(places) != len(images):
            raise RowError(f"{type(self.tokenizer).__name__} placed {len(places)} of the {len(images)} images.")
        ids, (starts, ends) = np.array(done["input_ids"][0]), np.array(done["offset_mapping"][0]).T
        labels = np.full_like(ids, IGNORE)
        for start, end in spans:
            shift = max((p["new_span"][1] - p["span"][1] for p in places if p["span"][1] <= start), default=0)
            labels = np.where((ends > start + shift) & (starts < end + shift), ids, labels)
        limit = self.max_seq_len
        if places and (needed := int((starts < places[-1]["new_span"][1]).sum())) > limit:
            advice = "Raise it, or make the images smaller with task.processor."
            raise RowError(f"the images end at token {needed}, but data.max_seq_len is {limit}. {advice}")
        fields = {"input_ids": ids[:limit], "labels": labels[:limit], "text": text, "images": images}
        return Example(fields, min(len(ids), limit), len(ids) > limit, notes=frozenset(chat.notes))

    def encode_prompt(self, row: Row) -> Example:
        turns, images = read_conversation(row, read_prompt(row))
        text = render_prompt(row, turns, self.tokenizer, self.args.data.chat_template_kwargs)
        ids = self._process([text], [images])["input_ids"][0]
        if len(ids) >= self.max_seq_len:
            raise RowError(
                f"the prompt has {len(ids):,} tokens, but data.max_seq_len is {self.max_seq_len:,}. Raise it."
            )
        return Example({"input_ids": ids, **({"text": text, "images": images} if images else {})}, len(ids))

    def prompt_inputs(self, prompts: list[Example]) -> Batch:
        if "images" not in prompts[0]:
            return {}
        texts, images = ([prompt[name] for prompt in prompts] for name in ("text", "images"))
        inputs = self._process(texts, images, [prompt.origin for prompt in prompts], return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}

    def encoding_settings(self) -> dict[str, object]:
        return {**super().encoding_settings(), "code": Path(inspect.getfile(read_conversation)).read_text("utf-8")}

    def collate(self, examples: list[Example]) -> Batch:
        packed = collate_tokens(examples)
        if not any(example["images"] for example in examples):
            return {"packed": packed, "inputs": {}}
        texts, images = ([example[name] for example in examples] for name in ("text", "images"))
        origins = [example.origin for example in examples]
        inputs = self._process(texts, images, origins, padding=True, padding_side="right", return_tensors="pt")
        ids, width = inputs.pop("input_ids"), max(packed["lengths"])
        for example, now in zip(examples, ids, strict=True):
            if not np.array_equal(now[: example.length], example["input_ids"]):
                raise UserError(f"{example.origin}: an image has changed since it was cached. Delete the cache.")
        del inputs["attention_mask"]
        by_token = {name: value[:, :width] for name, value in inputs.items() if name.endswith(BY_TOKEN)}
        return {"packed": packed, "inputs": {**inputs, **by_token}}

    def compute_loss(self, batch: Batch) -> Loss:
        return self.forward.loss(batch["packed"], **batch["inputs"])

    def _process(
        self, texts: list[str], images: list[list[str]], origins: list[str] | None = None, **options: object
    ) -> BatchFeature:
        opened = []
        for number, sources in enumerate(images):
            try:
                opened.append(open_images(sources))
            except RowError as error:
                raise (UserError(f"{origins[number]}: {error}") if origins else error) from None
        texts = [usable_part(self.tokenizer.tokenizer, text, self.max_seq_len) for text in texts]
        bos = self.tokenizer.tokenizer.bos_token
        options["add_special_tokens"] = not (bos and texts[0].startswith(bos))
        try:
            return self.tokenizer(text=texts, images=opened if any(opened) else None, **options)
        except (ValueError, TypeError) as error:
            problem = f"the processor refuses the conversation: {error}"
            raise (UserError(f"{', '.join(origins)}: {problem}") if origins else RowError(problem)) from None


def _needing_gradient(_module: nn.Module, _args: object, embeddings: Tensor) -> Tensor:
    return embeddings if embeddings.requires_grad else embeddings.requires_grad_().clone()
