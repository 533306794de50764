"""`Storage` for the checkpoints of a run in a bucket. The ranks share no disk."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from trainer.parallel.distributed import CpuGroup
from trainer.storage import atomic
from trainer.storage.bucket.client import Bucket, Upload
from trainer.storage.bucket.fetch import OF_ONE_RANK, fetch
from trainer.storage.bucket.folders import Folder, for_each
from trainer.storage.bucket.lease import Lease
from trainer.storage.bucket.mirror import Mirror
from trainer.storage.bucket.pointer import Pointer
from trainer.storage.manifest import MANIFEST, Entry, write_manifest
from trainer.storage.storage import Storage

T = TypeVar("T")


class BucketStorage(Storage):
    """Entries are listed, set aside and removed in rank 0's copy, and its mirror does the same in the bucket."""

    def __init__(self, root: Path, ranks: CpuGroup, run: Bucket, lease: Lease, mirror: Mirror | None) -> None:
        """`root` lies directly in the run folder. Only rank 0 has a `mirror`."""
        super().__init__(root, ranks)
        self.bucket = run.within(root.name)
        self.lease = lease
        self.mirror = mirror
        self.remote = self
        self._filling = self.bucket
        self._uploaded: dict[str, Entry] = {}

    @property
    def is_failing(self) -> bool:
        return bool(self.bucket.health.failing)

    def open(self, name: str) -> Path:
        def fetch_own() -> None:
            with self.mirror.matching(f"{self.root.name}/{name}") if self.mirror else nullcontext():
                fetch(entry, self.path(name), entry.list(), for_loading=True)

        entry = self.bucket.within(name)
        self.ranks.run_on_rank0(lambda: self._mirror.publish().result())
        self.ranks.run_on_all_ranks(fetch_own)
        return self.path(name)

    @contextmanager
    def commit(self, name: str, ranks: CpuGroup) -> Iterator[Path]:
        """Shards go straight to the bucket, through `create`. What is written into the folder follows them."""
        self._filling, self._uploaded = self.bucket.within(name), {}
        self.root.mkdir(parents=True, exist_ok=True)
        ranks.run_on_rank0(lambda: self._begin(name))
        with atomic.scratch(self.root, name) as folder:
            yield folder
            parts = ranks.run_on_all_ranks(lambda: self._upload_files(folder))
            ranks.run_on_rank0(lambda: self._finish(name, folder, parts))

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with self._filling.create(name, self.lease.check) as upload:
            yield cast(BinaryIO, upload)
        self._note(name, upload)

    def retrying(self, attempt: Callable[[], T]) -> T:
        return self.bucket.retrying(attempt)

    @property
    def _mirror(self) -> Mirror:
        assert self.mirror is not None
        return self.mirror

    def _begin(self, name: str) -> None:
        """The records up to this step go first. An entry of this name waits under another, in case of a kill."""
        if self.path(name).exists():
            atomic.hold_back(self.path(name))
            self._mirror.publish()
        self._mirror.latest.result()
        folder = Folder(self._filling)
        for inner in list(folder.objects):
            if inner in folder.entries or inner == folder.manifest:  # Someone has put it there since the start.
                folder.keep(inner, self.lease.ensure)
        folder.open_for_change(folder.entries, self.lease.ensure, more_will_come=True)

    def _upload_files(self, folder: Path) -> dict[str, Entry]:
        def upload(path: Path) -> None:
            name = path.relative_to(folder).as_posix()
            self._note(name, self._filling.upload(name, path, path.stat().st_size, self.lease.check))

        for_each(upload, filter(Path.is_file, folder.rglob("*")))
        return self._uploaded

    def _finish(self, name: str, folder: Path, parts: list[dict[str, Entry]]) -> None:
        write_manifest(folder, parts)
        self._filling.put(MANIFEST, (folder / MANIFEST).read_bytes(), self.lease.renew)
        Folder(self._filling, {}).close(self.lease.ensure)
        for inner, entry in (item for part in parts for item in part.items()):
            if OF_ONE_RANK.fullmatch(inner):
                Pointer(f"{self._filling.url}/{inner}", entry["bytes"], None, entry["sha256"]).write(folder / inner)
        with self._mirror.matching(f"{self.root.name}/{name}"):
            atomic.replace_copy(self.path(name), folder)
        atomic.drop_held_back(self.path(name))

    def _note(self, name: str, upload: Upload) -> None:
        self._uploaded[name] = {"bytes": upload.size, "sha256": upload.digest.hexdigest()}
