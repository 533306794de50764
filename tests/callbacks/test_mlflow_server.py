"""A real MLflow server on loopback, which is frozen and thawed."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from callbacks import delivery
from tests.callbacks.readers import in_mlflow, mlflow_run, wait_until
from tests.callbacks.test_samples import Sampler
from tests.callbacks.test_tracker_samples import artifacts_in_mlflow
from tests.ranks import free_port
from tests.runs import At, assert_identical, exported, recipe, records, train
from trainer.config import to_yaml

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


class Server:
    def __init__(self, store, folder):
        self.port = free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        options = ["--host", "127.0.0.1", "--port", str(self.port), "--workers", "1", "--backend-store-uri", store]
        environment = dict(os.environ, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_MODEL_CATALOG_URI="")
        command = [sys.executable, "-m", "mlflow", "server", *options]
        self.process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True)

    def is_listening(self):
        assert self.process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def freeze(self, *_):
        """It still accepts connections, and acts on their requests once it is thawed."""
        os.killpg(self.process.pid, signal.SIGSTOP)

    def thaw(self, *_):
        os.killpg(self.process.pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def server(mlflow_store, tmp_path_factory):
    from mlflow import MlflowClient

    server = Server(mlflow_store, tmp_path_factory.mktemp("server"))
    try:
        wait_until(server.is_listening, 400)
        MlflowClient(server.uri).search_experiments()
        yield server
    finally:
        os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


def tracked(folder, data, server):
    """In an experiment that the server makes, so that artifacts go through it too."""
    mlflow = dict(mlflow__enabled=True, mlflow__tracking_uri=server.uri, mlflow__experiment="served")
    return recipe(folder, data, train__max_steps=8, **mlflow)


def run(folder, data, server, callbacks=()):
    """The seconds that it took, and the global generator's next number."""
    start = time.monotonic()
    train(tracked(folder, data, server), callbacks)
    return time.monotonic() - start, random.random()


def assert_each_step_once(server, folder):
    assert in_mlflow(server.uri, folder.name) == [(each["step"], each["loss"]) for each in records(folder)]
    assert len(records(folder)) == 8 and mlflow_run(server.uri, folder.name)[1].info.status == "FINISHED"


@pytest.fixture(scope="module")
def usual(server, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("usual")
    seconds, draw = run(folder, data, server)
    assert_each_step_once(server, folder)
    return folder, seconds, draw


def command(folder, data, server):
    """The seconds until the process is gone, which a thread or an exit handler could put off."""
    folder.with_suffix(".yaml").write_text(to_yaml(tracked(folder, data, server)))
    start = time.monotonic()
    subprocess.run([sys.executable, ROOT / "train.py", "--config", folder.with_suffix(".yaml")], check=True)
    return time.monotonic() - start


def test_the_command_exits_in_time_without_its_server_which_later_gets_each_step_once(tmp_path, data, server):
    usual_seconds = command(tmp_path / "answered", data, server)
    server.freeze()
    try:
        seconds = command(tmp_path / "unanswered", data, server)
    finally:
        server.thaw()
    print(f"the command took {seconds:.1f} s, against the usual {usual_seconds:.1f} s")
    assert seconds < usual_seconds + 60
    assert_identical(exported(tmp_path / "unanswered"), exported(tmp_path / "answered"))
    run(tmp_path / "unanswered", data, server)
    assert_each_step_once(server, tmp_path / "unanswered")


def test_a_run_ends_in_time_when_its_server_freezes_under_it(tmp_path, data, server, usual):
    folder, (usual_folder, usual_seconds, usual_draw) = tmp_path / "frozen", usual
    try:
        seconds, draw = run(folder, data, server, [At("on_step_begin", 3, server.freeze)])
    finally:
        server.thaw()
    print(f"the run took {seconds:.1f} s, against the usual {usual_seconds:.1f} s")
    assert seconds < usual_seconds + 60 and draw == usual_draw
    assert_identical(exported(folder), exported(usual_folder))
    for _ in range(2):
        run(folder, data, server)
        assert_each_step_once(server, folder)


def test_a_server_that_is_back_during_the_run_gets_each_step_once(tmp_path, data, server, usual, monkeypatch, caplog):
    def thaw_once_a_request_is_lost(trainer):
        wait_until(lambda: "mlflow failed" in caplog.text)
        monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT")
        server.thaw()

    def freeze(trainer):
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        server.freeze()

    monkeypatch.setattr(delivery, "FIRST_PAUSE", 0.5)
    callbacks = [At("on_step_begin", 3, freeze), At("on_step_begin", 6, thaw_once_a_request_is_lost)]
    assert run(tmp_path / "back", data, server, [*callbacks, Sampler()])[1] == usual[2]
    assert list(artifacts_in_mlflow(server.uri, "back")) == list(range(1, 9))
    assert_each_step_once(server, tmp_path / "back")
    assert "may lack records" not in caplog.text
