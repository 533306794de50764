"""A run's checkpoints: find the newest valid one, load it, save a new one, and drop old ones."""

import logging
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor

from trainer.aliases import StateDict
from trainer.checkpoint.changes import Changes
from trainer.checkpoint.contents import Checkpoint, LayoutAware, SplitState, Stateful
from trainer.checkpoint.model_state import borrowed_weights
from trainer.checkpoint.plain import to_bytes
from trainer.checkpoint.shard_writer import write_shards
from trainer.checkpoint.sources import Sources
from trainer.checkpoint.staging import Staging
from trainer.device import set_current_device
from trainer.errors import UserError, disk_error
from trainer.progress import note_progress
from trainer.storage import atomic
from trainer.storage.bucket.fetch import local_copy
from trainer.storage.manifest import list_inner
from trainer.storage.storage import Storage, verify
from trainer.urls import as_url

logger = logging.getLogger("surefoot")


class LogEvent(Protocol):
    def __call__(self, event: str, step: int, **details: object) -> None: ...


@dataclass
class Snapshot:
    """All that one rank writes for a checkpoint."""

    tensors: dict[str, Tensor]
    rank_file: bytes
    write_assets: Callable[[Path], None]


class CheckpointManager:
    """All ranks call each method together, but for `path` and `saving`."""

    def __init__(
        self,
        states: Mapping[str, Stateful | LayoutAware],
        storage: Storage,
        sources: Sources,
        log_event: LogEvent,
    ) -> None:
        """`states` are loaded in their order. Their names are the keys of a rank's file."""
        self.states = states
        self.storage = storage
        self.provenance = sources.provenance
        self.log_event = log_event
        self.sources = sources
        self.dims = self.provenance.model.dims
        self.world = self.dims.world
        self._staging = Staging()
        self._pending: Future[Path] | None = None
        self._verified: Path | None = None

    # Finding

    def steps(self) -> list[int]:
        """Of the checkpoints that the run has, oldest first."""
        matches = (re.fullmatch(r"step_(0|[1-9]\d*)", name) for name in self.storage.committed("step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def path(self, step: int) -> Path:
        return self.storage.path(_name(step))

    def find_latest(self, before: float = math.inf) -> Path | None:
        """The run's newest valid checkpoint of a step `before` that one, or else `checkpoint.load_path`."""
        self._verified = self._latest_valid(before)
        args = self.provenance.args
        if self._verified is not None or args.checkpoint.load_path is None:
            return self._verified
        folder = self.open(args.checkpoint.load_path, "checkpoint.load_path")
        if not self.world.run_on_rank0(folder.is_dir):
            raise args.error("checkpoint.load_path", f"is {args.checkpoint.load_path}, but there is no such folder.")
        if inner := self.world.run_on_rank0(lambda: list_inner(folder)):
            raise args.error("checkpoint.load_path", f"holds checkpoints. Name one of them, such as {inner[-1]}.")
        return folder

    def open(self, given: str | Path, what: str) -> Path:
        """This rank's place for a checkpoint that is named by its path or its URL."""
        given = as_url(given)
        if given.rstrip("/").rpartition("/")[0] == as_url(self.storage.root):
            return self.storage.open(Path(given).name)
        opened: list[Path] = []
        self.world.run_on_all_ranks(lambda: opened.append(local_copy(given, what)))
        return opened[0]

    def _latest_valid(self, before: float) -> Path | None:
        """Damaged ones on the way are quarantined. None only if the run has never had one before that step."""
        for step in reversed([step for step in self.steps() if step < before]):
            damage = verify(self.storage.open(_name(step)), self.world)
            if not damage:
                return self.path(step)
            kept = self.storage.quarantine(_name(step), "damaged")
            logger.warning(f"{self.path(step)} is damaged: {damage}. It is set aside as {kept}.")
            self.log_event("fallback", step, reason=damage, checkpoint=_name(step), kept_as=kept)
        if not self.steps() and self.storage.names("step_*.damaged*"):
            advice = "Restore one from a backup, or move the folder away to start again."
            raise UserError(f"{self.storage.root}: every checkpoint is damaged (events.jsonl says how). {advice}")
        return None

    # Loading

    def load(self, folder: Path) -> Changes:
        """Verify a checkpoint of any layout, and load every state from it. Returns the recipe's changes since."""
        note_progress(f"loading {folder}")
        if folder != self._verified and (damage := verify(folder, self.world)):
            raise UserError(f"{folder} is not a sound checkpoint: {damage}.")
        self._verified = None
        opened: list[Checkpoint] = []
        self.world.run_on_all_ranks(lambda: opened.append(Checkpoint(folder, self.dims)))
        self.sources.recognise(opened[0].own.get("sources", {}))
        return self.world.run_on_all_ranks(lambda: self._load(opened[0]))[0]

    def _load(self, checkpoint: Checkpoint) -> Changes:
        checkpoint.changes, moved = self.sources.check_same_run(checkpoint.about, checkpoint.folder)
        for name, state in self.states.items():
            if isinstance(state, LayoutAware):
                state.check(checkpoint.own.get(name, {}), checkpoint)
        for name, state in self.states.items():
            if isinstance(state, LayoutAware):
                state.load_state_dict(checkpoint.own.get(name, {}), checkpoint)
            else:
                state.load_state_dict(checkpoint.own[name])
        self.sources.take_over(checkpoint.about, checkpoint.folder)
        return checkpoint.changes | moved

    @contextmanager
    def weights_of(self, step: int) -> Iterator[bool]:
        """Give the model the weights of an earlier step for a while. False if no valid checkpoint has them."""
        if step == self.provenance.state.global_step:
            yield True
        elif step not in self.steps() or verify(self.storage.open(_name(step)), self.world):
            yield False
        else:
            with borrowed_weights(self.provenance, self.path(step)):
                yield True

    # Saving

    @property
    def saving(self) -> bool:
        """Whether a save has begun whose outcome `finish_save` has not given yet."""
        return self._pending is not None

    def snapshot(self) -> Snapshot:
        """The tensors are the live ones. All else is a copy."""
        own: dict[str, StateDict] = {"sources": self.sources.state_dict()}
        tensors: dict[str, Tensor] = {}
        about = {"ranks": self.world.size, "layout": self.dims.degrees, **self.sources.describe()}
        for name, state in self.states.items():
            split = state.state_dict() if isinstance(state, LayoutAware) else SplitState(state.state_dict())
            if split.own is not None:
                own[name] = split.own
            tensors |= split.tensors
            about |= split.about
        return Snapshot(
            tensors, to_bytes(own), self.provenance.capture_assets(self.provenance.model.source_dtype, about)
        )

    def begin_save(self, snapshot: Snapshot, step: int, background: bool) -> None:
        """`finish_save` gives the outcome, and must have given that of the save before."""
        future: Future[Path] = Future()
        if background:
            snapshot.tensors = self._staging.copy_to_host(snapshot.tensors)

        def write() -> None:
            try:
                set_current_device(self.world.device)
                future.set_result(self._commit(snapshot, step))
            except Exception as error:
                future.set_exception(error)

        self._pending = future
        if background:
            threading.Thread(target=write, name="checkpoint", daemon=True).start()
        else:
            write()

    def finish_save(self, block: bool) -> Path | None:
        """The checkpoint that has been committed since the last call, if any. A failed save raises here."""
        if self._pending is None:
            return None
        if not block and not all(self.world.all_gather_numbers([self._pending.done()])[0]):
            return None
        future = self._pending
        self._pending = None
        return future.result()

    def is_held_up(self) -> bool:
        """Wait for the save that is under way, unless that means waiting for the end of a store's outage."""
        while (remote := self.storage.remote) and (pending := self._pending):
            done, failing = self.world.all_gather_numbers([pending.done(), remote.is_failing])
            if all(done) or any(failing):
                return not all(done)
            time.sleep(0.05)
        return False

    def let_finish(self, seconds: float) -> None:
        """On the way out after an error, give a save that is under way its chance."""
        if self._pending is not None:
            wait([self._pending], seconds)

    def _commit(self, snapshot: Snapshot, step: int) -> Path:
        ranks = self.world.background
        try:
            with self.storage.commit(_name(step), ranks) as folder:
                write_shards(snapshot.tensors, folder, ranks, self.storage.remote)
                ranks.run_on_all_ranks(lambda: _write_rank_file(folder / f"rank_{ranks.rank}.pt", snapshot.rank_file))
                ranks.run_on_rank0(lambda: snapshot.write_assets(folder))
        except UserError:
            raise
        except Exception as error:
            where = re.match(r"on rank \d+", str(error)) if ranks.size > 1 else None
            what = f"{self.path(step)} could not be saved{f' {where[0]}' if where else ''}"
            unharmed = "Earlier checkpoints are unharmed."
            raise disk_error(error, what, unharmed) or OSError(f"{what}: {error}. {unharmed}") from error
        return self.path(step)

    # Keeping

    def keep_last(self, count: int) -> None:
        for step in self.steps()[:-count]:
            self.storage.remove(_name(step))

    def quarantine_after(self, step: int) -> None:
        """The run has gone back to `step`. A later checkpoint would be picked by the next resume."""
        for later in self.steps():
            if later > step:
                logger.info(f"{_name(later)} is set aside as {self.storage.quarantine(_name(later), 'superseded')}.")


def _name(step: int) -> str:
    return f"step_{step}"


def _write_rank_file(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    atomic.sync(path)  # Here, since on a network file system rank 0 cannot flush another machine's writes.
