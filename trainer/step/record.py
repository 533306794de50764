"""The next record, gathered over the steps since the last one."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import SupportsFloat

from trainer.aliases import Json, StateDict
from trainer.parallel.distributed import DistContext
from trainer.step.samples import Pending, decode_rows, encode_rows, join_ranks
from trainer.step.sums import with_counts

logger = logging.getLogger("surefoot")


class Record:
    def __init__(self) -> None:
        self.sums: dict[str, float] = {}
        self.targets = 0
        self.latest: dict[str, float] = {}
        self.of_training: set[str] = set()
        """The names under which the last record has means of the steps' `Loss`."""
        self.pending_samples: Pending = {}
        self.samples: dict[str, list[Json]] = {}
        """Those of the last record, from all ranks."""
        self._told: set[str] = set()

    def add_step(self, sums: Mapping[str, float], targets: int, updated: bool) -> None:
        if not updated and not math.isfinite(sums["loss"]):  # it would hide the loss of the window's other steps
            sums, targets = dict.fromkeys(sums, 0.0), 0
        for name, value in sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value
        self.targets += targets

    def update(self, values: Mapping[str, SupportsFloat]) -> None:
        for name, value in values.items():
            if not hasattr(value, "__float__"):
                raise TypeError(f"A record holds numbers, but {name!r} is a {type(value).__name__}.")
            self.latest[str(name)] = value if type(value) is int else float(value)

    def set_samples(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        self.pending_samples[name] = encode_rows(name, rows)

    def finish(self, step: int, epoch: int, world: DistContext) -> dict[str, float]:
        """The record, the same on every rank. Where ranks logged different values, the lowest rank's counts."""
        counted = with_counts(self.sums, self.targets)
        means = {name: value / count if count else math.nan for name, (value, count) in counted.items()}
        logged: dict[str, float] = {}
        ranks = world.all_gather_object((self.latest, self.pending_samples))
        for latest, _ in ranks:
            logged |= {name: value for name, value in latest.items() if name not in logged}
        self.samples = decode_rows(join_ranks(pending for _, pending in ranks))
        self.sums, self.targets, self.latest, self.pending_samples = {}, 0, {}, {}
        self.of_training = set(means)
        for name in sorted(self.of_training.intersection(logged) - self._told):
            self._told.add(name)
            logger.warning(f"A callback's {name!r} is not recorded, since training has a figure of that name.")
        own = {"step": step, "epoch": epoch, **means}
        return own | {name: value for name, value in logged.items() if name not in own}

    def state_dict(self) -> StateDict:
        figures = {"sums": dict(self.sums), "targets": self.targets, "latest": dict(self.latest)}
        return figures | ({"samples": dict(self.pending_samples)} if self.pending_samples else {})

    def load_state_dict(self, saved: StateDict) -> None:
        self.sums, self.targets, self.latest = dict(saved["sums"]), saved["targets"], dict(saved["latest"])
        self.pending_samples = dict(saved.get("samples", {}))
