"""`model.quantize`: which weights are held in 4 bits, and what cannot go with that."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

from trainer.config.schema import Recipe
from trainer.forward.experts import expert_layers
from trainer.model import nf4
from trainer.model.lora_experts import expert_stacks
from trainer.model.quantized_layers import SUFFIX, Packing, Quantized, convert

Slot = tuple[nn.Module, str]
"""A module, and the name that one of its weights has in it."""


def check_quantize(args: Recipe) -> None:
    """Once a stored adapter has filled in `model.lora`."""
    if not args.model.quantize:
        return
    nf4.levels()
    if not args.model.lora:
        problem = "holds weights that cannot be trained, so it needs adapters."
        raise args.error("model.quantize", f"{problem} Set model.lora.r, such as to 16, or remove model.quantize.")
    if args.parallel.tensor > 1:
        problem = "is not divided by rows or columns, as parallel.tensor needs."
        raise args.error("model.quantize", f"{problem} Use parallel.shard or parallel.context instead.")
    if args.train.precision == "fp8":
        raise args.error("model.quantize", "leaves no dense weights for train.precision: fp8. Set that to bf16.")


def frozen_matrices(model: nn.Module, blocks: Sequence[nn.Module]) -> list[Slot]:
    """Those of the blocks' linear layers and stacked experts, but for routers, tied weights and adapters."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    inside = {module for block in blocks for module in block.modules()}
    stacks = {*expert_layers(model), *(model.get_submodule(name.rpartition(".")[0]) for name in expert_stacks(model))}
    # transformers leaves these out as well.
    kept = [each for module in model.modules() for each in getattr(module, "_keep_in_fp32_modules", None) or ()]
    kept += [each for module in model.modules() for each in getattr(module, "_keep_in_fp32_modules_strict", None) or ()]
    slots = []
    for path, module in model.named_modules():
        if module not in inside or "lora_" in path or any(re.search(rf"(^|\.){each}(\.|$)", path) for each in kept):
            continue
        for name, weight in module.named_parameters(recurse=False):
            is_matrix = weight.ndim == 3 if module in stacks else name == "weight" and _is_linear(module)
            if is_matrix and not weight.requires_grad and uses[id(weight)] == 1 and "lora_" not in name:
                slots.append((module, name))
    return slots


def quantize(slots: Collection[Slot], dtype: torch.dtype) -> None:
    """`dtype` is what the model computes in."""
    nf4.levels()
    names: dict[nn.Module, list[str]] = {}
    for module, name in slots:
        names.setdefault(module, []).append(name)
    for module, own in names.items():
        convert(module, own, dtype)


def packing_of(module: nn.Module, name: str) -> Packing | None:
    return module.packings.get(name) if isinstance(module, Quantized) else None


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, Quantized) for module in model.modules())


def packed_weights(model: nn.Module) -> Iterator[tuple[Tensor, Packing]]:
    for module in model.modules():
        if isinstance(module, Quantized):
            yield from ((module.packed(name), packing) for name, packing in module.packings.items())


def dense_name(name: str) -> str:
    """The name that a parameter would have if the model were not quantized."""
    return name.removesuffix(SUFFIX)


def count_parameters(model: nn.Module) -> int:
    """A quantized weight counts by its values, not by its bytes."""
    more = sum(math.prod(packing.shape) - packed.numel() for packed, packing in packed_weights(model))
    return sum(parameter.numel() for parameter in model.parameters()) + more


def _is_linear(module: nn.Module) -> bool:
    # nn.MultiheadAttention's projection is of the last kind.
    is_other = "Router" in type(module).__name__ or isinstance(module, NonDynamicallyQuantizableLinear)
    return isinstance(module, (nn.Linear, Conv1D)) and not is_other
