"""A thread that ends this rank when another has failed, the launcher is gone, or no rank makes progress."""

import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from trainer import progress
from trainer.console import for_terminal
from trainer.errors import UserError
from trainer.parallel.distributed import DistContext, init_distributed
from trainer.run.activity import Activity
from trainer.run.failure import FAILED, RunEnded, tell_once
from trainer.run.folder import RunFolder
from trainer.run.signals import handling
from trainer.state import TrainerState

TICK = 0.25
PATIENCE = 5.0
"""Seconds that a rank gets to answer, or to end by itself, before the next and harder measure."""
HUNG, PROGRESS, REPORT = "hung", "progress", "report"
_launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
_watches = itertools.count()


@contextmanager
def watched(hang_seconds: float) -> Iterator[None]:
    """Watch what has no run folder around it: a run's start-up, or a command such as `export`. For all ranks."""
    with Watchdog(init_distributed(), TrainerState()).watching(None, hang_seconds):
        yield


class Watchdog:
    def __init__(self, world: DistContext, state: TrainerState) -> None:
        self.world, self.state, self.store = world, state, world.store
        self.idle_ticks = 0
        """Of this rank alone."""
        self.verdict = ""
        self.failing = False
        self.over = threading.Event()

    def mark(self, phase: str | None = None) -> None:
        """Note progress, and what this rank does next."""
        progress.note_progress(phase)

    @contextmanager
    def watching(self, run: RunFolder | None, hang_seconds: float) -> Iterator[None]:
        # A connection of its own: the main thread holds the shared one for as long as it waits for a key.
        connection = self.world.store.clone()  # type: ignore[attr-defined]
        self.store = dist.PrefixStore(f"watch{next(_watches)}", connection)
        self.over, self.watched = threading.Event(), threading.get_ident()
        self.idle_ticks, self.failing = 0, False
        progress.separate_from_parent()
        thread = threading.Thread(target=self._watch, args=(run, hang_seconds), name="watchdog", daemon=True)
        with handling(signal.SIGUSR2, self._interrupted):
            thread.start()
            try:
                yield
            finally:
                self.over.set()
                thread.join()

    def failed(self, error: BaseException) -> str:
        """This rank is on its way out: show why, and have the others follow. Returns the run's first failure."""
        self.verdict, self.failing = "", True
        self.mark("failed")
        if self.world.size > 1:
            tell_once(error, self.world, self.store)
        with suppress(dist.DistError):
            if self.store.check([FAILED]):
                return self.store.get(FAILED).decode()
        return f"{type(error).__name__}: {error}"

    def _watch(self, run: RunFolder | None, hang_seconds: float) -> None:
        ranks_served = self.world.size if self.world.rank == 0 else 0
        activity = Activity(self.watched, hang_seconds, count_computing=run is None, ranks_served=ranks_served)
        all_progress = all_idle_ticks = 0
        # Ticks, not the clock: a machine that was suspended has not hung.
        while not self.over.wait(TICK):
            if _launcher is not None and os.getppid() != _launcher:
                os._exit(1)  # a killed torchrun leaves its ranks running, and holding the run folder
            progressed = activity.has_progressed()
            self.idle_ticks = 0 if progressed else self.idle_ticks + 1
            with suppress(dist.DistError):  # a store that is gone fails the main thread's next collective
                # While one rank exports or tokenises, the others wait for it in good health.
                before, all_progress = all_progress, self.store.add(PROGRESS, int(progressed))
                all_idle_ticks = 0 if all_progress != before else all_idle_ticks + 1
                if hang_seconds and all_idle_ticks * TICK > hang_seconds:
                    self.store.set(HUNG, "")
                if self.store.check([HUNG]):
                    self._report_hang(run, hang_seconds)
                    return self._end(f"The run made no progress for {hang_seconds:g} seconds.", wait=0)
                if self.store.check([FAILED]):
                    return self._end(self.store.get(FAILED).decode(), wait=PATIENCE / 2)

    def _end(self, verdict: str, wait: float) -> None:
        """Ask the main thread to raise, so that `on_exception` runs. Stuck in a collective, it cannot."""
        if self.over.wait(wait):
            return
        if not self.failing and self.watched == threading.main_thread().ident:
            self.verdict = verdict
            signal.pthread_kill(self.watched, signal.SIGUSR2)
        if not self.over.wait(PATIENCE) and not (self.failing and self.over.wait(6 * PATIENCE)):
            os._exit(1)

    def _interrupted(self) -> None:
        if self.verdict:
            raise RunEnded(self.verdict)

    def _report_hang(self, run: RunFolder | None, seconds: float) -> None:
        store, rank = self.store, self.world.rank
        stack = "".join(traceback.format_stack(sys._current_frames()[self.watched]))
        where = f"Rank {rank}: {self.state.global_step} steps done, phase: {progress.phase}"
        store.set(f"report{rank}", for_terminal(f"{where}, idle for {self.idle_ticks * TICK:.0f} s\n{stack}"))
        if store.add("failures", 1) > 1:
            self._await([FAILED], 2 * PATIENCE)
        else:
            keys = [f"report{each}" for each in range(self.world.size)]
            self._await(keys, PATIENCE)
            parts = [
                store.get(key).decode() if store.check([key]) else f"Rank {each} did not answer.\n"
                for each, key in enumerate(keys)
            ]
            headline = f"The run hangs: no progress for {seconds:g} seconds (debug.hang_seconds)."
            report = "\n".join([headline, *parts])
            print(report, file=sys.stderr, flush=True)
            if run is not None:
                with suppress(OSError):
                    run.write_text("hang_report.txt", report, starts="The run hangs")
            store.set(REPORT, report)
            store.set(FAILED, headline)
        if run is not None:
            with suppress(OSError, UserError):
                reason = f"no progress for {seconds:g} s; see hang_report.txt"
                run.event("hang", self.state.global_step, reason=reason)
                if rank == 0 and store.check([REPORT]):  # In a bucket, no other rank's folder is uploaded.
                    run.write_text("hang_report.txt", store.get(REPORT).decode(), starts="The run hangs")
                run.publish()

    def _await(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.store.check(keys) and time.monotonic() < deadline:
            time.sleep(TICK / 5)
