"""Values with a row for each example, joined over micro-batches and ranks in the order of the data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainer.data import IGNORE
from trainer.loss import Rows
from trainer.parallel.dims import ParallelDims
from trainer.transfer import to_device


class Part(NamedTuple):
    """One micro-batch's rows."""

    places: tuple[int, ...]
    """Where its examples stand in the data."""
    rows: Rows


class _Outline(NamedTuple):
    """Stands for a tensor that travels apart, on the device."""

    shape: torch.Size
    dtype: torch.dtype


def check_rows(rows: object, examples: int, giver: str) -> Rows:
    if not isinstance(rows, Mapping):
        raise TypeError(f"{giver} must be a dict of tensors or lists, not a {type(rows).__name__}.")
    for name, value in rows.items():
        has_rows = isinstance(value, (list, tuple)) or (isinstance(value, Tensor) and value.ndim > 0)
        if not has_rows or len(value) != examples:
            found = f"a {type(value).__name__}" + (f" of {len(value)} rows" if has_rows else " without rows")
            problem = f"must be tensors or lists with a row for each of the batch's {examples} examples"
            raise ValueError(f"{giver} {problem}, but {name!r} is {found}.")
    return dict(rows)


def join(parts: Sequence[Part]) -> Rows:
    """By place. Tensors of uneven shapes are padded at the end, as `collate` pads them. Gradients flow through."""
    if odd := next((part for part in parts if part.rows.keys() != parts[0].rows.keys()), None):
        raise ValueError(f"One micro-batch gave {sorted(parts[0].rows)}, and another {sorted(odd.rows)}.")
    order = torch.tensor([place for part in parts for place in part.places]).argsort(stable=True)
    joined: Rows = {}
    for name in parts[0].rows:
        values = [part.rows[name] for part in parts]
        if tensors := [value for value in values if isinstance(value, Tensor)]:
            whole = _pad_and_cat(tensors, IGNORE if name.endswith("labels") else 0)
            joined[name] = whole.index_select(0, to_device(order, whole.device))
        else:
            items = [item for value in values for item in value]
            joined[name] = [items[at] for at in order.tolist()]
    return joined


def gather_on_host(parts: list[Part], dims: ParallelDims) -> list[Part]:
    """Those of every data-parallel rank."""
    by_rank = dims.world.all_gather_object(parts if dims.world.rank % dims.sharing == 0 else [])
    return [part for theirs in by_rank for part in theirs]


def gather_on_device(parts: list[Part], dims: ParallelDims) -> list[list[Part]]:
    """Those of each data-parallel rank, with no wait for the device. This rank's are the ones that it gave."""
    world = dims.world
    if dims.data_ranks == 1:
        return [parts]
    outlines = [(part.places, {name: _outline(value) for name, value in part.rows.items()}) for part in parts]
    by_rank = world.all_gather_object(outlines)
    sizes = [sum(_padded_bytes(value) for _, rows in theirs for value in rows.values()) for theirs in by_rank]
    own = [_as_bytes(value, world.device) for part in parts for value in part.rows.values() if torch.is_tensor(value)]
    outgoing = torch.cat([*own, torch.zeros(max(sizes) - sum(map(len, own)), dtype=torch.uint8, device=world.device)])
    incoming = [torch.empty_like(outgoing) for _ in by_rank]
    dist.all_gather(incoming, outgoing)
    return [
        parts if rank // dims.sharing == dims.data_rank else _unpack(by_rank[rank], incoming[rank])
        for rank in range(0, world.size, dims.sharing)
    ]


def _pad_and_cat(tensors: list[Tensor], filler: int) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [most - size for most, size in zip(largest, tensor.shape[1:], strict=True)]
        ends = [side for each in reversed(missing) for side in (0, each)]
        padded.append(F.pad(tensor, ends, value=filler) if any(missing) else tensor)
    return torch.cat(padded)


def _outline(value: Tensor | Sequence[object]) -> _Outline | list[object]:
    return _Outline(value.shape, value.dtype) if isinstance(value, Tensor) else list(value)


def _padded_bytes(outline: _Outline | list[object]) -> int:
    """A multiple of 16, so that any type can be viewed where the next tensor starts."""
    return -(-outline.shape.numel() * outline.dtype.itemsize // 16) * 16 if isinstance(outline, _Outline) else 0


def _as_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    flat = tensor.detach().to(device).clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return F.pad(flat, (0, -len(flat) % 16))


def _unpack(outlines: list[tuple[tuple[int, ...], dict[str, _Outline | list[object]]]], flat: Tensor) -> list[Part]:
    parts, start = [], 0
    for places, described in outlines:
        rows: Rows = {}
        for name, outline in described.items():
            if isinstance(outline, _Outline):
                size = outline.shape.numel() * outline.dtype.itemsize
                rows[name] = flat[start : start + size].view(outline.dtype).view(outline.shape)
            else:
                rows[name] = outline
            start += _padded_bytes(outline)
        parts.append(Part(places, rows))
    return parts
