"""What a run's data asks of a rank: how many steps and tokens, and the heaviest forward passes."""

import bisect
import copy
import glob
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from unittest.mock import patch

from trainer.base import BaseTrainer
from trainer.config import Recipe
from trainer.data import Example, LocalBatch
from trainer.data.steps import IndexedSteps
from trainer.forward import CausalForward

EXAMPLES_TO_SCAN = 20_000
EXAMPLES_TO_LOAD = 256
"""From a stream or a user's own dataset, whose items may be slow to make, or of prompts that each become many."""
EPOCHS_TO_COUNT = 20


def missing_data(args: Recipe) -> str | None:
    """The first source of training data that is not on this machine. Nothing is fetched from a hub."""
    sources = args.data.train if isinstance(args.data.train, list) else [args.data.train]
    for source in filter(None, sources):
        name = source["path"] if isinstance(source, dict) else source
        path = os.path.expanduser(name)
        if not (os.path.exists(path) or os.path.exists(f"{path}.idx") or glob.glob(path, recursive=True)):
            return name
    return None


@dataclass
class Workload:
    local_batch: LocalBatch
    """A made-up step: the heaviest first pass and, if a step has more, the heaviest that finds gradients waiting."""
    num_micro_batches: int
    tokens_per_pass: int
    examples_per_pass: int
    examples_per_step: int
    """The most that rank 0 has."""
    steps_seen: int
    tokens_per_step: float
    """Of rank 0, times the number of ranks."""
    longest_prompt: Example | None
    """Of a family with a rollout."""


def find_workload(trainer: BaseTrainer) -> Workload:
    """From rank 0's steps, since the longest sequence of each goes to it."""

    def cost(group: list[Example]) -> tuple[int, int]:
        lengths = [example.length for example in group]
        if trainer.forward and trainer.forward.packed:
            return sum(lengths), max(lengths)
        # An encoder's and a decoder's tokens are padded apart.
        decoded = [len(example.fields.get("decoder_labels", ())) for example in group]
        encoded = [length - part for length, part in zip(lengths, decoded, strict=True)]
        return (max(encoded) + max(decoded)) * len(group), max(lengths)

    def split(sequences: list[list[Example]]) -> list[list[Example]]:
        if trainer.has_rollout:
            return trainer.split_groups(_roll_out(trainer, sequences))
        return sequences if trainer.train_dataloader.cut else trainer.split_into_micro_batches(sequences)

    seen = [sequences for sequences in _first_steps(trainer) if sequences]
    steps = [groups for sequences in seen if (groups := split(sequences))]
    firsts, laters = [groups[0] for groups in steps], [group for groups in steps for group in groups[1:]]
    indexed = trainer.train_dataloader.steps
    is_partly_seen = len(steps) < trainer.state.max_steps
    if isinstance(indexed, IndexedSteps) and is_partly_seen and (all_lengths := indexed.read_lengths()) is not None:
        longest = [[indexed.example(int(all_lengths.argmax()), 0)]]
        (laters or firsts).append(split(longest)[0])
        seen.append(longest)
    prompt = None
    if trainer.has_rollout:
        prompts = (example for sequences in seen for own in sequences for example in own)
        prompt = max(prompts, key=lambda example: example.length)
        # An exact run cuts the global batch, so one rank's micro-batch can hold the prompts of several.
        ranks = trainer.layout.data_ranks if trainer.args.train.exact else 1
        fullest = [_fullest_micro_batch(trainer, sequences * ranks) for sequences in seen]
        firsts += fullest
        if max(map(len, steps)) > 2:  # Of two that are half empty, only one can fill up.
            laters += fullest
    groups = [max(candidates, key=cost) for candidates in (firsts, laters) if candidates]
    micro_batches = [trainer.make_micro_batch(group) for group in groups]
    local_batch = LocalBatch(
        micro_batches, [], [example.length for group in groups for example in group], groups[0][0], False
    )
    heaviest = max(groups, key=cost)
    tokens = sum(example.length for groups in steps for group in groups for example in group)
    per_step = tokens * trainer.layout.data_ranks / len(steps)
    examples = max(sum(map(len, groups)) for groups in steps)
    passes = max(map(len, steps))
    return Workload(local_batch, passes, cost(heaviest)[0], len(heaviest), examples, len(steps), per_step, prompt)


def _roll_out(trainer: BaseTrainer, sequences: list[list[Example]]) -> list[list[Example]]:
    """Each prompt gets a first token of its own, since the plan must hold for prompts that have nothing in common."""
    prompts = [copy.copy(example) for own in sequences for example in own]
    if isinstance(trainer.forward, CausalForward):
        for number, prompt in enumerate(prompts):
            ids = prompt["input_ids"].copy()
            ids[0] = number % trainer.forward.vocabulary
            prompt.fields = {**prompt.fields, "input_ids": ids}
    return list(map(trainer.largest_rollout, prompts))


def _fullest_micro_batch(trainer: BaseTrainer, sequences: list[list[Example]]) -> list[Example]:
    """The longest answers can leave half of a micro-batch empty, where slightly shorter ones let another group in."""
    settings = trainer.args.generation

    def first(new_tokens: int) -> list[Example]:
        with patch.object(settings, "max_new_tokens", new_tokens):
            return trainer.split_groups(_roll_out(trainer, sequences))[0]

    longest = first(settings.max_new_tokens)
    lengths = range(max(1, settings.min_new_tokens), settings.max_new_tokens)
    with_more = bisect.bisect_left(lengths, True, key=lambda length: len(first(length)) <= len(longest))
    return first(lengths[with_more - 1]) if with_more else longest


def count_tokens(trainer: BaseTrainer) -> int | None:
    """In the whole run, if the lengths are known. Epochs beyond the first few are taken to be like those."""
    steps, total = trainer.train_dataloader.steps, trainer.state.max_steps
    if not isinstance(steps, IndexedSteps) or not steps.has_lengths or trainer.has_rollout:
        return None
    tokens = done = 0
    for epoch in range(EPOCHS_TO_COUNT):
        sequences = min(steps.count_sequences(epoch), (total - done) * steps.batch_size)
        tokens += steps.count_tokens(epoch, sequences)
        done += -(-sequences // steps.batch_size)
        if done == total:
            break
    return round(tokens * total / done)


def _first_steps(trainer: BaseTrainer) -> Iterator[list[list[Example]]]:
    steps = trainer.train_dataloader.steps
    budget = EXAMPLES_TO_SCAN if getattr(steps, "is_ours", False) and not trainer.has_rollout else EXAMPLES_TO_LOAD
    starts = ({"epoch": epoch, "position": 0} for epoch in range(EPOCHS_TO_COUNT))
    epochs = (steps.local_sequences(start, 0, 1, trainer.train_dataloader.cut) for start in starts)
    for local in itertools.islice(itertools.chain.from_iterable(epochs), trainer.state.max_steps):
        yield local.sequences
        if (budget := budget - max(1, sum(map(len, local.sequences)))) <= 0:
            return
