"""Under `debug.deterministic` or `train.exact`, torch refuses operations that are not. This says what to do."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from trainer.errors import UserError

REFUSAL = re.compile(r"(.+?) does not have a deterministic implementation")
MOST_NAMES = 4


class NondeterministicOperation(UserError):
    def __init__(self, operation: str, to_freeze: list[str]) -> None:
        super().__init__(operation, to_freeze)
        self.problem = f"torch has no deterministic kernel for {operation}."
        self.key = "debug.deterministic"
        """The one that has asked for deterministic kernels."""
        self.way_around = ""
        """A change to the recipe that avoids the operation, if one is known."""
        if to_freeze:
            self.way_around = (
                f"Only training {', '.join(to_freeze)} needs it, so adding that to model.freeze avoids it."
            )

    def __str__(self) -> str:
        switch_off = f"Set {self.key}=false: a resumed run then differs from an unbroken one by rounding."
        return f"{self.key} is true, but {self.problem} {switch_off} {self.way_around}".rstrip()


def use_deterministic_algorithms() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Without it, torch refuses cuBLAS's products.
    torch.use_deterministic_algorithms(True)


@contextmanager
def explaining_nondeterminism(key: str = "debug.deterministic") -> Iterator[None]:
    try:
        try:
            yield
        except RuntimeError as error:
            if refusal := REFUSAL.match(str(error)):
                raise NondeterministicOperation(refusal[1], []) from None
            raise
    except NondeterministicOperation as error:
        error.key = key
        raise


def backward(loss: Tensor, model: nn.Module) -> None:
    """`loss.backward()`. If torch refuses an operation's gradient, the error names the weights that need it."""
    try:
        loss.backward()
    except RuntimeError as error:
        if refusal := REFUSAL.match(str(error)):
            raise NondeterministicOperation(refusal[1], _weights_before(refusal[1], loss, model)) from None
        raise


def _weights_before(operation: str, loss: Tensor, model: nn.Module) -> list[str]:
    """Patterns for `model.freeze` that cover the weights whose gradients pass through `operation`, or none."""
    # The node of `upsample_bicubic2d_backward_out_cuda` is UpsampleBicubic2DBackward0.
    kind = operation.partition("backward")[0].replace("_", "").lower() + "backward"
    refused = [node for node in _reachable([loss.grad_fn]) if node.name().lower().startswith(kind)]
    weights = {id(node.variable) for node in _reachable(refused) if hasattr(node, "variable")}
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    names = [name for name, weight in trained.items() if id(weight) in weights]
    # Blocks that FSDP has sharded again cannot be named, and model.freeze does not reach adapters.
    if len(names) < len(weights) or any(".lora_" in name for name in names):
        return []
    if len(names) <= MOST_NAMES:
        return names if len(names) < len(trained) else []
    levels = zip(*(name.split(".") for name in names), strict=False)
    module = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    return [module] if module and not all(name.startswith(f"{module}.") for name in trained) else []


def _reachable(start: list[Node | None] | list[Node]) -> set[Node]:
    seen: set[Node] = set()
    pending = list(start)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
