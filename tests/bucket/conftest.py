import os
import tempfile

import pytest

from tests.bucket.store import Store
from tests.runs import recipe, train, write_rows
from trainer.storage.bucket import client

RUN = dict(train__max_steps=6, checkpoint__save_steps=2, checkpoint__hf_steps=3, checkpoint__keep_last=2)
RUN |= dict(data__eval="rows.jsonl", eval__eval_steps=2, eval__best_metric="loss", model__fast_path=False)


def run_recipe(output_dir, model=None, **changes):
    return recipe(output_dir, "rows.jsonl", model, **RUN | changes)


@pytest.fixture(scope="session")
def server():
    store = Store()
    yield store
    store.server.shutdown()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The same run on a disk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("unbroken"))
        write_rows("rows.jsonl")
        train(run_recipe("run"))
    return home / "run"


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    """With a new bucket. The working directory has the data."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(client, "WARN_AFTER_SECONDS", 0.2)
    monkeypatch.setattr(client, "LONGEST_PAUSE", 0.1)
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.02)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    write_rows("rows.jsonl")
    server.new_bucket()
    yield server
    server.fault = None
