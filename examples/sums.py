"""A reward for configs/grpo.yaml. It ranks the wrong answers, so that a group without a right one teaches too."""

import re


def closeness(completions: list[list[dict[str, str]]], answer: list[int], **columns: object) -> list[float]:
    """1 for the right number, less the further off it is, and 0 for anything but a number."""
    texts = [turns[0]["content"].strip() for turns in completions]
    return [
        1 / (1 + abs(int(text) - right)) if re.fullmatch("[0-9]+", text) else 0.0
        for text, right in zip(texts, answer, strict=True)
    ]
