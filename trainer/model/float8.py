"""`train.precision: fp8`: the blocks' linear layers multiply in e4m3, with a scale for each row of each factor.

The forward pass and the input's gradient are those of torchao's rowwise recipe. The weight's gradient stays in bf16:
its rows would run along the tokens, and so its scales would depend on which tokens share a micro-batch.
"""

import functools
import logging
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.pytorch_utils import Conv1D

from trainer.config.schema import Recipe
from trainer.device import device_kind, device_model
from trainer.forward.agreement import first_line, is_close
from trainer.forward.fused_ops import Saved
from trainer.forward.head import FusedForward
from trainer.forward.kernel import Kernel
from trainer.parallel.distributed import DistContext

logger = logging.getLogger("surefoot")

MULTIPLE = 16
"""CUDA's kernel takes only such sizes."""
ROUTERS = ("gate", "router")
USE_BF16 = "Set train.precision=bf16."


def apply_float8(model: nn.Module, blocks: Sequence[nn.Module], args: Recipe, world: DistContext) -> None:
    """In place, and before tensor parallelism, which wraps each layer's forward pass. The weights stay as they are."""
    if args.train.precision != "fp8":
        return
    if problem := _device_problem(world):
        raise args.error("train.precision", f"is fp8, but {problem}. {USE_BF16}")
    if not blocks:
        problem = "which needs the model's repeated blocks, and none are known. Return them from `find_blocks`"
        raise args.error("train.precision", f"is fp8, {problem}, or set train.precision=bf16.")
    inside = {module for block in blocks for module in block.modules()}
    converted = 0
    left: dict[str, dict[str, None]] = {}
    for name, module in model.named_modules():
        has_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        if module not in inside or not has_matrix or ".lora_" in name:
            continue
        if reason := _reason_to_leave(name, module):
            left.setdefault(reason, {})[re.sub(r"\.\d+\b", ".*", name).removesuffix(".base_layer")] = None
        else:
            module.forward = functools.partial(_forward, module)
            converted += 1
    reasons = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in left.items())
    if not converted:
        problem = f"no layer in the blocks of the {type(model).__name__} suits it: {reasons or 'none has a matrix'}"
        raise args.error("train.precision", f"is fp8, but {problem}. {USE_BF16}")
    logger.info(f"fp8: {converted:,} linear layers of the {type(model).__name__}'s blocks multiply in e4m3.")
    if left:
        logger.warning(f"fp8: these stay in bf16: {reasons}.")
    if world.device.type == "cpu" and not world.dry_run:
        logger.warning("fp8 is emulated on a CPU: it rounds as on a GPU, and is slower than bf16.")


def _reason_to_leave(name: str, module: nn.Module) -> str | None:
    if name.removesuffix(".base_layer").rpartition(".")[2] in ROUTERS:
        return "a router"
    has_own_forward = "forward" in vars(module) and not isinstance(module.forward, FusedForward)
    if type(module) not in (nn.Linear, Conv1D) or has_own_forward:
        return "not a plain linear layer"
    assert isinstance(module.weight, Tensor)
    return (
        f"a width that is no multiple of {MULTIPLE}" if any(each % MULTIPLE for each in module.weight.shape) else None
    )


def _device_problem(world: DistContext) -> str | None:
    if world.dry_run:
        return "this GPU has no fp8" if world.dry_run.target == "old_gpu" else None
    if world.device.type == "cpu":
        return None
    left, right = torch.arange(2 * 64 * 64, device=world.device).sin().view(2, 64, 64).bfloat16()
    right = right * torch.arange(1, 65, device=world.device).bfloat16()[:, None]
    factors = (*_to_float8(left), *_to_float8(right))
    gpu = device_model(world.device)
    for is_forward in (True, False):
        try:
            product = _scaled_product(*factors, is_forward=is_forward)
        except (RuntimeError, ValueError) as error:
            return f"the {gpu} cannot multiply in it, as NVIDIA's can from Ada and Hopper on ({first_line(error)})"
        if not is_close(product, _emulated_product(*factors)):
            return f"on the {gpu}, this torch's fp8 kernel gives a wrong product"
    return None


