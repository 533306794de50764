"""A run's samples as MLflow artifacts."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from callbacks.delivery import Delivery, Entry, Outcome

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from trainer.run.sample_log import SampleLog

LAST_STEP_TAG = "surefoot.samples_step"


class SampleArtifacts:
    """A file for each step. The artifact store can fail while the server works, so it has a delivery of its own."""

    def __init__(self, log: SampleLog) -> None:
        self.log = log
        self.delivery = Delivery("mlflow's artifact store", self, self._read_log)
        self.run_id = ""
        self.stored = -1
        """The last step whose samples MLflow has."""
        self.recorded = -1
        """The last step whose figures it has. The lines of later ones may be half written."""

    def attach(self, client: MlflowClient, run_id: str, tags: dict[str, str], recorded: int) -> None:
        """Each time that the tracker has opened its run. Nothing is sent yet, since steps may be taken again."""
        self.client, self.run_id, self.recorded = client, run_id, recorded
        self.stored = int(tags.get(LAST_STEP_TAG, -1))
        self.delivery.start_over()

    def put(self, records: list[Entry]) -> None:
        """Once their figures are sent."""
        for record in records:
            self.recorded = int(record["step"])
            if record.samples:
                self.delivery.put(record)

    def finish(self) -> None:
        """One last try, which raises if MLflow still lacks samples."""
        self.delivery.end("finished")
        if self.delivery.failure:
            raise ConnectionError(f"its artifact store does not take the samples ({self.delivery.failure})")

    def open(self) -> int:
        return self.stored

    def send(self, records: list[Entry]) -> None:
        for record in records:
            step = int(record["step"])
            text = json.dumps(_strict(record), ensure_ascii=False, indent=1)
            text = text.encode(errors="backslashreplace").decode()  # For a lone surrogate, that is JSON's escape too.
            self.client.log_text(self.run_id, text, f"samples/step_{step:08d}.json")  # A repeat replaces the file.
            self.client.set_tag(self.run_id, LAST_STEP_TAG, str(step), synchronous=True)
            self.stored = step

    def close(self, outcome: Outcome) -> None:
        """The tracker ends the MLflow run."""

    def reset(self) -> None:
        """There is nothing to release."""

    def _read_log(self, after: int) -> Iterator[Entry]:
        return (Entry({"step": step}, samples) for step, samples in self.log.read(after, self.recorded))


def _strict(record: Entry) -> object:
    """With null for NaN and infinity, which JSON lacks."""
    return json.loads(json.dumps(record.samples), parse_constant=lambda _: None)
