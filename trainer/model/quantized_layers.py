"""Layers whose frozen weights are held in 4 bits, and are dense only while they are being multiplied."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from trainer.forward.cpu.openblas import suits_openblas
from trainer.forward.products import matmul
from trainer.model import nf4
from trainer.parallel.dtensor import full_tensor

SUFFIX = "_nf4"


@dataclass(frozen=True)
class Packing:
    """How one weight is quantized."""

    shape: tuple[int, ...]
    """As the model's code sees it."""
    dtype: torch.dtype
    """Likewise."""
    is_transposed: bool = False
    """Whether it is packed as its transpose, as bitsandbytes does for GPT-2's `Conv1D`."""

    @property
    def matrix(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape[-2:]

    def pack(self, dense: Tensor, device: torch.device) -> Tensor:
        return nf4.pack(dense.T if self.is_transposed else dense, device)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        dense = nf4.unpack(packed, self.matrix, dtype)
        return dense.T if self.is_transposed else dense


class Quantized(nn.Module):
    """Its parameter `weight_nf4` holds the bytes, and reading `weight` gives a dense copy.

    So code that reads a weight without calling its layer, as DoRA and Mamba do, need not know of the format.
    """

    packings: dict[str, Packing]
    """By the dense weight's name."""

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name not in self.__dict__.get("packings", ()):
            return super().__getattr__(name)
        packing, packed = self.packings[name], self.packed(name)
        if isinstance(packed, DTensor):  # Outside its block, a model only asks for a weight's type, shape or device.
            return _NotGathered(packing, packed.device)
        return packing.unpack(packed, packing.dtype)

    def packed(self, name: str) -> Tensor:
        return cast(Tensor, self._parameters[name + SUFFIX])

    def full_weight(self, name: str = "weight") -> Tensor:
        """Dense and in fp32. If it is sharded, all ranks call this together."""
        return self.packings[name].unpack(full_tensor(self.packed(name)), torch.float32)


class _NotGathered(Tensor):
    @staticmethod
    def __new__(cls, packing: Packing, device: torch.device) -> "_NotGathered":
        return Tensor._make_wrapper_subclass(cls, packing.shape, dtype=packing.dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> None:  # type: ignore[override]
        raise RuntimeError(
            "This 4-bit weight is sharded. For its values, call its layer's `full_weight()` on all ranks."
        )


class _Product(torch.autograd.Function):
    """Saves neither the input nor the dense weight. FSDP gathers the bytes again into the same tensor."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, inputs: Tensor, packed: Tensor, bias: Tensor | None, matrix: tuple[int, ...]
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.matrix = matrix  # type: ignore[attr-defined]
        weight = nf4.unpack(packed, matrix, inputs.dtype)
        if torch.compiler.is_compiling() or not suits_openblas(inputs, weight.T):
            return F.linear(inputs, weight, bias).detach()  # A view could not be changed in place.
        product = matmul(inputs, weight.T)
        return product if bias is None else product.add_(bias)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:  # type: ignore[override]
        of_inputs = of_bias = None
        if ctx.needs_input_grad[0]:  # type: ignore[attr-defined]
            weight = nf4.unpack(ctx.saved_tensors[0], ctx.matrix, gradient.dtype)  # type: ignore[attr-defined]
            of_inputs = gradient @ weight if torch.compiler.is_compiling() else matmul(gradient, weight)
        if ctx.needs_input_grad[2]:  # type: ignore[attr-defined]
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_inputs, None, of_bias, None


class _QuantizedProduct(Quantized):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        if torch.is_autocast_enabled(device):
            input = input.to(torch.get_autocast_dtype(device))
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return _Product.apply(input, self.packed("weight"), bias, self.packings["weight"].matrix)


class NF4Linear(_QuantizedProduct, nn.Linear):  # type: ignore[misc]
    pass


class NF4Conv1D(_QuantizedProduct, Conv1D):  # type: ignore[misc]
    pass


def convert(module: nn.Module, names: list[str], dtype: torch.dtype) -> None:
    """Hold these weights of `module` in 4 bits. One that is on the meta device gets its bytes when it is loaded."""
    packings = {}
    for name in names:
        dense = cast(Tensor, module._parameters.pop(name)).detach()
        packing = packings[name] = Packing(tuple(dense.shape), dtype, isinstance(module, Conv1D))
        if dense.is_meta:
            packed = torch.empty(nf4.packed_shape(dense.shape), dtype=torch.uint8, device="meta")
        else:
            packed = packing.pack(dense, dense.device)
        module.register_parameter(name + SUFFIX, nn.Parameter(packed, requires_grad=False))
    vars(module)["packings"] = packings
    if type(module) in (nn.Linear, Conv1D):
        vars(module).pop("forward", None)  # the fast path's own product
        module.__class__ = NF4Conv1D if isinstance(module, Conv1D) else NF4Linear
    else:
        kind: type = type(module)
        module.__class__ = _quantized_class(kind)
        module.forward = _DenseInCall(cast(Quantized, module), module.forward)


@functools.cache
def _quantized_class(kind: type[nn.Module]) -> type[Quantized]:
    return type(kind.__name__, (Quantized, kind), {"__module__": kind.__module__})


class _DenseInCall:
    """A module's own forward pass, such as that of stacked experts, on dense weights that autograd does not keep."""

    def __init__(self, module: Quantized, forward: Callable[..., Tensor]) -> None:
        self.module = module
        self.__wrapped__ = forward  # `inspect.signature` follows this

    @torch.compiler.disable
    def __call__(self, *args: object, **kwargs: object) -> Tensor:
        with dense_weights(self.module):
            return self.__wrapped__(*args, **kwargs)


class _SavedView(NamedTuple):
    """What autograd keeps in place of a view of a dense weight."""

    packed: Tensor
    packing: Packing
    size: torch.Size
    stride: tuple[int, ...]
    offset: int

    def restore(self) -> Tensor:
        packed, offset, size = self.packed, self.offset, self.packing.matrix[0] * self.packing.matrix[1]
        last = offset + sum((length - 1) * step for length, step in zip(self.size, self.stride, strict=True))
        if packed.ndim == 2:  # A loop over the experts needs one at a time.
            packed, offset = packed[offset // size : last // size + 1], offset % size
        return self.packing.unpack(packed, self.packing.dtype).as_strided(self.size, self.stride, offset)


@contextmanager
def dense_weights(module: Quantized) -> Iterator[None]:
    """Inside, each weight is unpacked once. What the backward pass needs of it is unpacked again then."""
    sources: dict[int, tuple[Tensor, Packing]] = {}
    names = [name for name in module.packings if name not in vars(module)]
    for name in names:
        dense = vars(module)[name] = getattr(module, name)
        sources[dense.untyped_storage()._cdata] = module.packed(name), module.packings[name]
    # Only the innermost hooks run, so those of activation checkpointing must be handed all other tensors.
    save_other, restore_other = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach,) * 2

    def save(tensor: Tensor) -> object:
        if source := sources.get(tensor.untyped_storage()._cdata):
            return _SavedView(*source, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        return save_other(tensor)

    def restore(saved: Tensor | _SavedView) -> Tensor:
        return saved.restore() if isinstance(saved, _SavedView) else restore_other(saved)

    try:
        with torch.autograd.graph.saved_tensors_hooks(save, restore):
            yield
    finally:
        for name in names:
            del vars(module)[name]
