"""A class, a set of classes or a score for each text or pair of texts, from an encoder or a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, setting
from trainer.data import usable_parts
from trainer.forward import ClassifierForward, find_layout
from trainer.tasks.confusion import count_confusion, macro_f1, micro_f1
from trainer.tasks.correlations import correlations
from trainer.tasks.labels import Labels
from trainer.tasks.problem_types import MULTI, REGRESSION, SINGLE, ProblemType, Targets, choose_targets
from trainer.tasks.tokens import check_vocabulary, with_pad_token


class SequenceClassificationTrainer(BaseTrainer):
    @dataclass
    class Task:
        labels: list[str] = setting([], "The classes, in the order of their ids. Default: those in `data.train`.")
        problem_type: ProblemType | None = setting(
            None, "Default: multi-label for lists, regression for numbers with fractions, else one class."
        )
        multi_hot: bool | None = setting(None, "Whether a list has a 0 or 1 for each class. Default: as it looks.")

    tokenizer: PreTrainedTokenizerBase
    model_config: PreTrainedConfig
    forward: ClassifierForward
    targets = Targets(SINGLE, Labels([]))  # for a subclass whose `build_config` settles the classes itself

    def build_tokenizer(self) -> PreTrainedTokenizerBase:
        return with_pad_token(cast(PreTrainedTokenizerBase | None, super().build_tokenizer()), self.args)

    def build_config(self) -> PreTrainedConfig:
        config = super().build_config()
        if config is None:
            raise self.args.error("model", "needs a name_or_path or a config with a model_type.")
        if getattr(config, "attention_type", None) == "block_sparse" and self.args.model.fast_path:
            raise self.args.error(
                "model",
                "has block-sparse attention, whose results depend on padding and on the examples before. Set "
                "model.config.attention_type: original_full, or accept that with model.fast_path: false.",
            )
        # A subclass may have a `Task` with only `labels`.
        asked = {name: getattr(self.task, name, None) for name in ("problem_type", "multi_hot")}
        self.targets = self.world.run_on_rank0(lambda: choose_targets(self.args, config, self.task.labels, **asked))
        self.labels = self.targets.labels
        others = {name: value for name, value in self.args.task.items() if name not in asked}
        self.args.task = others | self.targets.settings()  # so that a checkpoint needs no training data to open
        config.id2label, config.label2id = dict(enumerate(self.labels.ids)), dict(self.labels.ids)
        config.problem_type = self.targets.problem_type  # whatever the source was trained for
        # A decoder is read at its last token that is not padding.
        config.pad_token_id = config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return config

    def build_model(self) -> nn.Module:
        return self.empty_model(AutoModelForSequenceClassification)

    def build_forward(self) -> ClassifierForward:
        return ClassifierForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)

    def encode(self, row: Row) -> Example:
        if "text" not in row or "label" not in row:
            row.refuse(("text", "label"))
        texts = [row["text"], row["text_pair"]] if "text_pair" in {*row, *row.roles} else [row["text"]]
        if not all(isinstance(text, str) and text.encode(errors="ignore").decode() == text for text in texts):
            raise RowError(f"text and text_pair must be Unicode text, not {texts!a:.80}.")
        texts = usable_parts(self.tokenizer, texts, self.max_seq_len)
        fields = self.tokenizer(*texts, return_attention_mask=False, verbose=False)
        if truncated := len(fields["input_ids"]) > self.max_seq_len:
            fields = self.tokenizer(*texts, return_attention_mask=False, truncation=True, max_length=self.max_seq_len)
        if not fields["input_ids"]:
            raise RowError("the text is empty.")
        check_vocabulary(fields["input_ids"], self.model_config)
        if self.targets.problem_type == SINGLE:
            fields["labels"] = self.labels.id_of(row["label"])
        else:  # Not `labels`, where -100 would mean that there is nothing to learn.
            fields["targets"] = self.targets.vector_of(row["label"])
        return Example(dict(fields), len(fields["input_ids"]), truncated)

    def encoding_settings(self) -> dict[str, object]:
        return {**super().encoding_settings(), "ids": self.labels.known}

    def finish_batch(self, batch: Batch) -> None:
        super().finish_batch(batch)  # A subclass's `encode` or `collate` may have set the mask.
        if self.forward.packed and (layout := find_layout(batch)):
            batch["layout"] = layout

    def compute_loss(self, batch: Batch) -> Loss:
        inputs = {name: value for name, value in batch.items() if name not in ("labels", "targets", "layout")}
        logits = self.forward.logits(inputs, batch.get("layout")).float()
        if self.targets.problem_type == REGRESSION:
            errors = logits - batch["targets"]
            total = errors.square().mean(1).sum()
            scores = {"predicted": logits.detach(), "true": batch["targets"]}
            return Loss(total, metrics={"mse": total, "mae": errors.abs().mean(1).sum()}, predictions=scores)
        if self.targets.problem_type == MULTI:
            total = F.binary_cross_entropy_with_logits(logits, batch["targets"], reduction="none").mean(1).sum()
            true, chosen = (batch["targets"] > 0.5).long(), (logits > 0).long()
        else:
            total = F.cross_entropy(logits, batch["labels"], reduction="sum")
            true, chosen = (F.one_hot(ids, logits.shape[-1]) for ids in (batch["labels"], logits.argmax(-1)))
        confusion = count_confusion(true, chosen)
        return Loss(total, metrics={"accuracy": (true == chosen).all(1).sum(), "confusion": confusion})

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, float]:
        metrics = super().compute_metrics(means)
        if "confusion" in means:
            metrics["macro_f1"] = macro_f1(means["confusion"])
            if self.targets.problem_type == MULTI:
                metrics["micro_f1"] = micro_f1(means["confusion"])
        return metrics

    def score_predictions(self, predictions: Mapping[str, object]) -> dict[str, float]:
        predicted, true = predictions.get("predicted"), predictions.get("true")
        return correlations(predicted, true) if isinstance(predicted, Tensor) and isinstance(true, Tensor) else {}
