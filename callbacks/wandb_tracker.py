"""Weights & Biases."""

import logging
import math
import os
import re
import secrets
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from callbacks.base import Samples
from callbacks.delivery import Entry, Outcome
from callbacks.sample_text import as_text, columns_of, visible
from callbacks.tracker import RemoteTracker

logger = logging.getLogger("surefoot")

BLOCK, HEADER = 32768, struct.Struct("<IHB")
ENDS_A_RECORD = (1, 4)
FINISH_MARGIN = 5.0


class WandbTracker(RemoteTracker):
    section = "wandb"
    start_seconds = 30.0  # users' callbacks call `wandb.log`, which needs the run
    has_failed_with_tables = False
    """Since the last table that W&B took."""
    told_of_lost_tables = False

    def prepare(self) -> None:
        if self.run_id is None:
            self.remember(secrets.token_hex(6))
        import wandb  # noqa: F401

        if (own_limit := float(os.environ.get("WANDB_FINISH_TIMEOUT", 0))) > 0:
            self.end_seconds = own_limit + FINISH_MARGIN

    def open(self) -> int:
        import wandb

        config, folder = self.trainer.args.wandb, self.trainer.run_folder.path.absolute()
        # Without this limit, W&B's exit handler would wait for the server after the run has stopped waiting.
        limit = {"finish_timeout": self.end_seconds - FINISH_MARGIN, "finish_timeout_raises": True}
        settings = {name: value for name, value in limit.items() if name in wandb.Settings.model_fields}
        files = list(folder.glob(f"wandb/offline-run-*/run-{self.run_id}.wandb"))
        held_offline = max(map(_last_step, files), default=-1)
        self.run: Any = wandb.init(
            id=self.run_id,
            resume="allow",
            reinit="finish_previous",
            dir=folder,
            project=config.project,
            entity=config.entity,
            name=config.name or folder.name,
            group=config.group,
            tags=config.tags or None,
            mode=config.mode,
            config=self.recipe(),
            allow_val_change=True,
            settings=settings,
        )
        return max(held_offline, self.run.step - 1)  # online, a resumed run's next step follows the server's last

    def send(self, records: list[Entry]) -> None:
        for record in records:
            values = {name: value for name, value in record.items() if name != "step"}
            step = int(record["step"])
            if not (record.samples and self._log_with_tables(values, record.samples, step)):
                self.run.log(values, step=step, commit=True)

    def _log_with_tables(self, values: Mapping[str, float], samples: Samples, step: int) -> bool:
        """A first failure may be an outage. If tables fail again once the run is open, the figures go without them."""
        try:
            tables = {_table_key(name): _table(rows) for name, rows in samples.items()}
            self.run.log({**tables, **values}, step=step, commit=True)
        except Exception as error:
            if not self.has_failed_with_tables:
                self.has_failed_with_tables = True
                raise
            if not self.told_of_lost_tables:
                self.told_of_lost_tables = True
                logger.warning(f"wandb does not take the samples of step {step}: {error!r}. The run folder has them.")
            return False
        self.has_failed_with_tables = False
        return True

    def close(self, outcome: Outcome) -> None:
        self.run.finish(exit_code=int(outcome == "failed"))


def _table_key(name: str) -> str:
    """W&B makes file names of it."""
    return "samples/" + re.sub(r"[^\w/.-]|(?<!\w)[./]|/$", lambda found: f"_{ord(found[0]):x}_", name)


def _table(rows: Sequence[Mapping[str, object]]) -> object:
    import wandb

    def cell(value: object) -> object:
        if isinstance(value, float) and not math.isfinite(value):
            return None
        return as_text(value) if isinstance(value, (str, list)) else value

    columns = columns_of(rows)
    data = [[cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns=[visible(column) for column in columns], data=data, allow_mixed_types=True)


def _last_step(path: Path) -> int:
    """Offline there is no server to ask. Nor can we go by what was sent: a kill loses what W&B had buffered."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    records = map(Record.FromString, _records(path))
    return max((record.history.step.num for record in records if record.HasField("history")), default=-1)


def _records(path: Path) -> Iterator[bytes]:
    """The whole records of a `.wandb` file, which is a LevelDB log after a header.

    W&B's Python package has no reader for it, public or private. Without one, an offline run would lose the steps that
    a kill caught in W&B's buffer, or hold steps twice.
    """
    record = b""
    with path.open("rb") as file:
        at = HEADER.size  # as long as the file's own header
        while block := file.read(BLOCK):
            while at + HEADER.size <= len(block):
                checksum, length, kind = HEADER.unpack_from(block, at)
                at += HEADER.size + length
                if zlib.crc32(bytes([kind]) + (part := block[at - length : at])) != checksum:
                    return
                record += part
                if kind in ENDS_A_RECORD:
                    yield record
                    record = b""
            at = 0
