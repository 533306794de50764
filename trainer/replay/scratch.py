"""The temporary folder that takes the run folder's place."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

from trainer.errors import UserError
from trainer.parallel.distributed import CpuGroup
from trainer.run.folder import EVENTS, RESERVED
from trainer.storage import atomic

logger = logging.getLogger("surefoot")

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
        self._copied: set[Path] = set()

    def redirect(self, value: T, models_too: bool) -> T:
        """Paths into the run folder, such as `${output_dir}/samples`, follow it. All ranks call this together."""
        if isinstance(value, dict):
            moved = {key: self.redirect(each, models_too) for key, each in value.items() if key != "_target_"}
            return cast(T, value | moved)
        if isinstance(value, list):
            return cast(T, [self.redirect(each, models_too) for each in value])
        if isinstance(value, str) and self._is_path(value) and (inner := self.within_run(value)) is not None:
            is_model = any((self.run / inner / name).is_file() for name in ("config.json", "adapter_config.json"))
            if is_model and (not models_too or inner.parts[:1] == ("checkpoints",)):
                return value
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
        if inner.parts[:1] in (("checkpoints",), (".lock",)) or inner in self._copied:
            return
        self._copied.add(inner)
        if source.parent.is_dir():
            target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            target.mkdir(exist_ok=True)
        files, size = [], 0
        for file in self._files_at(source):
            files.append(file)
            size += file.stat().st_size
            if size > LARGEST_COPY:
                advice = "If your code reads it, copy it out of the run folder and name that copy."
                logger.warning(f"{source} is too large to copy, so the replay goes without what it holds. {advice}")
                return
        for file in files:
            _copy_file(file, self.path / file.relative_to(self.run))

    def _files_at(self, source: Path) -> Iterator[Path]:
        """Of the run folder itself, only those that are not the run's own."""
        tops = [source]
        if source == self.run:
            tops = [each for each in source.iterdir() if each.name not in (*RESERVED, ".lock")]
        for top in tops:
            yield from filter(Path.is_file, [top] if top.is_file() else top.rglob("*"))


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
