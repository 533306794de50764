"""TensorBoard event files in `tensorboard/`."""

from __future__ import annotations

import html
import json
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from callbacks.base import StateDict
from callbacks.delivery import Entry, Outcome
from callbacks.sample_text import as_text, visible
from callbacks.tracker import Tracker

if TYPE_CHECKING:
    from trainer import TrainerState


class TensorBoardTracker(Tracker):
    """TensorBoard alone can forget steps, so those that are taken again replace the old ones.

    It has no server to wait for: its files are written with `metrics.jsonl`, on the same disk.
    """

    section = "tensorboard"
    written = -1
    """The last step in the files. A checkpoint holds it, since TensorBoard may have been off or failing."""

    def open(self) -> int:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.trainer.run_folder.path / "tensorboard"
        held = self.written if any(folder.glob("*tfevents*")) else -1
        if any(folder.glob(f"*tfevents.{int(time.time())}.*")):  # Files of one second may be read in the wrong order.
            time.sleep(1 - time.time() % 1)
        self.writer = SummaryWriter(str(folder), purge_step=held + 1)
        # Indented, so that TensorBoard does not read the user's text as Markdown.
        self.writer.add_text("recipe", textwrap.indent(json.dumps(self.recipe(), indent=1), "    "), held + 1)
        self.written = held
        return held

    def send(self, records: list[Entry]) -> None:
        for record in records:
            for name, value in record.items():
                if name != "step":
                    self.writer.add_scalar(name, value, record["step"])
            for name, rows in record.samples.items():
                self.writer.add_text(f"samples/{visible(name)}", _preformatted(rows), record["step"])
        self.writer.flush()  # before any checkpoint of this step exists
        self.written = int(records[-1]["step"])

    def close(self, outcome: Outcome) -> None:
        self.writer.close()

    def on_load(self, state: TrainerState, **kwargs: object) -> None:
        self.written = min(self.written, state.settled_step)
        if self.delivery and self.delivery.held is not None:
            with self.delivery.guarded():
                from tensorboard.compat.proto.event_pb2 import Event, SessionLog

                # Not a new writer: files made within one second may be read in the wrong order.
                restart = Event(session_log=SessionLog(status=SessionLog.START))
                self.writer._get_file_writer().add_event(restart, state.settled_step + 1)
                self.delivery.held = state.settled_step

    def state_dict(self) -> StateDict:
        return {"written": self.written}

    def load_state_dict(self, state: StateDict) -> None:
        self.written = state["written"]


def _preformatted(rows: Sequence[Mapping[str, object]]) -> str:
    """Indenting would not do: with its Markdown box unticked, TensorBoard reads the text as HTML."""
    blocks = []
    for row in rows:
        text = html.escape("\n".join(f"{visible(key)}: {as_text(value)}" for key, value in row.items()))
        text = text.replace("`", "&#96;").replace("~", "&#126;")  # Markdown finds fences before it finds HTML.
        blocks.append(f"<pre>{text}</pre>")
    return "\n\n".join(blocks)
