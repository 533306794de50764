import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest

from tests.config.conftest import load, refusal
from trainer import UserError
from trainer.config import parse_section


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("optimizer.lr", "5e-5", 5e-5),
        ("optimizer.lr", "'5e-5'", 5e-5),
        ("optimizer.lr", "1", 1.0),
        ("optimizer.betas", "[.9, 95e-2]", (0.9, 0.95)),
        ("train.max_steps", "1e3", 1000),
        ("train.max_steps", "10_000", 10000),
        ("train.max_steps", "010", 10),
        ("train.max_steps", "None", None),
        ("train.seed", "9223372036854775807", 2**63 - 1),
        ("train.compile", "yes", True),
        ("train.compile", "Off", False),
        ("train.precision", "BF16", "bf16"),
        ("train.activation_checkpointing", "on", True),
        ("train.activation_checkpointing", "Selective", "selective"),
        ("eval.best_metric", "null", None),
        ("checkpoint.load_path", "no", "no"),
        ("checkpoint.load_path", "010", "010"),
        ("checkpoint.load_path", "1.10", "1.10"),
        ("checkpoint.load_path", "true", "true"),
        ("checkpoint.load_path", "'None'", "None"),
        ("checkpoint.extra_files", "recipe.yaml", ["recipe.yaml"]),
    ],
)
def test_a_value_is_read_by_its_declared_type(key, text, value):
    section, name = key.split(".")
    for recipe in (load(f"{section}:\n  {name}: {text}\n"), load("", f"{key}={text}")):
        assert repr(getattr(getattr(recipe, section), name)) == repr(value)


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("optimizer.lr", ".nan", "finite"),
        ("optimizer.lr", "inf", "finite"),
        ("optimizer.lr", "1e999", "finite"),
        ("optimizer.lr", "0,001", "without commas"),
        ("optimizer.lr", "true", "a number"),
        ("optimizer.lr", "-1", "at least 0"),
        ("optimizer.lr", "", "no value"),
        ("optimizer.eps", "0", "above 0"),
        ("optimizer.betas", "[0.9, 1.5]", "at most 1"),
        ("optimizer.betas", "0.9", "a list of 2"),
        ("train.max_steps", "2.5", "whole number"),
        ("train.compile", "maybe", "true or false"),
        ("train.precision", "bfloat16", "Did you mean bf16?"),
        ("train.activation_checkpointing", "full", "must be one of true, false, selective."),
        ("train.activation_checkpointing", "selectiv", "Did you mean selective?"),
        ("optimizer.name", "[a]", "text"),
        ("optimizer.options", "fused", "a mapping"),
        ("task.x", ".nan", "NaN"),
    ],
)
def test_a_wrong_value_is_told_with_its_line(key, text, cause):
    section, name = key.split(".")
    message = refusal(f"{section}:\n  {name}: {text}\n")
    assert message.startswith(f"recipe.yaml:4: {key}")
    assert cause in message


class Pooling(enum.Enum):
    MEAN = "mean"
    LAST = "last"


@dataclass
class Teacher:
    path: Path
    layers: tuple[int, ...] = ()


@dataclass
class Task:
    temperature: float
    name: str = "x"
    frozen: bool = True
    size: int | Literal["auto"] = "auto"
    columns: str | list[str] = "a"
    pooling: Pooling = Pooling.MEAN
    weights: dict[str, float] = field(default_factory=dict)
    teacher: Teacher | None = None

    def __post_init__(self):
        if self.temperature == 0:
            raise ValueError("temperature cannot be 0")


def parse_task(text):
    recipe = load("task:\n" + text)
    return parse_section(Task, recipe.task, "task", recipe)


def test_a_users_dataclass_gets_its_declared_types():
    task = parse_task(
        "  {temperature: 2, frozen: no, size: 1e3, columns: [a, b], pooling: last, weights: {0: 1},"
        " teacher: {path: t, layers: [1, 2]}}"
    )
    expected = Task(2.0, "x", False, 1000, ["a", "b"], Pooling.LAST, {"0": 1.0}, Teacher(Path("t"), (1, 2)))
    assert repr(task) == repr(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("  name: y", "recipe.yaml:3: task.temperature is required"),
        ("  temprature: 1", "recipe.yaml:4: task.temprature is not a setting. Did you mean task.temperature?"),
        ("  temperature: 1\n  teacher: {}", "recipe.yaml:5: task.teacher.path is required"),
        ("  temperature: 1\n  name: 1.10", "recipe.yaml:5: task.name is 1.1, but must be text"),
        ("  temperature: 0", "recipe.yaml:3: task is refused by Task: temperature cannot be 0"),
    ],
)
def test_a_mistake_in_a_users_section_is_told_with_its_line(text, message):
    with pytest.raises(UserError) as caught:
        parse_task(text)
    assert str(caught.value).startswith(message)
