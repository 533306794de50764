"""The hooks, in the order in which the loop calls them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from trainer import BaseTrainer, TrainerState

P = ParamSpec("P")
T = TypeVar("T")
Metrics = dict[str, float]
Samples = Mapping[str, Sequence[Mapping[str, object]]]
"""The rows that `trainer.log_samples` was given, by name."""
StateDict = dict[str, Any]
Changes = Mapping[str, tuple[object, object]]
"""The old and new value of each key of the recipe that has changed since a checkpoint."""
NO_CHANGES: Changes = MappingProxyType({})
NO_SAMPLES: Samples = MappingProxyType({})


class Callback:
    """Override the hooks you need. Each runs on every rank, on the main thread, and must accept `**kwargs`."""

    trainer: BaseTrainer

    def __init__(self, trainer: BaseTrainer | None = None) -> None:
        if trainer is not None:
            self.trainer = trainer

    def on_init_end(self, state: TrainerState, **kwargs: Any) -> None:
        """Everything is built. No checkpoint is loaded yet."""

    def on_load(
        self,
        state: TrainerState,
        *,
        checkpoint_dir: Path,
        rollback: bool = False,
        changes: Changes = NO_CHANGES,
        **kwargs: object,
    ) -> None:
        """A checkpoint has been loaded: for a resume, before `on_train_begin`, or for a `rollback`."""

    def on_train_begin(self, state: TrainerState, **kwargs: Any) -> None:
        """Once in each process, so also after a resume."""

    def on_epoch_begin(self, state: TrainerState, **kwargs: Any) -> None:
        """Called again when a run resumes within an epoch. Saved callback state is then put back after it."""

    def on_step_begin(self, state: TrainerState, **kwargs: Any) -> None:
        """`trainer.step` is the new step's data."""

    def on_substep_end(self, state: TrainerState, **kwargs: Any) -> None:
        """After each micro-batch, as often on every rank."""

    def on_pre_optimizer_step(self, state: TrainerState, *, loss: float, grad_norm: float, **kwargs: Any) -> None:
        """After clipping. `grad_norm` is the global norm before it."""

    def on_step_end(self, state: TrainerState, *, loss: float, grad_norm: float, **kwargs: Any) -> None:
        """`state.global_step` now counts this step."""

    def on_evaluate(self, state: TrainerState, *, metrics: Metrics, **kwargs: Any) -> None:
        """After an evaluation that was requested. Numbers that are added to `metrics` are recorded.

        `predictions` has each set's by its name, and all together under "".
        """

    def on_log(self, state: TrainerState, *, metrics: Metrics, **kwargs: Any) -> None:
        """A record, the same for every callback and rank. `samples` has its rows of text, by name."""

    def on_save(self, state: TrainerState, *, checkpoint_dir: Path, **kwargs: Any) -> None:
        """A checkpoint is committed. If it was written in the background, that is some steps later."""

    def on_epoch_end(self, state: TrainerState, **kwargs: Any) -> None:
        """Also when the run ends or stops within the epoch."""

    def on_train_end(self, state: TrainerState, **kwargs: Any) -> None:
        """The run has finished or stopped, and its last checkpoint is committed."""

    def on_exception(self, state: TrainerState, *, exception: BaseException, **kwargs: Any) -> None:
        """In place of `on_train_end`. Other ranks may be gone, so use no collective."""

    def record_metrics(self) -> Metrics:
        """Figures to add to a record that is being made. Called on all ranks together."""
        return {}

    def state_dict(self) -> StateDict:
        """What checkpoints hold for this callback: tensors and plain Python values."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Gets this rank's own state; after a change of layout, rank 0's."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def rank_zero_only(function: Callable[P, T]) -> Callable[P, T | None]:
    """Run a hook, or any function, on rank 0 alone. It must then use no collective."""

    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        trainer = getattr(args[0], "trainer", None) if args and isinstance(args[0], Callback) else None
        rank = trainer.rank if trainer is not None else int(os.environ.get("RANK", 0))
        return function(*args, **kwargs) if rank == 0 else None

    return on_rank_zero
