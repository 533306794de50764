"""What to change when a run does not fit. Each change is tried in a dry run of its own."""

import copy
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config import Recipe
from trainer.config.schema import LoraConfig
from trainer.errors import UserError
from trainer.parallel.gathering import LARGEST_KEPT_GATHERED
from trainer.plan.devices import Device
from trainer.plan.estimate import Estimate, estimate

MOST_TRIALS = 6
LORA = {"model.lora.r": 16}
STATE_SHARE = 0.75
"""Where weights, gradients and optimizer state take more of a device than this, they are divided further first."""


@dataclass
class Trial:
    changes: list[str]
    """As they are written on the command line."""
    peak_bytes_per_rank: int
    fits: bool


def find_ways(args: Recipe, first: Estimate, device: Device) -> list[Trial]:
    """Changes that pile up until the run fits; and, if that took more ranks, LoRA on the ranks there are."""
    tried = list(_search(args, first, device, {}))
    trials = [trial for trial, _ in tried]
    solved = any(trial.fits and found.world_size == first.world_size for trial, found in tried)
    if solved or args.model.lora or not importlib.util.find_spec("peft"):
        return trials
    if not (adapted := _try(args, first.world_size, device, LORA)):
        return trials
    if adapted[0].fits:
        return [*trials, adapted[0]]
    return trials + [trial for trial, _ in _search(args, adapted[1], device, LORA, grow=False) if trial.fits]


def _search(
    args: Recipe, last: Estimate, device: Device, changes: dict[str, int], grow: bool = True
) -> Iterator[tuple[Trial, Estimate]]:
    ranks = last.world_size
    refused: set[str] = set()
    for _ in range(MOST_TRIALS):
        options = [each for each in _options(args, last, device, changes, grow) if refused.isdisjoint(each)]
        if not options:
            return
        found = _try(args, ranks, device, changes | options[0])
        if found is None or found[1].peak_bytes_per_rank > 0.99 * last.peak_bytes_per_rank:
            refused.add(list(options[0])[-1])
            continue
        changes, last = changes | options[0], found[1]
        yield found
        if found[0].fits:
            return


def _options(
    args: Recipe, last: Estimate, device: Device, made: dict[str, int], grow: bool
) -> Iterator[dict[str, int]]:
    """What is left to try, starting with what costs least and leaves the result alone."""
    ranks, room, factor = last.world_size, device.usable or 0, 1
    while last.state_bytes / factor > STATE_SHARE * room:
        factor *= 2
    if grow and factor > 1:
        yield {"--world-size": ranks * factor}
    if last.state_bytes > room:
        return
    kept = made.get("train.keep_gathered", args.train.keep_gathered)
    if ranks > 1 and (last.parameters <= LARGEST_KEPT_GATHERED["cuda"] if kept is None else kept):
        yield {"train.keep_gathered": False}
    if last.unit == "examples":
        if last.examples_per_pass > 1:
            yield {"train.micro_batch_size": _fitting_size(last, room)}
    elif last.examples_per_pass > 1 and made.get("train.micro_batch_size", args.train.micro_batch_size) != 1:
        yield {"train.micro_batch_size": 1}
    if not made.get("train.activation_checkpointing", args.train.activation_checkpointing):
        yield {"train.activation_checkpointing": True}
    if grow and last.state_bytes > last.activation_bytes_per_rank:
        yield {"--world-size": ranks * 2}
    if last.unit == "examples":
        return
    if grow:
        more = {"--world-size": ranks * 2} if last.layout["shard"] % 2 else {}
        yield {**more, "parallel.context": last.layout.get("context", 1) * 2}
    if last.max_seq_len > 256:
        yield {"data.max_seq_len": last.max_seq_len // 2}


def _fitting_size(last: Estimate, room: int) -> int:
    """The largest power of two that should fit. One image at a time would be slow, and would ruin BatchNorm."""
    share = (room - last.state_bytes) / max(1, last.peak_bytes_per_rank - last.state_bytes)
    return 2 ** (max(1, int(last.examples_per_pass * share)).bit_length() - 1)


def _try(args: Recipe, ranks: int, device: Device, changes: dict[str, int]) -> tuple[Trial, Estimate] | None:
    """None if the trainer refuses the changes."""
    args, words = copy.deepcopy(args), []
    if args.parallel.shard and {"--world-size", "parallel.context"} & set(changes):
        args.parallel.shard, words = None, ["parallel.shard=null"]
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if key == "--world-size":
            ranks = value
        elif key == "model.lora.r":
            args.model.lora = LoraConfig(r=value)
        else:
            setattr(getattr(args, section), name, value)
        words.append(f"{key}{' ' if key.startswith('--') else '='}{str(value).lower()}")
    try:
        found = estimate(args, ranks, device)
    except UserError:
        return None
    return Trial(words, found.peak_bytes_per_rank, found.peak_bytes_per_rank <= (device.usable or 0)), found
