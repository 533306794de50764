"""The loader: one rank's part of each step, and a position that any number of ranks can go on from."""

import copy
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.util import Finalize
from typing import Any, cast

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from trainer.config.schema import Recipe
from trainer.data.datasets import Dataset, MapDataset, is_iterable
from trainer.data.encoding import Tally
from trainer.data.example import Batch, Example
from trainer.data.held_out import take_side
from trainer.data.iterable.steps import IterableSteps
from trainer.data.loader_workers import LoaderPass, unchanged
from trainer.data.local_sequences import Cut, Gather, Position
from trainer.data.steps import IndexedSteps
from trainer.data.streaming import Stream, StreamedSteps
from trainer.device import gpu_count
from trainer.errors import UserError
from trainer.progress import note_progress
from trainer.rng import seeded
from trainer.transfer import pin

STATE_VERSION = 1


@dataclass
class MicroBatch:
    """It also unpacks and indexes as the pair of its batch and its targets."""

    batch: Batch
    targets: int
    """How many terms its summed loss has."""
    seeds: tuple[int, ...] = ()
    """Of its examples, in their order."""
    places: tuple[int, ...] = ()
    """Likewise."""

    def __getitem__(self, index: int) -> Any:
        return (self.batch, self.targets)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.batch, self.targets))


Prepare = Callable[[list[list[Example]]], list[MicroBatch]]
Steps = IndexedSteps | StreamedSteps | IterableSteps


@dataclass
class LocalBatch:
    """One rank's part of one step."""

    micro_batches: list[MicroBatch]
    """What `prepare` made of this rank's sequences, of which there may be none."""
    origins: list[str]
    lengths: list[int]
    dummy_example: Example
    """A short example, for a rank that has nothing left to run with weight 0."""
    ends_epoch: bool
    wait: float = 0.0
    """Seconds that `StepLoader.next` waited for it."""
    rolled_out: list[Example] | None = None
    """The examples, if a rollout has made them."""
    rollout_time: float = 0.0
    has_signal: bool = True

    def pin_memory(self) -> "LocalBatch":
        return replace(self, micro_batches=pin(self.micro_batches))


