"""Group relative policy optimisation: sample several answers to a prompt, and favour those with the better rewards."""

import functools
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import BaseTrainer, Batch, Example, Loss, Row, RowError, setting
from trainer.data import IGNORE, Dataset, DataSource, with_question
from trainer.forward import CausalForward, collate_tokens, target_ids, token_log_probs
from trainer.generation import Answers, Completion, Scores
from trainer.tasks.reference import as_reference, build_reference
from trainer.tasks.rewards import Rewards

FIGURE = "figure:"
"""Starts the name of an example's field whose mean over the completions is recorded. NaN does not count."""


class GrpoTrainer(BaseTrainer):
    @dataclass
    class Task:
        rewards: dict[str, Any] = setting({}, "Name to a function, as in `eval.metrics`.")
        reward_model: str | None = setting(None, "A hub name or a folder. Its score is the reward named `model`.")
        reward_weights: dict[str, float] = setting({}, "The reward is the sum of each times its weight. Default: 1.")
        group_size: int = setting(8, "Completions for each prompt.", least=2, most=65536)
        beta: float = setting(0.0, "The weight of the KL divergence from the reference. 0: no reference.", least=0)
        reference: str | None = setting(None, "A hub name or a folder. Default: the model as it starts.")
        scale_rewards: bool = setting(True, "Divide a group's advantages by its rewards' standard deviation.")

    forward: CausalForward

    @functools.cached_property
    def rewards(self) -> Rewards:
        return Rewards(self, self.task.rewards, self.task.reward_model, self.task.reward_weights)

    def build_dataset(self, source: DataSource, train: bool) -> Dataset:
        if train and not self.args.generation.temperature:
            raise self.args.error("generation.temperature", "is 0, so a group's answers would all be alike. Raise it.")
        if self.task.reference and not self.task.beta:
            raise self.args.error("task.reference", "is for the KL term, but task.beta is 0. Set it, such as to 0.04.")
        dataset = super().build_dataset(source, train)
        self.rewards.check(dataset, train)
        return dataset

    def build_frozen_models(self) -> dict[str, nn.Module]:
        reference = build_reference(self, self.task.reference) if self.task.beta else {}
        return reference | ({"reward model": self.rewards.model.build()} if self.rewards.model else {})

    def passes_only_text(self) -> bool:
        return type(self).compute_loss is GrpoTrainer.compute_loss

    def encoding_settings(self) -> dict[str, object]:
        return {**super().encoding_settings(), "task": None, "max_new_tokens": self.args.generation.max_new_tokens}

    def encode(self, row: Row) -> Example | list[Example]:
        prompt, new = self.encode_prompt(row), self.args.generation.max_new_tokens
        if prompt.length + new > self.max_seq_len:
            problem = f"the prompt's {prompt.length:,} tokens and generation.max_new_tokens, {new:,}, do not fit in"
            raise RowError(f"{problem} data.max_seq_len, {self.max_seq_len:,}. Raise that, or lower the other.")
        return with_question(prompt, row)

    def score_answers(self, answers: list[Answers]) -> list[Scores]:
        both = zip(self.rewards(answers), super().score_answers(answers), strict=True)
        return [rewards | metrics for rewards, metrics in both]

    def roll_out_prompts(self, prompts: list[Example]) -> list[list[Example]]:
        answers = self.text_generator.answer(prompts, self.task.group_size)
        scores = self.rewards(answers)
        first = min(self.world.all_gather_object(min((each.place for each in prompts), default=np.inf)))
        shown = [
            {name: values[number] for name, values in own.items()} | each.as_sample(number)
            for each, own in zip(answers, scores, strict=True)
            for number in range(min(self.task.group_size, self.args.logging.max_samples))
            if each.prompt.place == first
        ]
        self.log_samples("train", shown)
        return [self.learn_from(*group) for group in zip(answers, scores, strict=True)]

    def advantages(self, rewards: list[float | None]) -> list[float]:
        """Of one group. A completion to which no reward applies has none, and does not count for the others'."""
        known = [reward for reward in rewards if reward is not None]
        if len(set(known)) < 2:
            return [0.0] * len(rewards)
        mean, scale = statistics.fmean(known), statistics.stdev(known) + 1e-4 if self.task.scale_rewards else 1.0
        return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]

    def learn_from(self, answers: Answers, scores: Scores) -> list[Example]:
        prompt, advantages = answers.prompt["input_ids"], self.advantages(scores["reward"])
        examples = []
        for number, completion in enumerate(answers.completions):
            ids = np.array(completion.ids, np.int64)
            figures = {name: values[number] for name, values in scores.items()}
            figures |= {"completion_length": len(ids), "truncated_ratio": completion.truncated}
            figures["zero_std_ratio"] = not any(advantages)
            fields = {FIGURE + name: np.nan if value is None else float(value) for name, value in figures.items()}
            tokens = {"input_ids": np.append(prompt, ids), "labels": np.append(np.full_like(prompt, IGNORE), ids)}
            examples.append(Example({**tokens, "advantage": advantages[number], **fields}, len(prompt) + len(ids)))
        return examples

    def largest_rollout(self, prompt: Example) -> list[Example]:
        size, longest = self.task.group_size, self.args.generation.max_new_tokens
        completions = [Completion([number % self.forward.vocabulary] * longest, True) for number in range(size)]
        return self.learn_from(Answers(prompt, completions, [""] * size), {"reward": [0.0] * size})

    def largest_example(self) -> Example:
        length = max(1, self.max_seq_len - self.args.generation.max_new_tokens)
        return Example({"input_ids": np.ones(length, np.int64)}, length)

    def collate(self, examples: list[Example]) -> Batch:
        lengths = [each.count_targets() or 0 for each in examples]
        advantages = np.repeat([each["advantage"] for each in examples], lengths)
        names = [name for name in examples[0].fields if name.startswith(FIGURE)]
        figures = {name.removeprefix(FIGURE): torch.tensor([each[name] for each in examples]) for name in names}
        return {"packed": collate_tokens(examples), "advantages": torch.tensor(advantages).float(), "figures": figures}

    def compute_loss(self, batch: Batch) -> Loss:
        packed, beta, temperature = batch["packed"], self.task.beta, self.args.generation.temperature
        score = functools.partial(
            token_log_probs, targets=target_ids(packed), vocabulary=self.forward.vocabulary, temperature=temperature
        )
        reference: Tensor | None = None
        if beta:
            with as_reference(self) as forward:
                reference, _ = forward.with_head(packed, score)
        log_probs, entropy = self.forward.with_head(packed, score)

        # Each sample is used for one update, so the ratio to the policy that drew it is 1, and is never clipped.
        ratio = (log_probs - log_probs.detach()).exp()
        losses, metrics = -batch["advantages"] * ratio, {"entropy": entropy.sum()}
        if reference is not None:
            divergence = ratio * ((reference - log_probs).exp() - (reference - log_probs) - 1)
            losses, metrics["kl"] = losses + beta * divergence, divergence.sum()
        metrics |= {name: values.nansum() for name, values in batch["figures"].items()}
        counts = {name: (~values.isnan()).sum() for name, values in batch["figures"].items()}
        return Loss(losses.sum(), metrics=metrics, counts=dict(counts))
