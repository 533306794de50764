"""A callback that notes all that two runs could differ in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

from callbacks import Callback
from callbacks.build import built_in_callbacks
from trainer.check.fingerprints import fingerprint, is_library, kept_by
from trainer.parallel.dtensor import full_tensor
from trainer.rng import get_rng

if TYPE_CHECKING:
    from trainer import TrainerState

TIMED = ("step_time", "data_wait", "tokens_per_sec", "examples_per_sec", "tflops", "mfu", "memory/", "telemetry/")
MODULE_INTERNALS = {*vars(nn.Module())}

State = dict[tuple[str, str], int]
"""A fingerprint for each owner and attribute."""


@dataclass
class Seen:
    """One step."""

    rows: list[str]
    """Sorted, since the ranks divide them."""
    num_micro_batches: int
    targets: int
    batch: int = 0
    loss: float = 0.0
    grad_norm: float = 0.0
    gradients: str = ""
    lr: float = 0.0
    weights: int = 0
    generators: int = 0
    record: dict[str, float] = field(default_factory=dict)
    state: State = field(default_factory=dict)


@dataclass
class Trace:
    """One process's part of a run."""

    steps: dict[int, Seen] = field(default_factory=dict)
    initial_weights: int = 0
    initial_state: State = field(default_factory=dict)
    callbacks: set[str] = field(default_factory=set)
    """The owners that are the user's callbacks."""
    set_on_save: set[tuple[str, str]] = field(default_factory=set)
    """Too late for the checkpoint to hold."""
    batch_norm: bool = False
    held_batch_norm: bool = False
    """Whether it used its running statistics, so that the rest of the model could be checked."""
    shards_itself: bool = False
    """Whether an iterable dataset gave each rank examples of its own."""
    seconds: float = 0.0
    nondeterministic: str = ""
    """Why the run could not be made with deterministic kernels alone, if it could not."""


class Observer(Callback):
    """Stands last. Only a `thorough` one takes fingerprints, which runs that differ by rounding have no use for."""

    def __init__(self, thorough: bool) -> None:
        super().__init__()
        self.thorough, self.trace = thorough, Trace()

    def on_train_begin(self, state: TrainerState, **kwargs: object) -> None:
        modules = self.trainer.model.modules()
        self.trace.batch_norm = any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in modules)
        if self.thorough:
            self.trace.initial_weights = self._weights()
            self.trace.initial_state = self._state()

    def on_step_begin(self, state: TrainerState, **kwargs: object) -> None:
        step = self.trainer.step
        self.seen = Seen(sorted(step.gather_origins()), step.num_micro_batches, step.targets)
        self.trace.shards_itself = getattr(getattr(self.trainer.train_dataloader, "steps", None), "is_sharded", False)
        self.seen.batch = self._batches() if self.thorough else 0

    def on_step_end(self, state: TrainerState, *, loss: float, grad_norm: float, **kwargs: object) -> None:
        self.seen.loss, self.seen.grad_norm = loss, grad_norm
        self.seen.gradients = self.trainer.train_module.last_result.digest
        self.trace.steps[state.global_step] = self.seen

    def on_log(self, state: TrainerState, *, metrics: dict[str, float], **kwargs: object) -> None:
        if not state.global_step:  # `eval.at_start`
            return
        seen = self.seen
        seen.lr, seen.record = metrics["lr"], {key: x for key, x in metrics.items() if not key.startswith(TIMED)}
        if self.thorough:
            seen.weights, seen.generators = self._weights(), fingerprint(get_rng())
            seen.state = self._state()

    def on_save(self, state: TrainerState, *, checkpoint_dir: Path, **kwargs: object) -> None:
        if self.thorough and state.global_step:
            self.trace.set_on_save |= {key for key, now in self._state().items() if now != self.seen.state.get(key)}

    def _batches(self) -> int:
        """Of all ranks, in the order in which `train.exact` deals them out."""
        trainer = self.trainer
        by_rank = trainer.world.all_gather_object([fingerprint(micro.batch) for micro in trainer.step.micro_batches])
        in_turn = chain(*zip_longest(*by_rank[:: trainer.layout.sharing]))
        return fingerprint([each for each in in_turn if each is not None])

    def _weights(self) -> int:
        """Of the full tensors, one at a time."""
        values = self.trainer.model.state_dict().items()
        return fingerprint({name: fingerprint(full_tensor(x) if isinstance(x, Tensor) else x) for name, x in values})

    def _state(self) -> State:
        trainer = self.trainer
        saved = [trainer, trainer.optimizer, trainer.lr_scheduler, trainer.state.log_history, *trainer.callbacks]
        skip = frozenset(map(id, [*saved, *trainer.model.modules(), *trainer.model.parameters()]))
        state: State = {}
        for title, owner in self._owners():
            ignored = {*getattr(owner, "transient", ()), *(MODULE_INTERNALS if isinstance(owner, nn.Module) else ())}
            state |= {(title, name): fingerprint(value, skip) for name, value in kept_by(owner) if name not in ignored}
        return state

    def _owners(self) -> Iterator[tuple[str, object]]:
        trainer = self.trainer
        built_in = {Observer, *map(type, built_in_callbacks(trainer.args))}
        for name, callback in trainer.hooks.named().items():
            if (kind := type(callback)) not in built_in:
                title = f"the callback {name}" + f" ({kind.__name__})" * (name != kind.__name__)
                self.trace.callbacks.add(title)
                yield title, callback
        if not is_library(type(trainer).__module__):
            yield f"the trainer {type(trainer).__name__}", trainer
        for name, module in trainer.model.named_modules():
            if not is_library(type(module).__module__):
                yield f"the module {name or type(module).__name__}", module
