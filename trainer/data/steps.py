"""Steps over a data set that is read by number. The position is an epoch and a count of sequences."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.config.schema import Recipe
from trainer.data import stored_arrays
from trainer.data.cache import cache_folder
from trainer.data.datasets import SAMPLE_ITEMS, IndexedDataset, MapDataset, as_example, check_has_items
from trainer.data.epochs import MOST_IN_MEMORY, count_each, mixture_period, most_epochs
from trainer.data.example import Example
from trainer.data.file_hashes import hash_json
from trainer.data.local_sequences import Cut, LocalSequences, Position
from trainer.data.order import BLOCK, balance_across_ranks, drawn_before, epoch_order, pack_blocks, source_shares
from trainer.data.stored_arrays import Array, compute_once
from trainer.data.workers import count_cores
from trainer.errors import UserError
from trainer.progress import note_progress
from trainer.rng import hash_seed, seeded

logger = logging.getLogger("surefoot")


def no_full_step(args: Recipe, sequences: int, epoch: int) -> UserError:
    return args.error(
        "data.drop_last",
        f"leaves epoch {epoch + 1} no step, since its {sequences:,} sequences do not fill a batch of "
        f"{args.train.global_batch_size:,}. Set it to false, or lower train.global_batch_size.",
    )


class Plan(NamedTuple):
    """An epoch, with the sequences that `data.drop_last` leaves out."""

    numbers: Array
    """Of its examples, in order."""
    lengths: Array
    """Likewise. 1 where they are not known."""
    bounds: Array
    """Of each sequence among them."""


class IndexedSteps:
    def __init__(self, dataset: MapDataset, args: Recipe, max_seq_len: int, rank: int, ranks: int, train: bool) -> None:
        check_has_items(dataset)
        self.args, self.train = args, train
        self.dataset, self.max_seq_len, self.rank, self.ranks = dataset, max_seq_len, rank, ranks
        self.batch_size, self.seed = args.train.global_batch_size, args.train.seed
        self.shuffle, self.packing = train and args.data.shuffle, train and args.data.packing
        self.drop_last = train and args.data.drop_last
        # Or a data set that makes up its items would evaluate on the first epoch's, as it did in release 1.
        self._draws = "item" if train or args.origin.legacy else "held-out item"
        self.is_ours = isinstance(dataset, IndexedDataset)
        self.sizes = dataset.sizes if isinstance(dataset, IndexedDataset) else [len(dataset)]
        self.weights = dataset.weights if isinstance(dataset, IndexedDataset) and train else None
        known_lengths = None if self.is_ours else getattr(dataset, "lengths", None)
        self._users_lengths = None if known_lengths is None else np.asarray(known_lengths)
        if not self.is_ours and known_lengths is None and self.packing:
            self._users_lengths = np.array([self.example(number, 0).length for number in range(len(dataset))])
        self.has_lengths = self.is_ours or self._users_lengths is not None
        self.fingerprint = self._fingerprint()
        self.counts: dict[int, int] = {}
        self.planned: tuple[int, Plan] | None = None
        if self.drop_last:
            self._tell_dropped()

    def _fingerprint(self) -> str:
        dataset = self.dataset
        identity = f"{len(dataset)}/{getattr(dataset, 'fingerprint', None) or self._sample(self.train)}/"

        def digest(blocks: Iterable[np.ndarray]) -> np.ndarray:
            hashed = hashlib.sha256(identity.encode())
            for block in blocks:
                hashed.update(block.astype("<i8").tobytes())
            return np.frombuffer(hashed.digest(), np.uint8)

        if not isinstance(dataset, IndexedDataset):
            lengths = np.zeros(0) if self._users_lengths is None else self._users_lengths
            return digest(lengths[start : start + BLOCK] for start in range(0, len(lengths), BLOCK)).tobytes().hex()
        place = functools.partial(self._place, identity, dataset.key)
        found = compute_once(
            lambda: [{"digest": digest(dataset.length_blocks())}], len(dataset), place, "hashing lengths"
        )
        return found["digest"][:].tobytes().hex()

    def _place(self, *key: object) -> Path:
        return cache_folder(self.args) / "plans" / hash_json(key)

    def read_lengths(self) -> np.ndarray | None:
        """Of all the examples, if they are known. Very many are not kept."""
        if not isinstance(self.dataset, IndexedDataset):
            return self._users_lengths
        is_large = len(self.dataset) > stored_arrays.STORED_ABOVE
        return self.dataset.read_lengths() if is_large else self.dataset.lengths

    def _tell_dropped(self) -> None:
        total, kept = self._count_all(0), self.count_sequences(0)
        unit = "packed sequences" if self.packing else "examples"
        later = "Later epochs leave out others." if self.shuffle else "Without data.shuffle, later epochs do too."
        later = f" {later}" if kept < total and not self.weights else ""
        logger.info(
            f"data.drop_last leaves out the last {total - kept:,} of the first epoch's {total:,} {unit}.{later}"
        )

    def _sample(self, train: bool) -> str:
        """Stands in for the content of a user's data set: whole numbers, which no other machine rounds otherwise."""

        def read() -> str:
            digest = hashlib.sha256()
            for number in range(0, len(self.dataset), -(-len(self.dataset) // SAMPLE_ITEMS)):
                for name, value in sorted(self.example(number, 0).fields.items()):
                    if isinstance(value, int) or (isinstance(value, np.ndarray) and value.dtype.kind == "i"):
                        digest.update(f"{name}{np.asarray(value).tolist()}".encode())
            return digest.hexdigest()

        # Items that draw from a generator of their own would differ at every start.
        return first if train and (first := read()) == read() else ""

    def plan(self, epoch: int) -> Plan:
        if self.weights is None and not self.shuffle:
            epoch = 0  # every epoch is the same
        if self.planned is None or self.planned[0] != epoch:
            seed, limit = self.seed if self.shuffle else None, self.max_seq_len if self.packing else None
            place = functools.partial(self._place, self.fingerprint, self.sizes, self.weights, seed, limit, epoch)
            make = functools.partial(self._make_plan, seed, limit, epoch)
            self.planned = epoch, Plan(**compute_once(make, len(self.dataset), place, "planning an epoch"))
        return self.planned[1]

    def _make_plan(self, seed: int | None, limit: int | None, epoch: int) -> Iterator[dict[str, np.ndarray]]:
        lengths = self.read_lengths()
        order = epoch_order(self.sizes, self.weights, seed, epoch)
        if limit is None or lengths is None:
            blocks: Iterator[tuple[np.ndarray, np.ndarray]] = ((each, np.arange(len(each) + 1)) for each in order)
        else:
            blocks = pack_blocks(order, lengths, limit)
        placed = 0
        yield {"bounds": np.zeros(1, np.int64)}
        for numbers, bounds in blocks:
            own = np.ones(len(numbers)) if lengths is None else lengths[numbers]
            yield {"numbers": numbers, "lengths": own.astype(np.int32), "bounds": placed + bounds[1:]}
            placed += len(numbers)

    def count_tokens(self, epoch: int, sequences: int) -> int:
        """In the epoch's first `sequences`."""
        plan = self.plan(epoch)
        stop = int(plan.bounds[sequences])
        return sum(int(plan.lengths[start : min(stop, start + BLOCK)].sum()) for start in range(0, stop, BLOCK))

    def count_sequences(self, epoch: int) -> int:
        return self._kept(self._count_all(epoch), epoch)

    def _kept(self, sequences: int, epoch: int) -> int:
        """How many of an epoch's sequences `data.drop_last` keeps."""
        if not self.drop_last:
            return sequences
        if sequences < self.batch_size:
            raise no_full_step(self.args, sequences, epoch)
        return sequences - sequences % self.batch_size

    def _count_all(self, epoch: int) -> int:
        if not self.packing:
            shares = [Fraction(len(self.dataset))] if self.weights is None else source_shares(self.sizes, self.weights)
            return sum(drawn_before(share, epoch + 1) - drawn_before(share, epoch) for share in shares)
        if self.weights is None and not self.shuffle:
            epoch = 0  # every epoch is as long
        if epoch not in self.counts:
            self.counts[epoch] = len(self.plan(epoch).bounds) - 1
        return self.counts[epoch]

    def count_steps(self, epochs: int) -> int:
        """In the first `epochs` epochs. Where their lengths repeat, only one period is counted."""
        if self.packing and (self.shuffle or self.weights):
            period = epochs
        else:
            period = min(epochs, mixture_period(self.sizes, self.weights) if self.weights else 1)
        examples = len(self.dataset) if self.packing else 0
        if period > (most := most_epochs(examples)):
            steps = epochs * -(-self.count_sequences(0) // self.batch_size)
            raise self.args.error(
                "train.num_epochs",
                f"is {epochs:,}, but these epochs differ in length, and at most {most:,} are counted ahead. "
                f"For about as many, set train.max_steps={steps} instead.",
            )
        counts = self._count_each(period, examples)
        steps_of = [-(-self._kept(count, epoch) // self.batch_size) for epoch, count in enumerate(counts)]
        laps, rest = divmod(epochs, period or 1)
        return laps * sum(steps_of) + sum(steps_of[:rest])

    def _count_each(self, epochs: int, examples: int) -> list[int]:
        if epochs == 1:  # its plan is needed next anyway
            return [self._count_all(0)]
        if 2 * examples > MOST_IN_MEMORY:  # Ranks that share the cache begin with different epochs.
            for epoch in range(self.rank, self.rank + epochs):
                self._count_all(epoch % epochs)
            return [self._count_all(epoch) for epoch in range(epochs)]
        key = hash_json([self.fingerprint, self.sizes, self.weights, self.seed, self.shuffle, self.max_seq_len])
        processes = self.args.data.cache_workers or count_cores()
        counts = count_each(self._count_all, epochs, examples, processes, cache_folder(self.args) / f"{key}.steps")
        self.counts.update(enumerate(counts))
        return counts

    def example(self, number: int, epoch: int) -> Example:
        if isinstance(self.dataset, IndexedDataset):
            return self.dataset[number]
        with seeded(self.seed, self._draws, epoch, number):
            item = self.dataset[number]
        note_progress()
        return as_example(item, number, None if self._users_lengths is None else int(self._users_lengths[number]))

    def local_sequences(
        self, state: Position, worker: int, workers: int, cut: Cut | None = None
    ) -> Iterator[LocalSequences]:
        """This rank's part of every `workers`-th step that is left in the epoch."""
        epoch = state["epoch"]
        bounds = self.plan(epoch).bounds
        count = self._kept(len(bounds) - 1, epoch)
        for start in range(state["position"], count, self.batch_size)[worker::workers]:
            stop = min(count, start + self.batch_size)
            places = [range(*ends) for ends in pairwise(bounds[start : stop + 1].tolist())]
            own = self._balance(places, epoch) if cut is None else self._deal(places, epoch, cut)
            yield LocalSequences(*own, stop == count, {"epoch": epoch, "position": stop})

    def _balance(self, places: list[range], epoch: int) -> tuple[list[list[Example]], Example]:
        """This rank's sequences and its dummy example. `places` are where the step's are in the epoch's order."""
        first = places[0].start
        lengths = self._lengths_at(first, places[-1].stop, epoch)
        sizes = np.add.reduceat(lengths, [each.start - first for each in places]).tolist()
        slots = balance_across_ranks(sizes, self.ranks)[self.rank]
        sequences = [[self._load(place, epoch) for place in places[slot]] for slot in slots]
        if not sequences:
            return [], self._load(first + int(lengths.argmin()), epoch)
        return sequences, min(chain(*sequences), key=lambda example: example.length)

    def _deal(self, places: list[range], epoch: int, cut: Cut) -> tuple[list[list[Example]], Example]:
        """As `_balance`, with micro-batches for sequences. Examples are cut unread, unless their lengths are needed."""
        first, stop = places[0].start, places[-1].stop
        if not self.has_lengths and self.args.train.micro_batch_size is None:
            examples = [self._load(place, epoch) for place in range(first, stop)]
            unread = {}
        else:
            examples = [Example({}, length) for length in self._lengths_at(first, stop, epoch).tolist()]
            unread = {id(example): place for place, example in enumerate(examples, first)}

        def read(example: Example) -> Example:
            return self._load(unread[id(example)], epoch) if unread else example

        groups = cut([examples[each.start - first : each.stop - first] for each in places])
        own = [[read(example) for example in group] for group in groups[self.rank :: self.ranks]]
        # The same in every layout, since under expert parallelism its tokens share a product with real ones.
        return own, read(min(examples, key=lambda example: example.length))

    def _lengths_at(self, start: int, stop: int, epoch: int) -> np.ndarray:
        return self.plan(epoch).lengths[start:stop].astype(np.int64)

    def _load(self, place: int, epoch: int) -> Example:
        number = int(self.plan(epoch).numbers[place])
        example = self.example(number, epoch)
        repeat = place if self.weights else 0  # A mixture may draw an example twice in an epoch.
        example.seed = hash_seed(self.seed, "train" if self.train else "eval", epoch, number, repeat)
        example.place = place
        example.is_training = self.train
        return example
