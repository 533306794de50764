"""The recipe's sections for callbacks that are off until `enabled`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainer.config.extras import missing_extra
from trainer.config.setting import setting

if TYPE_CHECKING:
    from trainer.config.schema import Recipe

_INHERIT = "Go on with the tracker run of `checkpoint.load_path`. False for a branch that needs its own."


@dataclass
class SpikeGuardConfig:
    enabled: bool = setting(False, "Watch for steps whose loss or gradient norm jumps, or is not finite.")
    action: Literal["skip", "rollback"] = setting("skip", "Leave out the update, or first reload the last checkpoint.")
    window: int = setting(50, "How many recent good steps a step is compared with.", least=2)
    min_steps: int = setting(5, "Good steps to see before judging finite values.", least=1)
    loss_factor: float = setting(2.0, "A spike is a loss above this many times the window's largest.", above=1)
    grad_norm_factor: float = setting(10.0, "Or a gradient norm above this many times the window's largest.", above=1)
    max_in_a_row: int = setting(10, "End the run with an error after more spikes than this in a row.", least=1)


@dataclass
class TensorBoardConfig:
    enabled: bool = setting(False, "Write each record to event files in `tensorboard/`.")

    def check(self, recipe: "Recipe") -> None:
        _check_installed(recipe, "tensorboard")


@dataclass
class WandbConfig:
    enabled: bool = setting(False, "Send each record to Weights & Biases.")
    project: str | None = setting(None, "Default: $WANDB_PROJECT, else W&B's choice.")
    entity: str | None = setting(None, "The team or user. Default: $WANDB_ENTITY, else the account's.")
    name: str | None = setting(None, "The run's name. Default: the run folder's.")
    group: str | None = setting(None, "A group of runs to put it in.")
    tags: list[str] = setting([], "The run's tags.")
    mode: Literal["online", "offline"] | None = setting(None, "Default: $WANDB_MODE, else `online`.")
    inherit_run: bool = setting(True, _INHERIT)

    def check(self, recipe: "Recipe") -> None:
        _check_installed(recipe, "wandb")


@dataclass
class MlflowConfig:
    enabled: bool = setting(False, "Send each record to MLflow.")
    tracking_uri: str | None = setting(None, "Default: $MLFLOW_TRACKING_URI, else `mlflow.db` in the run folder.")
    experiment: str = setting("surefoot", "The experiment, which is made if there is none.")
    name: str | None = setting(None, "The run's name. Default: the run folder's.")
    tags: dict[str, str] = setting({}, "The run's tags.")
    inherit_run: bool = setting(True, _INHERIT)

    def check(self, recipe: "Recipe") -> None:
        _check_installed(recipe, "mlflow")


@dataclass
class ProfilerConfig:
    enabled: bool = setting(False, "Write Chrome traces from torch.profiler to `profiler/`.")
    wait: int = setting(2, "Steps to let pass before each trace, counted from the start or the resume.", least=0)
    warmup: int = setting(1, "Steps then traced but left out, while the profiler settles.", least=0)
    active: int = setting(2, "Steps in a trace.", least=1)
    repeat: int = setting(1, "How many traces. 0: until the run ends.", least=0)
    ranks: list[int] = setting([0], "The ranks to trace. Empty: all.", least=0)
    record_shapes: bool = setting(False, "Record the shapes of each operator's inputs.")
    profile_memory: bool = setting(False, "Record allocations.")
    with_stack: bool = setting(False, "Record Python calls, which makes a trace much larger.")


@dataclass
class MemoryMonitorConfig:
    enabled: bool = setting(False, "Add device and host memory to each record.")


@dataclass
class MoeMonitorConfig:
    enabled: bool = setting(False, "Add imbalance and unused experts to each record, and write `expert_load.jsonl`.")
    per_expert: bool = setting(False, "Also add each expert's share to the record: a key for each expert and layer.")


@dataclass
class TelemetryConfig:
    enabled: bool = setting(False, "Write each rank's timings to `telemetry/`, and name the slowest rank.")
    slow_factor: float = setting(1.5, "Warn of a rank whose own time is this many times the others' median.", above=1)
    gpu_sensors: bool = setting(True, "On an NVIDIA GPU, read its temperature and power.")


def _check_installed(recipe: "Recipe", name: str) -> None:
    if getattr(recipe, name).enabled and (problem := missing_extra(name, name)):
        raise recipe.error(f"{name}.enabled", f"{problem}; or set it to false.")
