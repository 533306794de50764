"""The run folder: whose it is, its lock, its recipe, and its JSON Lines files."""

import hashlib
import json
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from trainer.aliases import Json
from trainer.config import Recipe, to_yaml
from trainer.errors import local_path, writing
from trainer.parallel.distributed import DistContext
from trainer.run.file_system import find_unshared, try_file_system
from trainer.run.lock import LockHeld, RunLock
from trainer.run.sample_log import SampleLog
from trainer.storage import atomic
from trainer.storage.links import CLAIM, LINKABLE, claim
from trainer.storage.ownership import is_checkpoint
from trainer.storage.storage import Storage
from trainer.urls import as_url

logger = logging.getLogger("surefoot")

EVENTS, METRICS, RECIPE = "events.jsonl", "metrics.jsonl", "config.yaml"
Event = Json
"""A line of `events.jsonl`: its `time`, `event` and `step`, and details."""
TRACKERS = "trackers.jsonl"
METRIC_KEYS = ("epoch", "lr", "tokens|examples")
"""Every record has these beside its `step`, which tells it from a line that someone has added."""
RESERVED = (RECIPE, METRICS, EVENTS, TRACKERS, "checkpoints", "hf", "best")
"""Names that a run writes to. A folder in which anyone else uses one is refused.

`.earlier_best` is not among them, since `rm -r RUN/*` leaves it. Only what is proved to be ours is deleted there.
"""


