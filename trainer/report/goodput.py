"""The share of a run's time, across restarts, that went into steps that were kept."""

from contextlib import suppress
from datetime import datetime
from itertools import pairwise

import numpy as np

from trainer.aliases import Json
from trainer.report.runs import Run, is_number


def goodput(run: Run) -> float | None:
    """Up to the last event. A step that was lost or rolled back has no record any more, so only its time counts."""
    events = _since_first_launch([each for each in run.events if _seconds(each) and is_number(each.get("step"))])
    if "step_time" not in run.metrics or not events:
        return None
    pauses = (_launch(after) - _seconds(before) for before, after in pairwise(events) if _ends_on_purpose(before))
    total = _seconds(events[-1]) - _launch(events[0]) - sum(max(0, pause) for pause in pauses)
    first, last, times = events[0]["step"], events[-1]["step"], run.metrics["step_time"]
    counts = np.diff(times.steps.clip(first, last), prepend=first)
    for step in {each["step"] for each in events if each["event"] == "skip" and first < each["step"] <= last}:
        counts[(window := np.searchsorted(times.steps, step)) : window + 1] -= 1
    kept = float(np.nansum(counts * times.values))
    return min(1.0, kept / total) if kept > 0 and total > 0 else None


def _since_first_launch(events: list[Json]) -> list[Json]:
    """A start from nothing belongs to the same run if the one before it was cut off."""
    anew = [at for at in range(1, len(events)) if events[at]["event"] == "start" and _ends_on_purpose(events[at - 1])]
    return events[max(anew, default=0) :]


def _ends_on_purpose(event: Json) -> bool:
    return event["event"] in ("finish", "stop") and not event.get("signal")


def _launch(event: Json) -> float:
    return _seconds(event) - (event["startup_seconds"] if is_number(event.get("startup_seconds")) else 0)


def _seconds(event: Json) -> float:
    """0 if the event has no time."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(event.get("time"))).timestamp()
    return 0
