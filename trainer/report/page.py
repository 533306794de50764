"""Choose what the page shows, thin long runs, and fill the template."""

import logging
import os
from collections import Counter
from datetime import datetime

import jinja2
import numpy as np

from trainer.aliases import Json
from trainer.report import samples
from trainer.report.goodput import goodput
from trainer.report.runs import Run, Series, is_number

logger = logging.getLogger("surefoot")

STRETCHES = 600
MAX_EVENT_ROWS = 200
MAX_OTHER_CHARTS = 24

_TITLES = {
    "loss": "Loss",
    "reward": "Reward",
    "completion_length": "Completion length, tokens",
    "truncated_ratio": "Share of completions cut off",
    "zero_std_ratio": "Share of groups with equal rewards",
    "entropy": "Entropy",
    "kl": "KL divergence from the reference",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tokens_per_sec": "Tokens per second",
    "examples_per_sec": "Examples per second",
    "step_time": "Step time, seconds",
    "mfu": "MFU",
    "memory/device_peak_gb": "Peak device memory, GB",
    "memory/host_gb": "Host memory, GB",
}
_ROLLOUT_KEYS = ("completion_length", "truncated_ratio", "zero_std_ratio", "entropy", "kl")
_MARKS = {
    "save": "save",
    "resume": "resume",
    "skip": "skip",
    "rollback": "skip",
    "fallback": "fault",
    "hang": "fault",
    "error": "fault",
}
_ENDINGS = {"finish": "finished", "stop": "stopped", "error": "failed", "hang": "hung"}


def render_page(runs: list[Run]) -> str:
    names = _names(runs)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("trainer.report", ""), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["figure"] = _figure
    environment.filters["label"] = samples.as_label
    groups = _groups(runs)
    shown = samples.choose_samples([run.folder for run in runs])
    keys = [key for group in groups.values() for key in group]
    drawn = [
        {"name": name, "marks": _marks(run), "series": {k: _thinned(run.metrics[k]) for k in keys if k in run.metrics}}
        for name, run in zip(names, runs, strict=True)
    ]
    units = [unit for unit in ("tokens", "examples") if f"{unit}_per_sec" in keys] or ["tokens"]
    # A run that trains on rewards has a loss near zero however it does, and none in its evaluations.
    leads = sorted({"reward" if _has_rollouts(run) else "loss" for run in runs})
    return environment.get_template("page.html").render(
        runs=[
            {"name": name, "samples": own, **_summary(run, leads, units), **_event_rows(run)}
            for name, run, own in zip(names, runs, shown, strict=True)
        ],
        leads=leads,
        limits=samples,
        speed_headings=[f"Median {unit}/s" for unit in units],
        groups=groups,
        titles=_TITLES,
        drawn=drawn,
    )


def _names(runs: list[Run]) -> list[str]:
    """The shortest ends of the paths that tell the runs apart."""
    paths = [os.path.abspath(run.folder) for run in runs]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _has_rollouts(run: Run) -> bool:
    """Its first record may be an evaluation's."""
    has_trained = "reward" in run.metrics and "completion_length" in run.metrics
    return has_trained or ("eval/reward" in run.metrics and "loss" not in run.metrics)


def _groups(runs: list[Run]) -> dict[str, list[str]]:
    keys = sorted({key for run in runs for key in run.metrics} - {"epoch"})
    rollouts = keys if any(map(_has_rollouts, runs)) else []
    evaluated = [key for key in keys if key.startswith("eval/")]
    groups: dict[str, list[str]] = {
        "Rewards": [key for key in rollouts if key.partition("/")[0] == "reward"],
        "Completions": [key for key in _ROLLOUT_KEYS if key in rollouts],
        "Training": [key for key in ("loss", "grad_norm", "lr") if key in keys],
        "Evaluation": sorted(evaluated, key=lambda key: not key.endswith(("loss", "/reward"))),
        "Speed": [key for key in ("tokens_per_sec", "examples_per_sec", "step_time", "mfu") if key in keys],
        "Memory": [key for key in keys if key.startswith("memory/") and key.endswith("_gb")],
    }
    others = [key for key in keys if not any(key in group for group in groups.values())]
    if len(others) > MAX_OTHER_CHARTS:
        logger.warning(f"Of {len(others)} other values in the records, the page draws the first {MAX_OTHER_CHARTS}.")
    groups["Other values"] = sorted(others, key=lambda key: key.count("/"))[:MAX_OTHER_CHARTS]
    return {heading: group for heading, group in groups.items() if group}


