"""Keeping `hf/`, `best/` and the records true to the checkpoints, and setting aside what no longer is."""

import hashlib
import logging
import os
import re
from pathlib import Path

from trainer.aliases import Json
from trainer.checkpoint.lineage import read_lineage
from trainer.checkpoint.provenance import Provenance
from trainer.config import Recipe, to_dict
from trainer.run.best import BestFolder, Label
from trainer.run.folder import METRICS, TRACKERS, Event, RunFolder
from trainer.storage import atomic
from trainer.storage.bucket.fetch import local_copy
from trainer.storage.manifest import describe, read_sealed
from trainer.storage.ownership import ABOUT, EXPORT_MANIFEST, is_export, read_best_label, read_object, take_inventory
from trainer.urls import as_url, is_bucket_url

logger = logging.getLogger("surefoot")

TEMPLATE = "chat_template.jinja"


class Results:
    """For rank 0 alone."""

    def __init__(self, folder: RunFolder, provenance: Provenance) -> None:
        self.folder = folder
        self.provenance = provenance
        self.best = BestFolder(folder.path)
        self.latest = folder.path / "hf" / "latest"

    def export_path(self, step: int) -> Path:
        return self.folder.path / "hf" / f"step_{step}"

    def check_sources(self, args: Recipe, sources: list[Path]) -> None:
        """A model that the run starts from must not lie where the run writes."""
        places = [self.best.path, self.latest, *map(self.export_path, self._exported_steps())]
        for source in sources:
            if any(source.resolve() == place.resolve() for place in places):
                problem = f"is {self.folder.path}, where the run would replace {source}, which it starts from."
                raise args.error("output_dir", f"{problem} Name another folder.")

    def point_latest(self, step: int) -> bool:
        """Make `hf/latest` the export of `step`. False if it was already."""
        export = self.export_path(step)
        if self.latest.is_symlink():
            if os.readlink(self.latest) == export.name:
                return False
        elif is_export(self.latest):
            if _manifest(self.latest) == _manifest(export) != {} and take_inventory(self.latest).is_whole:
                return False
            original = self.export_path(read_lineage(self.latest)[1])
            if not (take_inventory(original).is_whole and _checksums(original) == _checksums(self.latest)):
                kept = atomic.quarantine_export(self.latest)
                logger.warning(f"{self.latest} is not a copy of a whole {original.name}, so it is kept in {kept}.")
        atomic.point(self.latest, export.name)
        return True

    def quarantine_after(self, step: int, step_log: str) -> None:
        """The run goes back to `step` and may not come to the same results again, so the later ones are kept."""
        kept = []
        later = [self.export_path(each) for each in self._exported_steps() if each > step]
        for folder in (*later, self.best.path, *([] if self.latest.is_symlink() else [self.latest])):
            if is_export(folder) and read_lineage(folder)[1] > step:
                kept.append(atomic.quarantine_export(folder))
        if earlier := self._exported_steps():
            self.point_latest(earlier[-1])
        else:
            atomic.unpoint(self.latest)
        last_kept = -1 if self.provenance.state.is_unrecorded else step
        if any(record["step"] > last_kept for record in self.folder.records()):
            kept.append(atomic.quarantine_copy(self.folder.path / METRICS, "superseded"))
            if (self.folder.path / step_log).is_file():
                kept.append(atomic.quarantine_copy(self.folder.path / step_log, "superseded"))
        if any(line.step > last_kept for line in self.folder.samples.lines()):
            kept += [atomic.quarantine_copy(path, "superseded") for path in self.folder.samples.files()]
        # W&B and MLflow keep a step's first value, so under the old ids they would show nothing of the new run.
        if kept and step == 0 and (self.folder.path / TRACKERS).exists():
            kept.append(atomic.quarantine(self.folder.path / TRACKERS, "superseded"))
        if kept:
            names = ", ".join(os.path.relpath(path, self.folder.path) for path in kept)
            start = f"goes on from step {step}" if step else "has no checkpoint, and starts from nothing"
            logger.warning(f"The run in {self.folder.path} {start}. Its results of later steps are kept in {names}.")
            self.folder.event("set_aside", step, reason=f"results of later steps are kept in {names}")

    def restore_best(self, label: Label | None, other_run: Path | None) -> bool:
        """Make `best/` the export with `label` again, from here or from `other_run`. False if it is gone."""
        if label and other_run and other_run != self.folder.path and is_bucket_url(url := as_url(other_run)):
            for name in ("best", f".earlier_best/step_{label['step']}") if self.best.label() != label else ():
                if read_best_label(local_copy(f"{url}/{name}", "checkpoint.load_path")) == label:
                    break
        return self.best.go_back(label, self.provenance.state.settled_step, self.provenance.lineage.run, other_run)

    def why_stale(self, export: Path, step: int, exact: bool = True) -> str | None:
        """Why `export` is not what the run would write for `step` now. Unless `exact`, any attempt's will do."""
        args, lineage = self.provenance.args, self.provenance.lineage
        if not is_export(export):
            return "is missing"
        inventory = take_inventory(export)
        if not inventory.is_whole:
            return "has files that are missing or damaged"
        theirs, exported_at = read_lineage(export)
        if exported_at != step or theirs.run != lineage.run or (exact and theirs != lineage):
            return "holds other weights"
        old, new = _export_settings(read_object(export / ABOUT).get("recipe", {})), _export_settings(to_dict(args))
        if key := next((key for key in new if old.get(key) != new[key]), None):
            return f"was written with another {key}"
        listed = _manifest(export)
        template = getattr(self.provenance.tokenizer, "chat_template", None) if args.data.chat_template else None
        if isinstance(template, str) and (TEMPLATE in listed or TEMPLATE in inventory.ours):
            written = listed.get(TEMPLATE) or describe(export / TEMPLATE)["sha256"]
            if written != hashlib.sha256(template.encode()).hexdigest():
                return f"has another {TEMPLATE} than data.chat_template"
        for extra in map(Path, args.checkpoint.extra_files if listed else ()):
            for path in filter(Path.is_file, [extra, *extra.rglob("*")]):
                name = Path(extra.absolute().name, path.relative_to(extra)).as_posix()
                if listed.get(name) != describe(path)["sha256"]:
                    return f"has another {name} than checkpoint.extra_files"
        return None

    def _exported_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.folder.path.glob("hf/step_*"))
        return sorted(int(name[1]) for name in names if name and is_export(self.export_path(int(name[1]))))


