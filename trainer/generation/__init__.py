"""Answers from the model that is being trained, and their scores."""

from trainer.generation.engine import Completion, Engine, Request
from trainer.generation.exact_match import exact_match
from trainer.generation.scoring import Scorers, Scores
from trainer.generation.text import Answers, TextGenerator

__all__ = [
    "Answers",
    "Completion",
    "Engine",
    "Request",
    "Scorers",
    "Scores",
    "TextGenerator",
    "exact_match",
]
