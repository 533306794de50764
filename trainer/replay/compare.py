"""Whether a replayed step is the recorded one: bit for bit, or within a tolerance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer.run.conditions import Arithmetic
from trainer.run.step_log import StepRecord

NAMES = {"loss": "loss", "grad_norm": "gradient norm"}
ROUNDING = {
    "float32": {"loss": 1e-4, "grad_norm": 1e-3},
    "bfloat16": {"loss": 1e-2, "grad_norm": 5e-2},
    "float8": {"loss": 3e-2, "grad_norm": 15e-2},
}
"""What one step may differ by, as a fraction of the smaller of the two figures. From the finest to the coarsest."""
FLOOR = {"loss": 1.0, "grad_norm": 0.01}
"""A smaller figure gets the tolerance of this one, since its rounding errors do not shrink with it."""
CHANCE_FACTOR = 5
"""Times the largest of six or more chance deviations. A normal one exceeds that about once in 4,000 times."""
KEEP_RANDOM_NUMBERS = ("threads", "openblas", "deterministic", "atomics")
"""With no other cause of rounding than these, the replay draws the run's own dropout masks."""

Steps = Mapping[int, StepRecord]


class Difference(NamedTuple):
    step: int
    what: str


@dataclass
class Standard:
    """How closely the steps must agree. Once one is rounded differently, so are the weights of all that follow."""

    first_inexact: int | None = None
    causes: dict[str, str] = field(default_factory=dict)
    precision: str = "float32"
    chance: dict[str, float] = field(default_factory=dict)
    """How far other random numbers have been seen to move each figure."""

    def note(self, step: int, then: Arithmetic, now: Arithmetic) -> None:
        causes = then.differences(now)
        if now.device_type != "cpu" and not (then.deterministic or now.deterministic):
            causes["atomics"] = "the run's GPU kernels were not deterministic"
        if causes and self.first_inexact is None:
            self.first_inexact = step
        self.causes = causes | self.causes
        self.precision = max(self.precision, then.precision, now.precision, key=list(ROUNDING).index)

    def is_bitwise(self, step: int) -> bool:
        return self.first_inexact is None or step < self.first_inexact

    @property
    def may_draw_other_numbers(self) -> bool:
        return any(cause not in KEEP_RANDOM_NUMBERS for cause in self.causes)

    def tolerance(self, step: int, name: str) -> float:
        """Rounding errors add up from step to step like a random walk."""
        steps = step + 1 - (self.first_inexact or step)
        return ROUNDING[self.precision][name] * math.sqrt(steps) + CHANCE_FACTOR * self.chance.get(name, 0.0)

    def measure_chance(self, replayed: Steps, redrawn: Sequence[Steps]) -> None:
        for name in NAMES:
            moves = [_deviation(name, replayed[step], each[step]) for each in redrawn for step in each]
            self.chance[name] = max(filter(math.isfinite, moves), default=0.0)

    def first_difference(self, recorded: Steps, replayed: Steps) -> Difference | None:
        for step, ours in replayed.items():
            theirs = recorded[step]
            found = other_bits(theirs, ours) if self.is_bitwise(step) else self._beyond_tolerance(theirs, ours)
            if found:
                return Difference(step, "; ".join(found))
        return None

    def _beyond_tolerance(self, recorded: StepRecord, replayed: StepRecord) -> list[str]:
        return [
            f"{_contrast(name, recorded, replayed)}, beyond the tolerance of {tolerance:.2%}"
            for name in NAMES
            if _deviation(name, recorded, replayed) > (tolerance := self.tolerance(recorded.step, name))
        ]


def other_bits(recorded: StepRecord, replayed: StepRecord) -> list[str]:
    """What differs, in words."""
    figures = [name for name in NAMES if repr(getattr(recorded, name)) != repr(getattr(replayed, name))]
    found = [_contrast(name, recorded, replayed) for name in figures]
    if math.isnan(recorded.grad_norm):  # Which of its many bit patterns a NaN has is the kernel's choice.
        return found
    if recorded.grad_digest != replayed.grad_digest:
        found.append(f"the gradients' digest was {recorded.grad_digest} and is now {replayed.grad_digest}")
    if not found and recorded.optimizer_digest != replayed.optimizer_digest:
        found.append(
            "the backward pass gives the same gradients, but the optimizer got others, with the digest "
            f"{recorded.optimizer_digest} then and {replayed.optimizer_digest} now"
        )
    return found


def _contrast(name: str, recorded: StepRecord, replayed: StepRecord) -> str:
    return f"the {NAMES[name]} was {getattr(recorded, name)!r} and is now {getattr(replayed, name)!r}"


def _deviation(name: str, base: StepRecord, other: StepRecord) -> float:
    old, new = getattr(base, name), getattr(other, name)
    if not (math.isfinite(old) and math.isfinite(new)):
        return math.inf if math.isfinite(old) or math.isfinite(new) else 0.0
    return abs(new - old) / max(min(abs(old), abs(new)), FLOOR[name])
