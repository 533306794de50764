"""What to change when a run does not fit. Each change is tried in a dry run of its own."""

import copy
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.checkpoint.changes import FIXED, FIXED_IF_EXACT, is_under
from trainer.config import Recipe
from trainer.config.checks import check_recipe
from trainer.config.schema import LoraConfig
from trainer.errors import UserError
from trainer.parallel.gathering import LARGEST_KEPT_GATHERED
from trainer.plan.devices import Device
from trainer.plan.estimate import Estimate, estimate

Changes = dict[str, int | str | tuple[str, ...]]

MOST_TRIALS = 8
LORA: Changes = {"model.lora.r": 16}
STATE_SHARE = 0.75
"""Where weights, gradients and optimizer state take more of a device than this, they are made smaller first."""
SELECTIVE_SAVES = 0.6
"""About this share of the activations."""


@dataclass
class Trial:
    changes: list[str]
    """As they are written on the command line."""
    peak_bytes_per_rank: int
    fits: bool
    host_bytes_per_rank: int
    changes_result: list[str]
    """Those that change more than the rounding."""
    needs_new_run: list[str]
    """Those that a resume refuses."""


def find_ways(args: Recipe, first: Estimate, device: Device) -> list[Trial]:
    """Changes that pile up until the run fits; and, if that took more ranks, other ways on the ranks there are."""
    search = _Search(args, first, device)
    tried = list(search.pile_up({}, grow=True, shorten=True))
    trials = [trial for trial, _ in tried]
    if any(trial.fits and found.world_size == first.world_size for trial, found in tried):
        return trials
    starts: list[Changes] = [{}]
    if args.optimizer.name.lower() == "adamw" and 0.75 * first.optimizer_bytes_per_rank > 0.1 * search.room:
        starts.append({"optimizer.name": "adamw_8bit"})
    if not args.model.lora and importlib.util.find_spec("peft"):
        starts.append(LORA)
    for start in starts:
        found = search.pile_up(start, grow=False, shorten=start is starts[-1])
        trials += [trial for trial, _ in found if trial.fits and trial not in trials]
    return trials


