"""A source whose weights are stored in bitsandbytes' 4-bit form, such as unsloth's `-bnb-4bit` models."""

import json
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from trainer.aliases import Json
from trainer.errors import UserError
from trainer.model import nf4

STATE = ".quant_state.bitsandbytes__nf4"
COMPANIONS = (STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")


def is_nf4(settings: Json) -> bool:
    """Whether a config's `quantization_config` is of that form."""
    is_4bit = settings.get("load_in_4bit") or settings.get("_load_in_4bit")
    return bool(is_4bit) and settings.get("bnb_4bit_quant_type") == "nf4"


class Dequantized(Mapping[str, Tensor]):
    """Stored tensors, with each 4-bit weight as the fp32 values that it stands for.

    A block's largest value is its scale, so quantizing these again gives back the stored codes.
    """

    def __init__(self, stored: Mapping[str, Tensor], name: str) -> None:
        self.stored, self.name = stored, name
        self.packed = {key.removesuffix(STATE) for key in stored if key.endswith(STATE)}
        self.transposed: set[str] = set()
        """Those that the model has the other way round."""
        companions = {key + ending for key in self.packed for ending in COMPANIONS}
        self._keys = dict.fromkeys(key for key in stored if key not in companions)

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.packed:
            return self.stored[key]
        state = self._state(key)
        size = math.prod(state["shape"])
        if state["blocksize"] != nf4.BLOCK:
            problem = f"is quantized in blocks of {state['blocksize']}, and model.quantize has {nf4.BLOCK}"
            raise UserError(f"{self.name}: {key} {problem}. Name the unquantized model.")
        try:
            codes, scales = self.stored[key].flatten().view(torch.uint8), self._scales(key, state)
        except KeyError as error:
            raise UserError(f"{self.name} lacks {error.args[0]}. Fetch or copy it again.") from None
        if len(scales) != math.ceil(size / nf4.BLOCK) or len(codes) < size / 2:
            raise UserError(f"{self.name}: {key} does not have the size that it states. Fetch or copy it again.")
        value = nf4.unpack(nf4.join(codes, scales), state["shape"], torch.float32)
        return value.T if key in self.transposed else value

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def dtype_before(self, key: str) -> torch.dtype:
        """The type that a packed weight had before it was quantized."""
        return getattr(torch, self._state(key)["dtype"])

    def _state(self, key: str) -> Json:
        return json.loads(self.stored[key + STATE].numpy().tobytes())

    def _scales(self, key: str, state: Json) -> Tensor:
        scales = self.stored[f"{key}.absmax"]
        if "nested_offset" not in state:
            return scales.float()
        # Double quantization: the scales are 8-bit codes, in blocks of their own.
        outer = self.stored[f"{key}.nested_absmax"].float().repeat_interleave(state["nested_blocksize"])
        inner = self.stored[f"{key}.nested_quant_map"].float()[scales.long()]
        return inner * outer[: len(inner)] + state["nested_offset"]
