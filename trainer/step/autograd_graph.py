"""Two mistakes in a family's loss that its autograd graph gives away."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node

MEAN = 1
"""torch's number for `reduction="mean"`."""
UNCHANGING = ("ToCopy", "CloneBackward", "ViewBackward", "NegBackward", "SqueezeBackward", "RegisterPostBackward")
"""How the nodes' names begin that leave a mean a mean."""


def looks_like_a_mean(total: Tensor, targets: int) -> bool:
    """Whether the loss is a mean, or a sum of a few. As many means as there are targets are each one target's own."""
    terms = [node for node in _terms(total.grad_fn) if not _is_scaled(node, targets)]
    means = sum(_is_mean(node, targets) for node in terms)
    return 0 < means < targets and means == len(terms)


def leaves_of(total: Tensor) -> Iterator[Tensor]:
    """The tensors that a backward pass from `total` would give a gradient."""
    seen: set[Node] = set()
    waiting = [total.grad_fn] if total.grad_fn else []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += _inputs(node)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf


def _terms(top: Node | None) -> Iterator[Node]:
    waiting = [top] if top else []
    while waiting:
        node = waiting.pop()
        if node.name().startswith(("AddBackward", "SubBackward", *UNCHANGING)):
            waiting += _inputs(node)
        else:
            yield node


def _is_mean(node: Node, targets: int) -> bool:
    if node.name() == "DivBackward0":  # a sum, divided by hand
        divisor = getattr(node, "_saved_other", None)
        return isinstance(divisor, Tensor) and divisor.numel() == 1 and float(divisor.detach()) == targets
    return node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == MEAN


def _is_scaled(node: Node, targets: int) -> bool:
    """A weight below 1 on a mean, as on an auxiliary loss, says nothing either way."""
    factor = getattr(node, "_saved_other", None) if node.name() == "MulBackward0" else None
    is_small = isinstance(factor, Tensor) and factor.numel() == 1 and abs(float(factor.detach())) < 1
    return is_small and all(_is_mean(each, targets) for each in _inputs(node))


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]