class RunFolder:
    """Only rank 0 writes, so any rank may call these methods alone, but for the constructor and `lock`."""

    def __init__(self, args: Recipe, world: DistContext) -> None:
        self.args, self.world = args, world
        self.locked_at = time.monotonic()
        self.path = self._place()
        self.samples = SampleLog(self.path, writes=world.rank == 0)
        self._lock = RunLock(self.path / ".lock")
        self._open()

    def checkpoint_storage(self) -> Storage:
        return Storage(self.path / "checkpoints", self.world)

    def publish(self, block: bool = False) -> None:
        """Make all that has been written outlast this machine. On a shared disk, it does already."""

    def publish_if_due(self) -> None:
        """After each step."""

    def lock(self) -> None:
        if self.world.rank == 0 and self._lock.descriptor is None:
            self.locked_at = time.monotonic()
        self.world.run_on_rank0(self._take_lock)
        self.world.run_on_rank0(self._claim_links)

    def unlock(self) -> None:
        self._lock.release()

    def write_recipe(self) -> None:
        """An earlier `config.yaml` is replaced if the events prove that a run wrote it, and else set aside."""
        if self.world.rank == 0:
            atomic.write_file(self.path / RECIPE, to_yaml(self.args).encode(), self._wrote_recipe)

    def has_own_recipe(self) -> bool:
        """Whether `config.yaml` is there, as a run wrote it."""
        return (self.path / RECIPE).is_file() and self._wrote_recipe(self.path / RECIPE)

    def may_replace_recipe(self) -> bool:
        return not (self.path / RECIPE).exists() or self.has_own_recipe()

    def recipe_checksum(self) -> str:
        """For the event that goes with `write_recipe`."""
        return hashlib.sha256(to_yaml(self.args).encode()).hexdigest()

    def write_text(self, name: str, text: str, starts: str) -> None:
        """Write a report, on any one rank. An earlier one is known by how it `starts`; another file is set aside."""
        atomic.write_file(self.path / name, text.encode(), lambda path: _head(path).startswith(starts.encode()))

    def make_way(self, name: str) -> Path:
        """The path for a file that a library is to write. One that has the name already is set aside."""
        path = self.path / name
        path.parent.mkdir(exist_ok=True)
        if os.path.lexists(path):
            atomic.quarantine(path, "superseded")
        return path

    def event(self, event: str, step: int, **details: object) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        details = {key: as_url(value) if isinstance(value, (str, Path)) else value for key, value in details.items()}
        if self.world.rank == 0 and not _head(self.path / EVENTS):
            details.setdefault("ranks", self.world.size)  # By this key in its first line, `_check_ours` knows it.
        self.append(EVENTS, {"time": now, "event": event, "step": step, **details}, sync=True)

    def events(self) -> list[Event]:
        return read_events(self.path)

    def history(self) -> list[Event]:
        """The events since the run last started from nothing. All ranks call this together."""
        return self.world.run_on_rank0(lambda: since_last_start(self.events()))

    def append(self, name: str, values: Mapping[str, object], sync: bool = False) -> None:
        """One line of strict JSON, in which a number that is not finite is null."""
        if self.world.rank != 0:
            return
        strict = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in values.items()}
        with writing(self.path / name), (self.path / name).open("a+b") as file:
            torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
            file.write((b"\n" if torn else b"") + json.dumps(strict, default=str).encode() + b"\n")
        if sync:
            self.sync(name)

    def sync(self, name: str) -> None:
        if self.world.rank == 0 and (self.path / name).exists():
            with writing(self.path / name):
                atomic.sync(self.path / name)

    def read(self, name: str) -> Iterator[Json]:
        """The lines of a file that are JSON objects."""
        return (values for line in read_lines(self.path / name) if (values := parse_line(line)) is not None)

    def records(self) -> Iterator[Json]:
        """The run's own lines of `metrics.jsonl`. People and their scripts add others."""
        return (values for values in self.read(METRICS) if is_record(values, METRIC_KEYS))

    def rewind(self, name: str, step: int, keys: Sequence[str] = METRIC_KEYS) -> None:
        """Drop the run's own lines of steps after `step`, and any that a crash has torn. Its own have all `keys`."""

        def stays(line: bytes) -> bool:
            if (values := parse_line(line)) is None:
                return not is_torn(line)
            return not is_record(values, keys) or values["step"] <= step

        if self.world.rank == 0 and (self.path / name).exists():
            kept = b"".join(line for line in read_lines(self.path / name) if stays(line))
            atomic.write_file(self.path / name, kept, is_ours=lambda _: True)

    def _place(self) -> Path:
        return local_path(self.args.output_dir, str(self.args.error("output_dir", "")).rstrip(), takes_buckets=True)

    def _open(self) -> None:
        world = self.world
        world.run_on_rank0(self._check_extra_files)
        world.run_on_rank0(self._check_ours)
        self.lock()
        try:
            world.run_on_rank0(self._prepare)
            # Each rank writes its own part of a checkpoint, which on separate disks would never be whole.
            if world.size > 1 and (problem := find_unshared(self.path, world)):
                advice = "Name a folder on a file system that all nodes share, or a bucket."
                raise self.args.error("output_dir", f"is {self.path}, but {problem}. {advice}")
        except BaseException:
            self.unlock()
            raise

    def _wrote_recipe(self, path: Path) -> bool:
        data = path.read_bytes()
        starts = [each for each in self.events() if each["event"] in ("start", "resume", "recipe_changed")]
        if hashlib.sha256(data).hexdigest() in (each.get("config_sha256") for each in starts):
            return True
        if any(each.is_file() and each.read_bytes() == data for each in self.path.glob(f"checkpoints/*/{RECIPE}")):
            return True
        from_release_1 = bool(starts) and not any("config_sha256" in each for each in starts)
        return from_release_1 and _looks_resolved(path) and b"#" not in data

    def _check_extra_files(self) -> None:
        for given in self.args.checkpoint.extra_files:
            # With links followed and without: a folder is copied through its links, such as one to a scratch disk.
            spellings = [(self.path.resolve(), Path(given).resolve())]
            spellings.append((Path(os.path.abspath(self.path)), Path(os.path.abspath(given))))
            if any(run.is_relative_to(extra) or extra in (run / "checkpoints", run / "hf") for run, extra in spellings):
                problem = f"has {given}, which holds the run's checkpoints, so each would be copied into the next."
                raise self.args.error("checkpoint.extra_files", f"{problem} Name the files or folders one by one.")

    def _check_ours(self) -> None:
        """Before anything is written. Release 1 left no mark but its files, so their contents are the proof."""
        if self.path.exists() and not self.path.is_dir():
            raise self.args.error("output_dir", f"is {self.path}, which is a file. Name a folder.")
        first = parse_line(_head(self.path / EVENTS).partition(b"\n")[0]) or {}
        if is_event(first) and ("ranks" in first or self._lock.is_ours()):
            return
        if any(is_checkpoint(path) for path in self.path.glob("checkpoints/step_*")):
            return
        locked_before = self._lock.path.is_file() and self._lock.is_ours()
        if locked_before and _looks_resolved(self.path / RECIPE):
            return
        wanted = [*RESERVED, *(name for name in ("telemetry", "profiler") if getattr(self.args, name).enabled)]
        for path in (self.path / name for name in (*wanted, *([] if locked_before else [".lock"]))):
            is_empty = set(os.listdir(path)) <= {CLAIM} if path.is_dir() else locked_before and not _head(path)
            if os.path.lexists(path) and (path.name == ".lock" or not is_empty):
                problem = f"is {self.path}, which is not a run folder, and a run would replace its {path.name}."
                raise self.args.error("output_dir", f"{problem} Name another folder.")

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except LockHeld as holder:
            problem = f"is {self.path}, which another run is using ({holder}). Stop it, or name another folder."
            raise self.args.error("output_dir", problem) from None
        except OSError as error:
            raise self.args.error("output_dir", f"is {self.path}, which cannot be written: {error.strerror}.") from None

    def _claim_links(self) -> None:
        """The lock covers only this folder. Two runs with one `checkpoints` would delete and resume each other's."""
        for link in (self.path / name for name in LINKABLE):
            with writing(link):
                used = claim(link)
            if used:
                self.unlock()
                problem = f"is {self.path}, whose {link.name} links to {link.resolve()}, which {used.parent} uses."
                take_over = f", or remove the link {used} to take it over" if used.is_symlink() else ""
                raise self.args.error("output_dir", f"{problem} Link to a copy of that folder{take_over}.")

    def _prepare(self) -> None:
        with writing(self.path):
            starts = [each for each in self.events() if each["event"] in ("start", "resume")]
            after_release_1 = bool(starts) and "config_sha256" not in starts[-1]
            for part in (".", "checkpoints", "hf", "telemetry", ".earlier_best"):
                atomic.tidy(self.path / part)
                if after_release_1 or part in RESERVED:
                    atomic.tidy_release_1(self.path / part)
            if (self.path / "best").is_symlink():
                atomic.finish_replacing(self.path / "best")
            fallbacks = ["has no locks, so a heartbeat in .lock keeps other runs out"] if self._lock.heartbeat else []
            for fallback in (*fallbacks, *try_file_system(self.path)):
                logger.info(f"The file system of {self.path} {fallback}.")


