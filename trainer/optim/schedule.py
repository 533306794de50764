"""The learning rate of each step."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from trainer.aliases import StateDict
from trainer.config.schema import SchedulerConfig
from trainer.optim.optimizer import Group

logger = logging.getLogger("surefoot")

RATES = ("initial_lr", "max_lr", "min_lr", "lr")
"""What torch's schedulers keep in a group."""
PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""Their lists with an entry for each group."""

# After a skipped first step the schedule rightly moves on without an update.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


def build_scheduler(optimizer: Optimizer, config: SchedulerConfig, max_steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda done: rate_factor(config, done, max_steps))


def rate_factor(config: SchedulerConfig, done: int, max_steps: int) -> float:
    """The share of the peak rate for the step after `done` steps. Neither the first nor the last step gets 0."""
    warmup = config.warmup_steps or math.ceil(round(config.warmup_ratio * max_steps, 6))  # 0.07 * 100 is above 7
    if done < warmup:
        return (done + 1) / warmup
    if config.name == "constant":
        return 1.0
    start = warmup
    if config.name == "wsd":
        start = max(start, max_steps - round(config.decay_ratio * max_steps))
    progress = min(1.0, max(0, done - start) / max(1, max_steps - start))
    height = (1 + math.cos(math.pi * progress)) / 2 if config.name == "cosine" else 1 - progress
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * height


def leading_group(peak_rates: Sequence[float]) -> int:
    """The one whose schedule a new group follows: the first that has a rate."""
    return next((number for number, rate in enumerate(peak_rates) if rate), 0)


def follow_schedule_of(leader: Group, leaders_peak: float, group: Group) -> None:
    """Put a group, whose `lr` is its peak rate, where the schedule has brought the leader."""
    peak = group.get("lr", 0.0)
    for key in RATES:
        if key in leader:
            group[key] = peak * (leader[key] / leaders_peak) if leaders_peak else peak
    group |= {key: leader[key] for key in ("base_momentum", "max_momentum") if key in leader}


def cover_new_groups(scheduler: LRScheduler, optimizer: Optimizer) -> None:
    """torch's schedulers know only the groups that there were when they were made. What a user has added stays."""
    groups = optimizer.param_groups
    for each in _with_inner_schedulers(scheduler):
        lists = {name: values for name in PER_GROUP if isinstance(values := vars(each).get(name), list) and values}
        if all(len(values) == len(groups) for values in lists.values()):
            continue
        peak_rates = lists.get("base_lrs", [])
        known, leader = len(peak_rates) or len(groups), leading_group(peak_rates[: len(groups)])
        has_functions = len(lists.get("lr_lambdas", groups))
        for group in groups[known:]:
            if "max_lr" in groups[leader] and "max_lr" not in group:
                follow_schedule_of(groups[leader], groups[leader]["max_lr"], group)
            group.setdefault("initial_lr", group["lr"])
        for name, values in lists.items():
            key = {"base_lrs": "initial_lr", "_last_lr": "lr"}.get(name)
            added = [group[key] if key else values[leader] for group in groups[len(values) :]]
            setattr(each, name, values[: len(groups)] + added)
        if each is scheduler and isinstance(each, LambdaLR):
            _apply_functions(each, known, has_functions)


def _apply_functions(scheduler: LambdaLR, known: int, has_functions: int) -> None:
    """A new group's `lr` is its peak rate. One from a checkpoint has its rate already, but not its function."""
    for number, group in enumerate(scheduler.optimizer.param_groups):
        rate = scheduler.base_lrs[number] * scheduler.lr_lambdas[number](scheduler.last_epoch)
        if number >= known:
            group["lr"] = scheduler._last_lr[number] = rate
        elif number >= has_functions and "initial_lr" in group and rate != scheduler._last_lr[number]:
            logger.warning(
                f"Group {number} of the optimizer had a schedule of its own, which no checkpoint holds. It now follows "
                "the first group's. Append its function to lr_scheduler.lr_lambdas again in on_load."
            )


def load_schedule(scheduler: LRScheduler, saved: StateDict) -> None:
    """It may have had more groups then. `cover_new_groups` makes up for what their state cannot hold."""

    def fitted(each: LRScheduler, state: StateDict) -> StateDict:
        if "lr_lambdas" in state:
            return state | {"lr_lambdas": state["lr_lambdas"][: len(getattr(each, "lr_lambdas", ()))]}
        inner = getattr(each, "_schedulers", ())
        if inner and len(inner) == len(state.get("_schedulers", ())):
            return state | {"_schedulers": list(map(fitted, inner, state["_schedulers"]))}
        return state

    scheduler.load_state_dict(fitted(scheduler, saved))


def _with_inner_schedulers(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _with_inner_schedulers(inner)
