"""All ranks' requests, cut into batches."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from transformers import PreTrainedConfig

from trainer.device import Rank, device_kind, gpu_memory
from trainer.generation.engine import Request
from trainer.hub.layer_configs import layer_configs

SEQUENCES = {"cpu": 64, "cuda": 512}
EXACT_SEQUENCES = {"cpu": 16, "cuda": 64}
"""An exact run's batches are cut without regard to the ranks, so there must be enough of them to go round."""
CACHE_BYTES = {"cpu": 2**30, "cuda": 2**32}
"""For a batch's keys, values and activations. Unless the run is exact, a large GPU gives an eighth of its memory."""


class Limits(NamedTuple):
    sequences: int
    tokens: float
    """Of a batch, with its padding and its completions at their longest."""


def choose_limits(config: PreTrainedConfig, itemsize: int, rank: Rank, given: int | None, exact: bool) -> Limits:
    if given is not None:
        return Limits(given, math.inf)
    kind = device_kind(rank)
    memory = CACHE_BYTES[kind] if exact else max(CACHE_BYTES[kind], gpu_memory(rank) // 8)
    return Limits((EXACT_SEQUENCES if exact else SEQUENCES)[kind], memory // (values_per_token(config) * itemsize))


def values_per_token(config: PreTrainedConfig) -> int:
    """Roughly: each layer's keys and values, and what one layer's MLP holds while the prompt goes through it."""
    values = [_values_if_all_were_like(layer) for layer in layer_configs(config)]
    return sum(values) // len(values)


def _values_if_all_were_like(text: PreTrainedConfig) -> int:
    width, layers = getattr(text, "hidden_size", 1024), getattr(text, "num_hidden_layers", 24)
    heads = getattr(text, "num_attention_heads", None)
    key_heads, head_size = getattr(text, "num_key_value_heads", heads), getattr(text, "head_dim", None)
    keys = width
    if isinstance(heads, int) and isinstance(key_heads, int):
        keys = key_heads * (head_size or width // heads)
    return 2 * layers * keys + 16 * width


def cut_batches(
    requests: Sequence[Request], limits: Limits, teams: int, kind_of: Callable[[Request], Hashable]
) -> list[list[int]]:
    """The numbers of each batch's requests, which are of one kind and like lengths. A prompt's samples stay together.

    The batches are of even sizes, and as many as keeps the `teams` that will share them equally busy.
    """
    total = sum(request.samples for request in requests)
    rounds = max(1, math.ceil(total / (limits.sequences * teams)))
    size = math.ceil(total / (rounds * teams))
    batches: list[list[int]] = []
    open_batches: dict[Hashable, tuple[list[int], int]] = {}
    for number in sorted(range(len(requests)), key=lambda at: _order(requests[at])):
        request, kind = requests[number], kind_of(requests[number])
        batch, held = open_batches.get(kind, ([], 0))
        width = len(requests[batch[0] if batch else number].prompt["input_ids"]) + request.max_new_tokens
        sequences = held + request.samples
        if not batch or held >= size or sequences > limits.sequences or sequences * width > limits.tokens:
            batch, sequences = [], request.samples
            batches.append(batch)
        batch.append(number)
        open_batches[kind] = batch, sequences
    return batches


def _order(request: Request) -> tuple[int, int, int, bytes]:
    """The longest first. Which rank asked plays no part."""
    ids = request.prompt["input_ids"]
    return -len(ids), request.seed, request.samples, ids.tobytes()
