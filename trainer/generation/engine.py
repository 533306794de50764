"""All that the trainer asks of generation, so that a serving engine can take the place of transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from trainer.data import Example


@dataclass(frozen=True)
class Request:
    prompt: Example
    """Its `input_ids`, and any fields from which the family's `prompt_inputs` makes more, such as images."""
    samples: int
    seed: int
    """Sample n is drawn with random numbers that follow from this and n alone."""
    max_new_tokens: int
    min_new_tokens: int
    temperature: float
    """0 is greedy."""
    top_p: float


class Completion(NamedTuple):
    ids: list[int]
    """With the token that ended it, if one did."""
    truncated: bool
    """Whether it was cut off at the limit."""


class Engine(Protocol):
    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Each request's samples, from the weights as they are now. All ranks call this, each with its own or none."""
