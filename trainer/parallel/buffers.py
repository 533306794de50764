"""Persistent buffers, such as BatchNorm's statistics: the same on all ranks, and only of passes that count."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainer.parallel.distributed import DistContext

Place = tuple[nn.Module, str]
"""A buffer's module and its name there. A forward pass may replace the tensor itself, which may also be None."""


def buffer_places(model: nn.Module) -> dict[str, Place]:
    """By full name."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name in module._buffers
        if name not in module._non_persistent_buffers_set
    }


@contextmanager
def keeping_buffers(places: Sequence[Place]) -> Iterator[None]:
    """What runs inside works on copies, which are then dropped."""
    kept = [module._buffers[name] for module, name in places]
    copies = {buffer: buffer.clone() for buffer in kept if buffer is not None}
    for (module, name), buffer in zip(places, kept, strict=True):
        module._buffers[name] = None if buffer is None else copies[buffer]
    try:
        yield
    finally:
        for (module, name), buffer in zip(places, kept, strict=True):
            module._buffers[name] = buffer


@torch.no_grad()
def share_buffers(places: Sequence[Place], examples: int, world: DistContext) -> None:
    """Running statistics become the ranks' mean, weighted by their `examples`. This does not wait for the device.

    Any other buffer becomes that of the first rank with examples, as under DDP: a mean would ruin a queue or a count.
    """
    places = [(module, name) for module, name in places if not isinstance(module._buffers[name], DTensor)]
    buffers = [module._buffers[name] for module, name in places]
    kinds = [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]
    counts, digests = world.all_gather_numbers([examples, zlib.crc32(repr(kinds).encode())])
    source = next((rank for rank, count in enumerate(counts) if count), 0)
    if len(set(digests)) > 1:  # A forward pass has made or resized one.
        for (module, name), own, kind in zip(places, kinds, world.all_gather_object(kinds)[source], strict=True):
            if own != kind:
                module._buffers[name] = kind and torch.zeros(kind[0], dtype=kind[1], device=world.device)

    tensors: list[Tensor] = []
    statistics: list[Tensor] = []
    for module, name in places:
        if (buffer := module._buffers[name]) is not None and buffer.numel():
            buffer = module._buffers[name] = buffer.contiguous()
            tensors.append(buffer)
            if isinstance(module, nn.modules.batchnorm._NormBase) and name in ("running_mean", "running_var"):
                statistics.append(buffer)
    own_statistics = _flatten(statistics) if statistics else None
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        flat = _flatten(alike)
        dist.broadcast(flat.view(torch.uint8), source)
        _unflatten(flat, alike)
    if own_statistics is not None:
        # As differences, so that the statistics of a layer in eval mode keep their bits.
        shared = _flatten(statistics)
        differences = (own_statistics - shared) * (examples / max(1, sum(counts)))
        dist.all_reduce(differences)
        _unflatten(shared + differences, statistics)


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in tensors])


def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_([tensor.view(-1) for tensor in tensors], list(parts))
