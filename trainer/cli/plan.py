"""`surefoot plan`."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict

from trainer.parallel.dims import describe
from trainer.plan.advice import Trial, find_ways
from trainer.plan.devices import Device, find_device
from trainer.plan.estimate import Estimate, estimate
from trainer.run.processes import Crash

PHASES = {
    "generating": "generation",
    "representing": "the pass for representations",
    "forward": "the forward pass",
    "backward": "the backward pass",
}


def run(options: argparse.Namespace) -> int:
    device = find_device(options.device)
    try:
        found = estimate(options.recipe, options.world_size, device)
        fits = None if device.usable is None else found.peak_bytes_per_rank <= device.usable
        if not options.json:
            print("\n".join(_report(found, device, fits)), flush=True)
        trials = find_ways(options.recipe, found, device) if fits is False else []
    except Crash as crash:
        print(f"The dry run failed:\n{crash}", file=sys.stderr)
        return 1
    if options.json:
        verdict = {"device": device.name, "usable_bytes": device.usable, "fits": fits}
        print(json.dumps({**asdict(found), **verdict, "advice": [asdict(trial) for trial in trials]}))
    elif fits is False:
        print("\n".join(_advice(trials)))
    return 0


def _report(found: Estimate, device: Device, fits: bool | None) -> Iterator[str]:
    def known(count: int | None) -> str:
        return "not known without the data" if count is None else f"{count:,}"

    layout = f", {describe(found.layout)}" if found.world_size > 1 else ""
    yield f"Ranks        {found.world_size} x {device.name}, {found.precision}{layout}"
    yield f"Parameters   {found.parameters:,} ({found.trained_parameters:,} trained)"
    yield f"Steps        {known(found.steps)}"
    yield f"{found.unit.title():13}{known(found.tokens)}"
    yield f"Passes       up to {found.passes_per_step} in a step, of up to {found.tokens_per_pass:,} {found.unit}"
    yield f"Checkpoint   {_size(found.checkpoint_bytes)}"
    yield f"Export       {_size(found.export_bytes)}"
    yield "\nMemory of each rank"
    yield f"  weights      {_size(found.weight_bytes_per_rank):>11}"
    yield f"  gradients    {_size(found.gradient_bytes_per_rank):>11}"
    yield f"  optimizer    {_size(found.optimizer_bytes_per_rank):>11}"
    if found.ema_bytes_per_rank:
        yield f"  EMA          {_size(found.ema_bytes_per_rank):>11}"
    yield f"  activations  {_size(found.activation_bytes_per_rank):>11}"
    if found.answers_per_generation:
        answers = f"{found.answers_per_generation:,} answers at once"
        yield f"  generation   {_size(found.generation_bytes_per_rank):>11}  for {answers}, before the activations"
    when = PHASES.get(found.peak_phase, "the update")
    yield f"  peak         {_size(found.peak_bytes_per_rank):>11}  in {when}, with temporary tensors"
    if found.host_bytes_per_rank:
        yield f"  on the host  {_size(found.host_bytes_per_rank):>11}  pinned, for train.offload"
    for heading, lines in (("Assumed", found.assumed), ("Not modelled", found.not_modelled)):
        if lines:
            yield "\n  - ".join([f"\n{heading}", *lines])
    if device.memory and device.usable:
        room = f"tensors can count on {_size(device.usable)} of the {device.name}'s {_size(device.memory)}"
        yield f"\nIt {'fits' if fits else 'does not fit'}: {room}."
    else:
        yield "\nFor a GPU, add --device with its name, such as h100."


def _advice(trials: list[Trial]) -> Iterator[str]:
    for trial in trials:
        verdict = "fits" if trial.fits else "too much"
        yield f"  {_size(trial.peak_bytes_per_rank):>11}  {verdict:8}  with {' '.join(trial.changes)}"
        if trial.fits:
            yield from (f"{'':25}{note}" for note in _notes(trial))
    if not any(trial.fits for trial in trials):
        yield "Nothing that was tried fits. Try parallel.tensor, a device with more memory, or a smaller model."


def _notes(trial: Trial) -> Iterator[str]:
    if trial.host_bytes_per_rank:
        yield f"Each rank pins {_size(trial.host_bytes_per_rank)} of host memory."
    if fixed := [key for key in trial.changes_result if key in trial.needs_new_run]:
        yield f"This changes the result, so it needs a new run: {', '.join(fixed)}."
    if free := [key for key in trial.changes_result if key not in trial.needs_new_run]:
        yield f"This changes the result: {', '.join(free)}."
    if rounding := [key for key in trial.needs_new_run if key not in trial.changes_result]:
        yield f"An exact run that is under way cannot change {', '.join(rounding)}."


def _size(count: float) -> str:
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024 or unit == "TiB":
            break
    return f"{count:,.1f} {unit}"