def read_events(run: Path) -> list[Event]:
    lines = (parse_line(line) or {} for line in read_lines(run / EVENTS))
    return [each for each in lines if is_event(each)]


def since_last_start(events: list[Event]) -> list[Event]:
    return events[max((at for at, each in enumerate(events) if each["event"] == "start"), default=0) :]


def read_lines(path: Path) -> Iterator[bytes]:
    if path.is_file():
        with path.open("rb") as file:
            yield from file


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1 << 16)


def parse_line(line: bytes) -> Json | None:
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return values if isinstance(values, dict) else None


def is_record(values: Json, keys: Sequence[str]) -> bool:
    """A key such as `a|b` stands for either."""
    return type(values.get("step")) is int and all(values.keys() & key.split("|") for key in keys)


def is_torn(line: bytes) -> bool:
    """A kill leaves the start of a record at the end of the file, and a power cut leaves zeros."""
    start = b'{"step": '
    is_cut_short = start.startswith(line[: len(start)]) and not line.endswith((b"\n", b"}"))
    return is_cut_short or b"\0\0" in line


def is_event(values: Json) -> bool:
    return "time" in values and isinstance(values.get("event"), str) and type(values.get("step")) is int


def _looks_resolved(path: Path) -> bool:
    """Whether it is a recipe with every section spelt out, as only a run writes it."""
    text = path.read_bytes() if path.is_file() else b""
    return text.startswith(b"output_dir: ") and all(key in text for key in (b"\nmoe_monitor:\n", b"\nspike_guard:\n"))
