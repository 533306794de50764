"""The objects under one URL, through obstore. Errors that may pass are retried."""

from __future__ import annotations

import copy
import hashlib
import io
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeVar, cast

from trainer.config.extras import require_extra
from trainer.progress import note_progress
from trainer.storage.bucket.errors import Conflict, Outage, explain, no_credentials

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta, PutMode, WritableFile
    from obstore.store import ClientConfig, ObjectStore, RetryConfig
    from typing_extensions import Buffer

logger = logging.getLogger("surefoot")

T = TypeVar("T")

PART_BYTES = 32 << 20
"""S3 takes 10,000 parts, so an object may have 320 GiB."""
PARTS_AT_ONCE = 4
READ_BYTES = 8 << 20
LARGEST_COPY = 5 << 30
"""What S3 copies in one request."""
PATIENCE_SECONDS = 60.0
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
WARN_AFTER_SECONDS = 3.0
UNGUARDED_SECONDS = 10
"""For how long obstore itself tries a request again. It asks no guard, so this must be less than half a lease."""

opened: dict[str, Bucket] = {}
"""The buckets that the user has named to this process, by their roots. A pointer leads to no other."""


class Object(NamedTuple):
    bytes: int
    modified: datetime
    etag: str | None
    version: str | None


@dataclass
class Health:
    patience: float = field(default_factory=lambda: PATIENCE_SECONDS)
    """Seconds for which an outage is waited out."""
    has_worked: bool = False
    failing: set[int] = field(default_factory=set)
    """The threads that are waiting one out."""


class Bucket:
    """Names are relative to `url`."""

    def __init__(self, url: str, timeout: float = 300, health: Health | None = None) -> None:
        require_extra("obstore", "obstore", url)
        self.url = url
        self.root = "/".join(url.split("/")[:3])
        self.health = health or Health()
        self._store = _connect(self.root, timeout)
        if health is None:
            opened[self.root] = self.at(self.root)

    def at(self, url: str) -> Bucket:
        """Another place in the same bucket."""
        other = copy.copy(self)
        other.url = url
        return other

    def within(self, folder: str) -> Bucket:
        return self.at(f"{self.url}/{folder}")

    def list(self, deep: bool = True) -> dict[str, Object]:
        key = self._key("")

        def list_all() -> Sequence[ObjectMeta]:
            return self._store.list(key).collect() if deep else self._store.list_with_delimiter(key)["objects"]

        found = {each["path"].removeprefix(key).lstrip("/"): _as_object(each) for each in self._call("", list_all)}
        # Some tools make an empty object for each folder.
        folders = {name[:at] for name in found for at, letter in enumerate(name) if letter == "/"}
        return {name: each for name, each in found.items() if name and (each.bytes or name not in folders)}

    def get(self, name: str) -> tuple[bytes, Object]:
        def get() -> tuple[bytes, Object]:
            result = self._store.get(self._key(name))
            found = _as_object(result.meta)
            return bytes(result.bytes()), found

        return self._call(name, get)

    def read(self, name: str, start: int, end: int, etag: str | None) -> bytes:
        options: GetOptions = {"range": (start, end), "if_match": etag} if etag else {"range": (start, end)}
        key = self._key(name)
        data = self._call(name, lambda: bytes(self._store.get(key, options=options).bytes()), conditional=True)
        note_progress()
        return data

    def open(self, name: str, size: int, etag: str | None) -> BinaryIO:
        """For reading. With `etag`, an object that is replaced meanwhile is an error."""
        return cast(BinaryIO, io.BufferedReader(_Reader(self, name, size, etag), READ_BYTES))

    def put(self, name: str, data: bytes, guard: Callable[[], None]) -> None:
        """`guard` is called before each try of a change, and raises if this job may no longer make it."""
        self._call(name, lambda: self._store.put(self._key(name), data, use_multipart=False), guard)

    def put_if(self, name: str, data: bytes, expected: Object | None) -> Object:
        """A `Conflict` unless the object is as `expected`, or with None is absent."""
        known = {"e_tag": expected.etag, "version": expected.version} if expected else {}
        mode = cast("PutMode", {key: value for key, value in known.items() if value} if expected else "create")
        result = self._call(name, lambda: self._store.put(self._key(name), data, mode=mode), conditional=True)
        return Object(len(data), datetime.now(), result["e_tag"], result["version"])

    @contextmanager
    def create(self, name: str, guard: Callable[[], None]) -> Iterator[Upload]:
        """One try, for `retrying`. The object appears at the end, unless `guard` then raises."""
        import obstore

        key = self._key(name)
        upload = Upload(obstore.open_writer(self._store, key, buffer_size=PART_BYTES, max_concurrency=PARTS_AT_ONCE))
        yield upload
        if upload.error is None:
            guard()
        self._once(name, upload.complete)

    def upload(self, name: str, source: Path | Callable[[], BinaryIO], size: int, guard: Callable[[], None]) -> Upload:
        """The first `size` bytes of the source."""

        def attempt() -> Upload:
            with source() if callable(source) else source.open("rb") as file, self.create(name, guard) as upload:
                while block := file.read(min(READ_BYTES, size - upload.size)):
                    upload.write(block)
            return upload

        return self.retrying(attempt)

    def copy(self, source: str, name: str, size: int, guard: Callable[[], None]) -> None:
        if size > LARGEST_COPY:
            self.upload(name, lambda: self.open(source, size, None), size, guard)
        else:
            self._call(source, lambda: self._store.copy(self._key(source), self._key(name)), guard)

    def delete(self, name: str, guard: Callable[[], None]) -> None:
        try:
            self._call(name, lambda: self._store.delete(self._key(name)), guard)
        except FileNotFoundError:  # Some stores say so, as after a try whose answer was lost.
            return

    def retrying(self, attempt: Callable[[], T], conditional: bool = False) -> T:
        health, began, pause = self.health, time.monotonic(), FIRST_PAUSE
        try:
            while True:
                try:
                    return attempt()
                except Outage as outage:
                    waited = time.monotonic() - began
                    if (conditional and isinstance(outage, Conflict)) or waited >= health.patience:
                        raise
                    if waited >= WARN_AFTER_SECONDS:
                        if not health.failing:
                            logger.warning(f"{outage} Surefoot keeps trying.")
                        health.failing.add(threading.get_ident())
                note_progress()
                time.sleep(pause * (0.5 + os.urandom(1)[0] / 512))  # so that the ranks do not come back at once
                pause = min(2 * pause, LONGEST_PAUSE)
        finally:
            health.failing.discard(threading.get_ident())

    def _call(
        self, name: str, request: Callable[[], T], guard: Callable[[], None] = lambda: None, conditional: bool = False
    ) -> T:
        def attempt() -> T:
            guard()
            return self._once(name, request)

        return self.retrying(attempt, conditional)

    def _once(self, name: str, request: Callable[[], T]) -> T:
        from obstore.exceptions import BaseError

        try:
            result = request()
        except (BaseError, OSError) as error:
            raise explain(error, f"{self.url}/{name}".rstrip("/"), self.health.has_worked) from None
        self.health.has_worked = True
        return result

    def _key(self, name: str) -> str:
        return f"{self.url.removeprefix(self.root)}/{name}".strip("/")


