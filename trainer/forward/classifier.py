"""The logits of a sequence classifier, along the fastest path that is right for it."""

import inspect
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainer.forward.batch import Batch, lay_out, token_places
from trainer.forward.miniature import build_miniature
from trainer.forward.packing import PREFIX, ordinary_attention, packed_call, packing_obstacle, set_attention
from trainer.forward.rotary import depends_on_length, forget_lengths
from trainer.forward.trial import agree, first_line, isolated, trial_rows
from trainer.forward.unpadded_blocks import Padding, unpad_blocks
from trainer.model.blocks import transformer_blocks

logger = logging.getLogger("surefoot")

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

    def __init__(self, model: Any, *, max_seq_len: int, fast: bool = True) -> None:
        self.model, self._path = model, _choose_path(model, max_seq_len, fast)
        self.packed, self.one_at_a_time = self._path.packed, self._path.one_at_a_time
        if self.packed:
            _fit_out(model, ordinary_attention(model))
        layout = "one example at a time" if self.one_at_a_time else "no padding" if self.packed else "padded"
        logger.info("Forward pass: %s%s.", layout, self._path.reason and f" ({self._path.reason})")

    def logits(self, inputs: Batch, layout: Batch) -> Tensor:
        """`inputs` are the model's own, padded on the right. `layout` is `lay_out` of the examples' lengths."""
        if self.one_at_a_time:
            forget_lengths(self.model)
        return _call(self.model, self._path, inputs, layout)


def _fit_out(model: Any, ordinary: str) -> None:
    set_attention(model, PREFIX + ordinary)
    unpad_blocks(transformer_blocks(model))


def _call(model: Any, path: _Path, inputs: Batch, layout: Batch) -> Tensor:
    if not _reads_types(model):  # Its tokenizer may give them all the same.
        inputs = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    if not path.packed or inputs.keys() - TRIED_INPUTS:
        return model(**inputs).logits
    lengths, places = layout["lengths"], token_places(layout, packed=False)
    padding = Padding(lengths, layout["offsets"], max(lengths), causal=path.causal, places=places)
    with packed_call(replace(padding, first_only=path.first_only)):
        return model(**inputs, use_cache=False).logits


def _reads_types(model: Any) -> bool:
    return "token_type_ids" in inspect.signature(model.forward).parameters


def _choose_path(model: Any, max_seq_len: int, fast: bool) -> _Path:
    if depends_on_length(model.config.get_text_config(), max_seq_len):
        return _Path(one_at_a_time=True, reason="its rotary scaling depends on the longest example in a batch")
    if not fast:
        return _Path(reason="the fast path is turned off")
    try:
        with isolated():
            return _Probe(model).judge()
    except Exception as error:
        return _Path(reason=f"the fast path could not be checked: {first_line(error)}")


class _Probe:
    """The reference is each example alone, through a miniature's own forward pass with eager attention."""

    def __init__(self, model: Any) -> None:
        self.model, self.small = model, build_miniature(model, "eager")
        config = self.small.config.get_text_config()
        rows, types = trial_rows(config), 1 if getattr(config, "type_vocab_size", 2) == 1 else 2

        def padded(rows: list[Tensor]) -> Batch:
            ids = pad_sequence(rows, True, config.pad_token_id or 0)
            mask = pad_sequence([torch.ones_like(row) for row in rows], True)
            return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % types * mask}

        self.alone = torch.cat([_call(self.small, _Path(), padded([row]), {}) for row in rows])
        self.inputs, self.layout = padded(rows), lay_out(tuple(map(len, rows)))

    def judge(self) -> _Path:
        if not agree(_call(self.small, _Path(), self.inputs, self.layout), self.alone):
            return _Path(one_at_a_time=True, reason="padding changes its results")
        config, blocks = self.model.config.get_text_config(), transformer_blocks(self.small)
        if reason := packing_obstacle(config, self.small):
            return _Path(reason=reason)
        if not blocks or self.model.config.is_encoder_decoder or getattr(config, "layerdrop", 0):
            return _Path(reason="it is not one stack of blocks that all run")
        _fit_out(self.small, ordinary_attention(self.model))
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
        try:
            return agree(_call(self.small, path, self.inputs, self.layout), self.alone)
        except Exception:
            return False
