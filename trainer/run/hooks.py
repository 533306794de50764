"""The ordered, named callbacks of a run, and the calling of their hooks."""

import copy
import difflib
import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from numbers import Real
from typing import SupportsFloat

from callbacks import Callback
from callbacks.base import HOOKS, Metrics
from callbacks.build import built_in_callbacks
from trainer.aliases import Json, StateDict
from trainer.config import Recipe, import_target
from trainer.errors import UserError
from trainer.loss import Rows
from trainer.model.parallel_model import ParallelModel
from trainer.progress import note_progress
from trainer.rng import preserved_rng
from trainer.state import TrainerState

logger = logging.getLogger("surefoot")

CallbackSpec = Callback | type[Callback]
Maker = Callable[[Callable[[], object]], Callback]
"""Makes a callback, given a way to get the trainer, which its constructor may ask for."""


def plan_callbacks(args: Recipe, given: Iterable[CallbackSpec]) -> list[tuple[str, Maker]]:
    """Check the user's callbacks before a model loads. They are made later, as they may look at the trainer."""
    planned = []
    for name, entry in args.callbacks.items():
        arguments = {key: value for key, value in entry.items() if key != "_target_"}
        kind = import_target(entry["_target_"], f"callbacks.{name}._target_", args)
        try:
            planned.append((name, _maker(kind, arguments)))
        except UserError as error:
            raise args.error(f"callbacks.{name}", f"cannot be used: {error}") from None
    return planned + [(getattr(each, "__name__", type(each).__name__), _maker(each, {})) for each in given]


class Hooks:
    def __init__(self, state: TrainerState, model: ParallelModel, attach: Callable[[Callback], None]) -> None:
        """It starts with the built-in callbacks. `attach` gives a callback its `trainer`."""
        self.state = state
        self.model = model
        self.attach = attach
        self.callbacks: list[Callback] = []
        self._names: dict[int, str] = {}
        for callback in built_in_callbacks(model.args):
            self.add(type(callback).__name__, callback)
        self._built_in = set(self._names)

    def add(self, name: str, callback: Callback) -> None:
        self.attach(callback)
        self._names[id(callback)] = name
        self.callbacks.append(callback)

    def named(self) -> dict[str, Callback]:
        """By the name that its state is saved under. One that was appended to the list since joins in here."""
        named: dict[str, Callback] = {}
        for callback in self.callbacks:
            self.attach(callback)
            name = base = self._names.get(id(callback), type(callback).__name__)
            while name in named:
                name = f"{base}#{sum(other.partition('#')[0] == base for other in named) + 1}"
            named[name] = callback
        return named

    def users(self) -> dict[str, Callback]:
        """Those that are not built in."""
        return {name: each for name, each in self.named().items() if id(each) not in self._built_in}

    def users_override(self, hook: str) -> bool:
        return any(_overrides(each, hook) for each in self.users().values())

    def call(self, hook: str, **details: object) -> None:
        for name, callback in self.named().items():
            # Copies, so that no callback can change what a later one gets.
            own = {key: dict(value) if isinstance(value, dict) else value for key, value in details.items()}
            self._call_one(name, callback, hook, own)
        note_progress(f"after {hook}")

    def call_on_evaluate(self, metrics: Metrics, predictions: Mapping[str, Rows]) -> Metrics:
        """Returns the numbers that callbacks have added to `metrics`. Later callbacks get those too."""
        added: Metrics = {}
        for name, callback in self.named().items():
            own = metrics | added
            self._call_one(name, callback, "on_evaluate", {"metrics": own, "predictions": predictions})
            added |= {key: _as_float(value) for key, value in own.items() if key not in metrics and _is_number(value)}
        note_progress("after on_evaluate")
        return added

    def _call_one(self, name: str, callback: Callback, hook: str, details: dict[str, object]) -> None:
        if not _overrides(callback, hook):
            return
        note_progress(f"{name}.{hook}")
        method = getattr(callback, hook)
        if hook in ("on_load", "on_evaluate", "on_log"):
            details = _accepted(method, details)
        if details.get("samples"):
            details["samples"] = copy.deepcopy(details["samples"])
        # A user's hook may run a forward pass, after which the next one would edit gathered copies.
        may_gather = id(callback) not in self._built_in and hook != "on_substep_end"
        with self.model.sharded() if may_gather else nullcontext():
            method(self.state, **details)

    def begin_epoch(self) -> None:
        state = self.state
        if state.epoch_phase == "before":
            state.epoch_phase = "during"
            self.call("on_epoch_begin", resumed=False)
            return
        # An unbroken run would not call it here, so it may set things up but must leave no trace in saved state.
        hooked = [callback for callback in self.callbacks if _overrides(callback, "on_epoch_begin")]
        states = [copy.deepcopy(callback.state_dict()) for callback in hooked]
        with preserved_rng():
            self.call("on_epoch_begin", resumed=True)
        for callback, saved in zip(hooked, states, strict=True):
            if saved:
                callback.load_state_dict(saved)

    def call_to_the_end(self, hook: str, **details: object) -> None:
        """For `on_exception`: a callback that fails must neither hide the first error nor stop the others."""
        for name, callback in self.named().items():
            try:
                getattr(callback, hook)(self.state, **details)
            except Exception as error:
                logger.warning(f"{name}.{hook} failed too: {error!r}")

    def state_dict(self) -> StateDict:
        return {name: state for name, callback in self.named().items() if (state := callback.state_dict())}

    def load_state_dict(self, states: StateDict) -> None:
        named = self.named()
        for name, state in states.items():
            if name in named:
                named[name].load_state_dict(state)
            else:
                logger.info(f"The checkpoint has state for the callback {name}, which this run does not have.")


def _accepted(hook: Callable[..., None], details: dict[str, object]) -> dict[str, object]:
    """A hook without `**kwargs` that was written for release 1 takes only what it was given then."""
    parameters = inspect.signature(hook).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in details.items() if takes_all or key in parameters}


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (hasattr(value, "item") and math.prod(getattr(value, "shape", [0])) == 1)


def _as_float(value: SupportsFloat) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _maker(callback: CallbackSpec, arguments: Json) -> Maker:
    kind = callback if isinstance(callback, type) else type(callback)
    if not issubclass(kind, Callback):
        raise UserError(f"{kind.__name__} is not a subclass of callbacks.Callback.")
    for method in dir(kind):
        if method.startswith("on_") and method not in HOOKS and callable(getattr(kind, method)):
            nearest = difflib.get_close_matches(method, HOOKS, n=1, cutoff=0)[0]
            raise UserError(f"{kind.__name__}.{method} is not a hook, so it would never run. Did you mean {nearest}?")
    if isinstance(callback, Callback):
        return lambda get_trainer: callback
    signature = inspect.signature(kind)
    takes_trainer = "trainer" in signature.parameters and kind.__init__ is not Callback.__init__  # or it is attached
    try:
        signature.bind(**arguments, **({"trainer": None} if takes_trainer else {}))
    except TypeError as error:
        raise UserError(f"{kind.__name__}: {error}. It takes {signature}.") from None
    make: Callable[..., Callback] = functools.partial(kind, **arguments)
    return lambda get_trainer: make(trainer=get_trainer()) if takes_trainer else make()
