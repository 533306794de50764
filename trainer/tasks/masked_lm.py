"""BERT's objective: restore the tokens that were hidden in a text."""

import functools
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import BaseTrainer, Batch, Example, Loss, Row, setting
from trainer.data import IGNORE
from trainer.forward import TargetForward
from trainer.tasks.tokens import check_vocabulary, require_tokens, split_text, text_of


class MaskedLmTrainer(BaseTrainer):
    @dataclass
    class Task:
        mask_rate: float = setting(0.15, "The share of a text's tokens that are predicted.", above=0, most=1)

    tokenizer: PreTrainedTokenizerBase
    model_config: PreTrainedConfig
    forward: TargetForward

    def build_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = cast(PreTrainedTokenizerBase, super().build_tokenizer())
        if self.args.model.tokenizer == "bytes":
            tokenizer.add_special_tokens({"mask_token": "<|mask|>"})
        require_tokens(tokenizer, ("mask",), self.args)
        return tokenizer

    def build_model(self) -> nn.Module:
        return self.empty_model(AutoModelForMaskedLM)

    def build_forward(self) -> TargetForward:
        return TargetForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)

    @functools.cached_property
    def is_ordinary(self) -> np.ndarray:
        """For each id of the model: whether the tokenizer has it, and not as a special token."""
        ids = np.arange(self.model_config.get_text_config().vocab_size)
        return (ids < len(self.tokenizer)) & ~np.isin(ids, self.tokenizer.all_special_ids)

    def encode(self, row: Row) -> list[Example]:
        text = text_of(row, "text")
        examples = []
        for ids, lines in split_text(self.tokenizer, text, self.max_seq_len) if text.strip() else ():
            check_vocabulary([*ids, self.tokenizer.mask_token_id], self.model_config)
            examples.append(Example({"input_ids": ids}, len(ids), lines_down=lines if row.part else 0))
        return examples if any(self.is_ordinary[each["input_ids"]].any() for each in examples) else []

    def transform(self, example: Example) -> Example:
        """Of the chosen tokens, 80% become the mask token, 10% become a random one, and 10% stay."""
        (generator,) = self.example_generators()
        draw = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
        ids = np.array(example["input_ids"])
        candidates = np.flatnonzero(self.is_ordinary[ids])
        count = max(1, int(self.task.mask_rate * len(candidates) + draw.random()))  # rounded up or down by chance
        chosen = draw.permutation(candidates)[:count]
        labels = np.full_like(ids, IGNORE)
        labels[chosen] = ids[chosen]
        fate = draw.random(len(chosen))
        ids[chosen[fate < 0.8]] = self.tokenizer.mask_token_id
        if len(swapped := chosen[fate >= 0.9]):
            ids[swapped] = draw.choice(np.flatnonzero(self.is_ordinary), len(swapped))
        return replace(example, fields={**example.fields, "input_ids": ids, "labels": labels})

    def finish_batch(self, batch: Batch) -> None:
        super().finish_batch(batch)
        TargetForward.find_targets(batch)

    def compute_loss(self, batch: Batch) -> Loss:
        logits, labels = self.forward.logits(batch)
        total = F.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, metrics={"accuracy": (logits.argmax(-1) == labels).sum()})

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, float]:
        return {**super().compute_metrics(means), "perplexity": float(means["loss"].exp())}
