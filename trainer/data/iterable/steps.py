"""Steps over an iterable data set. The ranks agree on each, so all of them must iterate together."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing, suppress
from typing import TypedDict, TypeVar

from torchdata.nodes import BaseNode, Loader
from torchdata.stateful_dataloader.stateful import Stateful

from trainer.aliases import StateDict
from trainer.config.schema import Recipe
from trainer.data.example import Example
from trainer.data.file_hashes import hash_json
from trainer.data.iterable.nodes import Nodes
from trainer.data.iterable.rank_stream import Item, RankStream
from trainer.data.iterable.reader import Chunk, ExamplesChanged, Mark, Reader, digest_of
from trainer.data.iterable.sharding import SHARD_BY, Overlap, are_all_alike, deal, parted
from trainer.data.local_sequences import Cut, Gather, LocalSequences, Position
from trainer.data.order import balance_across_ranks
from trainer.data.steps import no_full_step
from trainer.errors import UserError
from trainer.rng import hash_seed, preserved_rng

logger = logging.getLogger("surefoot")
T = TypeVar("T")

SMALLEST_CHUNK, LARGEST_CHUNK = 32, 256
"""Between these, a chunk is a rank's part of a step. Checkpoints hold places in chunks, so they must not change."""


class Place(TypedDict):
    """The part of a position that is one rank's own, under the key `iterable`. Its lists go by worker."""

    ranks: int
    workers: int
    steps: int
    """Of all epochs so far."""
    ranks_alike: bool | None
    workers_alike: bool | None
    marks: list[Mark | None]
    carried: list[StateDict | None]
    """The states in which the last epoch ended."""
    end_states: list[StateDict | None]
    """After this epoch's last step: the same for it."""


