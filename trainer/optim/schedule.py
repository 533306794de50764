"""The learning rate of each step."""

import math
import warnings

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trainer.config.schema import SchedulerConfig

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
