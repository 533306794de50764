"""Weights & Biases."""

import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from callbacks.base import Metrics
from callbacks.delivery import Outcome
from callbacks.tracker import RemoteTracker

BLOCK, HEADER = 32768, struct.Struct("<IHB")
ENDS_A_RECORD = (1, 4)
FINISH_MARGIN = 5.0


class WandbTracker(RemoteTracker):
    section = "wandb"
    start_seconds = 30.0  # users' callbacks call `wandb.log`, which needs the run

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

    def send(self, records: list[Metrics]) -> None:
        for record in records:
            values = {name: value for name, value in record.items() if name != "step"}
            self.run.log(values, step=int(record["step"]), commit=True)

    def close(self, outcome: Outcome) -> None:
        self.run.finish(exit_code=int(outcome == "failed"))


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