def furthest_step(history: list[Event]) -> int | None:
    """The last step that the run has saved or ended at since it last went back. None if the events do not say."""
    furthest = None
    for event in history:
        if event["event"] in ("start", "resume", "save", "stop", "finish"):
            furthest = event["step"]
        elif event["event"] == "rollback":
            furthest = 0
    return furthest


def _manifest(export: Path) -> dict[str, str]:
    files = (read_sealed(export / EXPORT_MANIFEST) or {}).get("files", {})
    return {name: entry["sha256"] for name, entry in files.items()}


def _checksums(export: Path) -> dict[str, str]:
    """Release 1 wrote no manifest, so there the files are read."""
    return _manifest(export) or {name: describe(export / name)["sha256"] for name in take_inventory(export).ours}


def _export_settings(recipe: Json) -> Json:
    """The keys that a resume may change and that shape an export."""
    checkpoint, model = recipe.get("checkpoint", {}), recipe.get("model", {})
    is_adapter = bool(model.get("lora")) and not model["lora"].get("merge")
    return {
        "checkpoint.hf_dtype": checkpoint.get("hf_dtype"),
        "checkpoint.extra_files": sorted(Path(path).absolute().name for path in checkpoint.get("extra_files", ())),
        "data.chat_template": recipe.get("data", {}).get("chat_template"),
        "model.lora.merge": is_adapter,
        "model.name_or_path": model.get("name_or_path") if is_adapter else None,  # an adapter names its base
    }
