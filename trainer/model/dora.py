"""DoRA: each row of `W + scale * B @ A` is rescaled to a length that is trained, its magnitude.

The results are peft's. Its own code builds that whole matrix in every call, and needs whole weights from the start.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.model.quantized_layers import Quantized
from trainer.parallel.dtensor import assign, full_tensor
from trainer.parallel.tensor_parallel import ColwiseParallel, RowwiseParallel

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as PeftLinear

TINY = torch.finfo(torch.float32).tiny
"""A row of zeros has no direction, and stays a row of zeros."""


def add_magnitude(layer: "PeftLinear", adapter: str, values: Tensor | None) -> None:
    """Make a LoRA layer a DoRA layer. Without `values`, `start_magnitude` follows once its weight has been loaded."""
    from peft.tuners.lora.dora import DoraLinearLayer

    holder = DoraLinearLayer(fan_in_fan_out=isinstance(layer.base_layer, Conv1D))
    rows = len(_weight(layer.lora_B[adapter]))
    holder.weight = nn.Parameter(torch.ones(rows) if values is None else values)
    layer.lora_magnitude_vector[adapter] = holder
    layer.lora_variant[adapter] = DoraVariant()  # type: ignore[assignment]  # peft is an extra, so no subclass


def magnitude_of(layer: "PeftLinear", adapter: str) -> Tensor | None:
    return _weight(layer.lora_magnitude_vector[adapter]) if adapter in layer.lora_magnitude_vector else None


@torch.no_grad()
def start_magnitude(layer: "PeftLinear", adapter: str) -> None:
    """From the whole weight, so that its bits depend on no layout. All ranks call this together."""
    base = layer.base_layer
    weight = base.full_weight() if isinstance(base, Quantized) else full_tensor(_weight(base))
    assign(_weight(layer.lora_magnitude_vector[adapter]), _row_norms(_by_rows(base, weight)))


def rescaled(weight: Tensor, magnitude: Tensor) -> Tensor:
    """[out, in], with rows of these lengths."""
    return weight * (magnitude / _row_norms(weight).clamp(min=TINY))[:, None]


class DoraVariant:
    """What peft's layer calls with its base layer's `result`."""

    knows_tensor_parallelism = True

    @staticmethod
    def forward(layer: "PeftLinear", active_adapter: str, x: Tensor, result: Tensor, **_: object) -> Tensor:
        base, dropout = layer.base_layer, layer.lora_dropout[active_adapter]
        plain = result
        if layer.training and not isinstance(dropout, nn.Identity):
            x = dropout(x)
            plain = base(x)
        update = layer.lora_B[active_adapter](layer.lora_A[active_adapter](x)) * layer.scaling[active_adapter]
        gain, bias = _gain_and_bias(layer, active_adapter)
        product = plain + update if bias is None else plain - bias.to(plain.dtype) + update
        # The gain is close to 1, and bf16 could not tell it from 1.
        return torch.addcmul(result + update, product, (gain - 1).to(product.dtype))


def _gain_and_bias(layer: "PeftLinear", adapter: str) -> tuple[Tensor, Tensor | None]:
    """For the outputs that this rank has. As in the paper, no gradient flows through the norms."""
    base, magnitude = layer.base_layer, _weight(layer.lora_magnitude_vector[adapter])
    weight, bias = _by_rows(base, _weight(base)), cast(Tensor | None, base.bias)
    down, up = _weight(layer.lora_A[adapter]), _weight(layer.lora_B[adapter])
    scale, style = layer.scaling[adapter], vars(base).get("forward")
    with torch.no_grad():
        if isinstance(style, ColwiseParallel):
            squares = _squared_norms(style.group.split(weight, 0), down, style.group.split(up, 0), scale)
            squares = style.group.all_gather(squares, 0, len(magnitude)) if style.gather else squares
        elif isinstance(style, RowwiseParallel):
            squares = _squared_norms(style.group.split(weight, 1), style.group.split(down, 1), up, scale)
            squares = style.group.all_reduce(squares)
        else:
            squares = _squared_norms(weight, down, up, scale)
    if isinstance(style, ColwiseParallel) and not style.gather:
        magnitude, bias = style.group.split(magnitude, 0), style.weights()[1]
    return magnitude.float() / squares.clamp(min=TINY).sqrt(), bias


def _squared_norms(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Of the rows of `weight + scale * up @ down`, in fp32 and without making that matrix."""
    with torch.autocast(weight.device.type, enabled=False):
        across = (weight @ down.to(weight.dtype).T).float()
        down, up = down.float(), up.float() * scale
        return _row_norms(weight).square() + (up * (2 * across + up @ (down @ down.T))).sum(1)


def _row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)


def _weight(layer: nn.Module) -> Tensor:
    return cast(Tensor, layer.weight)


def _by_rows(base: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(base, Conv1D) else weight
