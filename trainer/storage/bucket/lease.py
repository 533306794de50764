"""One job at a time in a run: by an object that only its holder's conditional writes can renew."""

import errno
import json
import logging
import os
import socket
import threading
import time
import uuid
from contextlib import suppress

from trainer.aliases import Json
from trainer.errors import DiskError, UserError
from trainer.progress import note_progress
from trainer.storage.bucket.client import Bucket, Object
from trainer.storage.bucket.errors import Conflict
from trainer.storage.bucket.fetch import LEASE

logger = logging.getLogger("surefoot")

LEASE_SECONDS = 30.0
"""A lease that has not been renewed for this long may be taken."""
RENEWALS = 6
"""In that time."""
REQUEST_SECONDS = 10


class LeaseHeld(Exception):
    """Its message says by whom."""


class Lease:
    """Every rank of a job has one with the same `job`. Rank 0 acquires and renews it, and the others `check`."""

    def __init__(self, bucket: Bucket, job: str) -> None:
        self.bucket = Bucket(bucket.url, REQUEST_SECONDS, bucket.health)
        self.job = job
        self.is_lost = False
        self._held: Object | None = None
        self._renewed_at = 0.0
        self._stop: threading.Event | None = None
        """Of the thread that renews it. None while it is released."""
        self._writing = threading.RLock()

    def acquire(self) -> None:
        body, found = self._read()
        if found and body.get("seconds") and body.get("process") != _this_process():
            found = self._wait_for_expiry(body, found)
        self._held = found
        try:
            self.hold()
        except DiskError:
            if not self.is_lost:
                raise
            raise LeaseHeld(self._read()[0].get("holder", "another job")) from None
        self._try_conditions()

    def hold(self) -> None:
        """Also after `release`, if no other job has had it since."""
        if self._stop is None:
            self._stop = threading.Event()
            try:
                self.renew()
            except BaseException:
                self._stop = None
                raise
            self._thread = threading.Thread(target=self._keep_renewing, args=(self._stop,), name="lease", daemon=True)
            self._thread.start()

    @property
    def is_held(self) -> bool:
        return self._stop is not None

    def release(self) -> None:
        """If the store cannot be reached, it expires instead."""
        if (stop := self._stop) is not None:
            self._stop = None
            stop.set()
            self._thread.join(REQUEST_SECONDS)

    def renew(self) -> None:
        """No other job has had the run until now, or this raises."""
        with self._writing:
            self.raise_if_lost()
            began, body = _now(), self._body()
            try:
                self._held = self.bucket.put_if(LEASE, body, self._held)
            except Conflict:  # A try whose answer was lost, or that arrived late, may be what is in the way.
                stored, found = self._read()
                self.is_lost = stored.get("job") != self.job
                self._held = found
                return self.renew()
            self._renewed_at = began

    def ensure(self) -> None:
        """Before each change to the bucket: for some seconds more, no other job can take it."""
        self.raise_if_lost()
        if not self.is_held or _now() - self._renewed_at > LEASE_SECONDS / 2:
            self.renew()

    def check(self) -> None:
        self.is_lost = self.is_lost or self._read()[0].get("job") != self.job
        self.raise_if_lost()

    def probe(self) -> Object:
        """Write, read and delete an object, which tries this rank's rights and tells the store's time."""
        name = f"{LEASE}.{uuid.uuid4().hex}"
        self.bucket.put(name, b"", lambda: None)
        found = self.bucket.get(name)[1]
        self.bucket.delete(name, lambda: None)
        return found

    def raise_if_lost(self) -> None:
        if self.is_lost:
            problem = "was taken over by another job while this one could not renew its lease, so this one ends."
            raise DiskError(errno.ESTALE, f"{self.bucket.url} {problem}")

    def _wait_for_expiry(self, body: Json, found: Object) -> Object | None:
        """By the store's own clock, since two machines' may differ. Its times are in whole seconds."""
        age = (self.probe().modified - found.modified).total_seconds() - 1
        left = min(body["seconds"], LEASE_SECONDS * 2) - max(0, age)
        if left > 0:
            logger.info(f"Waiting up to {left:.0f} s for the lease of {body.get('holder')} to expire.")
        deadline = time.monotonic() + left
        while time.monotonic() < deadline:
            time.sleep(min(1.0, body["seconds"] / RENEWALS))
            note_progress("waiting for the lease")
            now, latest = self._read()
            if not now.get("seconds"):
                return latest
            if now != body:
                raise LeaseHeld(now.get("holder", "another job"))
        return found

    def _try_conditions(self) -> None:
        """Some stores take a condition and ignore it."""
        with self._writing:
            assert self._held is not None
            for wrong in (None, self._held._replace(etag='"0"', version=self._held.version and "1")):
                with suppress(Conflict):
                    self._held = self.bucket.put_if(LEASE, self._body(), wrong)
                    raise UserError(f"The store of {self.bucket.url} ignores conditional writes, which a run needs.")

    def _keep_renewing(self, stop: threading.Event) -> None:
        while not stop.wait(LEASE_SECONDS / RENEWALS) and not self.is_lost:
            self._try_to_renew()
        self._try_to_renew()  # The release. Python 3.12 could start no thread for it at the process's exit.

    def _try_to_renew(self) -> None:
        with suppress(OSError, UserError):  # The next change to the bucket meets the same error, and tells it.
            self.renew()

    def _body(self) -> bytes:
        holder = {"holder": f"process {os.getpid()} on {socket.gethostname()}", "process": _this_process()}
        seconds = LEASE_SECONDS if self.is_held else 0
        return json.dumps({**holder, "job": self.job, "seconds": seconds, "write": uuid.uuid4().hex}).encode()

    def _read(self) -> tuple[Json, Object | None]:
        try:
            data, found = self.bucket.get(LEASE)
        except FileNotFoundError:
            return {}, None
        with suppress(ValueError, TypeError):
            return dict(json.loads(data)), found
        return {}, found


_IMPORTED = uuid.uuid4().hex


def _this_process() -> str:
    """A new trainer, as in a notebook, takes over at once from an earlier one."""
    return f"{_IMPORTED}.{os.getpid()}"


def _now() -> float:
    """Unlike the monotonic clock, this one runs while a machine is suspended."""
    return time.time()
