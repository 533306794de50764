"""Copies between the host and a GPU that do not wait for its work: batches, and all that is offloaded."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Nested = TypeVar("Nested")


class Transfer:
    """Copies under way. It holds their tensors until `wait`, or the allocator would give their memory to another."""

    def __init__(self, tensors: list[Tensor], device: torch.device, event: torch.Event | None) -> None:
        self._tensors = tensors
        self._device = device
        self._event = event

    def wait(self) -> None:
        """Make the device's later work wait for the copies. The host goes on, and may not yet read what they write."""
        if self._event is not None:
            torch.get_device_module(self._device).current_stream(self._device).wait_event(self._event)
        self._tensors = []


class CopyStream:
    """A side stream. Its copies run in order, so one may read or overwrite the host buffer of an earlier one.

    Host tensors come from `pinned_like`. On a CPU, as in a dry run, each copy is made at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = None if device.type == "cpu" else torch.get_device_module(device).Stream(device=device)

    @torch.no_grad()
    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Transfer:
        """They start once the work queued so far is done. Call the result's `wait` before dropping it."""
        pairs = zip(targets, sources, strict=True)
        if self._stream is None:
            for target, source in pairs:
                target.copy_(source)
            return Transfer([*targets, *sources], self.device, None)
        module = torch.get_device_module(self.device)
        self._stream.wait_stream(module.current_stream(self.device))
        with module.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return Transfer([*targets, *sources], self.device, self._stream.record_event())

    def synchronize(self) -> None:
        """Make the host wait for all copies, before it reads or writes their host tensors."""
        if self._stream is not None:
            self._stream.synchronize()


def pin(batch: Nested) -> Nested:
    """In page-locked memory. A copy from any other memory may have to wait for the GPU."""
    return _map_tensors(_pin, batch)


def to_device(batch: Nested, device: torch.device) -> Nested:
    if device.type == "cpu":
        return batch
    return _map_tensors(lambda tensor: _pin(tensor).to(device, non_blocking=True), batch)


def _pin(tensor: Tensor) -> Tensor:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()  # It refuses an expanded tensor.


def _map_tensors(function: Callable[[Tensor], Tensor], batch: Nested) -> Nested:
    """Through lists, tuples, mappings and dataclasses, each of which keeps its type. `batch` is left as it is."""

    def visit(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, Mapping):  # such as transformers' BatchEncoding, which pytree takes for a leaf
            mapping = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
            mapping.update(tree_map(visit, dict(leaf)))
            return mapping
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            clone = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(
                    clone, field.name, tree_map(visit, getattr(leaf, field.name))
                )  # also if it is frozen
            return clone
        return leaf

    return tree_map(visit, batch)
