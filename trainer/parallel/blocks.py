"""A model's repeated blocks: the units of sharding, activation checkpointing and compilation."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from trainer.parallel.buffers import Place, buffer_places, keeping_buffers


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that transformers declares, less those that share a weight with anything outside themselves."""
    kinds = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    kinds |= {type(module).__name__ for module in model.modules() if isinstance(module, GradientCheckpointingLayer)}
    uses = _count_uses(model)
    return [
        block
        for block in _outermost(model, kinds)
        if all(uses[parameter] == count for parameter, count in _count_uses(block).items())
    ]


def group_by_block(names: Iterable[str]) -> dict[str, list[str]]:
    """Tensors' names under their numbered block, such as `model.layers.3`, or else under their module."""
    groups: dict[str, list[str]] = {}
    for name in names:
        block = re.match(r".*?\.\d+(?=\.)", name)
        groups.setdefault(block[0] if block else name.rpartition(".")[0], []).append(name)
    return groups


def apply_activation_checkpointing(block: nn.Module) -> None:
    """Activation checkpointing, in place: a wrapper module would change the parameters' names."""
    places = list(buffer_places(block).values())
    contexts = functools.partial(_recomputing_contexts, places) if places else noop_context_fn
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)


def apply_compile(block: Any) -> None:
    """Only its forward pass, so that sharding's hooks stay outside. All blocks of a kind share the compiled code.

    Sizes are dynamic from the first call: a pass that is recomputed must meet the code that it ran before.
    """
    # Each piece between graph breaks has a form for training and one for evaluation, and decorators share theirs.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # As an argument, the method follows a deep copy of the block. A closure would go on using this one's weights.
    block.forward = functools.partial(torch.compile(_call, dynamic=True), block.forward)
    block.forward_is_compiled = True


def is_compiled(block: nn.Module) -> bool:
    return hasattr(block, "forward_is_compiled") or block._compiled_call_impl is not None


class _Recomputing:
    """A pass that is recomputed must not add to BatchNorm's statistics again. Each backward pass enters it anew."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.stack = ExitStack()

    def __enter__(self) -> None:
        self.stack.enter_context(keeping_buffers(self.places))

    def __exit__(self, *_: object) -> None:
        self.stack.close()


def _recomputing_contexts(places: list[Place]) -> tuple[nullcontext[None], _Recomputing]:
    return nullcontext(), _Recomputing(places)


def _call(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return forward(*args, **kwargs)


def _outermost(module: nn.Module, kinds: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and type(child).__name__ in kinds:
            yield child
        else:
            yield from _outermost(child, kinds)


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
