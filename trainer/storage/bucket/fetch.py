"""A local copy of what lies under a URL. Large files stay in the bucket, behind pointers."""

import fcntl
import functools
import itertools
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer.errors import local_path, writing
from trainer.storage import atomic
from trainer.storage.bucket.client import Bucket, Object
from trainer.storage.bucket.folders import MANIFESTS, MARKER, Folder, folders_with, for_each, inside
from trainer.storage.bucket.pointer import Pointer
from trainer.storage.manifest import MANIFEST
from trainer.storage.ownership import ABOUT
from trainer.urls import clean_url, is_bucket_url, stand_in

LEASE = ".surefoot.lease"
COPIES = "surefoot-copies-"
ALWAYS_COPIED = (ABOUT, "config.yaml")
OF_ONE_RANK = re.compile(r"__\d+_\d+\.distcp|rank_\d+\.pt")
NEVER_COPIED = re.compile(r"profiler/.*|.*\.distcp")


def local_copy(given: str | Path, what: str, for_loading: bool = True) -> Path:
    """A checkpoint or a model that this rank can read: `given`, or for a URL a copy that lasts for the process."""
    if not is_bucket_url(given):
        return local_path(given, what, takes_buckets=True)
    bucket = Bucket(clean_url(str(given), what))
    objects, folder = bucket.list(), place_for(bucket.url)
    is_one = objects.keys() & {*MANIFESTS, ABOUT, "config.json", "adapter_config.json"}
    if objects and not is_one:  # It may be vast, and its names are enough to say what is wrong.
        atomic.replace_copy(folder, None)
        for name in itertools.islice(filter(lambda name: name.endswith(MANIFESTS), objects), 1000):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
    else:
        fetch(bucket, folder, objects, for_loading)
    return folder


def run_copy(given: str | Path, what: str, records_only: bool = False) -> Path:
    """As `local_copy`, for a run folder. Its checkpoints can be verified there, but not loaded."""
    if not is_bucket_url(given):
        return local_path(given, what, takes_buckets=True)
    bucket = Bucket(clean_url(str(given), what))
    records = {name: each for name, each in bucket.list(deep=False).items() if name.endswith(".jsonl")}
    fetch(bucket, place_for(bucket.url), records if records_only or "events.jsonl" not in records else list_run(bucket))
    return place_for(bucket.url)


def list_run(bucket: Bucket) -> dict[str, Object]:
    """Without the objects of other runs that lie inside it, which have leases of their own."""
    objects = bucket.list()
    inner_runs = tuple(f"{folder}/" for folder in folders_with([LEASE], objects) if folder)
    return {name: each for name, each in objects.items() if not name.startswith(inner_runs)}


def place_for(url: str) -> Path:
    """Where this process keeps its copy of `url`. Copies lie beside one another as their originals do."""
    return stand_in(Path(_temporary_folder().name).resolve(), url)


def fetch(bucket: Bucket, target: Path, objects: dict[str, Object], for_loading: bool = False) -> None:
    """Make `target` a copy of `objects`, or remove it if there are none.

    The files of checkpoints and exports become pointers. If `bucket` is itself one, and it is `for_loading`, only its
    shards do, of which each rank reads a part.
    """
    objects = {name: each for name, each in objects.items() if not name.startswith(LEASE)}
    pointers: dict[str, str | None] = {name: None for name in objects if NEVER_COPIED.fullmatch(name)}
    for path in folders_with((*MANIFESTS, MARKER), objects):
        names = inside(path, objects)
        folder = Folder(bucket.within(path) if path else bucket, {name: objects[names[name]] for name in names})
        for name in folder.leftovers():
            del objects[names[name]]
        for name in (folder.entries.keys() & names) - {*ALWAYS_COPIED}:
            if path or not for_loading or OF_ONE_RANK.fullmatch(name) or name == ".metadata":
                is_trusted = folder.manifest == MANIFEST or folder.is_as_written(name)  # or verified later
                pointers[names[name]] = folder.entries[name]["sha256"] if is_trusted else None

    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.scratch(target.parent, f"{target.name}.copy") as new:
            for name in objects.keys() & pointers:
                found = objects[name]
                Pointer(f"{bucket.url}/{name}", found.bytes, found.etag, pointers[name]).write(new / name)
            for_each(_downloader(bucket, objects, new), objects.keys() - pointers)
            atomic.replace_copy(target, new if objects else None)


def _downloader(bucket: Bucket, objects: dict[str, Object], folder: Path) -> Callable[[str], None]:
    def download(name: str) -> None:
        found, path = objects[name], folder / name
        # A live run deletes objects, and some tools make an empty one for an empty folder.
        with suppress(FileNotFoundError):
            data = bucket.get(name)[0] if found.bytes < 256 << 20 else None
            path.parent.mkdir(parents=True, exist_ok=True)
            if data is not None:
                path.write_bytes(data)
            else:
                with bucket.open(name, found.bytes, found.etag) as source, path.open("wb") as file:
                    shutil.copyfileobj(source, file)

    return download


@functools.cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """It is locked and then marked. So one that is marked and not locked is a killed process's, and goes."""
    mark = f".locked-on-{socket.gethostname()}"  # On a shared disk, another node's lock may not show.
    for other in Path(tempfile.gettempdir()).glob(f"{COPIES}*"):
        with suppress(OSError):
            if (other / mark).exists():
                os.close(_lock(other))
                atomic.discard_copy(other)
    own = tempfile.TemporaryDirectory(prefix=COPIES, ignore_cleanup_errors=True)
    with suppress(OSError):  # Where there are no locks, nothing is cleared away either.
        _lock(Path(own.name))
        Path(own.name, mark).touch()
    return own


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