class _Search:
    def __init__(self, args: Recipe, first: Estimate, device: Device) -> None:
        self.args = args
        self.first = first
        self.device = device
        self.room = device.usable or 0
        self.known: dict[frozenset[tuple[str, object]], tuple[Trial, Estimate] | None] = {}

    def pile_up(self, changes: Changes, grow: bool, shorten: bool) -> Iterator[tuple[Trial, Estimate]]:
        """From `changes` on. With `grow` it may add ranks, and with `shorten` cut the sequences."""
        last, refused = self.first, []
        if changes:
            if (found := self._try(changes)) is None:
                return
            yield found
            last = found[1]
        for _ in range(MOST_TRIALS):
            options = self._options(_changed(self.args, changes), last, grow, shorten)
            option = next((each for each in options if each not in refused), None)
            if option is None or last.peak_bytes_per_rank <= self.room:
                return
            found = self._try(changes | option)
            if found is None or found[1].peak_bytes_per_rank > 0.99 * last.peak_bytes_per_rank:
                refused.append(option)
                continue
            changes, last = changes | option, found[1]
            yield found

    def _options(self, args: Recipe, last: Estimate, grow: bool, shorten: bool) -> Iterator[Changes]:
        """What is left to try, starting with what costs least and leaves the result alone."""
        ranks, room, train, factor = last.world_size, self.room, args.train, 1
        while last.state_bytes / factor > STATE_SHARE * room:
            factor *= 2
        # 8-bit state is offered as the other way, for a host that lacks the memory.
        may_offload = "optimizer" not in train.offload and args.optimizer.name == self.args.optimizer.name
        offload: list[Changes] = []
        if may_offload and last.optimizer_bytes_per_rank > 0.02 * last.peak_bytes_per_rank:
            offload = [{"train.offload": (*train.offload, "optimizer")}]
        quantize: list[Changes] = [{"model.quantize": "nf4"}] if args.model.lora and not args.model.quantize else []
        if factor > 1 and grow:
            yield {"--world-size": ranks * factor}
        if last.state_bytes > room:
            if last.state_bytes - last.optimizer_bytes_per_rank < room:
                yield from offload
            yield from quantize
            return
        if last.peak_phase == "generating":
            if last.prompts_per_generation > 1:
                yield {"generation.batch_size": _fitting_answers(last, room)}
            if ranks > 1 and args.generation.keep_gathered is not False:
                yield {"generation.keep_gathered": False}
        kept = train.keep_gathered
        if ranks > 1 and (last.parameters <= LARGEST_KEPT_GATHERED["cuda"] if kept is None else kept):
            yield {"train.keep_gathered": False}
        if last.unit == "examples":
            if last.examples_per_pass > 1:
                yield {"train.micro_batch_size": _fitting_size(last, room)}
        elif last.examples_per_pass > 1 and train.micro_batch_size != 1:
            yield {"train.micro_batch_size": 1}
        excess = last.peak_bytes_per_rank - room
        if not train.activation_checkpointing and excess < SELECTIVE_SAVES * last.activation_bytes_per_rank:
            yield {"train.activation_checkpointing": "selective"}
        if train.activation_checkpointing is not True:
            yield {"train.activation_checkpointing": True}
        if train.activation_checkpointing and "activations" not in train.offload:
            yield {"train.offload": (*train.offload, "activations")}
        if grow and last.state_bytes > last.activation_bytes_per_rank:
            yield {"--world-size": ranks * 2}
        yield from offload
        if grow and last.unit == "tokens":
            more: Changes = {"--world-size": ranks * 2} if last.layout["shard"] % 2 else {}
            yield {**more, "parallel.context": last.layout.get("context", 1) * 2}
        yield from quantize
        new_tokens = args.generation.max_new_tokens if last.answers_per_generation else 0
        if shorten and last.unit == "tokens" and last.max_seq_len > max(256, 2 * new_tokens):
            yield {"data.max_seq_len": last.max_seq_len // 2}
        if shorten and new_tokens >= max(128, 2 * args.generation.min_new_tokens):
            yield {"generation.max_new_tokens": new_tokens // 2}

    def _try(self, changes: Changes) -> tuple[Trial, Estimate] | None:
        """None if the trainer refuses the changes."""
        key = frozenset(changes.items())
        if key not in self.known:
            try:
                self.known[key] = self._estimate(changes)
            except UserError:
                self.known[key] = None
        return self.known[key]

    def _estimate(self, changes: Changes) -> tuple[Trial, Estimate]:
        args, ranks = _changed(self.args, changes), changes.get("--world-size", self.first.world_size)
        assert isinstance(ranks, int)
        check_recipe(args)
        found = estimate(args, ranks, self.device)
        words = ["parallel.shard=null"] if args.parallel.shard != self.args.parallel.shard else []
        for key, value in changes.items():
            text = f"[{','.join(value)}]" if isinstance(value, tuple) else str(value).lower()
            words.append(f"{key}{' ' if key.startswith('--') else '='}{text}")
        fixed = [key for key in changes if is_under(key, FIXED)]
        if_exact = [key for key in changes if args.train.exact and key in FIXED_IF_EXACT]
        peak = found.peak_bytes_per_rank
        other_result = [key for key in changes if key in fixed or key == "generation.max_new_tokens"]
        return Trial(words, peak, peak <= self.room, found.host_bytes_per_rank, other_result, fixed + if_exact), found


def _fitting_size(last: Estimate, room: int) -> int:
    """The largest power of two that should fit. One image at a time would be slow, and would ruin BatchNorm."""
    share = (room - last.state_bytes) / max(1, last.peak_bytes_per_rank - last.state_bytes)
    return 2 ** (max(1, int(last.examples_per_pass * share)).bit_length() - 1)


def _fitting_answers(last: Estimate, room: int) -> int:
    """In whole groups, since a prompt's samples stay together."""
    share = 1 - (last.peak_bytes_per_rank - room) / last.generation_bytes_per_rank
    group = last.answers_per_generation // last.prompts_per_generation
    return group * max(1, int(last.prompts_per_generation * share))


def _changed(args: Recipe, changes: Changes) -> Recipe:
    args = copy.deepcopy(args)
    if {"--world-size", "parallel.context"} & set(changes):
        args.parallel.shard = None
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if key == "model.lora.r":
            assert isinstance(value, int)
            args.model.lora = LoraConfig(r=value)
        elif key != "--world-size":
            setattr(getattr(args, section), name, list(value) if isinstance(value, tuple) else value)
    return args
