"""GRPO's rewards: users' functions and a reward model, and their weighted sum."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import nn
from transformers import AutoModelForSequenceClassification

from trainer import BaseTrainer, ModelConfig, UserError
from trainer.data import Dataset, build_tokenizer
from trainer.generation import Answers, Scorers, Scores
from trainer.tasks.reward_model import pad_answers, reward_tokens

MODEL = "model"
"""The reward model's name among the rewards."""
PASS_TOKENS = 8192


class Rewards:
    def __init__(
        self, trainer: BaseTrainer, functions: Mapping[str, object], model: str | None, weights: Mapping[str, float]
    ) -> None:
        self.args = args = trainer.args
        self.functions = Scorers(functions, "task.rewards", args, trainer.state, trainer.world)
        self.model = RewardModel(trainer, model) if model else None
        self.names = [name for name, entry in functions.items() if entry is not None] + [MODEL] * bool(model)
        self.weights = weights
        if self.names.count(MODEL) > 1:
            raise args.error(f"task.rewards.{MODEL}", "has the name of task.reward_model's reward. Choose another.")

    def check(self, prompts: Dataset, train: bool) -> None:
        if train and not self.names:
            way = "Name a function, as in {correct: path/file.py:function}, or set task.reward_model."
            raise self.args.error("task.rewards", f"is empty, so there is nothing to learn from. {way}")
        for unknown in sorted(self.weights.keys() - self.names) if train else ():
            raise self.args.error(f"task.reward_weights.{unknown}", f"is none of the rewards: {', '.join(self.names)}.")
        self.functions.check(prompts)

    def __call__(self, answers: list[Answers]) -> list[Scores]:
        """`reward`, and each part as `reward/<name>`. All ranks call this together."""
        scores = self.functions(answers)
        if self.model:
            scores = [own | {MODEL: more} for own, more in zip(scores, self.model(answers), strict=True)]
        return [self._with_sum(each) if self.names else {} for each in scores]

    def _with_sum(self, scores: Scores) -> Scores:
        weights = [self.weights.get(name, 1.0) for name in self.names]
        totals: list[float | None] = []
        for values in zip(*(scores[name] for name in self.names), strict=True):
            terms = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
            totals.append(math.fsum(terms) if terms else None)
        return {"reward": totals, **{f"reward/{name}": scores[name] for name in self.names}}


class RewardModel:
    """A frozen sequence classifier with one output, which reads under its own tokenizer and chat template."""

    def __init__(self, trainer: BaseTrainer, name_or_path: str) -> None:
        self.trainer = trainer
        self.section = ModelConfig(name_or_path)
        self._has_warned = False

    def build(self) -> nn.Module:
        trainer, args = self.trainer, self.trainer.args
        model = trainer.empty_model(AutoModelForSequenceClassification, self.section, "task.reward_model")
        if model.config.num_labels != 1:
            raise self._not_a_reward_model(f"has {model.config.num_labels} outputs, not one")
        own = replace(args, model=self.section, data=replace(args.data, chat_template=None))
        own.origin = replace(args.origin, checkpoint=None)
        self.tokenizer = build_tokenizer(own)
        text = model.config.get_text_config()
        self.pad_token_id: int | None = text.pad_token_id
        self.positions: int = min(getattr(text, "max_position_embeddings", 2**24), self.tokenizer.model_max_length)
        return model

    def __call__(self, answers: list[Answers]) -> list[list[float | None]]:
        """A pass has answers to one prompt, so that its rounding does not depend on the layout."""
        frozen, world = self.trainer.frozen["reward model"], self.trainer.world
        if frozen.weights.random:
            raise self._not_a_reward_model(f"has no weights for {min(frozen.weights.random)}")
        passes = [(number, part) for number, each in enumerate(answers) for part in self._passes(each)]
        dummies = [(None, [np.ones(1, np.int64)])] * (max(world.all_gather_object(len(passes))) - len(passes))
        scores: list[list[float | None]] = [[] for _ in answers]
        with frozen.evaluating(), frozen.autocast():
            for number, part in (*passes, *dummies):  # Each pass is a collective.
                inputs = {
                    name: each.to(world.device) for name, each in pad_answers(part, self.pad_token_id or 0).items()
                }
                values = frozen.model(**inputs).logits[:, 0].tolist()
                self.trainer.watchdog.mark()
                if number is not None:
                    if not all(map(math.isfinite, values)):
                        origin = answers[number].prompt.origin
                        raise self.trainer.args.error("task.reward_model", f"gave the scores {values} for {origin}.")
                    scores[number] += values
        return scores

    def _passes(self, answers: Answers) -> list[list[np.ndarray]]:
        prompt, columns = answers.question
        if not isinstance(prompt, str) and not self.tokenizer.chat_template:
            problem = f"has no chat template, so it cannot read the turns of {answers.prompt.origin}."
            raise self.trainer.args.error("task.reward_model", f"{problem} Give the prompts as text.")
        context = {name: columns[name] for name in ("system", "system_prompt", "tools") if name in columns}
        try:
            tokens = [reward_tokens(self.tokenizer, prompt, text, self.positions, **context) for text in answers.texts]
        except UserError as error:
            raise self.trainer.args.error(
                "task.reward_model", f"cannot read {answers.prompt.origin}: {error}"
            ) from None
        longest = max(map(len, tokens))
        if longest == self.positions and not self._has_warned:
            self._has_warned = True
            problem = (
                f"reads only the first {longest:,} tokens of an answer and its prompt, as at {answers.prompt.origin}"
            )
            logging.getLogger("surefoot").warning(f"task.reward_model {problem}.")
        size = 1 if self.pad_token_id is None else max(1, PASS_TOKENS // longest)  # It finds the end by the padding.
        return [tokens[start : start + size] for start in range(0, len(tokens), size)]

    def _not_a_reward_model(self, reason: str) -> UserError:
        problem = f"is {self.section.name_or_path}, which {reason}. Train one with  trainer: reward_model"
        return self.trainer.args.error("task.reward_model", problem)
