"""The logits of a masked or an encoder-decoder language model, for the labelled tokens alone."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trainer.data import IGNORE
from trainer.forward.batch import Batch
from trainer.forward.probing import PADDING_MATTERS, Probe, announce, choose_path
from trainer.forward.rotary import forget_lengths
from trainer.parallel.blocks import is_compiled


@dataclass(frozen=True)
class _Path:
    targets_only: bool = False
    """Whether the output layer is given only the labelled tokens."""
    shifts: bool = False
    """Whether the decoder's inputs are made beforehand. Given labels, a model makes them, and a loss of its own too."""
    one_at_a_time: bool = False
    reason: str = ""


class TargetForward:
    """Runs padded batches so that each example gives what it would give alone. Build it before sharding."""

    packed = False
    expert_load = None

    def __init__(self, model: nn.Module, *, max_seq_len: int, fast: bool = True) -> None:
        self.model = model
        self._path = choose_path(model, max_seq_len, fast, _Path, lambda it: _TargetProbe(it).judge())
        self.one_at_a_time = self._path.one_at_a_time
        head = "logits for labelled tokens only" if self._path.targets_only else "whole logits"
        announce(False, self.one_at_a_time, [self._path.reason] if self._path.reason else [], head)

    @staticmethod
    def find_targets(batch: Batch) -> None:
        """For `finish_batch`: adds `target_places`, where the flattened `labels` are not -100."""
        batch["target_places"] = (batch["labels"].flatten() != IGNORE).nonzero()[:, 0]

    def logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A row of fp32 logits for each labelled token, and its label. The batch's other fields go to the model."""
        if self.one_at_a_time:
            forget_lengths(self.model)
        return _call(self.model, self._path, batch).float(), batch["labels"].flatten()[batch["target_places"]]


def _call(model: nn.Module, path: _Path, batch: Batch) -> Tensor:
    places = batch["target_places"]
    inputs = {name: value for name, value in batch.items() if name not in ("labels", "target_places")}

    def pick(padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, places)

    if not isinstance(model, PreTrainedModel):
        output = model(**inputs)
        return pick(getattr(output, "logits", output))
    if model.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
        if path.shifts or model.config.model_type == "fsmt":  # Given labels, FSMT would shift its source instead.
            shift = cast(Callable[..., Tensor], model.prepare_decoder_input_ids_from_labels)
            inputs["decoder_input_ids"] = shift(labels=batch["labels"].clone())  # FSMT's edits them.
        else:
            inputs["labels"] = batch["labels"]
    if "use_cache" in inspect.signature(model.forward).parameters:  # A recomputed block would add its keys twice.
        inputs["use_cache"] = False
    if not path.targets_only or is_compiled(model):  # A hook that comes and goes would break its graph.
        return pick(model(**inputs).logits)
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: pick(args[0])[None]):
        return model(**inputs).logits[0]


class _TargetProbe(Probe):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        if model.config.is_encoder_decoder:
            labels = self.rows[1:] + self.rows[:1]
        else:
            labels = [row.masked_fill(torch.arange(len(row)) % 3 == 1, IGNORE) for row in self.rows]
        pairs = list(zip(self.rows, labels, strict=True))
        self.alone = torch.cat([_call(self.tiny_model, _Path(), self._pad([pair])) for pair in pairs])
        self.batch = self._pad(pairs)

    def _pad(self, pairs: list[tuple[Tensor, Tensor]]) -> Batch:
        rows, labels = [row for row, _ in pairs], [each for _, each in pairs]
        pad_id = getattr(self.tiny_model.config.get_text_config(), "pad_token_id", None) or 0
        batch = {"input_ids": pad_sequence(rows, True, pad_id), "labels": pad_sequence(labels, True, IGNORE)}
        batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in rows], True)
        TargetForward.find_targets(batch)
        return batch

    def judge(self) -> _Path:
        if self._works(fastest := _Path(targets_only=True, shifts=True)):
            return fastest
        if self._works(_Path()):
            return _Path(reason="its output layer cannot be given fewer tokens")
        return _Path(one_at_a_time=True, reason=PADDING_MATTERS)

    def _works(self, path: _Path) -> bool:
        return not self.difference(lambda: _call(self.tiny_model, path, self.batch), self.alone)
