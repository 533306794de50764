"""Text to text with an encoder and a decoder, such as T5, BART or Marian."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, Step, setting
from trainer.data import IGNORE, UNKNOWN_TOKENS
from trainer.forward import TargetForward
from trainer.tasks.encoder_decoders import (
    as_encoder_decoder,
    check_layerdrop,
    drops_layers,
    set_languages,
    start_in_target_language,
)
from trainer.tasks.tokens import check_vocabulary, require_tokens, text_of, tokens_within


class Seq2SeqTrainer(BaseTrainer):
    @dataclass
    class Task:
        src_lang: str | None = setting(None, "For mBART, NLLB and M2M100: the prompts' language, such as en_XX.")
        tgt_lang: str | None = setting(None, "Likewise, the completions' language.")

    tokenizer: PreTrainedTokenizerBase
    model_config: PreTrainedConfig
    forward: TargetForward

    def build_tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = cast(PreTrainedTokenizerBase, super().build_tokenizer())
        require_tokens(tokenizer, ("eos", "pad"), self.args)
        set_languages(tokenizer, self.task.src_lang, self.task.tgt_lang, self.args)
        self.adds_end = tokenizer.eos_token_id in tokenizer(text_target="a")["input_ids"]
        return tokenizer

    def build_config(self) -> PreTrainedConfig:
        return as_encoder_decoder(super().build_config(), self.args)

    def build_model(self) -> nn.Module:
        model = self.empty_model(AutoModelForSeq2SeqLM)
        start_in_target_language(model.generation_config, self.tokenizer)
        check_layerdrop(model, self.args)
        return model

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        """With LayerDrop each rank skips other layers, and would wait for the others to gather them."""
        return [] if drops_layers(model) else super().find_blocks(model)

    def build_forward(self) -> TargetForward:
        return TargetForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)

    def encode(self, row: Row) -> Example | list[Example]:
        if "prompt" not in row or "completion" not in row:
            row.refuse(("prompt", "completion"))
        prompt, completion = text_of(row, "prompt"), text_of(row, "completion")
        if not completion.strip():  # A cell that nobody filled in would teach the model to say nothing.
            return []
        if not prompt.strip():
            raise RowError("the prompt is empty.")
        end = [] if self.adds_end else [self.tokenizer.eos_token_id]
        ids, cut = tokens_within(self.tokenizer, prompt, self.max_seq_len)
        labels, cut_labels = tokens_within(self.tokenizer, completion, self.max_seq_len - len(end), target=True)
        is_lossy = self.tokenizer.unk_token_id in set(labels) - {self.tokenizer.eos_token_id}
        labels += end
        check_vocabulary(ids + labels, self.model_config)
        fields, notes = {"input_ids": ids, "decoder_labels": labels}, frozenset({UNKNOWN_TOKENS} if is_lossy else ())
        return Example(fields, len(ids) + len(labels), cut or cut_labels, notes=notes)

    def encode_prompt(self, row: Row) -> Example:
        ids, _ = tokens_within(self.tokenizer, text_of(row, "prompt"), self.max_seq_len)
        check_vocabulary(ids, self.model_config)
        return Example({"input_ids": ids}, len(ids))

    def collate(self, examples: list[Example]) -> Batch:
        batch = super().collate(examples)
        batch["labels"] = batch.pop("decoder_labels")  # In an example, `labels` would be those of `input_ids`.
        return batch

    def finish_batch(self, batch: Batch) -> None:
        super().finish_batch(batch)
        TargetForward.find_targets(batch)

    def compute_loss(self, batch: Batch) -> Loss:
        logits, labels = self.forward.logits(batch)
        right = logits.argmax(-1) == labels
        all_right = torch.ones_like(batch["labels"], dtype=torch.bool)
        all_right.view(-1)[batch["target_places"]] = right
        metrics = {"accuracy": right.sum(), "sequence_accuracy": all_right.all(1).sum()}
        total = F.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, metrics=metrics, counts={"sequence_accuracy": len(all_right)})

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, float]:
        return {**super().compute_metrics(means), "perplexity": float(means["loss"].exp())}

    def count_flops(self, step: Step) -> tuple[float, float]:
        batches = [micro.batch for micro in step.micro_batches]
        prompts = [length for batch in batches for length in batch["attention_mask"].sum(1).tolist()]
        targets = [length for batch in batches for length in (batch["labels"] != IGNORE).sum(1).tolist()]
        return self.flop_counter(prompts, sum(targets), targets), self.flop_counter.six_n(sum(prompts), sum(targets))
