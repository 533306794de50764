"""Gradients added in the order of the micro-batches, so that the sum has the same bits on any number of ranks."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from trainer.errors import UserError
from trainer.parallel.dims import ParallelDims
from trainer.parallel.dtensor import to_local
from trainer.parallel.fsdp_patches import UnshardedGrad, divert_gradients, mesh_of


class OrderedSum(Protocol):
    def adding(self, ranks_with_data: int, is_first: bool) -> AbstractContextManager[None]:
        """Around one forward and backward pass of every rank. Data ranks from that number on run a dummy."""

    def finish(self) -> None:
        """Give the weights their gradients."""


class ShardedOrderedSum:
    """In place of FSDP's reduce-scatter, an all-to-all brings a rank every rank's term of its shard, to add in turn.

    One unit's terms travel while the backward pass goes through the next.
    """

    def __init__(self, model: nn.Module, dims: ParallelDims) -> None:
        self.context_degree = dims.degree("context")
        self.units: list[_Unit] = []
        self.ranks_with_data: int | None = None
        self._in_flight: _Transfer | None = None
        self._seen: set[Tensor] = set()
        for module in model.modules():
            if isinstance(module, FSDPModule) and (mesh := mesh_of(module)) is not None:
                self._add_unit(module, _Unit(mesh, dims))

    def _add_unit(self, module: FSDPModule, unit: "_Unit") -> None:
        self.units.append(unit)
        divert_gradients(module, lambda: self.ranks_with_data is not None, lambda grads: self._send(unit, grads))

    @contextmanager
    def adding(self, ranks_with_data: int, is_first: bool) -> Iterator[None]:
        for unit in self.units if is_first else ():
            unit.total = None  # An interrupted step may have left one.
        self.ranks_with_data = ranks_with_data
        try:
            yield
            self._receive()
        finally:
            self.ranks_with_data, self._in_flight, self._seen = None, None, set()

    def finish(self) -> None:
        for unit in self.units:
            unit.assign_gradients(self.context_degree)

    @torch.no_grad()
    def _send(self, unit: "_Unit", grads: list[UnshardedGrad]) -> None:
        for each in grads:
            if each.was_used:
                _check_once(each.parameter, self._seen)
        self._receive()
        self._in_flight = unit.send(grads)

    @torch.no_grad()
    def _receive(self) -> None:
        transfer, self._in_flight = self._in_flight, None
        if transfer is not None:
            assert self.ranks_with_data is not None
            if transfer.work is not None:
                transfer.work.wait()
            transfer.unit.add(transfer.terms, self.ranks_with_data)


class _Transfer(NamedTuple):
    unit: "_Unit"
    terms: Tensor
    """[ranks that shard the unit, elements of a shard], in the compute type: widening them later loses nothing."""
    work: dist.Work | None


class _Unit:
    """The trained weights of one FSDP module, as one flat shard. Under HSDP each replica adds up a part of it."""

    def __init__(self, mesh: DeviceMesh, dims: ParallelDims) -> None:
        self.shards = mesh.get_group(mesh.ndim - 1)
        self.replicas = mesh.get_group(0) if mesh.ndim == 2 else None
        data_ranks = [rank // dims.sharing for rank in _ranks(self.shards, self.replicas, dims.world.rank)]
        # The term of a rank's experts comes from all the data ranks that send them tokens.
        together = dims.data_ranks // len(set(data_ranks))
        self.first_data_ranks = [rank - rank % together for rank in data_ranks]
        self.sizes: dict[nn.Parameter, int] = {}
        """Of each weight's shard, with its padding."""
        self.total: Tensor | None = None

    def send(self, grads: list[UnshardedGrad]) -> _Transfer:
        """Empties `grads`, to free them."""
        count = self.shards.size()
        by_rows = [each.grad if each.dim == 0 else torch.cat(each.grad.chunk(count, each.dim)) for each in grads]
        if len({grad.dtype for grad in by_rows}) > 1:
            by_rows = [grad.float() for grad in by_rows]
        sizes = [-(-len(grad) // count) * grad.shape[1:].numel() for grad in by_rows]
        self.sizes = {each.parameter: size for each, size in zip(grads, sizes, strict=True)}
        outgoing = torch._chunk_cat(by_rows, 0, count)  # [ranks, elements], padded as FSDP pads its shards
        grads.clear()
        del by_rows
        if count == 1:
            return _Transfer(self, outgoing, None)
        terms = torch.empty_like(outgoing)
        return _Transfer(self, terms, dist.all_to_all_single(terms, outgoing, group=self.shards, async_op=True))

    def add(self, terms: Tensor, ranks_with_data: int) -> None:
        if self.replicas is not None:
            count = self.replicas.size()
            padded = F.pad(terms, (0, -terms.shape[1] % count))
            outgoing = padded.unflatten(1, (count, -1)).transpose(0, 1).contiguous()
            terms = torch.empty_like(outgoing)
            dist.all_to_all_single(terms, outgoing, group=self.replicas)
            terms = terms.flatten(0, 1)
        if self.total is None:
            self.total = terms.new_zeros(terms.shape[1], dtype=torch.float32)
        for term, data_rank in zip(terms, self.first_data_ranks, strict=True):
            if data_rank < ranks_with_data:
                self.total.add_(term)

    @torch.no_grad()
    def assign_gradients(self, divisor: int) -> None:
        total, self.total = self.total, None
        if total is None:
            return
        if self.replicas is not None:
            parts = total.new_empty(self.replicas.size(), len(total))
            dist.all_gather(list(parts), total, group=self.replicas)
            total = parts.flatten()
        if divisor > 1:  # Each context rank has differentiated the whole loss.
            total.div_(divisor)
        start = 0
        for weight, size in self.sizes.items():
            assert isinstance(weight, DTensor)
            shard = to_local(weight)
            local = total[start : start + shard.numel()].view(shard.shape).to(weight.dtype)
            placing = weight.device_mesh, weight.placements
            gradient = DTensor.from_local(local, *placing, shape=weight.shape, stride=weight.stride())
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
            start += size


class LocalOrderedSum:
    """One process adds its micro-batches in order anyway. It must only compute each as a sharded model does."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self.model = model
        for module in (*blocks, model):
            module.register_forward_pre_hook(_join_input_gradients, with_kwargs=True)

    @contextmanager
    def adding(self, ranks_with_data: int, is_first: bool) -> Iterator[None]:
        seen: set[Tensor] = set()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        hooks = [weight.register_post_accumulate_grad_hook(lambda each: _check_once(each, seen)) for weight in trained]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self) -> None:
        if gradients := [weight.grad for weight in self.model.parameters() if weight.grad is not None]:
            torch._foreach_add_(gradients, 0.0)  # -0.0 becomes 0.0, as in a sum that starts from zeros.


def _join_input_gradients(
    module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]] | None:
    """FSDP passes a block's inputs through an identity, which changes the order in which their gradients add up.

    That matters where several blocks read one tensor, as a decoder's read the encoder's output.
    """
    leaves, structure = tree_flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not places or not torch.is_grad_enabled():
        return None
    for at, tensor in zip(places, _Identity.apply(*(leaves[at] for at in places)), strict=True):
        leaves[at] = tensor
    return tree_unflatten(leaves, structure)


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _check_once(weight: Tensor, seen: set[Tensor]) -> None:
    """With two terms from each micro-batch, ranks would add all the first terms before any second one."""
    if weight in seen:
        raise UserError(
            "train.exact is true, but a micro-batch runs two backward passes through one weight. "
            "Return one loss from compute_loss and call no backward in it, or set train.exact=false."
        )
    seen.add(weight)


def _ranks(shards: dist.ProcessGroup, replicas: dist.ProcessGroup | None, own: int) -> list[int]:
    """All the ranks that have a term of this rank's shard, in the order in which the terms arrive."""
    peers = [own] if replicas is None else dist.get_process_group_ranks(replicas)
    return [peer - own + rank for peer in peers for rank in dist.get_process_group_ranks(shards)]
