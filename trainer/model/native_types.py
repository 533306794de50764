"""The types that transformers gives a language model's tensors when it loads it in bf16. Its code relies on them."""

import copy
import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.rng import preserved_rng

PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.\w+)(?=\.)")
IN_A_BLOCK = re.compile(r"\.\d+\.")


class NativeTypes:
    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        built = _built_in(model, dtype)
        listed = [each.replace("*", ".*") for each in model._keep_in_fp32_modules_strict or ()]

        def type_of(name: str) -> torch.dtype | None:
            name = PEFT_WRAPPERS.sub("", name)
            return torch.float32 if any(re.search(each, name) for each in listed) else built.get(name)

        weights = ((name, each) for name, each in model.named_parameters() if ".lora_" not in name)
        self.wide = {weight for name, weight in weights if type_of(name) == torch.float32}
        """Weights that stay in fp32, such as DeepSeek's routers."""
        self.tables = [
            (module, key)
            for path, module in model.named_modules()
            for key, buffer in module.named_buffers(recurse=False)
            if path and buffer.ndim > 1 and type_of(f"{path}.{key}") == dtype
        ]
        """Buffers such as NLLB's positions, which in fp32 would hand fp32 activations to a bf16 layer."""


def _built_in(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Nothing for a class of the user's, or for a model that its config no longer describes."""
    if not type(model).__module__.startswith("transformers."):
        return {}
    try:
        with torch.device("meta"), preserved_rng(gpu=False):
            config = _without_types(copy.deepcopy(model.config))
            outline = type(model)._from_config(config, dtype=dtype, attn_implementation="eager")
    except Exception:
        return {}
    # An embedding in fp32, as Reformer's, would hand fp32 activations to the blocks.
    weights = (each for each in outline.named_parameters() if IN_A_BLOCK.search(each[0]))
    # `torch.FloatTensor`, as in XLNet, heeds neither the device nor the type, and means nothing by that.
    return {name: tensor.dtype for name, tensor in (*weights, *outline.named_buffers()) if tensor.is_meta}


def _without_types(config: PreTrainedConfig) -> PreTrainedConfig:
    """transformers would build a tower within a tower in the type that its files have."""
    config.dtype = None
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            _without_types(part)
    return config


class NarrowTable:
    """While its module runs, a copy in `dtype` stands in for a buffer. Checkpoints and exports get the original."""

    def __init__(self, module: nn.Module, key: str, dtype: torch.dtype) -> None:
        self.key, self.dtype = key, dtype
        self._calls: list[tuple[Tensor, Tensor]] = []
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._leave, always_call=True)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, _args: object) -> None:
        original = module.get_buffer(self.key)
        module._buffers[self.key] = narrow = original.to(self.dtype)
        self._calls.append((original, narrow))

    @torch.compiler.disable
    def _leave(self, module: nn.Module, *_: object) -> None:
        if self._calls:
            original, narrow = self._calls.pop()
            if module._buffers[self.key] is narrow:  # or the module has made a longer one
                module._buffers[self.key] = original
