"""Text embeddings: an anchor must be nearer to its positive than to any other positive or negative of the step."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import BaseTrainer, Batch, Example, Loss, Row, Rows, Step, setting
from trainer.forward import ClassifierForward
from trainer.tasks.pooling import Pooling, choose_pooling, pool, sentence_transformers_files, warn_of_lost_settings
from trainer.tasks.retrieval import contrastive_losses, retrieval_metrics
from trainer.tasks.texts import encode_texts, pad_texts
from trainer.tasks.tokens import check_vocabulary, with_pad_token


class EmbeddingTrainer(BaseTrainer):
    @dataclass
    class Task:
        scale: float = setting(20.0, "Multiplies the cosines: the inverse of a temperature.", above=0)
        pooling: Pooling | None = setting(None, "Default: a sentence-transformers model's own, else mean.")
        query_prompt: str = setting("", "Is put before each anchor.")
        document_prompt: str = setting("", "Is put before each positive and negative.")

    tokenizer: PreTrainedTokenizerBase
    model_config: PreTrainedConfig
    forward: ClassifierForward

    def build_tokenizer(self) -> PreTrainedTokenizerBase:
        return with_pad_token(cast(PreTrainedTokenizerBase | None, super().build_tokenizer()), self.args)

    def build_config(self) -> PreTrainedConfig:
        config = super().build_config()
        if config is None or config.is_encoder_decoder:
            raise self.args.error("model", "must be an encoder or a decoder, by name_or_path or config.model_type.")
        config.sentence_pooling = self.task.pooling or choose_pooling(self.args, config)  # Checkpoints keep it.
        warn_of_lost_settings(self.args, self.tokenizer)
        return config

    def build_model(self) -> nn.Module:
        return self.empty_model(AutoModel)

    def build_forward(self) -> ClassifierForward:
        forward = ClassifierForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)
        if forward.one_at_a_time:
            raise self.args.error("model", "gives a text other states in a batch than alone, so it cannot embed.")
        return forward

    def encode(self, row: Row) -> Example:
        if "anchor" not in row or "positive" not in row:
            row.refuse(("anchor", "positive"))
        example = encode_texts(row, self.tokenizer, self.max_seq_len, self.task.query_prompt, self.task.document_prompt)
        check_vocabulary([x.max() for name, x in example.fields.items() if name.endswith("ids")], self.model_config)
        return example

    def collate(self, examples: list[Example]) -> Batch:
        return pad_texts(examples, self.tokenizer.pad_token_id, together=self.forward.packed)

    def count_targets(self, batch: Batch) -> int:
        return len(batch["anchor_id"])

    def represent_examples(self, batch: Batch) -> Rows:
        pooled = []
        for inputs, layout in batch["passes"]:
            states = self.forward.hidden_states(inputs, layout)
            pooled.append(pool(states, inputs["attention_mask"], self.model_config.sentence_pooling))
        vectors, count = F.normalize(torch.cat(pooled), dim=-1), len(batch["anchor_id"])
        ids = {name: batch[name] for name in ("anchor_id", "document_ids")}
        return {"anchor": vectors[:count], "documents": vectors[batch["document_places"]], **ids}

    def compute_loss(self, batch: Batch) -> Loss:
        losses, is_right = contrastive_losses(
            batch["anchor"], batch["documents"], batch["document_ids"], self.task.scale
        )
        return Loss(losses.sum(), metrics={"accuracy": is_right.sum()}, predictions={**batch, "loss": losses})

    def score_predictions(self, predictions: Rows) -> dict[str, float]:
        names = ("anchor", "anchor_id", "documents", "document_ids")
        return retrieval_metrics(*(cast(Tensor, predictions[name]).to(self.device) for name in names))

    def export_files(self) -> dict[str, str]:
        prompts = {"query": self.task.query_prompt, "document": self.task.document_prompt}
        return sentence_transformers_files(self.model_config, self.max_seq_len, prompts)

    def count_flops(self, step: Step) -> tuple[float, float]:
        lengths = [length for micro in step.micro_batches for length in micro.batch["lengths"]]
        return self.flop_counter(lengths, 0), self.flop_counter.six_n(sum(lengths))