def _forward(layer: nn.Linear | Conv1D, input: Tensor) -> Tensor:
    weight, device = layer.weight, input.device.type
    if torch.is_autocast_enabled(device):
        input, weight = (each.to(torch.get_autocast_dtype(device)) for each in (input, weight))
    if not input.numel() or not input.dtype == weight.dtype == torch.bfloat16:  # The model asks for fp32 here.
        return type(layer).forward(layer, input)  # type: ignore[arg-type]
    output = Float8Product.apply(input.reshape(-1, input.shape[-1]), weight.T if isinstance(layer, Conv1D) else weight)
    output = output if layer.bias is None else output + layer.bias.to(output.dtype)
    return output.view(*input.shape[:-1], -1)


class Float8Product(torch.autograd.Function):
    """`tokens @ weight.T`."""

    @staticmethod
    def forward(ctx: Saved, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *([tokens] if weight.requires_grad else []))
        return _product(tokens, weight, is_forward=True).detach()  # A view could not be changed in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Saved, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        weight, *tokens = ctx.saved_tensors
        for_tokens = _product(upstream, weight.T, is_forward=False) if ctx.needs_input_grad[0] else None
        return for_tokens, upstream.T @ tokens[0] if ctx.needs_input_grad[1] else None


def _product(left: Tensor, right: Tensor, is_forward: bool) -> Tensor:
    """`left @ right.T`. Besides the tokens, a tensor-parallel rank's part of a width may need padding."""
    is_compiling = torch.compiler.is_compiling()
    quantise = _to_float8 if is_compiling else _TO_FLOAT8
    is_emulated = left.device.type == "cpu" and (is_compiling or device_kind(left) == "cpu")
    factors = (*quantise(_padded(left)), *quantise(_padded(right)))
    product = _emulated_product(*factors) if is_emulated else _scaled_product(*factors, is_forward=is_forward)
    return product[: len(left), : len(right)].contiguous()


def _padded(matrix: Tensor) -> Tensor:
    rows, columns = (-size % MULTIPLE for size in matrix.shape)
    always = torch.compiler.is_compiling()  # or it would compile anew for the tokens that need none
    return (F.pad(matrix, (0, columns, 0, rows)) if always or rows or columns else matrix).contiguous()


def _to_float8(matrix: Tensor) -> tuple[Tensor, ...]:
    """The values, and for each row the smallest power of two that brings it within e4m3's 448, or 1.75 * 2**8.

    Such a scale changes no mantissa, so a part of a row rounds as it does within the whole row. Only values under
    2**-14 of the row's largest may not.
    """
    largest = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    scale = ((largest.view(torch.int32) + (2**21 - 1)) & 0x7F800000).view(torch.float32) * 2.0**-8
    return (matrix / scale.to(matrix.dtype)).to(torch.float8_e4m3fn), scale


_TO_FLOAT8 = Kernel(_to_float8)


def _scaled_product(
    left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, *, is_forward: bool
) -> Tensor:
    if is_forward:
        scales = left_scale, right_scale.view(1, -1)
        return torch._scaled_mm(left, right.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)
    # Gradients are added up in full precision, at which the rowwise kernel is slow. Scaling afterwards is exact.
    one = left_scale.new_ones(())
    product = torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16)
    return product.mul_(left_scale.bfloat16()).mul_(right_scale.bfloat16().T)


def _emulated_product(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor) -> Tensor:
    """bf16 holds every e4m3 value, and its products are added up in fp32 too."""
    return (left.bfloat16() @ right.bfloat16().T).mul_(left_scale.bfloat16()).mul_(right_scale.bfloat16().T)
