"""Which shortcuts leave a model's logits as they are while it generates, by a trial on a tiny copy."""

import copy
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig, LogitsProcessor, PreTrainedModel

from trainer.data import Example
from trainer.forward.agreement import agree
from trainer.forward.packing import ordinary_attention
from trainer.forward.probing import isolated
from trainer.forward.tiny_model import build_tiny_model
from trainer.generation.decode import decode
from trainer.generation.engine import Request

NEW_TOKENS = 3


class Shortcuts(NamedTuple):
    pads: bool = False
    """Whether prompts of different lengths may be in one batch."""
    shares_prompts: bool = False
    """Whether the cache of a prompt may be computed once and copied for its samples."""
    batches: bool = True
    """Whether sequences of one length may be in one batch. RWKV's would mix their states."""


def prove_shortcuts(model: PreTrainedModel) -> Shortcuts:
    """Where the trial cannot be made, there are only batches."""
    with suppress(Exception), isolated():
        tiny = build_tiny_model(_unsharded_outline(model), ordinary_attention(model))
        tiny.generation_config = GenerationConfig(decoder_start_token_id=1)
        pads = _gives_the_same(tiny, (7, 11, 3), share_prompts=False)
        lengths = (7, 11, 3) if pads else (7, 7)
        if not pads and not _gives_the_same(tiny, lengths, share_prompts=False):
            return Shortcuts(batches=False)
        return Shortcuts(pads, not model.config.is_encoder_decoder and _gives_the_same(tiny, lengths, True))
    return Shortcuts()


class _Recorder(LogitsProcessor):
    """Keeps the logits, and dictates the tokens."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:  # type: ignore[override]
        self.logits.append(scores)
        return torch.zeros_like(scores).index_fill_(1, torch.tensor([1 + len(self.logits)]), 1.0)


def _gives_the_same(tiny: PreTrainedModel, lengths: tuple[int, ...], share_prompts: bool) -> bool:
    def logits(prompts: list[Example], samples: int, share: bool) -> Tensor:
        requests, recorder = [Request(each, samples, 0, NEW_TOKENS, 0, 1.0, 1.0) for each in prompts], _Recorder()
        decode(tiny, requests, recorder, torch.device("cpu"), share, {})
        return torch.stack(recorder.logits, 1)

    prompts = [Example({"input_ids": torch.randint(2, 7, (length,))}, length) for length in lengths]
    alone = torch.cat([logits([each], 1, False) for each in prompts])
    with suppress(Exception):
        return agree(logits(prompts, 2, share_prompts), alone.repeat_interleave(2, 0))
    return False


def _unsharded_outline(model: PreTrainedModel) -> PreTrainedModel:
    kinds = [each for each in type(model).__mro__ if issubclass(each, PreTrainedModel)]
    kind = next(each for each in kinds if not issubclass(each, FSDPModule))
    with torch.device("meta"):
        return kind(copy.deepcopy(model.config))
