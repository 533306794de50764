"""MLflow, through a client of its own, which leaves the user's active run alone."""

import functools
import json
import os
import re
import secrets
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from callbacks.delivery import Entry, Outcome
from callbacks.mlflow_samples import SampleArtifacts
from callbacks.tracker import RemoteTracker

STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
REQUEST_SECONDS = 15
KEY_TAG = "surefoot.key"
"""Finds the MLflow run again if the answer to its creation was lost."""


class MlflowTracker(RemoteTracker):
    section = "mlflow"

    def prepare(self) -> None:
        self.unconfirmed: dict[int, int] = {}
        """The timestamps of steps that may have arrived. The server drops a repeat only if that is the same too."""
        self.artifacts = SampleArtifacts(self.trainer.run_folder.samples)
        self.key = self.read_note(KEY_TAG) or ""
        if not self.key:
            self.key = secrets.token_hex(16)
            self.write_note(KEY_TAG, self.key)
        _limit_our_requests()

    def open(self) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        config, folder = self.trainer.args.mlflow, self.trainer.run_folder.path.absolute()
        uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.client: Any = MlflowClient(uri or _sqlite_uri(folder / "mlflow.db"))
        if (run := self._find_run()) is None:
            if found := self.client.get_experiment_by_name(config.experiment):
                experiment = found.experiment_id
            else:
                artifacts = None if uri else (folder / "mlflow_artifacts").as_uri()
                experiment = self.client.create_experiment(config.experiment, artifacts)
            made = self.client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{self.key}'")
            name = config.name or folder.name or "surefoot"  # MLflow would draw one from the global generator
            run = made[0] if made else self.client.create_run(experiment, tags={KEY_TAG: self.key}, run_name=name)
            self.remember(run.info.run_id)
        self.client.update_run(run.info.run_id, status="RUNNING")

        # A parameter cannot be changed, so what a resume changes becomes a tag.
        recipe, stored = _flatten(self.recipe()), run.data.params
        params = [Param(key, value) for key, value in recipe.items() if key not in stored]
        changed = {f"changed.{key}": value for key, value in recipe.items() if stored.get(key, value) != value}
        tags = [RunTag(_allowed(key), value) for key, value in (changed | config.tags).items()]
        self.client.log_batch(run.info.run_id, params=params, tags=tags, synchronous=True)
        # Asked last, since a server that has just come back may still be storing what an earlier process sent.
        data = self.client.get_run(run.info.run_id).data
        held = int(data.metrics.get("step", -1))
        self.artifacts.attach(self.client, run.info.run_id, data.tags, held)
        return held

    def send(self, records: list[Entry]) -> None:
        from mlflow.entities import Metric

        now, metrics = int(time.time() * 1000), []
        for record in records:
            step = int(record["step"])
            timestamp = self.unconfirmed.setdefault(step, now)
            # The client cuts a batch into requests, and `step` says that the rest of its record has arrived.
            names = sorted(record, key=lambda name: name == "step")
            metrics += [Metric(_allowed(name), float(record[name]), timestamp, step) for name in names]
        self.client.log_batch(self.run_id, metrics, synchronous=True)
        self.unconfirmed = {later: timestamp for later, timestamp in self.unconfirmed.items() if later > step}
        self.artifacts.put(records)

    def close(self, outcome: Outcome) -> None:
        self.client.set_terminated(self.run_id, STATUS[outcome])
        self.artifacts.finish()

    def reset(self) -> None:
        """There is nothing to release, and the MLflow run is still running."""

    def _find_run(self) -> Any:
        """None also if the run is in another store, or has been deleted."""
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(self.run_id) if self.run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None


@functools.cache
def _limit_our_requests() -> None:
    """Give the tracker's thread a short time limit and no retries, whose delays MLflow draws from `random`.

    MLflow offers only environment variables for this, which would also change the user's own calls.
    """
    from mlflow.store.artifact import http_artifact_repo
    from mlflow.utils import rest_utils

    request = rest_utils.http_request

    @functools.wraps(request)
    def limited(*args: object, **options: object) -> object:
        if threading.current_thread().name == MlflowTracker.section:
            options["max_retries"] = 0
            options["timeout"] = int(os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", REQUEST_SECONDS))
        return request(*args, **options)

    rest_utils.http_request = http_artifact_repo.http_request = limited


def _sqlite_uri(path: Path) -> str:
    """In a URL, `?` would end the path. SQLAlchemy reads escapes there from version 2.1 on."""
    from sqlalchemy.engine import make_url

    for uri in (f"sqlite:///{path}", f"sqlite:///{quote(str(path))}"):
        if make_url(uri).database == str(path):
            return uri
    raise ValueError(f"this SQLAlchemy cannot open {path}. Upgrade it, or set mlflow.tracking_uri")


def _allowed(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain relative path."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w/.\- ]", "_", name).split("/"))[:250]


def _flatten(values: dict[str, object], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[_allowed(f"{prefix}{key}")] = (value if isinstance(value, str) else json.dumps(value))[:6000]
    return flat