class StepLoader(StatefulDataLoader):
    """The owner of the run's data position. `rank` and `ranks` are data-parallel ones.

    Training calls `next` and, once the step counts, `commit`. Plain iteration gives the steps that are left in the
    epoch, and `state_dict` and `load_state_dict` work as in any `StatefulDataLoader`. `next` undoes whatever was
    not committed, so a look at the data or an interrupted step costs the run no batch.

    The state is an epoch and a count of sequences, which comes along with each batch. torchdata's own snapshots are
    of each worker, and could not be resumed with another number of workers or ranks. Only a user's iterable data set
    is tied to those: its state is under the key `iterable`, and is each rank's own.
    """

    def __init__(
        self,
        dataset: Dataset,
        args: Recipe,
        *,
        max_seq_len: int,
        rank: int,
        ranks: int,
        prepare: Prepare,
        train: bool,
        num_workers: int | None = None,
        cut: Cut | None = None,
        gather: Gather | None = None,
    ) -> None:
        """With a `cut`, micro-batches are made before ranks come into it, and `prepare` must leave them as they are.

        An iterable data set on several ranks needs `gather`.
        """
        if args.train.exact and cut is None:
            raise args.error("train.exact", "needs the loader of `BaseTrainer.build_dataloader`.")
        self.examples = dataset
        self.train = train
        self.max_seq_len = max_seq_len
        self.prepare = prepare
        self.cut = cut
        self.steps: Steps
        workers = args.data.num_workers if num_workers is None else num_workers
        if isinstance(dataset, Stream):
            self.steps = StreamedSteps(dataset, args.train.global_batch_size, rank, ranks)
            workers = min(workers, 1)  # a lane's next step depends on its last
        elif is_iterable(dataset):
            if gather is None and ranks > 1:
                raise UserError("An iterable data set needs the loader of `BaseTrainer.build_dataloader`.")
            self.steps = IterableSteps(dataset, args, rank, ranks, workers, train, gather or (lambda own: [own]))
            workers = 0  # They run the data set. Its steps are made here, since the ranks must agree on them.
        else:
            indexed = cast(MapDataset, dataset)
            self.examples = indexed = take_side(indexed, args, train) if args.data.eval_fraction else indexed
            self.steps = IndexedSteps(indexed, args, max_seq_len, rank, ranks, train)
        self.fingerprint: str = self.steps.fingerprint
        self.position: Position = {"epoch": 0, "position": 0}
        """After the last step that was handed out."""
        self._committed = self.position
        self._pending: Position | None = None
        self._open_pass: Iterator[LocalBatch] | None = None
        self._local_batches = _LocalBatches(self.steps, prepare, cut)
        self._stop_pass: Finalize | None = None
        self._tally: Tally | None = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's own call to torch
            super().__init__(
                self._local_batches,
                batch_size=None,
                collate_fn=unchanged,
                num_workers=workers,
                multiprocessing_context="fork" if workers else None,
                pin_memory=gpu_count() > 0,
                generator=torch.Generator(),  # or each pass would draw from the global one
                snapshot_every_n_steps=None,
            )

    @property
    def epoch(self) -> int:
        return self.position["epoch"]

    def start_epoch(self, epoch: int) -> None:
        if isinstance(self.steps, IterableSteps):
            self._move_to(self.steps.epoch_start(epoch, self.position))
        else:
            self._move_to({"epoch": epoch, "position": 0})

    def next(self) -> LocalBatch:
        """The step at the committed position. The epoch must have one left."""
        note_progress("loading data")
        asked = time.perf_counter()
        self.rewind()
        batches = self._open_pass or iter(self)
        self._open_pass = None  # An error ends the pass.
        local_batch = next(batches)
        self._open_pass = batches
        self._pending = self.position
        return replace(local_batch, wait=time.perf_counter() - asked)

    def commit(self) -> None:
        """Training goes on after the step that `next` gave; or, outside a step, from the current position."""
        self._committed = self._pending or self.position
        self._pending = None

    def rewind(self) -> None:
        """Go back to the committed position."""
        self._pending = None
        if self.position is not self._committed:
            self._move_to(self._committed)

    def count_steps(self, epochs: int) -> int | None:
        """The steps in the first `epochs` epochs; None for a stream, and for an iterable data set with no length."""
        return None if isinstance(self.steps, StreamedSteps) else self.steps.count_steps(epochs)

    @property
    def readers(self) -> dict[str, int] | None:
        """The `ranks` and `workers` on which the order of an iterable data set may depend. Other data's does not."""
        steps = self.steps
        return {"ranks": steps.ranks, "workers": steps.workers} if isinstance(steps, IterableSteps) else None

    def __len__(self) -> int:
        if isinstance(self.steps, IndexedSteps):
            return -(-self.steps.count_sequences(self.epoch) // self.steps.batch_size)
        if (steps := self.count_steps(1)) is None:
            raise TypeError("a stream has no length")
        return steps

    def is_past_the_end(self) -> bool:
        """Whether no step is left in the epoch, as where a resume finds fewer examples than there were."""
        if not isinstance(self.steps, IndexedSteps):
            return False
        return self.position["position"] >= self.steps.count_sequences(self.epoch)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[LocalBatch]:  # type: ignore[override]
        self._end_pass()
        self._local_batches.start = self.position if self.train else {"epoch": 0, "position": 0}
        if isinstance(self.steps, IndexedSteps):
            self.steps.plan(self._local_batches.start["epoch"])  # once, for all the workers to inherit
        if isinstance(self.steps, IterableSteps):
            self.steps.aloud = True
        items: LoaderPass[tuple[LocalBatch, _Sealed]] = LoaderPass(self, super().__iter__)
        super().load_state_dict({})  # The base class lets go of the iterator.
        self._stop_pass = stop = items.stop
        try:
            while (item := items.next()) is not None:
                local_batch, (self.position, self._tally) = item[0], item[1].contents
                yield local_batch
                if not stop.still_active():
                    raise RuntimeError("the loader was moved or closed during a pass, so iterate over it afresh")
        finally:
            stop()

    def state_dict(self) -> Position:
        """The position after the last step that was handed out, as JSON's types but for the key `iterable`."""
        return {"version": STATE_VERSION, **copy.deepcopy(self.position)}

    def load_state_dict(self, state_dict: Position | list[Position]) -> None:
        """Go to a saved position. A stream needs the states of all the ranks that saved it."""
        states = copy.deepcopy(state_dict if isinstance(state_dict, list) else [state_dict])
        if any(state["version"] != STATE_VERSION for state in states):
            raise UserError("The data position was saved by a later Surefoot. Upgrade to resume from it.")
        if len({(state["epoch"], state["position"]) for state in states}) != 1:
            raise ValueError("the ranks saved different data positions")
        position: Position = {"epoch": states[0]["epoch"], "position": states[0]["position"]}
        if lanes := {number: lane for state in states for number, lane in state.get("lanes", {}).items()}:
            position["lanes"] = lanes
        if "iterable" in states[0] and isinstance(self.steps, IterableSteps):
            position["iterable"] = states[self.steps.rank % len(states)]["iterable"]
            self.steps.check_layout(position["iterable"])
        self._move_to(position)

    def close(self) -> None:
        self._end_pass()
        if self._tally and isinstance(self.examples, Stream):
            self._tally.report(f"{self.examples.name} (streamed on this rank)", self.max_seq_len)
            self._tally = None

    def _move_to(self, position: Position) -> None:
        self._end_pass()
        self.position = position

    def _end_pass(self) -> None:
        self._open_pass = None
        if self._stop_pass:
            self._stop_pass()


@dataclass
class _Sealed:
    """Keeps torch's pinning, which rebuilds lists and tuples, away from what is not a batch."""

    contents: tuple[Position, Tally | None]


class _LocalBatches(IterableDataset[tuple[LocalBatch, _Sealed] | UserError]):
    def __init__(self, steps: Steps, prepare: Prepare, cut: Cut | None) -> None:
        self.steps, self.prepare, self.cut = steps, prepare, cut
        self.start: Position = {}

    def __iter__(self) -> Iterator[tuple[LocalBatch, _Sealed] | UserError]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        try:
            for local in self.steps.local_sequences(self.start, worker, workers, self.cut):
                examples = [example for sequence in local.sequences for example in sequence]
                origins, lengths = [e.origin for e in examples], [int(e.length) for e in examples]
                dummy_example = copy.deepcopy(local.dummy_example)  # `prepare` may change its examples
                if self.cut is None:
                    micro_batches = prepare_seeded(self.prepare, local.sequences)
                else:
                    micro_batches = [self._prepare_one(group) for group in local.sequences]
                yield (
                    LocalBatch(micro_batches, origins, lengths, dummy_example, local.ends_epoch),
                    _Sealed((local.state, local.tally)),
                )
        except UserError as error:
            yield UserError(str(error))

    def _prepare_one(self, examples: list[Example]) -> MicroBatch:
        micro_batches = prepare_seeded(self.prepare, [examples])
        if len(micro_batches) != 1:
            problem = f"`prepare` made {len(micro_batches)} micro-batches of one. They are cut before it is called"
            raise UserError(f"train.exact is true, but {problem}, so it must neither split nor drop them.")
        return micro_batches[0]


def prepare_seeded(prepare: Prepare, sequences: list[list[Example]]) -> list[MicroBatch]:
    """Whatever users' code draws in there follows from the examples, and leaves the run's generators alone."""
    with seeded("prepare", *(example.seed for sequence in sequences for example in sequence)):
        return prepare(sequences)
