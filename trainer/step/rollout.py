"""A step whose examples the model writes itself: from the loader's prompts to each rank's micro-batches."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trainer.data import Example
from trainer.data.loader import LocalBatch, MicroBatch, prepare_seeded
from trainer.data.order import balance_across_ranks
from trainer.parallel.dims import ParallelDims
from trainer.rng import hash_seed

Group = list[Example]
"""The examples that one prompt has become."""
SHARED_TOKEN_COST = 0.3
"""The memory of a token that an earlier example of the micro-batch has too. Attention still keeps it for each."""


def hold_prompts(sequences: list[list[Example]]) -> list[MicroBatch]:
    """In place of the loader's `prepare`."""
    return [MicroBatch({"prompts": sequence}, 0) for sequence in sequences]


def roll_out(
    local: LocalBatch,
    make_groups: Callable[[list[Example]], list[Group]],
    cut: Callable[[list[Group]], list[list[Example]]],
    make_micro_batch: Callable[[list[Example]], MicroBatch],
    dims: ParallelDims,
    exact: bool,
) -> LocalBatch:
    """The groups are shared out anew, now that their lengths are known. All ranks call this together."""
    began = time.perf_counter()
    prompts = [prompt for held in local.micro_batches for prompt in held.batch["prompts"]]
    groups = make_groups(prompts)
    if len(groups) != len(prompts):
        raise ValueError(f"`roll_out_prompts` must return a list of examples for each of its {len(prompts)} prompts.")
    own = [_named_after(prompt, group) for prompt, group in zip(prompts, groups, strict=True) if group]
    by_rank = dims.world.all_gather_object(own)[:: dims.sharing]
    groups = sorted((group for theirs in by_rank for group in theirs), key=lambda group: group[0].place)
    if not groups:
        raise ValueError("`roll_out_prompts` made no example on any rank, so the step has nothing to train on.")
    if exact:
        parts = cut(groups)[dims.data_rank :: dims.data_ranks]
    else:
        sizes = [sum(example.length for example in group) for group in groups]
        parts = cut([groups[number] for number in balance_across_ranks(sizes, dims.data_ranks)[dims.data_rank]])
    examples = [example for part in parts for example in part]
    dummy = copy.deepcopy(min((each for group in groups for each in group), key=lambda each: each.length))
    return replace(
        local,
        micro_batches=prepare_seeded(lambda parts: list(map(make_micro_batch, parts)), copy.deepcopy(parts)),
        origins=[example.origin for example in examples],
        lengths=[example.length for example in examples],
        dummy_example=dummy,
        rolled_out=examples,
        rollout_time=time.perf_counter() - began,
        has_signal=any(np.any(each.fields.get("advantage", 1)) for group in groups for each in group),
    )


def cut_groups(groups: Sequence[Group], size: int | None, tokens: int, shares_prefixes: bool) -> list[list[Example]]:
    """Micro-batches of `size` examples, or else of up to about `tokens`, in which a group stays whole if it can."""
    if size is not None:
        examples = [example for group in groups for example in group]
        return [examples[start : start + size] for start in range(0, len(examples), size)]
    parts: list[list[Example]] = []
    room = 0.0
    for group in groups:
        pieces = min(len(group), math.ceil(_cost(group, shares_prefixes) / tokens))
        for number in range(pieces):
            piece = group[len(group) * number // pieces : len(group) * (number + 1) // pieces]
            if (cost := _cost(piece, shares_prefixes)) > room:
                parts.append([])
                room = tokens
            parts[-1] += piece
            room -= cost
    return parts


def _cost(group: Group, shares_prefixes: bool) -> float:
    total = max(1, sum(example.length for example in group))
    if not shares_prefixes or "input_ids" not in group[0]:
        return total
    shortest = min(len(example["input_ids"]) for example in group)
    starts = np.stack([example["input_ids"][:shortest] for example in group])
    common = int(np.append((starts != starts[0]).any(0), True).argmax())
    return total - (1 - SHARED_TOKEN_COST) * common * (len(group) - 1)


def _named_after(prompt: Example, group: Group) -> Group:
    known = {"origin": prompt.origin, "place": prompt.place, "is_training": True}
    return [replace(each, seed=hash_seed(prompt.seed, number), **known) for number, each in enumerate(group)]  # type: ignore[arg-type]
