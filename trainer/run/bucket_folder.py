"""A run folder whose `output_dir` is a URL."""

import atexit
import hashlib
import math
import os
import tempfile
import threading
import time
import uuid
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path

from trainer.config import Recipe
from trainer.errors import UserError
from trainer.parallel.distributed import DistContext
from trainer.run.folder import EVENTS, RESERVED, RunFolder, is_event, parse_line
from trainer.storage import atomic
from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.fetch import LEASE, list_run
from trainer.storage.bucket.lease import Lease, LeaseHeld
from trainer.storage.bucket.mirror import Mirror
from trainer.storage.bucket.storage import BucketStorage
from trainer.storage.storage import Storage
from trainer.urls import clean_url, is_bucket_url, stand_in

PUBLISH_SECONDS = 60
"""Between uploads of the records, when no event or save brings one about."""
FAREWELL_SECONDS = 15
"""For the uploads of a run that has failed."""
MOST_OF_OTHERS = 1 << 30


def open_run_folder(args: Recipe, world: DistContext) -> RunFolder:
    return (BucketFolder if is_bucket_url(args.output_dir) else RunFolder)(args, world)


class BucketFolder(RunFolder):
    """`path` is a temporary folder of this rank's own. Rank 0's is a copy of the run, and is mirrored in the bucket."""

    mirror: Mirror | None = None

    def checkpoint_storage(self) -> Storage:
        return BucketStorage(self.path / "checkpoints", self.world, self.bucket, self.lease, self.mirror)

    def lock(self) -> None:
        if self.mirror and not self.lease.is_held:
            self.locked_at = time.monotonic()
        self.world.run_on_rank0(self.lease.hold)

    def unlock(self) -> None:
        if self.mirror and self.lease.is_held:
            with suppress(OSError, UserError):  # The run has ended on this error already.
                wait([self.mirror.publish()], FAREWELL_SECONDS)
            self.lease.release()

    def sync(self, name: str) -> None:
        self._is_due = True
        if threading.get_ident() == self._thread:  # A tracker's thread might meet the folder in the middle of a change.
            self.publish_if_due()

    def publish(self, block: bool = False) -> None:
        if self.mirror:
            self._is_due, self._published_at = False, time.monotonic()
            done = self.mirror.publish()
            if block or not self.lease.is_held:  # Outside `train`, the process may end next.
                done.result()

    def publish_if_due(self) -> None:
        """While an upload is under way, changes gather for the next."""
        if self.mirror:
            self.mirror.raise_if_failed()
            is_due = self._is_due or time.monotonic() - self._published_at > PUBLISH_SECONDS
            if is_due and self.mirror.latest.done():
                self.publish()

    def _place(self) -> Path:
        url = clean_url(self.args.output_dir, "output_dir")
        self._is_due, self._published_at, self._thread = False, time.monotonic(), threading.get_ident()
        job = self.world.run_on_rank0(lambda: uuid.uuid4().hex)
        self.world.run_on_all_ranks(lambda: self._connect(url, job))
        self.world.run_on_rank0(self._check_ours)
        self.world.run_on_rank0(self._take_lock)
        where = repr([url, *map(os.environ.get, ("AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ACCOUNT_NAME"))])
        start = f"surefoot-run-{hashlib.sha256(where.encode()).hexdigest()[:16]}-"
        for earlier in Path(tempfile.gettempdir()).glob(f"{start}*"):  # of jobs that were killed on this machine
            if job not in earlier.name:
                atomic.discard_copy(earlier)
        self._temporary = Path(tempfile.mkdtemp(prefix=f"{start}{job}-")).resolve()
        atexit.register(atomic.discard_copy, self._temporary)
        atexit.register(self.unlock)
        path = stand_in(self._temporary, url)
        path.mkdir(parents=True)
        try:
            self.world.run_on_all_ranks(self.lease.probe)  # A lack of rights should not show at the first save.
            self.world.run_on_rank0(lambda: self._fetch(path))
        except BaseException:
            self.lease.release()
            raise
        return path

    def _open(self) -> None:
        try:
            self.world.run_on_rank0(self._prepare)
        except BaseException:
            self.lease.release()
            raise
        self.bucket.health.patience = math.inf

    def _connect(self, url: str, job: str) -> None:
        self.bucket = Bucket(url)
        self.lease = Lease(self.bucket, job)

    def _check_ours(self) -> None:
        objects, url = list_run(self.bucket), self.bucket.url
        if LEASE in objects:
            return
        if EVENTS in objects and objects[EVENTS].bytes:  # a run that was copied here
            head = self.bucket.read(EVENTS, 0, min(1 << 16, objects[EVENTS].bytes), None)
            if is_event(parse_line(head.partition(b"\n")[0]) or {}):
                return
        if taken := sorted({name.partition("/")[0] for name, each in objects.items() if each.bytes} & {*RESERVED}):
            problem = f"is {url}, which is not a run folder, and a run would replace its {taken[0]}."
            raise self.args.error("output_dir", f"{problem} Name another folder.")
        if (size := sum(each.bytes for each in objects.values())) > MOST_OF_OTHERS:
            problem = f"is {url}, which holds {size / 2**30:,.1f} GiB of other files. Each start would download them."
            raise self.args.error("output_dir", f"{problem} Name an empty folder.")

    def _take_lock(self) -> None:
        try:
            self.lease.acquire()
        except LeaseHeld as holder:
            problem = f"is {self.bucket.url}, which another run is using ({holder}). Stop it, or name another folder."
            raise self.args.error("output_dir", problem) from None
        except BaseException:
            self.lease.release()
            raise

    def _fetch(self, path: Path) -> None:
        self.mirror = Mirror(self.bucket, path, self.lease, self._temporary)
