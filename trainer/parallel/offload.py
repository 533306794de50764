"""What a checkpointed block keeps for its backward pass: on the device, or offloaded to pinned host memory."""

import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainer.device import pinned_like, pinned_size
from trainer.transfer import CopyStream, Transfer

LARGEST_BUFFER = 2**26
"""Bytes. torch pins powers of two, so one buffer for a whole long sequence could waste half of its memory."""


class Activations:
    """Of one call of a block. Each is taken once in a backward pass."""

    def __init__(self) -> None:
        self.tensors: list[Tensor | None] = []
        self.versions: list[int] = []

    def add(self, tensor: Tensor) -> int:
        # A dispatch mode runs below the level at which an alias is given its base's version counter.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            self.tensors.append(tensor.detach())
        self.versions.append(tensor._version)
        return len(self.tensors) - 1

    def take(self, number: int) -> Tensor | None:
        """None if it has been changed in place since it was added."""
        self.drop_changed()
        tensor, self.tensors[number] = self.tensors[number], None
        return tensor

    def drop_changed(self) -> None:
        for number, tensor in enumerate(self.tensors):
            if tensor is not None and tensor._version != self.versions[number]:
                self.tensors[number] = None


class Offloader:
    """The side stream and the host buffers that a model's blocks share."""

    def __init__(self) -> None:
        self.streams: dict[torch.device, CopyStream] = {}
        self.free: dict[int, list[Tensor]] = defaultdict(list)
        """Buffers by their size. torch's own cache would pin more while the host runs ahead of the device."""
        self.latest: weakref.ref[OffloadedActivations] | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> "Offloader":
        return Offloader()

    def stream(self, device: torch.device) -> CopyStream:
        if device not in self.streams:
            self.streams[device] = CopyStream(device)
        return self.streams[device]

    def buffer_for(self, piece: Tensor) -> Tensor:
        size = pinned_size(len(piece))
        return self.free[size].pop() if self.free[size] else pinned_like(piece[:1].expand(size))


class _OnHost(NamedTuple):
    buffers: list[Tensor]
    shape: torch.Size
    stride: tuple[int, ...]
    empty: Tensor
    """Has the type and the device."""


class OffloadedActivations(Activations):
    """They leave while the next block runs, and come back while that block is differentiated."""

    def __init__(self, offloader: Offloader) -> None:
        super().__init__()
        self.offloader = offloader
        self.on_host: dict[int, _OnHost] = {}
        self.staying: set[int] = set()
        self.transfers: list[Transfer] = []
        self.is_leaving = False
        self.earlier: weakref.ref[OffloadedActivations] | None = None

    def holding(self, hidden: Tensor) -> saved_tensors_hooks:
        """Around the call of `checkpoint`. Its other inputs, such as masks, are shared by all blocks and stay."""
        wanted = id(hidden)  # Autograd keeps the hooks, and they must not keep the tensor.

        def pack(tensor: Tensor) -> int:
            if id(tensor) != wanted:
                self.staying.add(len(self.tensors))
            return self.add(tensor)

        def unpack(number: int) -> Tensor:
            if (tensor := self.take(number)) is None:
                raise RuntimeError("An input of a checkpointed block was modified by an in-place operation.")
            return tensor

        return saved_tensors_hooks(pack, unpack)

    def send(self, device: torch.device) -> None:
        """When the block has run. Those of the block before have had that long to leave."""
        self.earlier, self.offloader.latest = self.offloader.latest, weakref.ref(self)
        if (earlier := self.earlier and self.earlier()) and earlier.is_leaving:
            earlier._wait()
            for number in earlier.on_host:
                earlier.tensors[number] = None
        self.drop_changed()
        self.is_leaving = True
        for number, tensor in enumerate(self.tensors):
            if tensor is not None and number not in self.staying and tensor.device == device and _is_dense(tensor):
                pieces = _pieces(tensor)
                buffers = [self.offloader.buffer_for(piece) for piece in pieces]
                self.on_host[number] = _OnHost(buffers, tensor.shape, tensor.stride(), tensor.new_empty(0))
                self.transfers.append(self.offloader.stream(device).copy(_cut_like(buffers, pieces), pieces))

    def take(self, number: int) -> Tensor | None:
        if number not in self.on_host:
            self.drop_changed()
            return self.tensors[number]
        if self.tensors[number] is None:
            self._fetch()
        self._wait()
        if earlier := self.earlier and self.earlier():
            self.earlier = None
            earlier._fetch()
        return super().take(number)

    def _fetch(self) -> None:
        for number, (buffers, shape, stride, empty) in self.on_host.items():
            if self.tensors[number] is None:
                tensor = self.tensors[number] = empty.new_empty_strided(shape, stride)
                pieces = _pieces(tensor)
                self.transfers.append(self.offloader.stream(empty.device).copy(pieces, _cut_like(buffers, pieces)))
                self.versions[number] = tensor._version

    def _wait(self) -> None:
        while self.transfers:
            self.transfers.pop().wait()
        if self.is_leaving:  # The host's copy of a tensor that was changed on its way may hold either value.
            self.is_leaving = False
            self.drop_changed()
            self.on_host = {number: each for number, each in self.on_host.items() if self.tensors[number] is not None}

    def __del__(self) -> None:
        self._wait()
        for buffer in (buffer for each in self.on_host.values() for buffer in each.buffers):
            self.offloader.free[len(buffer)].append(buffer)


def _is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one stretch of memory. It must come back with its strides, which choose kernels."""
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.numel() > 0 and tensor.permute(by_stride).is_contiguous()


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(LARGEST_BUFFER)


def _cut_like(buffers: list[Tensor], pieces: tuple[Tensor, ...]) -> list[Tensor]:
    return [buffer[: len(piece)] for buffer, piece in zip(buffers, pieces, strict=True)]
