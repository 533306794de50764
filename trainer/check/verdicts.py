"""Where two runs first differ, and the likely cause."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from trainer.check.observer import Seen, Trace
from trainer.check.trials import Score

TOLERANCE = 1e-4
NORM_TOLERANCE = 1e-2
"""Relative. It finds a wrong scale that the loss does not show, as of a penalty or of a loss that is tiny."""
UNSEEDED = (
    "a generator with no seed, os.urandom, the clock, or the order of a set or of a folder's files. "
    "Surefoot seeds the global generators of random, numpy and torch: draw from those, and sort what has no order."
)
KEEP = "Return it from state_dict() and put it back in load_state_dict()."
WHOLE_DATASET = "`build_dataset` depends on the rank. Give every rank the whole dataset."
PARTS = {
    "rows": "the rows differ",
    "batch": "the same rows give another batch",
    "loss": "the loss is {ours!r} instead of {theirs!r}",
    "lr": "the learning rate is {ours!r} instead of {theirs!r}",
    "grad_norm": "the gradient norm is {ours!r} instead of {theirs!r}",
    "gradients": "the gradients differ",
    "weights": "the weights differ after the update",
    "generators": "the global random generators are in another state",
}


@dataclass
class Verdict:
    outcome: Literal["ok", "FAILED", "skipped"]
    summary: str
    cause: str = ""


def judge_repeat(first: Trace, second: Trace) -> Verdict:
    if not (found := _first_difference(first, second)):
        return Verdict("ok", f"A second run is bit-identical for {len(second.steps)} step(s).")
    step, part, summary = found
    if part in ("rows", "batch"):
        cause = f"The dataset is unseeded. `build_dataset`, its items, `transform` or `collate` use {UNSEEDED}"
    elif first.initial_weights != second.initial_weights:
        cause = f"The initial weights are unseeded. `build_model` uses {UNSEEDED}"
    else:
        cause = f"The model, `compute_loss` or a callback uses a kernel that is not deterministic, or {UNSEEDED}"
    return Verdict("FAILED", f"A second run first differs at step {step}: {summary}.", cause)


def judge_resume(unbroken: Trace, stopped: Trace, resumed: Trace, repeated: Trace) -> Verdict:
    """What differs between `unbroken` and `repeated` as well, such as a clock's reading, is not held against it."""
    cut, noise = max(stopped.steps), _noise(unbroken, stopped) | _noise(unbroken, repeated)
    lost = _lost_state(unbroken, resumed, noise | stopped.set_on_save)
    # One that stays as it is within a run may just mark where the process began. It is blamed only for what shows.
    changing = [key for key in lost if any(_changed(unbroken, seen, key) for seen in unbroken.steps.values())]
    blamed = [key for key in changing if key[0] in unbroken.callbacks]
    cause = _blame(blamed or changing or list(lost), unbroken)
    after = f"Resumed after step {cut}, the run first differs at step"

    found = _first_difference(unbroken, resumed)
    logged = _first_other_record(unbroken, resumed, noise)
    if logged and not (found and found[0] <= logged[0]):
        return Verdict("FAILED", f"{after} {logged[0]}: {logged[1]}.", cause or f"A callback has unsaved state. {KEEP}")
    if found:
        step, part, summary = found
        if part in ("rows", "batch"):
            advice = "Make each item depend only on its index and on the global generators, which Surefoot seeds."
            keeper = "The dataset, `transform` or `collate` keeps unsaved state, such as a generator of its own."
            cause = cause if blamed else f"{keeper} {advice}"
        anyone = "A callback, the trainer, the model or the optimizer has unsaved state."
        return Verdict("FAILED", f"{after} {step}: {summary}.", cause or f"{anyone} {KEEP}")
    if (end := max(resumed.steps, default=cut)) != max(unbroken.steps):
        summary = f"{after} {min(end, max(unbroken.steps)) + 1}: it ends at step {end}, not {max(unbroken.steps)}."
        return Verdict("FAILED", summary, cause or f"A callback that stops the run has unsaved state. {KEEP}")
    if blamed:
        summary = f"{after} {min(lost[key] for key in blamed)}: a callback's state is not the unbroken run's."
        return Verdict("FAILED", summary, f"{cause} If it may start anew, list it in the class's `transient`.")
    return Verdict("ok", f"Stopped after step {cut} and resumed, the run is bit-identical to step {end}.")


