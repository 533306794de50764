"""A model's repeated blocks: the units of sharding, activation checkpointing and compilation."""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trainer.config.schema import Recipe
from trainer.device import Rank, device_kind
from trainer.parallel.buffers import Place, buffer_places, keeping_buffers
from trainer.parallel.offload import Activations, OffloadedActivations, Offloader
from trainer.parallel.selective import Keep, Reuse

logger = logging.getLogger("surefoot")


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


def checkpoint_blocks(blocks: Sequence[nn.Module], args: Recipe, rank: Rank) -> None:
    """Activation checkpointing and offloading, as the recipe asks."""
    if not blocks:
        problem = "needs the model's repeated blocks, and none are known. Return them from `find_blocks`."
        raise args.error("train.activation_checkpointing", problem)
    offloader = Offloader() if "activations" in args.train.offload else None
    if offloader and device_kind(rank) == "cpu":
        logger.warning("train.offload has no effect on activations here: a CPU's are in host memory already.")
        offloader = None
    for block in blocks:
        apply_activation_checkpointing(block, args.train.activation_checkpointing == "selective", offloader)


def apply_activation_checkpointing(
    block: nn.Module, selective: bool = False, offloader: Offloader | None = None
) -> None:
    """Activation checkpointing, in place: a wrapper module would change the parameters' names."""
    places = list(buffer_places(block).values())
    block.forward = functools.partial(_checkpoint, block.forward, places, selective, offloader)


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

    def __init__(self, places: list[Place], reuse: Reuse | None) -> None:
        self.places = places
        self.reuse = reuse
        self.stack = ExitStack()

    def __enter__(self) -> None:
        if self.places:
            self.stack.enter_context(keeping_buffers(self.places))
        if self.reuse:
            self.stack.enter_context(self.reuse)

    def __exit__(self, *_: object) -> None:
        self.stack.close()


def _checkpoint(
    forward: Callable[..., object],
    places: list[Place],
    selective: bool,
    offloader: Offloader | None,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if not args and "hidden_states" in kwargs:  # torch saves, and finds the device's generator by, positional ones.
        forward, args = functools.partial(_call_by_name, forward), (kwargs.pop("hidden_states"),)
    if not (places or selective or offloader):  # The form that torch.compile can trace.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)  # type: ignore[arg-type]
    hidden = args[0] if args and isinstance(args[0], Tensor) else None
    activations = OffloadedActivations(offloader) if offloader and hidden is not None else Activations()
    keep = Keep(activations) if selective else None
    contexts = keep or nullcontext(), _Recomputing(places, Reuse(keep) if keep else None)
    options = {"context_fn": lambda: contexts} if places or selective else {}
    run = functools.partial(checkpoint, forward, *args, use_reentrant=False, **options, **kwargs)  # type: ignore[arg-type]
    if hidden is None or not isinstance(activations, OffloadedActivations):
        output = run()
        activations.drop_changed()
        return output
    with activations.holding(hidden):
        output = run()
    if any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(output)):
        activations.send(hidden.device)
    return output


def _call_by_name(forward: Callable[..., object], hidden: Tensor, /, **kwargs: object) -> object:
    return forward(hidden_states=hidden, **kwargs)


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
