"""The bucket follows a local folder, while someone else works in it too. Small files stand for a model's."""

import os
from pathlib import Path

import pytest

from trainer import UserError
from trainer.storage import atomic
from trainer.storage.bucket import mirror
from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.lease import Lease
from trainer.storage.manifest import describe, write_sealed
from trainer.storage.ownership import EXPORT_MANIFEST

RUN = "oauth2 données/lr=1e-4+a%41"
"""A name that is hard to spell in a request, and looks like a request for credentials."""


def files_of(weights):
    return {"model.safetensors": weights, "config.json": b"config", "tokenizer.json": b"tokens"}


class Job:
    def __init__(self, store, folder):
        self.store, self.root = store, Path(folder, "run").absolute()
        bucket = Bucket(f"{store.url}/{RUN}")
        self.lease = Lease(bucket, folder)
        self.lease.acquire()
        self.mirror = mirror.Mirror(bucket, self.root, self.lease, self.root.parent)

    def export(self, name, weights):
        (new := self.root.parent / "new").mkdir(exist_ok=True)
        for file, data in files_of(weights).items():
            (new / file).unlink(missing_ok=True)
            (new / file).write_bytes(data)
        write_sealed(new / EXPORT_MANIFEST, {"files": {file: describe(new / file) for file in files_of(weights)}})
        atomic.copy(new, self.root / name)

    def publish(self):
        self.mirror.publish().result()

    def stored(self, folder):
        start = f"{RUN}/{folder}/"
        names = [name for name in self.store.names(start) if not name.endswith(EXPORT_MANIFEST)]
        return {name.removeprefix(start): self.store.get(name) for name in names}


@pytest.fixture
def start(store):
    jobs = []

    def start():
        if jobs:
            jobs[-1].lease.release()
        jobs.append(Job(store, f"machine {len(jobs)}"))
        return jobs[-1]

    yield start
    jobs[-1].lease.release()


def test_an_export_is_whole_whatever_has_been_done_to_the_one_before(store, start):
    job = start()
    for name in ("best", "hf/step_1"):
        job.export(name, b"first")
    atomic.point(job.root / "hf/latest", "step_1")
    job.publish()
    store.delete(f"{RUN}/best/tokenizer.json")
    for name in ("hf/step_1", "hf/latest"):
        store.put(f"{RUN}/{name}/config.json", b"edited config")

    for name in ("best", "hf/step_2"):
        job.export(name, b"second")
    atomic.point(job.root / "hf/latest", "step_2")
    job.publish()
    assert job.stored("best") == job.stored("hf/step_2") == files_of(b"second")
    assert job.stored("hf/latest") == files_of(b"second") | {"config.json.kept": b"edited config"}


def test_a_start_clears_away_only_what_its_own_cut_upload_has_left(store, start):
    job = start()
    job.export("best", b"first")
    job.publish()
    store.put(f"{RUN}/best/config.json", b"edited config")
    job = start()
    job.export("best", b"second")
    store.fault = lambda method, key, _: 403 if method == "PUT" and key.endswith(EXPORT_MANIFEST) else None
    with pytest.raises(UserError, match="refuses access"):
        job.publish()
    store.fault = None

    store.put(f"{RUN}/best/README.md", b"mine")
    saving = {".surefoot.lease": b"{}", "checkpoints/step_2/.surefoot.partial": b'{"others": []}'}
    saving["checkpoints/step_2/__0_0.distcp"] = b"shard"
    for name, data in saving.items():
        store.put(f"{RUN}/inner run/{name}", data)
    job = start()
    assert job.stored("best") == {"config.json.kept": b"edited config", "README.md": b"mine"}
    assert job.stored("inner run") == saving and not (job.root / "inner run").exists()


def test_an_export_that_is_set_aside_is_a_copy_of_its_own_objects(store, start):
    job = start()
    for step in (1, 2):
        job.export(f"hf/step_{step}", b"weights %d" % step)
    job.publish()
    job = start()
    store.put(f"{RUN}/hf/step_1/config.json", b"edited config")
    for step in (1, 2):
        atomic.quarantine_export(job.root / f"hf/step_{step}")
    job.publish()
    assert job.stored("hf/step_1.superseded") == files_of(b"weights 1") | {"config.json": b"edited config"}
    assert job.stored("hf/step_2.superseded") == files_of(b"weights 2")
    assert job.stored("hf/step_1") == job.stored("hf/step_2") == {}


def test_an_uploaded_export_leaves_the_disk_and_can_still_be_copied(start):
    job, weights = start(), os.urandom(mirror.EVICT_ABOVE_BYTES + 1)
    job.export("hf/step_1", weights)
    job.publish()
    job.publish()
    assert (job.root / "hf/step_1/model.safetensors").stat().st_size < 1000
    atomic.copy(job.root / "hf/step_1", job.root / "best")
    job.publish()
    assert job.stored("best") == job.stored("hf/step_1") == files_of(weights)


def test_no_file_of_the_local_copy_looks_unused_to_a_cleaner(store, start, monkeypatch):
    for name in ("notes/", "notes/a.txt"):  # A web console makes an object for a folder.
        store.put(f"{RUN}/{name}", b"" if name.endswith("/") else b"mine")
    job = start()
    notes = job.root / "notes/a.txt"
    os.utime(notes, ns=(0, notes.stat().st_mtime_ns))
    monkeypatch.setattr(mirror, "TOUCH_SECONDS", 0)
    store.requests.clear()
    job.publish()
    assert notes.stat().st_atime >= notes.stat().st_mtime
    assert [key for _, key, _ in store.requests if ".lease" not in key] == []


def test_an_object_that_the_client_cannot_name_is_no_outage(store):
    store.put("run/a//b", b"")
    with pytest.raises(UserError, match="Rename it"):
        Bucket(f"{store.url}/run").list()