class IterableSteps:
    def __init__(
        self, dataset: Iterable[object], args: Recipe, rank: int, ranks: int, workers: int, train: bool, gather: Gather
    ) -> None:
        self.args, self.train, self.rank, self.ranks, self.workers = args, train, rank, ranks, workers
        self.gather = gather
        self.batch_size, self.seed = args.train.global_batch_size, args.train.seed
        self.drop_last = train and args.data.drop_last
        self.length: int | None = None
        with suppress(TypeError):
            self.length = len(dataset) if isinstance(dataset, Sized) else None
        name = type(dataset).__name__
        if isinstance(dataset, (BaseNode, Loader)):
            dataset = Nodes(dataset.root if isinstance(dataset, Loader) else dataset)
        self._refuse_what_cannot_work(dataset, name)
        # Not its length, which may be a rank's. A resume compares the examples at its place.
        self.fingerprint = hash_json(["iterable", str(getattr(dataset, "fingerprint", None))])
        chunk_size = min(max(SMALLEST_CHUNK, -(-self.batch_size // ranks)), LARGEST_CHUNK)
        # With one seed, a data set that makes up its examples would evaluate on the first that it trains on.
        self._reading_seed = self.seed if train else hash_seed(self.seed, "held out")
        self.reader = Reader(dataset, self._reading_seed, chunk_size, resumable=train)
        self.is_sharded = False
        """Whether the ranks have been found to give examples of their own."""
        self.aloud = False
        """Whether to tell what is found. A plan must not, since its ranks are made up."""
        self._told: set[str] = set()

    def _refuse_what_cannot_work(self, dataset: Iterable[object], name: str) -> None:
        args = self.args
        instead = "or return a data set with `__len__` and `__getitem__` from `build_dataset`."
        if args.train.exact:
            problem = f"is true, but {name} is iterable, and so cannot be resumed on other ranks. Set it to false,"
            raise args.error("train.exact", f"{problem} {instead}")
        if args.data.eval_fraction:
            problem = f"needs to count the rows, but {name} is iterable. Hold out data yourself in data.eval,"
            raise args.error("data.eval_fraction", f"{problem} {instead}")
        if not self.train:
            return
        if args.data.packing:
            raise args.error("data.packing", f"is true, but {name} is iterable. Set it to false, {instead}")
        with preserved_rng():
            is_stateful = isinstance(dataset, Stateful) or isinstance(iter(dataset), Stateful)
        if not is_stateful:
            raise UserError(
                f"`build_dataset` returned an iterable {name} with no state, so a resume could not find its place. "
                f"Give it or its iterator `state_dict()` and `load_state_dict(state)`, {instead}"
            )
        if args.train.max_steps is None and not self.length:
            problem = f"is needed, since {name} is iterable and has no `__len__` to count an epoch's steps by."
            raise args.error("train.max_steps", f"{problem} Set it, and leave out train.num_epochs.")

    def count_steps(self, epochs: int) -> int | None:
        return epochs * self._steps_of(self.length) if self.length else None

    def _steps_of(self, examples: int) -> int:
        if self.drop_last and examples < self.batch_size:
            raise no_full_step(self.args, examples, 0)
        return examples // self.batch_size if self.drop_last else -(-examples // self.batch_size)

    def check_layout(self, place: Place) -> None:
        """Refuse a place that other ranks or workers have saved."""
        reason = "An iterable data set has a state in each rank and worker"
        if place["ranks"] != self.ranks:
            counts = f"{place['ranks']} data-parallel rank(s), so it cannot be resumed on {self.ranks}"
            raise UserError(f"{reason}. This one's was saved on {counts}. Start the run on as many as it had.")
        if place["workers"] != self.workers:
            problem = f"is {self.workers}, but the checkpoint was saved with {place['workers']}. {reason}"
            raise self.args.error("data.num_workers", f"{problem}, so set data.num_workers={place['workers']}.")

    def epoch_start(self, epoch: int, now: Position) -> Position:
        start: Position = {"epoch": epoch, "position": 0}
        if (place := now.get("iterable")) and epoch == now["epoch"] + 1:
            start["iterable"] = self._first_place() | {"steps": place["steps"], "carried": place["end_states"]}
        return start

    def _first_place(self) -> Place:
        count = max(1, self.workers)
        return Place(
            ranks=self.ranks,
            workers=self.workers,
            steps=0,
            ranks_alike=None,
            workers_alike=None,
            marks=[None] * count,
            carried=[None] * count,
            end_states=[None] * count,
        )

    def local_sequences(
        self, state: Position, worker: int, workers: int, cut: Cut | None = None
    ) -> Iterator[LocalSequences]:
        """This rank's part of each step that is left in the epoch. It starts workers of its own."""
        epoch, position = state["epoch"], state["position"]
        place: Place = state.get("iterable") or self._first_place()
        needed = 2 * self.batch_size if self.drop_last else self.batch_size + 1  # to tell whether a step follows
        with closing(self._open(epoch, place)) as stream:
            alike = self._are_ranks_alike(stream) if place["ranks_alike"] is None else place["ranks_alike"]
            self._tell_sharding(alike, bool(stream.alike))
            overlap = Overlap((1 if alike else self.ranks) * (1 if stream.alike else len(stream.marks)))
            ends_epoch = False
            while not ends_epoch:
                share = self._divide_stream if alike else self._join_shards
                own, dummy_example, found = share(stream, epoch, position, needed, overlap)
                ends_epoch = found < needed
                self._tell_count(epoch, position + found, ends_epoch)
                self._tell("overlap", logging.WARNING, overlap.warning())
                position += min(found, self.batch_size)
                place = place | {"ranks_alike": alike, "workers_alike": stream.alike, "steps": place["steps"] + 1}
                place["marks"] = list(stream.marks)
                if ends_epoch:
                    place["end_states"] = [stream.end_states[number] for number in range(len(stream.marks))]
                after = {"epoch": epoch, "position": position, "iterable": place}
                yield LocalSequences([[example] for example in own], dummy_example, ends_epoch, after)

    def _open(self, epoch: int, place: Place) -> RankStream:
        allowed_until = self.args.data.changed_at_step
        may_differ = allowed_until is not None and place["steps"] <= allowed_until

        def open_chunks(worker: int) -> Iterator[Chunk]:
            try:
                return self.reader.chunks(epoch, place["carried"][worker], place["marks"][worker], may_differ)
            except ExamplesChanged:
                raise UserError(
                    f"The iterable data set does not give the examples that it gave around step {place['steps']}. "
                    "Its data has changed, or `state_dict()` leaves out something that decides them, such as a "
                    f"generator of its own. To go on all the same, set data.changed_at_step={place['steps']}"
                ) from None

        if self.workers:
            self.reader.set_epoch(epoch)  # Hugging Face's keeps it in shared memory, where the workers would race.
        seed = hash_seed(self._reading_seed, "workers", epoch)
        return RankStream(open_chunks, self.workers, place["marks"], place["workers_alike"], seed)

    def _are_ranks_alike(self, stream: RankStream) -> bool:
        return are_all_alike(self._by_rank([item.digest for item in stream.peek(SMALLEST_CHUNK)]), "ranks")

    def _divide_stream(
        self, stream: RankStream, epoch: int, first: int, needed: int, overlap: Overlap
    ) -> tuple[list[Example], Example, int]:
        """Every rank reads the whole step. Returns this one's examples, its dummy, and how many of `needed` came."""
        ahead = stream.peek(needed)
        if len(set(self._by_rank(digest_of([item.digest for item in ahead])))) > 1:
            raise parted("ranks")
        self._check_any(len(ahead), epoch)
        items = stream.take(self.batch_size)
        for item in items:
            overlap.add(item.digest, 0, item.worker)
        examples = [self._placed(item, epoch, place) for place, item in enumerate(items, first)]
        own = [examples[slot] for slot in balance_across_ranks([e.length for e in examples], self.ranks)[self.rank]]
        return own, min(own or examples, key=lambda example: example.length), len(ahead)

    def _join_shards(
        self, stream: RankStream, epoch: int, first: int, needed: int, overlap: Overlap
    ) -> tuple[list[Example], Example, int]:
        """As `_divide_stream`, where each rank has examples of its own. Others stand in for one that has run out."""
        left = [needed] * self.ranks
        while True:
            owners = deal(first, needed, left)
            asked = Counter(owners)
            ahead = self._by_rank([(item.digest, item.worker) for item in stream.peek(asked[self.rank])])
            short = [rank for rank, theirs in enumerate(ahead) if len(theirs) < asked[rank]]
            if not short:
                break
            for rank in short:
                left[rank] = len(ahead[rank])
        self._check_any(len(owners), epoch)
        counts = Counter(owners[: self.batch_size])
        for rank, count in counts.items():
            for digest, worker in ahead[rank][:count]:
                overlap.add(digest, rank, worker)
        places = [place for place, rank in enumerate(owners[: self.batch_size], first) if rank == self.rank]
        own = [self._placed(item, epoch, at) for at, item in zip(places, stream.take(len(places)), strict=True)]
        dummy_example = min(own, key=lambda example: example.length, default=None)
        if len(counts) < self.ranks:  # From this step, not an earlier one, so that a resume has the same.
            lent = self.gather(dummy_example if self.rank == owners[0] else None)
            dummy_example = dummy_example or next(each for each in lent if each is not None)
        assert dummy_example is not None
        return own, dummy_example, len(owners)

    def _by_rank(self, value: T) -> list[T]:
        """Each data-parallel rank's."""
        values = self.gather(value)
        sharing = len(values) // self.ranks
        if any(each != values[rank - rank % sharing] for rank, each in enumerate(values)):
            raise UserError(
                "The iterable data set gives tensor- or context-parallel ranks different examples, but they work on "
                f"the same ones. Shard it by {SHARD_BY['ranks']}, and seed what it draws."
            )
        return values[::sharing]

    def _placed(self, item: Item, epoch: int, place: int) -> Example:
        example = item.example
        example.seed = hash_seed(self.seed, "train" if self.train else "eval", epoch, place, 0)
        example.place = place
        example.is_training = self.train
        example.origin = example.origin or f"dataset[{place}]"
        return example

    def _check_any(self, found: int, epoch: int) -> None:
        if not found:
            which = f"epoch {epoch + 1}" if self.train else "an evaluation"
            advice = "It must begin again each time that it is iterated over, which a generator does not."
            raise UserError(f"The iterable data set gives no examples for {which}. {advice}")
        if self.drop_last and found < self.batch_size:
            raise no_full_step(self.args, found, epoch)

    def _tell_sharding(self, ranks_alike: bool, workers_alike: bool) -> None:
        self.is_sharded = not ranks_alike
        if not self.train:
            return
        if self.is_sharded and self.length and self.args.train.max_steps is None:
            epochs = self.args.train.num_epochs or 1
            raise self.args.error(
                "train.max_steps",
                f"is needed, since the data set shards itself by rank. Its `__len__`, {self.length:,}, may count the "
                f"examples of all ranks or of one. Set it to {epochs} x an epoch's examples on all ranks / "
                f"{self.batch_size}, rounded up for each epoch, and leave out train.num_epochs.",
            )
        if self.ranks > 1:
            how = "the same examples: each reads all and trains on its part" if ranks_alike else "examples of its own"
            self._tell("ranks", logging.INFO, f"The iterable data set gives every rank {how}.")
        if self.workers > 1:
            how = "the same examples, so one would do as well" if workers_alike else "examples of its own"
            self._tell("workers", logging.INFO, f"The iterable data set gives every worker {how}.")

    def _tell_count(self, epoch: int, count: int, is_all: bool) -> None:
        """The epoch has at least `count` examples."""
        if is_all and self.drop_last:
            dropped = f"the last {count % self.batch_size:,} of epoch {epoch + 1}'s {count:,} examples"
            self._tell("dropped", logging.INFO, f"data.drop_last leaves out {dropped}.")
        is_relied_on = self.train and self.args.train.max_steps is None
        if is_relied_on and self.length and (count > self.length or (is_all and count < self.length)):
            self._tell(
                "length",
                logging.WARNING,
                f"The iterable data set's `__len__` is {self.length:,}, but epoch {epoch + 1} has "
                f"{f'{count:,}' if is_all else 'more'} examples, so the run will not end with its last epoch. "
                "Correct `__len__`, or set train.max_steps.",
            )

    def _tell(self, topic: str, level: int, message: str | None) -> None:
        if message and self.aloud and topic not in self._told:
            self._told.add(topic)
            logger.log(level, message)
