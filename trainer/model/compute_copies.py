"""bf16 copies that stand in for fp32 master weights while a model runs on one process."""

import functools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.device import device_kind

LARGE_GRADIENT = 2**22
"""Elements. Adding this many takes a GPU longer than the host takes to launch it."""


class ComputeCopies:
    """For one process, what FSDP's mixed precision does for several.

    The model's parameters are the masters. While it runs, copies in the compute type stand in for them, and
    their gradients are added to the masters' in fp32.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, names: Collection[str] = ()) -> None:
        """`names` are those of the weights to compute with in `dtype`."""
        self.dtype = dtype
        self.depth = 0
        self.renew(model, names)

    def renew(self, model: nn.Module, names: Collection[str]) -> None:
        """After weights have changed their type."""
        dtype = self.dtype
        self.masters = [weight for name, weight in model.named_parameters() if name in names and weight.dtype != dtype]
        self.copies: list[nn.Parameter] = []  # The old ones go first.
        self.copies = [nn.Parameter(master.detach().to(dtype)) for master in self.masters]
        self.mover = _GradientMover()
        for master, copy in zip(self.masters, self.copies, strict=True):
            copy.register_post_accumulate_grad_hook(functools.partial(self.mover.move, master))
            copy.requires_grad_(master.requires_grad)
        index = {id(master): number for number, master in enumerate(self.masters)}
        self.slots = [
            (module._parameters, key, index[id(parameter)])
            for module in model.modules()
            for key, parameter in module._parameters.items()
            if id(parameter) in index
        ]

    @torch.no_grad()
    def refresh(self) -> None:
        """Follow the masters. Their version counters cannot tell when to: fused optimizers leave them alone."""
        if self.masters:
            torch._foreach_copy_(list(self.copies), list(self.masters))
        for master, copy in zip(self.masters, self.copies, strict=True):
            copy.requires_grad_(master.requires_grad)

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Hold the copies in place for a forward and a backward pass, which may run blocks again."""
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def _enter(self) -> None:
        self.depth += 1
        if self.depth == 1:
            self.mover.may_wait = True
            self._place(self.copies)

    def _leave(self) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.mover.may_wait = False
            self.mover.flush()
            self._place(self.masters)

    def _place(self, tensors: list[nn.Parameter]) -> None:
        for parameters, key, number in self.slots:
            parameters[key] = tensors[number]


class _GradientMover:
    """Adds each copy's gradient to its master's. A GPU takes the small ones in bunches, with few launches."""

    def __init__(self) -> None:
        self.waiting: dict[Tensor, Tensor] = {}
        self.elements = 0
        self.may_wait = False

    def move(self, master: Tensor, copy: Tensor) -> None:
        gradient, copy.grad = copy.grad, None
        assert gradient is not None
        if not self.may_wait or device_kind(master) == "cpu" or master.numel() >= LARGE_GRADIENT:
            master.grad = gradient.to(master.dtype) if master.grad is None else master.grad.add_(gradient)
            return
        if master in self.waiting or self.elements >= 8 * LARGE_GRADIENT:
            self.flush()
        self.waiting[master] = gradient
        self.elements += master.numel()

    @torch.no_grad()
    def flush(self) -> None:
        waiting, self.waiting, self.elements = self.waiting, {}, 0
        if not waiting:
            return
        # Of the foreach operations, only the copy takes mixed types in one launch.
        widened = [torch.empty_like(master) for master in waiting]
        torch._foreach_copy_(widened, list(waiting.values()))
        totals, terms = [], []
        for master, gradient in zip(waiting, widened, strict=True):
            if master.grad is None:
                master.grad = gradient
            else:
                totals.append(master.grad)
                terms.append(gradient)
        if totals:
            torch._foreach_add_(totals, terms)
