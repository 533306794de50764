"""Surefoot's public names. Each is imported on first use, so that `surefoot --help` does not wait for torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.base import BaseTrainer
    from trainer.config import ModelConfig, Recipe, load_config
    from trainer.config.setting import setting
    from trainer.data import Example, Row, RowError
    from trainer.errors import UserError
    from trainer.forward import Batch
    from trainer.hub.source import read_model_file
    from trainer.loss import Loss, Rows
    from trainer.state import TrainerState
    from trainer.step.micro_batches import Step
    from trainer.tasks import build_trainer

__all__ = [
    "BaseTrainer",
    "Batch",
    "Example",
    "Loss",
    "ModelConfig",
    "Recipe",
    "Row",
    "RowError",
    "Rows",
    "Step",
    "TrainerState",
    "UserError",
    "build_trainer",
    "load_config",
    "read_model_file",
    "setting",
]

_HOMES = {
    "BaseTrainer": "trainer.base",
    "Batch": "trainer.forward",
    "Example": "trainer.data",
    "Loss": "trainer.loss",
    "ModelConfig": "trainer.config",
    "Recipe": "trainer.config",
    "Row": "trainer.data",
    "RowError": "trainer.data",
    "Rows": "trainer.loss",
    "Step": "trainer.step.micro_batches",
    "TrainerState": "trainer.state",
    "UserError": "trainer.errors",
    "build_trainer": "trainer.tasks",
    "load_config": "trainer.config",
    "read_model_file": "trainer.hub.source",
    "setting": "trainer.config.setting",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