class Upload(io.RawIOBase):
    """Hashes what it sends. An error waits for `complete`, since `torch.save` would turn it into another."""

    def __init__(self, writer: WritableFile) -> None:
        self.writer = writer
        self.digest = hashlib.sha256()
        self.size = 0
        self.error: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Buffer) -> int:
        view = memoryview(data).cast("B")
        self.size += len(view)
        for start in range(0, len(view) if self.error is None else 0, PART_BYTES):
            self.digest.update(part := bytes(view[start : start + PART_BYTES]))
            try:
                self.writer.write(part)
            except Exception as error:
                self.error = error
                break
            note_progress()
        return len(view)

    def complete(self) -> None:
        if self.error is not None:
            raise self.error
        self.writer.close()


class _Reader(io.RawIOBase):
    def __init__(self, bucket: Bucket, name: str, size: int, etag: str | None) -> None:
        self.bucket, self.key, self.size, self.etag = bucket, name, size, etag
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(max(1, min(PART_BYTES, self.size - self.position))), b""))

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        end = min(self.size, self.position + min(len(view), PART_BYTES))
        data = self.bucket.read(self.key, self.position, end, self.etag) if end > self.position else b""
        view[: len(data)] = data
        self.position += len(data)
        return len(data)


def _as_object(meta: ObjectMeta) -> Object:
    return Object(meta["size"], meta["last_modified"], meta["e_tag"], meta["version"])


def _connect(root: str, timeout: float) -> ObjectStore:
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    sources = ("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_", "AWS_SKIP_SIGNATURE")
    may_ask_machine = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"  # obstore does not heed it
    if root.startswith("s3:") and not may_ask_machine and not any(name.startswith(sources) for name in os.environ):
        raise no_credentials(root)
    options: ClientConfig = {"allow_http": True, "timeout": timedelta(seconds=timeout)}  # for an http:// endpoint
    # These few save a long upload from starting again for one part. `retrying` does the rest.
    retries: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(seconds=UNGUARDED_SECONDS), "backoff": {}}
    try:
        return from_url(root, client_options=options, retry_config=retries)
    except BaseError:
        raise no_credentials(root) from None
