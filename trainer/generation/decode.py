"""One batch of prompts through transformers' own `generate`."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from trainer.generation.engine import Completion, Request
from trainer.parallel.group import substituted
from trainer.transfer import to_device

TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")
GREEDY_RULES = (
    "repetition_penalty",
    "encoder_repetition_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "min_new_tokens",
)
SEE_PADDING = ("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias")
"""With `GREEDY_RULES`: what transformers would apply to the export. A sample must be of the model itself."""


def has_rules_that_see_padding(model: PreTrainedModel) -> bool:
    return any(getattr(model.generation_config, name, None) for name in SEE_PADDING)


def decode(
    model: PreTrainedModel,
    requests: Sequence[Request],
    sampler: LogitsProcessor,
    device: torch.device,
    share_prompts: bool,
    inputs: Mapping[str, object],
) -> list[Completion]:
    """Every sample, request by request. The requests have the same settings, and `inputs` a row for each sample."""
    is_seq2seq = model.config.is_encoder_decoder
    ids, mask = to_device(_pad([each.prompt["input_ids"] for each in requests], left=not is_seq2seq), device)
    owners = to_device(torch.from_numpy(np.repeat(np.arange(len(requests)), [r.samples for r in requests])), device)
    config = _generation_config(model, requests[0])
    options = {**inputs, "synced_gpus": False}  # which transformers turns on for a sharded model
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        options["output_router_logits"] = False
    generate = cast(Callable[..., Tensor], model.generate)
    with substituted(model, generation_config=config):  # or its other values would fill in what ours leaves unset
        if share_prompts and len(owners) > len(ids) and all(len(each.prompt["input_ids"]) > 1 for each in requests):
            first = {"max_new_tokens": 1, "min_new_tokens": None, "return_dict_in_generate": True}
            prefill = cast(Callable[..., GenerateDecoderOnlyOutput], generate)
            cache = cast(Cache, prefill(ids[:, :-1], attention_mask=mask[:, :-1], **first, **options).cache)
            cache.reorder_cache(cast(torch.LongTensor, owners))
            options["cache"] = cache
        processors = LogitsProcessorList([sampler])
        tokens = generate(ids[owners], attention_mask=mask[owners], logits_processor=processors, **options)
    ends = set(np.ravel(config.eos_token_id if config.eos_token_id is not None else []).tolist())
    return [_cut_at_end(row, ends) for row in tokens[:, 1 if is_seq2seq else ids.shape[1] :].tolist()]


def _generation_config(model: PreTrainedModel, request: Request) -> GenerationConfig:
    names = TOKENS if request.temperature else (*TOKENS, *GREEDY_RULES, *SEE_PADDING)
    settings = {name: getattr(model.generation_config, name, None) for name in names}
    if request.min_new_tokens:
        settings["min_new_tokens"] = request.min_new_tokens
    # Padding is masked, and what follows a row's end is cut off, so any token will do.
    return GenerationConfig(max_new_tokens=request.max_new_tokens, use_cache=True, pad_token_id=0, **settings)


def _pad(prompts: list[np.ndarray], left: bool) -> tuple[Tensor, Tensor]:
    """With a token that the prompt has anyway, since a repetition penalty does not look at the mask."""
    width = max(map(len, prompts))
    sides = [(width - len(ids), 0) if left else (0, width - len(ids)) for ids in prompts]
    padded = [np.pad(ids, side, constant_values=ids[0]) for ids, side in zip(prompts, sides, strict=True)]
    mask = [np.pad(np.ones_like(ids), side) for ids, side in zip(prompts, sides, strict=True)]
    return torch.from_numpy(np.stack(padded)).long(), torch.from_numpy(np.stack(mask)).long()


def _cut_at_end(ids: list[int], ends: set[int]) -> Completion:
    end = next((at for at, token in enumerate(ids) if token in ends), None)
    return Completion(ids, truncated=True) if end is None else Completion(ids[: end + 1], truncated=False)