def judge_exact(base: Trace, other: Trace, repeated: Trace, how: str) -> Verdict:
    """`other` is on more ranks. A logged figure in which `repeated` differs from `base` too does not count."""
    found = _first_difference(base, other, ignored="generators")  # A callback may draw after each of its micro-batches.
    logged = _first_other_record(base, other, _noise(base, repeated))
    differs = f"{how}, the run first differs at step"
    if logged and not (found and found[0] <= logged[0]):
        cause = (
            "A metric or a callback logs what one rank has seen, or counts one rank's micro-batches. "
            "If the figure is about the machine, begin its name with telemetry/."
        )
        return Verdict("FAILED", f"{differs} {logged[0]}: {logged[1]}.", cause)
    if found:
        step, part, summary = found
        return Verdict("FAILED", f"{differs} {step}: {summary}.", _why_inexact(base, other, part))
    if max(other.steps) != max(base.steps):
        return _other_end(base, other, how)
    return Verdict("ok", f"{how}, the gradients, weights and records are bit-identical to step {max(base.steps)}.")


def judge_division(base: Trace, other: Trace, how: str, on_ranks: bool, random_targets: bool = False) -> Verdict:
    """`other` has divided the same steps in another way, which `how` describes.

    With `random_targets`, chance alone changes their count, so that says nothing about the cause.
    """
    for step, ours, theirs in _pairs(base, other):
        if ours.rows != theirs.rows:
            summary, cause = PARTS["rows"], WHOLE_DATASET
        elif not _close(ours.loss, theirs.loss):
            summary = f"the loss is {ours.loss:.6g} instead of {theirs.loss:.6g}"
            cause = _why_divided(base, ours, theirs, step, on_ranks, random_targets)
        elif not math.isclose(ours.grad_norm, theirs.grad_norm, rel_tol=NORM_TOLERANCE, abs_tol=1e-6):
            summary = f"the gradient norm is {ours.grad_norm:.6g} instead of {theirs.grad_norm:.6g}"
            cause = _why_divided(base, ours, theirs, step, on_ranks, random_targets)
        else:
            continue
        return Verdict("FAILED", f"{how}, the run first differs at step {step}: {summary}.", cause)
    if max(other.steps) != max(base.steps):
        return _other_end(base, other, how)
    held = " For this BatchNorm used its running statistics. In a run, it makes the result depend on the layout."
    summary = f"{how}, the losses differ by at most {largest_gap(base, other):.0e}."
    return Verdict("ok", summary + held * base.held_batch_norm)


def judge_export(trained: Score, loaded: Score) -> Verdict:
    cause = "`export_weights` changes a weight, or the model needs state that is not in its state_dict()."
    changed = [name for name in trained.weights if trained.weights[name] != loaded.weights.get(name)]
    if changed and trained.weights.keys() == loaded.weights.keys():  # merging adapters changes names and values
        return Verdict("FAILED", f"The export loads, but {changed[0]} is not the trained one.", cause)
    if _close(trained.loss, loaded.loss):
        return Verdict("ok", "The export loads again and gives the same loss.")
    summary = f"The export loads, but gives a loss of {loaded.loss:.6g} instead of {trained.loss:.6g}."
    if trained.weights == loaded.weights:
        return Verdict("ok", f"{summary} Its weights are right, so the loss depends on something that the run sets.")
    return Verdict("FAILED", summary, cause)


def largest_gap(base: Trace, other: Trace) -> float:
    return max(abs(ours.loss - theirs.loss) for _, ours, theirs in _pairs(base, other))


def _other_end(base: Trace, other: Trace, how: str) -> Verdict:
    summary = f"{how}, the run ends at step {max(other.steps)} instead of {max(base.steps)}."
    return Verdict("FAILED", summary, "A callback stops it by counting micro-batches, or by one rank's figures.")


def _why_inexact(base: Trace, other: Trace, part: str) -> str:
    if base.initial_weights != other.initial_weights:
        return "The initial weights differ: `build_model` or a callback depends on the rank or on the number of ranks."
    if part == "rows":
        return WHOLE_DATASET
    if part == "batch":
        suspect = "`transform` or `collate` depends on the rank, or on the examples that it was given before."
    elif part in ("lr", "weights"):
        return "A callback or the optimizer counts micro-batches, or takes a rank's shard of a tensor for the whole."
    else:
        suspect = (
            "The model or `compute_loss` depends on the rank, as a draw that is seeded with it does, "
            "or keeps state from one micro-batch to the next."
        )
    advice = "Make it a function of the micro-batch and the step, and take random numbers from example_generators()."
    first, other_first = base.steps[min(base.steps)], other.steps[min(other.steps)]
    kept = [
        f"`{name}` of {owner}"
        for (owner, name), value in first.state.items()
        if _changed(base, first, (owner, name)) and other_first.state.get((owner, name)) != value
    ]
    named = f" Each rank has a value of its own for {', '.join(kept)}." if kept else ""
    return f"{suspect}{named} {advice}"


