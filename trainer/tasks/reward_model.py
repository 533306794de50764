"""A reward model: one score for a prompt with an answer, higher for the chosen answer than for the rejected one."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, Step, setting
from trainer.data import Message, encode_text
from trainer.forward import ClassifierForward, find_layout
from trainer.tasks.pairs import SIDES, encode_pair
from trainer.tasks.tokens import with_pad_token


class RewardModelTrainer(BaseTrainer):
    @dataclass
    class Task:
        center: float = setting(0.0, "The weight of a penalty that keeps the rewards around zero.", least=0)

    tokenizer: PreTrainedTokenizerBase
    model_config: PreTrainedConfig
    forward: ClassifierForward

    def build_tokenizer(self) -> PreTrainedTokenizerBase:
        return with_pad_token(cast(PreTrainedTokenizerBase | None, super().build_tokenizer()), self.args)

    def build_config(self) -> PreTrainedConfig:
        config = super().build_config()
        if config is None:
            raise self.args.error("model", "needs a name_or_path or a config with a model_type.")
        config.id2label, config.label2id = {0: "reward"}, {"reward": 0}
        config.problem_type = "regression"  # or transformers' pipeline would give the score's sigmoid
        return config

    def build_model(self) -> nn.Module:
        model = self.empty_model(AutoModelForSequenceClassification)
        # A decoder is read at its last token that is not padding. Set earlier, this would also freeze that token's
        # embedding, and it may be the one that ends each turn.
        for config in (model.config, self.model_config):
            config.pad_token_id = config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return model

    def build_forward(self) -> ClassifierForward:
        return ClassifierForward(self.model, max_seq_len=self.max_seq_len, fast=self.args.model.fast_path)

    def encode(self, row: Row) -> Example | list[Example]:
        pair = encode_pair(row, super().encode, ["input_ids"])
        if isinstance(pair, Example) and (margin := _read_margin(row)):
            pair.fields["margin"] = margin
        return pair

    def largest_example(self) -> Example:
        ids = np.ones(self.max_seq_len, np.int64)
        return Example({f"{side}_input_ids": ids for side in SIDES}, 2 * len(ids))

    def collate(self, examples: list[Example]) -> Batch:
        answers = [each[f"{side}_input_ids"] for side in SIDES for each in examples]
        passes = [[answer] for answer in answers] if self.one_at_a_time else [answers]
        inputs = [pad_answers(each, cast(int, self.tokenizer.pad_token_id)) for each in passes]
        margins = torch.tensor([each.fields.get("margin", 0.0) for each in examples])
        return {"passes": [{"inputs": each, "layout": find_layout(each)} for each in inputs], "margins": margins}

    def count_targets(self, batch: Batch) -> int:
        return len(batch["margins"])

    def compute_loss(self, batch: Batch) -> Loss:
        scores = [self.forward.logits(each["inputs"], each["layout"]) for each in batch["passes"]]
        chosen, rejected = torch.cat(scores).float().view(2, -1)
        figures = {"accuracy": chosen > rejected, "margin": chosen - rejected, "mean_reward": (chosen + rejected) / 2}
        return Loss(
            -F.logsigmoid(chosen - rejected - batch["margins"]).sum(),
            metrics={name: values.sum() for name, values in figures.items()},
            penalties={"center_loss": self.task.center * (chosen + rejected).square().sum()}
            if self.task.center
            else {},
        )

    def count_flops(self, step: Step) -> tuple[float, float]:
        passes = [each for micro in step.micro_batches for each in micro.batch["passes"]]
        lengths = [length for each in passes for length in each["layout"]["lengths"]]
        return self.flop_counter(lengths, 0), self.flop_counter.six_n(sum(lengths))


def reward_tokens(
    tokenizer: PreTrainedTokenizerBase,
    prompt: str | list[Message],
    completion: str | list[Message],
    max_seq_len: int = sys.maxsize,
    template_kwargs: dict[str, object] | None = None,
    **columns: object,
) -> np.ndarray:
    """The tokens by which a reward model is trained on an answer, cut at `max_seq_len`. It may be an empty one.

    `tokenizer` is the reward model's own. `columns` are others of the row, such as `system` and `tools`.
    """
    row = {**columns, "prompt": prompt, "completion": completion}
    if isinstance(completion, str):  # In data, it could be read as turns in JSON, or as a cell that nobody filled in.
        if tokenizer.chat_template or not isinstance(prompt, str):
            row["completion"] = [{"role": "assistant", "content": completion}]
        elif not completion.strip():
            row = {"text": prompt + completion}
    try:
        return encode_text(row, tokenizer, max_seq_len, len(tokenizer), template_kwargs=template_kwargs)[0]["input_ids"]
    except RowError:
        if completion != "":
            raise
    # Mistral's templates refuse an empty turn. A policy that stops at once would do so again after each restart.
    return reward_tokens(tokenizer, prompt, " ", max_seq_len, template_kwargs, **columns)


def pad_answers(answers: Sequence[np.ndarray], pad_token_id: int) -> dict[str, Tensor]:
    """The model's inputs. The id must be its config's, by which it finds each answer's end."""
    rows = [torch.tensor(answer, dtype=torch.int64) for answer in answers]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return {"input_ids": pad_sequence(rows, batch_first=True, padding_value=pad_token_id), "attention_mask": mask}


def _read_margin(row: Row) -> float:
    value = row.by_role().get("margin")
    try:
        margin = float(value or 0)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise RowError(
            f"margin must be a number, not {value!a:.80}. To leave it out, add  margin: ignore  to data.columns"
        )
    return margin