def _thinned(series: Series) -> Json:
    """Of each stretch, the lowest and the highest record, and one that was not finite: no spike is lost."""
    rows = {0, len(series.steps) - 1}
    is_long = len(series.steps) > 2 * STRETCHES
    for stretch in np.array_split(np.arange(len(series.steps)), STRETCHES if is_long else len(series.steps)):
        values = series.values[stretch]
        missing = np.isnan(values)
        rows.update(stretch[missing][:1])
        if not missing.all():
            rows.update(stretch[[np.nanargmin(values), np.nanargmax(values)]])
    kept = sorted(rows)
    return {
        "steps": [int(step) for step in series.steps[kept]],
        "values": [None if np.isnan(value) else float(f"{value:.6g}") for value in series.values[kept]],
    }


def _marks(run: Run) -> list[tuple[int, str]]:
    """Steps to mark on the charts, at most one of a kind in each stretch."""
    marks = [
        (int(event["step"]), _MARKS[str(event["event"])])
        for event in run.events
        if str(event["event"]) in _MARKS and is_number(event.get("step"))
    ]
    last = max([1, *(step for step, _ in marks)])
    return sorted({(step * STRETCHES // last, kind): (step, kind) for step, kind in marks}.values())


def _summary(run: Run, leads: list[str], units: list[str]) -> Json:
    def finite(key: str) -> np.ndarray:
        values = run.metrics[key].values if key in run.metrics else np.array([])
        return values[~np.isnan(values)]

    kinds = [str(event["event"]) for event in run.events]
    turns = [kind for kind in kinds if kind in (*_ENDINGS, "start", "resume")]
    figures = []
    for key in leads:
        best = max if key == "reward" else min
        figures += [run.metrics[key].values[-1] if key in run.metrics else None]
        figures += [best(finite(f"eval/{key}"), default=None)]
    speeds = [finite(f"{unit}_per_sec") for unit in units]
    return {
        "state": _ENDINGS.get(turns[-1], "running or killed") if turns else "unknown",
        "step": max((int(series.steps[-1]) for series in run.metrics.values()), default=None),
        "figures": figures,
        "speeds": [np.median(each) if len(each) else None for each in speeds],
        "goodput": f"{share:.0%}" if (share := goodput(run)) else "",
        "counts": Counter(kinds),
    }


def _event_rows(run: Run) -> Json:
    """When there are too many, rare kinds go before common ones, so that an error is not lost among saves."""
    counts = Counter(str(event["event"]) for event in run.events)
    by_rarity = sorted(enumerate(run.events), key=lambda pair: (counts[str(pair[1]["event"])], -pair[0]))
    rows = []
    for _, event in sorted(by_rarity[:MAX_EVENT_ROWS]):
        details = [f"{key}: {value}" for key, value in event.items() if key not in ("time", "step", "event", "reason")]
        rows.append(
            {
                "time": _time(event.get("time", "")),
                "step": int(event["step"]) if is_number(event.get("step")) else None,
                "kind": str(event["event"]),
                "mark": _MARKS.get(str(event["event"]), ""),
                "reason": str(event.get("reason") or ""),
                "details": ", ".join(details),
            }
        )
    return {"events": rows, "left_out": len(run.events) - len(rows)}


def _time(text: object) -> str:
    try:
        return datetime.fromisoformat(str(text)).strftime("%Y-%m-%d %H:%M:%S %Z").strip()
    except ValueError:
        return str(text)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, int) or 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return "not finite" if np.isnan(value) else f"{value:.4g}"
