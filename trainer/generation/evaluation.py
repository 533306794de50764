"""Score the greedy answers to the evaluation sets' prompts, each prompt once on any number of ranks."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, overload

from trainer.aliases import Json
from trainer.config import Recipe
from trainer.data import Example, StepLoader
from trainer.data.steps import IndexedSteps
from trainer.errors import UserError
from trainer.generation.scoring import Scores
from trainer.generation.text import Answers, TextGenerator
from trainer.parallel.dims import ParallelDims
from trainer.rng import hash_seed

logger = logging.getLogger("surefoot")

ScoreAnswers = Callable[[list[Answers]], list[Scores]]


class PromptSet(Sequence[Example]):
    """The examples of a data set that have these `numbers`, read when they are needed."""

    def __init__(self, read: Callable[[int], Example], numbers: Sequence[int]) -> None:
        self.read, self.numbers = read, numbers

    @classmethod
    def of(cls, loader: StepLoader) -> "PromptSet":
        """Of a loader whose examples are prompts."""
        if not isinstance(steps := loader.steps, IndexedSteps):
            raise UserError("An evaluation set of prompts must be read by number. Give it `__len__` and `__getitem__`.")
        return cls(lambda number: steps.example(number, 0), range(len(steps.dataset)))

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, at: int) -> Example: ...

    @overload
    def __getitem__(self, at: slice) -> "PromptSet": ...

    def __getitem__(self, at: int | slice) -> "Example | PromptSet":
        if isinstance(at, slice):
            return PromptSet(self.read, self.numbers[at])
        example = self.read(self.numbers[at])
        example.seed = hash_seed("answer", self.numbers[at])
        return example


class Scored(NamedTuple):
    """Of one set, in its order and the same on every rank."""

    scores: list[dict[str, float | None]]
    samples: list[Json]
    """The first prompts, with their answers and scores."""


def score_set(
    prompts: PromptSet, generator: TextGenerator, score: ScoreAnswers, dims: ParallelDims, args: Recipe
) -> Scored:
    places = range(dims.data_rank, len(prompts), dims.data_ranks)
    answers = generator.answer([prompts[place] for place in places], temperature=0)
    own = {}
    for place, each, scores in zip(places, answers, score(answers), strict=True):
        values = {name: value for name, (value,) in scores.items()}
        own[place] = values, values | each.as_sample(0) if place < args.logging.max_samples else None
    by_rank = dims.world.all_gather_object(own)[:: dims.sharing]
    in_order = [by_rank[place % dims.data_ranks][place] for place in range(len(prompts))]
    return Scored([values for values, _ in in_order], [sample for _, sample in in_order if sample])


def mean_scores(sets: Mapping[str, Scored]) -> dict[str, float]:
    """`eval/<set>/<name>` for each named set, and `eval/<name>` for all together. A score of None does not count."""
    together = {"": [row for scored in sets.values() for row in scored.scores]}
    metrics = {}
    for set_name, rows in (together | {name: scored.scores for name, scored in sets.items()}).items():
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [value for row in rows if (value := row.get(name)) is not None]
            mean = math.fsum(values) / len(values) if values else math.nan
            metrics["/".join(filter(None, ("eval", set_name, name)))] = mean
    return metrics


def join_metrics(family: dict[str, float], answers: dict[str, float], args: Recipe) -> dict[str, float]:
    for name in args.eval.metrics:
        if f"eval/{name}" in family.keys() & answers.keys():
            logger.warning(f"eval/{name} is that of eval.metrics.{name}. Rename it to keep the family's own too.")
    return family | answers
