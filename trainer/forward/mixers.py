"""Brings the examples' boundaries to a hybrid's convolution, state-space and linear-attention layers: its mixers.

In a packed call the model's function for their padding mask returns a `MixerMask`. The model hands that to each layer,
so it also reaches one that is recomputed after the call. While a mixer runs with it, the mixer's own code finds the
scans of `scans.py` under their usual names. Its projections, gates and norms still take the whole row at once.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType

import torch
from torch import nn

from trainer.forward.scans import SCANS, Function, Output, scan_apart
from trainer.forward.varlen import VarlenMetadata

MASK_FUNCTION = "create_recurrent_attention_mask"
MIXING = re.compile(r"causal_conv1d_|_scan|_delta_")
"""In the names of the functions through which a mixer reaches its scans."""
WHOLE_MIXERS = ("mamba2_split_conv1d_scan_combined", "mamba_inner_fn")
"""Kernels for all of a mixer's work. When they return None, as they do without their package, it goes step by step."""

Namespace = dict[str, object]

_in_packed_call: ContextVar[bool] = ContextVar("in_packed_call", default=False)
_boundaries: ContextVar[VarlenMetadata] = ContextVar("mixer_boundaries")


@dataclass(frozen=True)
class MixerMask:
    varlen: VarlenMetadata


class _MixerForward(functools.partial[object]):
    pass


def is_mixer(module: nn.Module) -> bool:
    return bool(_namespaces(type(module)))


def separate_examples(model: nn.Module) -> tuple[type[nn.Module], ...]:
    """Let the model's mixers take a `MixerMask`, and return their classes. With any other mask they run as usual."""
    mixers = [module for module in model.modules() if is_mixer(module)]
    for mixer in mixers:
        if not isinstance(mixer.forward, _MixerForward):
            mixer.forward = _MixerForward(_run, type(mixer), mixer.forward)
    return tuple(dict.fromkeys(map(type, mixers)))


@contextmanager
def packed_mixers(kinds: Iterable[type[nn.Module]], varlen: VarlenMetadata) -> Iterator[dict[str, MixerMask]]:
    """Around a packed call of a model with mixers of these classes. Yields inputs for that call."""
    mask = MixerMask(varlen)
    namespaces = [each for kind in kinds for each in _namespaces(kind)]
    with_masks = [each for each in namespaces if MASK_FUNCTION in each]
    with ExitStack() as stack:
        stack.callback(_in_packed_call.reset, _in_packed_call.set(True))
        for namespace in with_masks:
            stack.enter_context(_replaced(namespace, {MASK_FUNCTION: lambda *_, **__: mask}))
        # A model with no such function, as Mamba, hands its layers the mask that it is given.
        yield {"attention_mask": mask} if namespaces and not with_masks else {}


@torch.compiler.disable(recursive=False)  # The mixer's own code is still compiled, between its scans.
def _run(kind: type[nn.Module], forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with ExitStack() as stack:
        args, kwargs = _enter(stack, kind, args, kwargs)
        return forward(*args, **kwargs)


@torch.compiler.disable
def _enter(
    stack: ExitStack, kind: type[nn.Module], args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """Returns the arguments with None for the `MixerMask`, since the row has no padding."""
    mask = next((each for each in (*args, *kwargs.values()) if isinstance(each, MixerMask)), None)
    if mask is None:
        if _in_packed_call.get():
            raise RuntimeError(f"{kind.__name__} is not told where examples end, so they would see each other.")
        return args, kwargs
    stack.callback(_boundaries.reset, _boundaries.set(mask.varlen))
    for namespace in _namespaces(kind):
        stack.enter_context(_replaced(namespace, _packed_forms(namespace)))
    args = tuple(None if each is mask else each for each in args)
    return args, {name: None if each is mask else each for name, each in kwargs.items()}


def _packed_forms(namespace: Namespace) -> Namespace:
    forms: Namespace = {}
    for name, value in namespace.items():
        if name in SCANS:
            forms[name] = _apart(name, value)
        elif name in WHOLE_MIXERS:
            forms[name] = _decline
        elif isinstance(value, FunctionType | nn.Module) and (plain := torch_form(value)):
            forms[name] = plain  # On a GPU it would call a kernel that the start-up check, on the CPU, has not seen.
    return forms


@functools.cache
def torch_form(function: FunctionType | nn.Module) -> Function | None:
    """The plain form of a function for which transformers calls a package's kernel where it can."""
    if isinstance(function, nn.Module):  # The `kernels` package makes each a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    dispatches = isinstance(function, FunctionType) and function.__globals__["__name__"].endswith(".hub_kernels")
    return getattr(function, "__wrapped__", None) if dispatches else None


@functools.cache  # Compiled code is kept only while it finds the same functions.
def _apart(name: str, function: Function) -> Function:
    @torch.compiler.disable
    def scan(*args: object, **kwargs: object) -> Output:
        return scan_apart(SCANS[name], function, _boundaries.get(), args, kwargs)

    return scan


def _decline(*_args: object, **_kwargs: object) -> None:
    return None


def _find_namespaces(kind: type[nn.Module]) -> list[Namespace]:
    """The globals of each `forward` of the class and its bases that calls a convolution or a scan."""
    found = {}
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", _decline))
        if not inspect.isfunction(forward) or not SCANS.keys() & forward.__globals__.keys():
            continue
        if any(MIXING.search(name) for name in forward.__code__.co_names if name in forward.__globals__):
            found[forward.__module__] = forward.__globals__
    return list(found.values())


_namespaces: Callable[..., list[Namespace]] = functools.cache(_find_namespaces)


@contextmanager
def _replaced(namespace: Namespace, values: Mapping[str, object]) -> Iterator[None]:
    own = {name: namespace[name] for name in values}
    namespace.update(values)
    try:
        yield
    finally:
        namespace.update(own)
