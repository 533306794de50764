"""How much of a trainer a command needs."""

from dataclasses import dataclass
from enum import IntEnum

from trainer.config import ModelConfig
from trainer.dry_run import DryRun


class Stage(IntEnum):
    """Each builds what the one before does, and more."""

    TOKENIZER = 1
    """With the model's config: for `preview` and `prepare`."""
    TRAINED_MODEL = 2
    """For `export`."""
    FROZEN_MODELS = 3
    """For `eval`."""
    STEP = 4
    """The training data, the optimizer and the scheduler: for `plan`."""
    RUN = 5
    """The evaluation sets, the run folder, checkpoints and callbacks."""


@dataclass(frozen=True)
class BuildOptions:
    stage: Stage = Stage.RUN
    initial_model: ModelConfig | None = None
    """Where the recipe's `model` has been pointed at a checkpoint or an export: the section that the run began with."""
    dry_run: DryRun | None = None
    trains_at_once: bool = False
    """Whether `train` follows, with no script in between that could look at the initial weights."""
