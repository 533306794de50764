"""Where an export may go, and what becomes of the one that is there."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from trainer.checkpoint.lineage import Lineage, read_lineage
from trainer.errors import UserError, writing
from trainer.parallel.distributed import CpuGroup
from trainer.storage import atomic
from trainer.storage.links import name_in_run
from trainer.storage.manifest import Entry, describe, is_as_written, write_sealed
from trainer.storage.ownership import (
    ABOUT,
    EXPORT_MANIFEST,
    is_checkpoint,
    is_export,
    read_best_label,
    read_object,
    take_inventory,
)

logger = logging.getLogger("surefoot")


@dataclass
class ExportTarget:
    path: Path
    step: int
    lineage: Lineage
    sources: Sequence[Path]
    """The folders that the model, its tokenizer and any frozen models come from."""
    frozen_digest: str
    """Of the frozen weights that have been loaded for this export."""
    run_folder: Path | None
    """Of the run that is exporting. None for `surefoot export`."""
    described: dict[str, Entry] = field(default_factory=dict)
    """The files whose writers have hashed them."""

    @contextmanager
    def staged(self, ranks: CpuGroup) -> Iterator[Path]:
        """A folder to write the export into. All ranks enter this together."""
        with writing(self.path):
            ranks.run_on_rank0(self._check)
            with atomic.staged(self.path, ranks) as folder:
                yield folder
                ranks.run_on_rank0(lambda: self._finish(folder))

    def _check(self) -> None:
        atomic.finish_replacing(self.path)
        if problem := self._find_problem():
            raise UserError(f"{self.path} {problem}, so it is left alone. Name a new folder.")

    def _find_problem(self) -> str | None:
        real = self.path.resolve()
        if any(real == source.resolve() for source in self.sources):
            return "holds a model or tokenizer that these weights were trained from"
        if is_checkpoint(real):
            return "is a checkpoint"
        if self._is_runs_own():
            return None
        if problem := self._stands_for_other(real) or self._stands_for_other(self.path.absolute()):
            return problem
        if real.exists() and not is_export(real):
            others = real.is_file() or any(not name.endswith(atomic.PARTIAL) for name in os.listdir(real))
            return "exists and is not an earlier export" if others else None
        return None

    def _stands_for_other(self, path: Path) -> str | None:
        """What a run means by this place, if not these weights. Any of the run's folders may be a link."""
        if read_best_label(path) and (name_in_run(path) or path).name == "best":
            return "is a run's best model"
        if numbered := re.fullmatch(r"step_(\d+)", path.name):
            step = int(numbered[1])
        elif path.name == "latest" and is_export(path):
            step = read_lineage(path)[1]
        else:
            return None
        home = name_in_run(path.parent) or path.parent
        if not (home.parent / "events.jsonl").exists():
            return None
        if home.name == "checkpoints":
            return "is where a run saves a checkpoint"
        if home.name == "hf" and step != self.step:
            return f"stands for a run's export of step {step}, and these weights are of step {self.step}"
        return None

    def _is_runs_own(self) -> bool:
        names = ("best", f"hf/step_{self.step}")
        return self.run_folder is not None and any(self.path == self.run_folder / name for name in names)

    def _finish(self, folder: Path) -> None:
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        known = {name: entry for name, entry in self.described.items() if is_as_written(folder / name, entry)}
        files = {name: known.get(name) or describe(path) for name, path in paths.items()}
        write_sealed(folder / EXPORT_MANIFEST, {"files": files, "lineage": self.lineage.to_dict(), "step": self.step})
        if is_export(self.path) and self._holds_last_copy():
            kept = atomic.quarantine_export(self.path.resolve())
            problem = "held weights whose checkpoint, or the base model that it needs, is gone or has changed"
            logger.warning(f"{self.path} {problem}. They are kept in {kept}.")

    def _holds_last_copy(self) -> bool:
        old, step = read_lineage(self.path)
        if (old, step) == (self.lineage, self.step):
            return False
        # A run replaces its own exports as it goes on. It has set aside at its start what must outlast that.
        if self.run_folder and old.run == self.lineage.run and (step <= self.step or self._is_runs_own()):
            return False
        output_dir = read_object(self.path / ABOUT).get("recipe", {}).get("output_dir", "")
        homes = [Path(output_dir).expanduser() / "checkpoints", self.path.resolve().parent.parent / "checkpoints"]
        homes += [self.lineage.checkpoint.parent] if self.lineage.checkpoint else []
        checkpoints = (home / f"step_{step}" for home in homes)
        return not any(_is_whole_checkpoint_of(each, old) and self._finds_base(each) for each in checkpoints)

    def _finds_base(self, checkpoint: Path) -> bool:
        """A checkpoint holds frozen weights only by reference, so without its base it cannot be exported again."""
        about = read_object(checkpoint / ABOUT)
        frozen = about.get("frozen")
        if not frozen or frozen["sha256"] == self.frozen_digest:
            return True
        name = os.path.expanduser(about["recipe"]["model"]["name_or_path"] or "")
        absolute = about.get("places", {}).get("model.name_or_path", [name])[0]
        folders = [Path(absolute if source == name else source) for source in frozen["sources"]]
        saved_at = (checkpoint / ABOUT).stat().st_mtime
        return all(_is_untouched_since(folder, saved_at) for folder in folders)


def _is_whole_checkpoint_of(folder: Path, lineage: Lineage) -> bool:
    if not is_checkpoint(folder) or read_lineage(folder)[0] != lineage:
        return False
    inventory = take_inventory(folder)
    return bool(inventory.ours) and not inventory.edited and not inventory.missing


def _is_untouched_since(model: Path, moment: float) -> bool:
    """By the time of the last change of status, which a copy or a move cannot bring along from an older file."""
    try:
        weights = [*model.glob("*.safetensors"), *model.glob("*.bin")]
        return bool(weights) and all(path.stat().st_ctime <= moment for path in (model, *weights))
    except OSError:
        return False