def _why_divided(base: Trace, ours: Seen, theirs: Seen, step: int, on_ranks: bool, random_targets: bool) -> str:
    summed = "Return the sum over the batch's targets (reduction='sum'): the step divides by their count."
    if base.batch_norm and not base.held_batch_norm:
        return "BatchNorm takes its statistics from each micro-batch. Use LayerNorm or GroupNorm."
    if ours.targets != theirs.targets and not random_targets:
        return f"`count_targets` gives {ours.targets} in all instead of {theirs.targets}. It may be counting padding."
    if on_ranks:
        return "Your code depends on the rank, or takes a rank's part of a sharded weight or gradient for the whole."
    if step == 1 and not _close(ours.loss, theirs.loss):
        growth = math.log(abs(ours.loss / theirs.loss)) if ours.loss and theirs.loss else 0.0
        ratio = ours.num_micro_batches / theirs.num_micro_batches
        if ratio != 1 and growth / math.log(ratio) > 0.5:
            return f"The loss is averaged for each micro-batch. {summed}"
        return (
            "Padding or other examples reach an example's loss, also through the shape of a random draw, "
            f"or a term is averaged for each micro-batch. {summed}"
        )
    if step == 1:
        return f"A penalty is averaged for each micro-batch. {summed}"
    return (
        "A term of the loss is averaged for each micro-batch, or something counts micro-batches. "
        "If neither is so, the learning rate is high enough to amplify rounding: check with a lower one."
    )


def _close(ours: float, theirs: float) -> bool:
    return _same(ours, theirs) or math.isclose(ours, theirs, abs_tol=TOLERANCE, rel_tol=1e-5)  # fp32 has seven digits


def _same(ours: object, theirs: object) -> bool:
    return ours == theirs or (ours != ours and theirs != theirs)


def _pairs(base: Trace, other: Trace) -> list[tuple[int, Seen, Seen]]:
    return [(step, seen, base.steps[step]) for step, seen in sorted(other.steps.items()) if step in base.steps]


def _first_difference(base: Trace, other: Trace, ignored: str = "") -> tuple[int, str, str] | None:
    for step, *both in _pairs(base, other):
        for part, summary in PARTS.items():
            ours, theirs = (getattr(seen, part) for seen in both)
            if part != ignored and not _same(ours, theirs):
                return step, part, summary.format(ours=ours, theirs=theirs)
    return None


def _first_other_record(base: Trace, other: Trace, noise: set[object]) -> tuple[int, str] | None:
    for step, ours, theirs in _pairs(base, other):
        for key, value in theirs.record.items():
            if key not in noise and not _same(ours.record.get(key), value):
                return step, f"its record has {key} = {ours.record.get(key)!r} instead of {value!r}"
    return None


def _noise(base: Trace, other: Trace) -> set[object]:
    both = [
        ({**ours.record, **ours.state}, {**theirs.record, **theirs.state}) for _, ours, theirs in _pairs(base, other)
    ]
    return {key for ours, theirs in both for key in theirs if not _same(ours.get(key), theirs[key])}


def _lost_state(unbroken: Trace, resumed: Trace, ignored: set[object]) -> dict[tuple[str, str], int]:
    """What differs in the first step after the resume. Later, anything may differ because the run does."""
    return {
        key: step
        for step, ours, theirs in _pairs(unbroken, resumed)[:1]
        for key, value in theirs.state.items()
        if key not in ignored
        and ours.state.get(key, 0) != value
        and resumed.initial_state.get(key, 0) != unbroken.steps[step - 1].state.get(key, 0)
    }


def _changed(trace: Trace, seen: Seen, key: tuple[str, str]) -> bool:
    return seen.state.get(key, 0) != trace.initial_state.get(key, 0)


def _blame(keys: Iterable[tuple[str, str]], trace: Trace) -> str:
    names: dict[str, list[str]] = {}
    for owner, name in keys:
        names.setdefault(owner, []).append(f"`{name}`")
    if not names:
        return ""
    listed = "; ".join(f"{owner} has unsaved state: {', '.join(each)}" for owner, each in names.items())
    way = KEEP if trace.callbacks.issuperset(names) else "Keep it in a buffer of the model, or in a callback's state."
    return f"{listed[0].upper()}{listed[1:]}. {way}"
