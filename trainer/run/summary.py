"""The lines with which a run says what it is."""

import math
from collections.abc import Sized

from torch import nn

from trainer.config.schema import Recipe
from trainer.model.quantize import count_parameters


def describe_model(model: nn.Module) -> str:
    total = count_parameters(model)
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    share = f" ({trainable / total:.2%})" if total else ""
    return f"Model: {type(model).__name__.removeprefix('FSDP')}, {total:,} parameters, {trainable:,} trainable{share}."


def describe_steps(
    args: Recipe,
    examples: object,
    steps: int,
    data_ranks: int,
    micro_batch_size: int | None,
    micro_batch_tokens: int,
    unit: str = "tokens",
    has_rollout: bool = False,
) -> str:
    """Without a `micro_batch_size`, a micro-batch is filled up to `micro_batch_tokens`, counted in `unit`."""
    batch = args.train.global_batch_size
    data = _count(len(examples), "example") if isinstance(examples, Sized) else "streamed examples"
    if micro_batch_size is None:
        most = micro_batch_tokens if unit == "tokens" else min(batch, micro_batch_tokens)
        micro_batches = f"micro-batches of up to {most:,} {unit}"
    elif has_rollout:  # Only the rollout knows how many examples a step has.
        micro_batches = f"micro-batches of up to {micro_batch_size:,}"
    else:
        own = math.ceil(batch / data_ranks)
        count = math.ceil(own / micro_batch_size)
        micro_batches = f"{count:,} micro-batch{'es' * (count != 1)} of up to {min(own, micro_batch_size):,}"
    if args.train.exact:
        if micro_batch_size is not None and not has_rollout:
            count = math.ceil(batch / micro_batch_size)
            micro_batches = f"{count:,} micro-batch{'es' * (count != 1)} of up to {min(batch, micro_batch_size):,}"
        micro_batches += ", the same on any number of ranks (train.exact)"
    noun = "packed sequence" if args.data.packing else "sequence" if unit == "tokens" else "example"
    sequences = f"{_count(batch, 'prompt')}, with the answers" if has_rollout else _count(batch, noun)
    ranks = f" on each of {data_ranks} data-parallel ranks" if data_ranks > 1 and not args.train.exact else ""
    return f"Run: {data}, {_count(steps, 'step')}, a batch of {sequences} in {micro_batches}{ranks}."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
