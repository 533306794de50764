"""An export to a URL."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import UserError, local_path
from trainer.parallel.distributed import CpuGroup
from trainer.storage import atomic
from trainer.storage.bucket.changes import Changes
from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.fetch import place_for
from trainer.storage.bucket.folders import Folder
from trainer.storage.bucket.tree import Scanner, Tree
from trainer.urls import as_url, clean_url, is_bucket_url


@contextmanager
def export_place(given: str | Path, run: Path | None, ranks: CpuGroup) -> Iterator[Path]:
    """Where rank 0 writes an export. One for a URL is then uploaded, if it is outside the exporting `run`'s folder."""
    if not is_bucket_url(given):
        yield local_path(given, "The export's folder", takes_buckets=True)
        return
    url = clean_url(str(given), "The export's folder")
    if run is not None and f"{url}/".startswith(inside := f"{as_url(run)}/"):
        yield run / f"{url}/".removeprefix(inside)
        return
    folder = place_for(url)
    ranks.run_on_rank0(lambda: _make_way(url, folder))
    yield folder
    ranks.run_on_rank0(lambda: _upload(Bucket(url), folder))


def _make_way(url: str, local: Path) -> None:
    """Without a lease, nothing may be replaced but what an upload that was cut off has left."""
    folder = Folder(Bucket(url))
    if folder.objects.keys() - (leftovers := folder.leftovers()):
        raise UserError(f"{url} is not empty, so it is left alone. Name a new folder.")
    for name in leftovers:
        folder.bucket.delete(name, _go_ahead)
    atomic.replace_copy(local, None)


def _upload(bucket: Bucket, folder: Path) -> None:
    tree = Scanner(folder).scan()
    Changes(bucket, Tree(), tree, {name: folder / name for name in tree.files}, {}, _go_ahead, _go_ahead).apply()


def _go_ahead() -> None:
    pass
