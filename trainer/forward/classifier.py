"""The logits of a classifier, or the states of a model without a head, along the fastest path that is right for it."""

import inspect
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trainer.forward.agreement import agree
from trainer.forward.batch import Batch, padding_mask
from trainer.forward.fused import fuse, linear_fusion
from trainer.forward.packing import PREFIX, ordinary_attention, packed_call, set_attention
from trainer.forward.probing import PADDING_MATTERS, Probe, announce, choose_path
from trainer.forward.rotary import forget_lengths
from trainer.forward.unpadded_blocks import Padding, unpad_blocks
from trainer.parallel.blocks import transformer_blocks

TRIED_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}


@dataclass(frozen=True)
class _Path:
    packed: bool = False
    causal: bool = False
    first_only: tuple[str, ...] = ()
    one_at_a_time: bool = False
    reason: str = ""
    """Why it is not the fastest path."""


class ClassifierForward:
    """Runs padded batches so that each example gives what it would give alone. Build it before sharding."""

    expert_load = None

    def __init__(self, model: nn.Module, *, max_seq_len: int, fast: bool = True) -> None:
        self.model = model
        self._path = choose_path(model, max_seq_len, fast, _Path, lambda it: _ClassifierProbe(it).judge())
        self.packed, self.one_at_a_time = self._path.packed, self._path.one_at_a_time
        if fast and isinstance(model, PreTrainedModel):
            fuse(model, linear_fusion())
        if self.packed and isinstance(model, PreTrainedModel):
            _remove_padding(model, ordinary_attention(model))
        announce(self.packed, self.one_at_a_time, [self._path.reason] if self._path.reason else [])

    def logits(self, inputs: Batch, layout: Batch | None = None) -> Tensor:
        """`inputs` are the model's own. Without their `find_layout`, the blocks work on the padding too."""
        if self.one_at_a_time:
            forget_lengths(self.model)
        return _call(self.model, self._path, inputs, layout)

    def hidden_states(self, inputs: Batch, layout: Batch | None = None) -> Tensor:
        """The last ones, of a model without a head. Those of the padding mean nothing."""
        return self.logits(inputs, layout)


def find_layout(inputs: Batch) -> Batch | None:
    """Where the real tokens are, if the mask hides only padding, on the right and up to the longest example."""
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    lengths = (mask != 0).sum(1)
    plain = padding_mask(lengths, int(lengths.max()))
    if not lengths.all() or not torch.equal(mask, plain.to(mask.dtype)):
        return None
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    return {
        "lengths": tuple(lengths.tolist()),
        "offsets": offsets,
        "places": plain.flatten().nonzero()[:, 0],
        "real": plain,
    }


def _remove_padding(model: PreTrainedModel, ordinary: str) -> None:
    set_attention(model, PREFIX + ordinary)
    unpad_blocks(transformer_blocks(model))


def _call(model: nn.Module, path: _Path, inputs: Batch, layout: Batch | None = None) -> Tensor:
    inputs, options = _arguments(model, inputs)
    if not path.packed or layout is None or inputs.keys() - TRIED_INPUTS:
        return _result(model(**options | inputs))
    lengths, places = layout["lengths"], layout["places"]
    _check_mask(inputs["attention_mask"], layout["real"])
    padding = Padding(lengths, layout["offsets"], max(lengths), causal=path.causal, places=places)
    if places.device.type == "cpu":  # On a GPU, picking the tokens takes more launches than it saves work.
        padding = replace(padding, first_only=path.first_only)
    with packed_call(padding):
        return _result(model(**options | inputs))


def _result(output: object) -> Tensor:
    return cast(Tensor, getattr(output, "logits", getattr(output, "last_hidden_state", output)))


def _arguments(model: nn.Module, inputs: Batch) -> tuple[Batch, dict[str, bool]]:
    """The inputs that the model takes, and the options to call it with."""
    takes = inspect.signature(model.forward).parameters
    if "token_type_ids" not in takes:  # Its tokenizer may give them all the same.
        inputs = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    if not isinstance(model, PreTrainedModel):
        return inputs, {}
    # A recomputed block would add its keys to a cache twice.
    passes_on = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    caches = "use_cache" in takes or (passes_on and not model.config.is_encoder_decoder)  # T5Gemma sets it by itself.
    return inputs, {"use_cache": False} if caches else {}


def _check_mask(mask: Tensor, real: Tensor) -> None:
    advice = "The batch's attention_mask was changed after collate. Change it there, or set model.fast_path: false."
    if mask.shape != real.shape:
        raise RuntimeError(advice)
    torch._assert_async((mask == real).all(), advice)


def _has_own_code(model: nn.Module) -> bool:
    """A user's forward pass may react to tokens that no probe holds, as by pooling at a marker."""
    libraries = "transformers.", "torch.", "peft."
    return not all(type(module).forward.__module__.startswith(libraries) for module in model.modules())


class _ClassifierProbe(Probe):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        config = self.tiny_model.config.get_text_config()
        rows = self.rows
        types = min(2, getattr(config, "type_vocab_size", None) or 2)
        if self.tiny_model.config.is_encoder_decoder:  # It is read at each example's one end-of-text token.
            end = torch.tensor([config.eos_token_id])
            rows = [torch.cat([row[1:].masked_fill(row[1:] == end, 7), end]) for row in rows]

        def padded(rows: list[Tensor]) -> Batch:
            ids = pad_sequence(rows, True, config.pad_token_id or 0)
            mask = pad_sequence([torch.ones_like(row) for row in rows], True)
            return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % types * mask}

        self.alone = torch.cat([self._run(_Path(), padded([row])) for row in rows])
        self.inputs = padded(rows)
        self.layout = find_layout(self.inputs)

    def judge(self) -> _Path:
        if not agree(self._run(_Path(), self.inputs, self.layout), self.alone):
            return _Path(one_at_a_time=True, reason=PADDING_MATTERS)
        if _has_own_code(self.model):
            return _Path(reason="it has a forward pass of your own")
        config, blocks = self.config, transformer_blocks(self.tiny_model)
        if reason := self.packing_unsupported_reason():
            return _Path(reason=reason)
        if not blocks or self.model.config.is_encoder_decoder or getattr(config, "layerdrop", None):
            return _Path(reason="it is not one stack of blocks that all run")
        _remove_padding(self.tiny_model, self.ordinary)
        path = next(filter(self._works, (_Path(packed=True, causal=causal) for causal in (False, True))), None)
        if path is None:
            return _Path(reason="without padding its results change")
        real = dict(transformer_blocks(self.model)[-1].named_modules())
        for name, layer in blocks[-1].named_modules():
            leaner = replace(path, first_only=(*path.first_only, name))
            if isinstance(layer, nn.Linear) and name in real and "expert" not in name and self._works(leaner):
                path = leaner
        return path

    def _works(self, path: _Path) -> bool:
        return not self.difference(lambda: self._run(path, self.inputs, self.layout), self.alone)

    def _run(self, path: _Path, inputs: Batch, layout: Batch | None = None) -> Tensor:
        """A row for each example or, if the model gives one for each token, for each real token."""
        result = _call(self.tiny_model, path, inputs, layout)
        return result[inputs["attention_mask"].bool()] if result.ndim == 3 else result
