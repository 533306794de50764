"""Getting a run's records to a tracker: each step once, through failures, and from a thread if need be."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Protocol

from callbacks.base import NO_SAMPLES, Metrics, Samples

logger = logging.getLogger("surefoot")

FIRST_PAUSE, LONGEST_PAUSE = 5.0, 300.0
"""Seconds before a tracker that failed is tried again. The pause doubles while it keeps failing."""
QUEUE_LENGTH = 1000
QUEUE_SAMPLES = 10_000
BATCH_RECORDS = 50
Outcome = Literal["finished", "stopped", "failed"]


class Entry(Metrics):
    """A record's figures, with its samples."""

    def __init__(self, figures: Metrics, samples: Samples = NO_SAMPLES) -> None:
        super().__init__(figures)
        self.samples = samples


class Destination(Protocol):
    def open(self) -> int:
        """Go on with the tracker's run, or make one. Returns the last step that it has, or -1."""

    def send(self, records: list[Entry]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...

    def reset(self) -> None:
        """After a failure, and before `open` is called again."""


class Delivery:
    """Sends in the caller's thread. What the queue has dropped, or a failure has lost, is read from `read_log`.

    That is given the last step that the tracker has, and may leave out the records up to it.
    """

    def __init__(self, name: str, destination: Destination, read_log: Callable[[int], Iterable[Entry]]) -> None:
        self.name, self.destination, self.read_log = name, destination, read_log
        self.held: int | None = None
        """The last step that the tracker has. None while it is not open."""
        self.queue: list[Entry] = []
        self.queued_samples = 0
        self.queue_is_complete = False
        self.changed = threading.Condition()
        self.failure = ""
        self.pause = FIRST_PAUSE
        self.retry_at = 0.0
        self.closed = False
        self.given_up = False

    def start(self) -> None:
        self._attempt(None)

    def start_over(self) -> None:
        """Ask the destination again what it has, and read the rest from the log, at the next try."""
        self.held, self.queue_is_complete, self.retry_at = None, False, 0.0

    def put(self, record: Entry) -> None:
        """`record` must be in the log already."""
        self._enqueue(record)
        if time.monotonic() >= self.retry_at:
            self._attempt(None)

    def end(self, outcome: Outcome) -> None:
        """One last try. `closed` then says whether the tracker has everything."""
        self._attempt(outcome)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """An error in here is the tracker's failure, not the run's."""
        try:
            yield
        except Exception as error:
            self._fail(error)

    def _enqueue(self, record: Entry) -> None:
        with self.changed:
            if len(self.queue) < QUEUE_LENGTH and self.queued_samples < QUEUE_SAMPLES:
                self.queue.append(record)
                self.queued_samples += sum(map(len, record.samples.values()))
            else:
                self.queue_is_complete = False
            self.changed.notify()

    def _attempt(self, outcome: Outcome | None) -> None:
        with self.guarded():
            self._send_all()
            if outcome and not self.given_up:
                self.destination.close(outcome)
                self.closed = True
            if self.failure and not self.given_up:
                logger.info(f"{self.name} works again, and has every record.")
            self.failure, self.pause = "", FIRST_PAUSE

    def _send_all(self) -> None:
        if self.held is None:
            self.held = self.destination.open()
        with self.changed:
            queued, self.queue, self.queued_samples = self.queue, [], 0
            records = queued if self.queue_is_complete else self.read_log(self.held)
            self.queue_is_complete = True
        new = _rising(records, self.held)
        while not self.given_up and (batch := list(itertools.islice(new, BATCH_RECORDS))):
            self.destination.send(batch)
            self.held = int(batch[-1]["step"])

    def _fail(self, error: Exception) -> None:
        failure = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        if not self.failure and not self.given_up:
            logger.warning(f"{self.name} failed: {failure}. The run goes on, and what is missed will be sent later.")
        if self.held is not None:
            with suppress(Exception):
                self.destination.reset()
        self.failure, self.held, self.queue_is_complete = failure, None, False
        self.retry_at = time.monotonic() + self.pause
        self.pause = min(LONGEST_PAUSE, 2 * self.pause)


class ThreadedDelivery(Delivery):
    """Every call to the tracker is made by one thread, which nobody has to wait for."""

    def start(self) -> None:
        self.outcome: Outcome | None = None
        self.tried = threading.Event()
        """Set when the first try has ended, either way."""
        self.ended = threading.Event()
        threading.Thread(target=self._serve, name=self.name, daemon=True).start()

    def put(self, record: Entry) -> None:
        self._enqueue(record)

    def end(self, outcome: Outcome) -> None:
        with self.changed:
            self.outcome = outcome
            self.changed.notify()

    def _serve(self) -> None:
        self._attempt(None)
        self.tried.set()
        outcome = None
        while outcome is None and not self.given_up:
            with self.changed:
                if self.failure:
                    self.changed.wait_for(lambda: self.outcome, self.retry_at - time.monotonic())
                else:
                    self.changed.wait_for(lambda: self.outcome or self.queue)
                outcome = self.outcome
            self._attempt(outcome)
        self.ended.set()


def _rising(records: Iterable[Entry], step: float) -> Iterator[Entry]:
    """After a rollback, steps come a second time."""
    for record in records:
        if record["step"] > step:
            step = record["step"]
            yield record
