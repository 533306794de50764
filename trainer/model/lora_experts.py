"""LoRA on weights that are no linear layer's: stacked experts, and a stored adapter's routers.

peft adds the update to the whole stack in every call, and the backward pass then makes a gradient of that size. Here
each expert's tokens go through its two small matrices, beside the frozen product.
"""

import inspect
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import moe

from trainer.forward.experts import expert_layers
from trainer.parallel.group import substituted

RANK_MULTIPLE = 8
"""The grouped product needs rows of a multiple of 16 bytes."""


def expert_stacks(model: nn.Module) -> list[str]:
    """The names of the weights that hold a matrix for each expert."""
    layers = set(expert_layers(model))
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if path and (module in layers or type(module).__name__.endswith("Experts"))
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None)
    ]


def is_transposed(module: nn.Module, name: str) -> bool:
    """Whether its weight of this name is [experts, in, out], as peft decides it."""
    return getattr(module, name).ndim == 3 and bool(getattr(module, "is_transposed", False))


def factor_shapes(module: nn.Module, name: str, r: int) -> tuple[torch.Size, torch.Size]:
    """A is [experts, r, in] and B is [experts, out, r], so that they are sharded and optimized as the experts are."""
    *experts, rows, columns = module.get_parameter(name).shape
    outputs, inputs = (columns, rows) if is_transposed(module, name) else (rows, columns)
    return torch.Size([*experts, r, inputs]), torch.Size([*experts, outputs, r])


def to_peft(key: str, factor: Tensor) -> Tensor:
    """peft stores A as [experts * r, in] and B as [out, r * experts]."""
    return factor.flatten(0, 1) if key.endswith(".lora_A.weight") else factor.permute(1, 2, 0).flatten(1)


def from_peft(key: str, stored: Tensor, experts: int) -> Tensor:
    if key.endswith(".lora_A.weight"):
        return stored.unflatten(0, (experts, -1))
    return stored.unflatten(1, (-1, experts)).permute(2, 0, 1).contiguous()


class ParameterAdapters:
    """A module's forward pass with adapters on some of its own weights. The factors are the module's own too."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.forward = module, module.forward
        self.__signature__ = inspect.signature(module.forward)
        self.scaling: dict[str, float] = {}
        """By the name of each adapted weight in the module."""
        self.transposed: dict[str, bool] = {}
        self._disable_adapters = False  # as in peft's layers

    def add(self, name: str, down: Tensor, up: Tensor, scale: float, trained: bool) -> None:
        """In the order of the module's weights."""
        self.module.register_parameter(f"lora_A_{name}", nn.Parameter(down, trained))
        self.module.register_parameter(f"lora_B_{name}", nn.Parameter(up, trained))
        self.scaling[name] = scale
        self.transposed[name] = is_transposed(self.module, name)

    def factors(self, name: str) -> tuple[Tensor, Tensor]:
        return getattr(self.module, f"lora_A_{name}"), getattr(self.module, f"lora_B_{name}")

    def peft_path(self, name: str) -> str:
        """What follows the module's name in peft's keys. It wraps a module once for each weight, the first inmost."""
        return ".base_layer" * list(reversed(self.scaling)).index(name)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        module = self.module
        if self._disable_adapters:
            return self.forward(*args, **kwargs)
        kernel = getattr(getattr(module, "config", None), "_experts_implementation", None)
        if hasattr(module, "has_gate") and kernel in ("auto", "grouped_mm"):
            return self._grouped(*self.__signature__.bind(*args, **kwargs).args)
        with substituted(module, **{name: self._updated(name) for name in self.scaling}):
            return self.forward(*args, **kwargs)

    def _updated(self, name: str) -> Tensor:
        weight, (down, up) = getattr(self.module, name), self.factors(name)
        update = (up * self.scaling[name]) @ down
        return weight + (update.mT if self.transposed[name] else update).to(weight.dtype)

    @torch.compiler.disable
    def _grouped(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """transformers' own code, which finds our product under the name of its own while it runs."""
        product: Callable[..., Tensor] = moe._grouped_linear
        waiting = {id(getattr(self.module, name)): name for name in self.scaling}

        def adapted(inputs: Tensor, weight: Tensor, offsets: Tensor, **options: object) -> Tensor:
            outputs = product(inputs, weight, offsets, **options)
            if (name := waiting.pop(id(weight), None)) is None:
                return outputs
            down, up = self.factors(name)
            if spare := -up.shape[-1] % RANK_MULTIPLE:
                down, up = F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))
            narrow = product(inputs, down.to(weight.dtype), offsets) * self.scaling[name]
            return outputs.add_(product(narrow, up.to(weight.dtype), offsets))

        moe._grouped_linear = adapted  # type: ignore[assignment]
        try:
            outputs = moe.grouped_mm_experts_forward(self.module, hidden, chosen, weights)
        finally:
            moe._grouped_linear = product
        if waiting:
            raise RuntimeError(
                f"transformers computed {type(self.module).__name__} without the adapter of {min(waiting.values())}. "
                "Set model.config.experts_implementation: eager."
            )
        return outputs
