"""Whether the micro-batch size and the ranks change a run's result, also where its loss is random.

The examples' generators and `transform` give the same numbers in any layout, so they need no allowance. The global
generators do not. Where they matter, both runs are taken again with their numbers tied to the examples.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from trainer.check import draws
from trainer.check.chance import Chance
from trainer.check.observer import Trace
from trainer.check.recipes import describe_ranks, model_parallel_ranks, with_layout, with_micro_batch_size
from trainer.check.verdicts import Verdict, judge_division
from trainer.config import Recipe
from trainer.config.schema import ParallelConfig

Train = Callable[[Recipe, int, draws.Change | None], Trace]
"""A trial in fp32 and without dropout, on so many ranks."""

BY_CHANCE = "the run differs no more than by chance, which could hide a fault."
TAKE_OWN = "Draw from example_generators() in `collate` and `compute_loss`, instead of the global generators"


class Layouts:
    def __init__(self, args: Recipe, plain: Trace, train: Train) -> None:
        """`plain` is the trial of `args` on one process."""
        self.args = args
        self.plain = plain
        self.train = train

    def compare_micro_batches(self) -> Verdict:
        counts = _count_micro_batches(self.plain)
        size = 2 if counts[0] >= self.args.train.global_batch_size else 1
        args, how = with_micro_batch_size(self.args, size), f"With train.micro_batch_size={size}"
        other = self.train(args, 1, None)
        verdict = judge_division(self.plain, other, how, on_ranks=False)
        if verdict.outcome == "ok" and counts == _count_micro_batches(other):
            return Verdict("skipped", f"{how}, the steps have the same forward passes.")
        if verdict.outcome == "ok" or not self._chance.matters:
            return verdict
        tied = (self.train(each, 1, draws.draw_by_example) for each in (self.args, args))
        tied_verdict = judge_division(next(tied), next(tied), how, on_ranks=False)
        if tied_verdict.outcome == "ok":
            return _noting_ties(tied_verdict, "example")
        if self._chance.explains(other):
            return Verdict("skipped", f"{how}, {BY_CHANCE} {TAKE_OWN}, and it can be checked.")
        return judge_division(self.plain, other, how, on_ranks=False, random_targets=self._chance.moves("targets"))

    def compare_ranks(self, layout: ParallelConfig, ranks: int) -> Verdict:
        how = f"On {describe_ranks(layout, ranks)}"
        other = self.train(with_layout(self.args, layout), ranks, None)
        verdict = judge_division(self.plain, other, how, on_ranks=True)
        if verdict.outcome != "ok" and other.shards_itself:
            reason = "the run works, but the iterable dataset shards itself, so its steps may have other examples."
            return Verdict("skipped", f"{how}, {reason} To compare them, give every rank the whole dataset.")
        if verdict.outcome == "ok" or not self._chance.matters:
            return verdict
        singly = with_micro_batch_size(self.args, 1)  # The only size at which all layouts have the same micro-batches.
        base = self.train(singly, 1, draws.seed_by_micro_batch)
        other = self.train(with_layout(singly, layout), ranks, draws.seed_by_micro_batch)
        verdict = judge_division(base, other, f"{how}, with train.micro_batch_size=1", on_ranks=True)
        if verdict.outcome == "ok":
            return _noting_ties(verdict, "micro-batch")
        if model_parallel_ranks(layout) > 1:  # A draw inside the model has another shape on each of its parts.
            chance = Chance(base, lambda number: self.train(singly, 1, functools.partial(draws.redraw, number)))
            reason = f"{TAKE_OWN}, and it can be checked."
        else:
            change = draws.redraw_in_callbacks
            chance = Chance(base, lambda number: self.train(singly, 1, functools.partial(change, number)))
            reason = "A callback draws from the global generators, which differ by rank. Seed its own with the step."
        return Verdict("skipped", f"{how}, {BY_CHANCE} {reason}") if chance.explains(other) else verdict

    @functools.cached_property
    def _chance(self) -> Chance:
        return Chance(self.plain, lambda number: self.train(self.args, 1, functools.partial(draws.redraw, number)))


def _count_micro_batches(trace: Trace) -> list[int]:
    return [seen.num_micro_batches for seen in trace.steps.values()]


def _noting_ties(verdict: Verdict, unit: str) -> Verdict:
    note = f"For this the global generators were seeded for each {unit}. In a run, their numbers depend on the layout."
    return replace(verdict, summary=f"{verdict.summary} {note}")
