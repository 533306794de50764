"""Whether other random numbers alone could explain the gap between two runs."""

import math
from collections.abc import Callable

from trainer.check.observer import Trace

REDRAWS = 3
FIGURES = ("loss", "grad_norm")
ROUNDING = 1e-6
"""Relative. Another layout moves a figure by this much even if no random number reaches it."""
IN_ONE_STEP = 10
"""A gap this many times the largest between two seeds is not the work of random numbers."""
IN_EVERY_STEP = 2
"""Nor is a gap of this many times that, if every step has it, and in the same direction."""


class Chance:
    """How far `base` moves when `redraw` runs it again with other numbers from the global generators."""

    def __init__(self, base: Trace, redraw: Callable[[int], Trace]) -> None:
        self.base = base
        self.redrawn = [redraw(0)]
        self.matters = any(map(self.moves, FIGURES))
        if self.matters:
            self.redrawn += [redraw(number) for number in range(1, REDRAWS)]

    def moves(self, figure: str) -> bool:
        return any(gap for trace in self.redrawn for gap in self._gaps(trace, figure))

    def explains(self, other: Trace) -> bool:
        if not self.matters or any(seen.rows != self.base.steps.get(n, seen).rows for n, seen in other.steps.items()):
            return False
        return all(self._explains_figure(other, figure) for figure in FIGURES)

    def _explains_figure(self, other: Trace, figure: str) -> bool:
        rounding = ROUNDING * min(abs(getattr(seen, figure)) for seen in self.base.steps.values())
        by_chance = max(*(abs(gap) for trace in self.redrawn for gap in self._gaps(trace, figure)), rounding)
        gaps = self._gaps(other, figure)
        is_systematic = len(gaps) > 1 and max(min(gaps), -max(gaps)) > IN_EVERY_STEP * by_chance
        return not is_systematic and max(map(abs, gaps)) <= IN_ONE_STEP * by_chance

    def _gaps(self, other: Trace, figure: str) -> list[float]:
        """For each step that both have taken."""
        steps = self.base.steps.keys() & other.steps.keys()
        return [_gap(getattr(other.steps[step], figure), getattr(self.base.steps[step], figure)) for step in steps]


def _gap(ours: float, theirs: float) -> float:
    if math.isfinite(ours) and math.isfinite(theirs):
        return ours - theirs
    return math.inf if math.isfinite(ours) or math.isfinite(theirs) else 0.0
