"""The temporary folder that takes the run folder's place."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

from trainer.errors import UserError
from trainer.parallel.distributed import CpuGroup
from trainer.run.folder import EVENTS
from trainer.storage import atomic

T = TypeVar("T")

LARGEST_COPY = 256 * 2**20
"""Bytes. A callback may read what the recipe names in the run folder, so it gets a copy."""


class Scratch:
    def __init__(self, run: Path, path: Path, ranks: CpuGroup) -> None:
        self.run = Path(os.path.realpath(run))
        self.path = path
        self.ranks = ranks
        self._spellings = (Path(os.path.abspath(run)), self.run)
        self._given = str(run)

    def redirect(self, value: T) -> T:
        """Paths into the run folder, such as `${output_dir}/samples`, follow it. All ranks call this together."""
        if isinstance(value, dict):
            return cast(T, {key: each if key == "_target_" else self.redirect(each) for key, each in value.items()})
        if isinstance(value, list):
            return cast(T, [self.redirect(each) for each in value])
        if isinstance(value, str) and self._is_path(value) and (inner := self.within_run(value)) is not None:
            if any((self.run / inner / name).is_file() for name in ("config.json", "adapter_config.json")):
                return value  # a model, which is only read
            self.ranks.run_on_rank0(lambda: self._copy(inner))
            return cast(T, str(self.path / inner))
        return value

    def within_run(self, path: str | Path) -> Path | None:
        """`path` from the run folder on, if it leads there with links followed or without."""
        given = os.path.expanduser(path)
        for spelt in (Path(os.path.abspath(given)), Path(os.path.realpath(given))):
            for run in self._spellings:
                if spelt.is_relative_to(run):
                    return spelt.relative_to(run)
        return None

    def _is_path(self, value: str) -> bool:
        """In the run folder, any word would pass for a path into it."""
        if "\0" in value or "://" in value:
            return False
        if self.within_run(Path.cwd()) is None or os.path.isabs(value) or value.startswith("~"):
            return bool(value)
        return f"{value}/".startswith((f"{self._given}/", "./", "../")) or os.path.isfile(value)

    def _copy(self, inner: Path) -> None:
        source, target = self.run / inner, self.path / inner
        if not inner.parts or inner.parts[0] in ("checkpoints", ".lock") or target.exists():
            return
        if source.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.mkdir()
        files = [each for each in (source, *source.rglob("*")) if each.is_file()]
        if sum(each.stat().st_size for each in files) <= LARGEST_COPY:
            for file in files:
                _copy_file(file, self.path / file.relative_to(self.run))


@contextmanager
def scratch_for(run: Path, ranks: CpuGroup) -> Iterator[Scratch]:
    """All ranks call this together."""
    own = tempfile.TemporaryDirectory(prefix="surefoot-replay-", ignore_cleanup_errors=True) if not ranks.rank else None
    try:
        path = Path(ranks.run_on_rank0(lambda: own.name if own else ""))
        if not all(ranks.all_gather_object(path.is_dir())):
            raise UserError(f"Not all ranks can see {path}. Set TMPDIR to a folder that all nodes share.")
        ranks.run_on_rank0(lambda: _copy_file(run / EVENTS, path / EVENTS))  # It makes this a run folder.
        yield Scratch(run, path, ranks)
        ranks.all_gather_object(None)  # No rank uses it any more.
    finally:
        if own:
            own.cleanup()


def _copy_file(source: Path, target: Path) -> None:
    """Without its permissions, since the run folder may be read-only."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_file(target, source.read_bytes(), is_ours=lambda _: False)
