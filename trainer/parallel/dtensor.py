"""Tensors that may be divided among ranks, handled like those that are not."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

# Gathering a weight along two dimensions of the mesh takes two collectives. Nothing is wrong with that.
logging.getLogger("torch.distributed.tensor._redistribute").addFilter(
    lambda record: not record.getMessage().startswith("While redistributing")
)


def to_local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """All of it. Every rank must call this."""
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()


def sharded_like(like: Tensor, part: Tensor) -> Tensor:
    """With `part` as this rank's. Not `DTensor.from_local`, which would move it from the host to the mesh's device."""
    if not isinstance(like, DTensor):
        return part
    meta = TensorMeta(like.shape, like.stride(), part.dtype)
    return DTensor(part, DTensorSpec(like.device_mesh, like.placements, meta), requires_grad=False)


def count_shards(tensor: Tensor) -> int:
    """Into how many different parts it is divided."""
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


class Region(NamedTuple):
    """Where one rank's part lies in a whole tensor."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))]


def own_region(tensor: Tensor) -> Region:
    if not isinstance(tensor, DTensor):
        return Region(tuple(tensor.shape), (0,) * tensor.ndim)
    return Region(*compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements))


def own_part(like: Tensor, value: Tensor) -> Tensor:
    """A view of the whole `value`: the part that this rank has of `like`."""
    return own_region(like).of(value) if isinstance(like, DTensor) else value


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Copy this rank's part of the whole `value`, reading no other part of it."""
    to_local(target).copy_(own_part(target, value))
