"""Which weights are held, and which are computed with, in bf16.

Any module runs under `torch.autocast` with fp32 weights. transformers' language models are written to run wholly in
bf16, but for a few weights that they name. That is faster and smaller, so they do.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.device import Rank, device_kind, has_fast_bf16
from trainer.forward import CausalForward
from trainer.model.native_types import NativeTypes

# On a CPU, the casts of a smaller model cost more than its bf16 matrix products save.
SMALLEST_BF16_MODEL_ON_CPU = 5_000_000
LIBRARIES = ("torch.", "transformers.", "peft.", "timm.", "trainer.model.quantized_layers")
CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, Conv1D)


def choose_dtype(precision: str, model: nn.Module, rank: Rank) -> torch.dtype:
    if precision != "auto":
        return torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32
    size = sum(parameter.numel() for parameter in model.parameters())
    if device_kind(rank) == "cpu" and size < SMALLEST_BF16_MODEL_ON_CPU:
        return torch.float32
    return torch.bfloat16 if has_fast_bf16(rank) else torch.float32


@dataclass
class Precision:
    """One model's. Weights go by their names, which sharding does not change."""

    dtype: torch.dtype = torch.float32
    language_models: list[PreTrainedModel] = field(default_factory=list)
    """They run in `dtype`, without autocast."""
    computed_narrow: set[str] = field(default_factory=set)
    """The model's code sees these in `dtype`, and all others in fp32."""
    stored_narrow: set[str] = field(default_factory=set)
    """Those of them that need no fp32 master until they are trained."""
    editable: set[str] = field(default_factory=set)
    """Those that the user's own forward pass may write to, as it does to a moving average."""
    tables: list[tuple[nn.Module, str]] = field(default_factory=list)
    """Buffers that their modules see in `dtype`."""


def plan_precision(model: nn.Module, dtype: torch.dtype, unreached: Collection[torch.Tensor] = ()) -> Precision:
    """No batch passes through the `unreached` weights."""
    parts = list(_transformers_models(model))
    mirrored = _mirrored(parts)
    weights = {name: weight for name, weight in model.named_parameters() if weight.is_floating_point()}
    of_libraries = {weight for part in parts if part not in mirrored for weight in part.parameters()}
    editable = {name for name, weight in weights.items() if weight not in of_libraries}
    if dtype == torch.float32:
        return Precision(editable=editable)
    language_models = list(_language_models(model, mirrored))
    narrow = {weight for each in language_models for weight in _language_model_weights(each)}
    may_average = {weight for part in mirrored for weight in part.parameters()}
    rounded_anyway = {weight for part in parts for weight in _cast_by_autocast(part)} - may_average
    for weight in weights.values():
        if not weight.requires_grad and (weight in rounded_anyway or weight.dtype == dtype):
            narrow.add(weight)
    native = [NativeTypes(each, dtype) for each in language_models]
    narrow -= {weight for each in native for weight in each.wide} - set(unreached)
    tables = [table for each in native for table in each.tables]
    computed = {name for name, weight in weights.items() if weight in narrow}
    stored = {name for name in computed if not weights[name].requires_grad and weights[name] not in may_average}
    return Precision(dtype, language_models, computed, stored, editable - computed, tables)


def _language_model_weights(model: nn.Module) -> set[nn.Parameter]:
    """All but BatchNorm's, whose kernels refuse bf16 weights beside fp32 statistics, and DoRA's magnitudes.

    Those are divided by nearly equal norms, so that rounding them would undo what they learn.
    """
    norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._NormBase))
    wide = {weight for module in norms for weight in module.parameters()}
    wide |= {weight for name, weight in model.named_parameters() if ".lora_magnitude_vector." in name}
    return {each for each in model.parameters() if each.is_floating_point()} - wide


def has_own_code(model: nn.Module) -> bool:
    return not all(map(_is_library_code, model.modules()))


def _is_library_code(module: nn.Module) -> bool:
    return (getattr(type(module).forward, "__module__", None) or "").startswith(LIBRARIES)


def _transformers_models(module: nn.Module) -> Iterator[PreTrainedModel]:
    """The outermost."""
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _transformers_models(child)


def _mirrored(parts: list[PreTrainedModel]) -> set[nn.Module]:
    """A frozen model with the shapes of a trained one may be its moving average, which would stall in bf16."""
    alike: dict[tuple[torch.Size, ...], list[nn.Module]] = {}
    for part in parts:
        alike.setdefault(tuple(weight.shape for weight in part.parameters()), []).append(part)
    found: set[nn.Module] = set()
    for some in alike.values():
        if len({any(weight.requires_grad for weight in part.parameters()) for part in some}) > 1:
            found.update(some)
    return found


def _language_models(module: nn.Module, mirrored: set[nn.Module]) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        if any(forward.inner is module for forward in CausalForward.within(module)):  # The fast path needs it.
            yield module
            return
        if module in mirrored:
            return
        if not has_own_code(module):
            if module.main_input_name == "input_ids":
                yield module
            return
    for child in module.children():
        yield from _language_models(child, mirrored)


def _cast_by_autocast(model: PreTrainedModel) -> Iterator[nn.Parameter]:
    """Weights that are used only in products. The user's own code may switch autocast off around a layer."""
    kept_wide = model._keep_in_fp32_modules_strict or ()
    for path, parent in model.named_modules():
        for name, layer in parent.named_children() if _is_library_code(parent) else ():
            if type(layer) in CAST_BY_AUTOCAST and not any(each in f"{path}.{name}.weight" for each in kept_wide):
                yield from layer.parameters()
