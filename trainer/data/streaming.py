"""Training on data that is too big to index, through a fixed number of lanes.

Slot n of the run belongs to lane n mod `data.lanes`. Every lane walks the same files and keeps its own stripe of
their rows or, with `data.shard_files`, walks only its share of them. It reads a window of examples, shuffles and packs
that, and hands it out. So a lane's state is where its window began and how much of it is gone, and a resume reads only
that window again.
"""

import copy
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, replace

from trainer.aliases import Json
from trainer.config.schema import Recipe
from trainer.data.cache import cache_folder, versions_of
from trainer.data.encoding import Encoding, Tally, digest_example
from trainer.data.example import Example
from trainer.data.file_hashes import WatchedFile
from trainer.data.lane_shares import FileShare, LaneShares
from trainer.data.local_sequences import Cut, LocalSequences, Position
from trainer.data.order import pack, permutation
from trainer.data.readers import read_records
from trainer.data.record import Mark
from trainer.data.sources import File, Source
from trainer.errors import UserError
from trainer.progress import note_progress
from trainer.rng import hash_seed

logger = logging.getLogger("surefoot")
SAMPLE_ROWS = 32
MANY_READERS = 32
"""A run is warned if so many ranks read each row."""


class Stream:
    """Sources that are tokenised as they are read."""

    def __init__(self, args: Recipe, sources: list[Source], encoding: Encoding) -> None:
        self.name = ", ".join(source.name for source in sources)
        self.data, self.seed, self.encoding = args.data, args.train.seed, encoding
        self.part_size = 64 * encoding.max_seq_len  # small enough for the lanes to share one text file
        stored = (each for source in sources for each in versions_of(source, cache_folder(args), only_ends=True))
        self.watched = {path: WatchedFile(path, ends.digest) for each in stored for path, ends in each.items()}
        self.first_examples: list[Example] = []
        """Of each source's first rows."""
        identity = [[self._sample(source), source.weight] for source in sources]
        self.fingerprint = hashlib.sha256(json.dumps(["stream", identity]).encode()).hexdigest()
        if sources[0].weight is None:
            sources = [Source(self.name, [file for source in sources for file in source.files], 1.0)]
        self.sources = sources
        self.shares = [self._share(args, number) for number in range(len(sources))] if self.data.shard_files else None
        logger.info(f"{self.name}: streaming {sum(len(s.files) for s in sources):,} files in {self.data.lanes} lanes")

    def _share(self, args: Recipe, source: int) -> LaneShares:
        files = self.sources[source].files
        if len(files) > 1 and (unsized := [file.name for file in files if not file.stored_in()]):
            problem = f"divides the data by its bytes on disk, and {unsized[0]} has none, so some rows would repeat."
            raise args.error("data.shard_files", f"{problem} Name files of rows instead, or set this to false.")
        sizes = [file.size() for file in files]
        order = permutation(len(sizes), self.seed, "shares", source).tolist()
        return LaneShares(sizes, order if self.data.shuffle else range(len(sizes)), self.data.lanes)

    def warn_of_repeated_work(self, ranks: int) -> None:
        lanes, files = self.data.lanes, max(len(source.files) for source in self.sources)
        lanes_to_a_file = max(1, lanes // files) if self.data.shard_files else lanes
        if (readers := min(ranks, lanes_to_a_file * max(1, ranks // lanes))) >= MANY_READERS:
            logger.warning(
                f"About {readers:,} ranks read each row of {self.name}. For a new run, set data.lanes={ranks} and "
                "data.shard_files=true, and split the data into at least as many files."
            )

    def check_unchanged(self, file: File) -> None:
        if any(path not in self.watched or self.watched[path].has_changed() for path in file.stored_in()):
            advice = "Start again when nothing writes to it. To resume the run, it must be as it was."
            raise UserError(f"{file.name} has changed while it was being streamed. {advice}") from None

    def _sample(self, source: Source) -> list[str]:
        """Stands in for the content, which is too big to hash. It also finds a wrong layout before training starts."""
        ends = [self.watched[path].ends for file in source.files for path in file.stored_in()]
        limit, tally = self.encoding.max_seq_len, Tally()
        records = ((f, r) for f in source.files for r in read_records(f, limit, part_size=self.part_size))
        digests = []
        for file, record in itertools.islice(records, SAMPLE_ROWS):
            examples = self.encoding.examples(file, record, tally, self.data.skip_bad_rows)
            digests += [digest_example(example, file.folder).hex() for example in examples]
            self.first_examples += examples[:1]
        if not digests and tally.rows < SAMPLE_ROWS:
            raise tally.nothing_to_learn(source.name, limit)
        tally.report_notes(f"{source.name} (its first {tally.rows} rows)")  # the whole count comes only at the end
        return ends + digests


class _Stripe:
    """One lane's rows of one source, lap after lap."""

    def __init__(self, stream: Stream, source: int, lane: int, cursor: Json | None, tally: Tally) -> None:
        self.stream, self.number, self.lane, self.tally = stream, source, lane, tally
        self.source = stream.sources[source]
        self.cursor: Json = dict(cursor or {"lap": 0, "file": 0, "row": 0, "mark": list(Mark()), "drawn": 0})
        self.file: File | None = None
        """The one that is being read."""
        self.rows = self._read()

    def is_due(self) -> float:
        """The source for which this is least is furthest behind its weight."""
        return (self.cursor["drawn"] + 0.5) / self.source.weight

    def check_unchanged(self) -> None:
        if self.file:
            self.stream.check_unchanged(self.file)

    def _shares_of_lap(self, lap: int) -> list[tuple[int, FileShare | None]]:
        """The numbers of the files to read, in order. Without a share, the lane takes its stripe of a file."""
        stream = self.stream
        shares: list[tuple[int, FileShare | None]]
        if stream.shares:
            own = stream.shares[self.number].of((self.lane + lap) % stream.data.lanes)
            shares = [(share.file, share) for share in own]
        else:
            shares = [(number, None) for number in range(len(self.source.files))]
        order = permutation(len(shares), stream.seed, "files", self.number, lap)
        return [shares[at] for at in order] if stream.data.shuffle else shares

    def _read(self) -> Iterator[list[Example] | None]:
        """Each row's examples, and None at the end of a lap."""
        stream, cursor, files = self.stream, self.cursor, self.source.files
        data, limit = stream.data, stream.encoding.max_seq_len
        barren_laps = 0
        while barren_laps <= data.lanes:
            barren_laps += 1
            shares = self._shares_of_lap(cursor["lap"])
            while cursor["file"] < len(shares):
                number, share = shares[cursor["file"]]
                file = files[number]
                self.file = file
                self.check_unchanged()
                mark = Mark(*cursor["mark"])
                for count, record in enumerate(read_records(file, limit, mark, stream.part_size), mark.records + 1):
                    cursor["row"] += 1
                    note_progress()
                    # The stripes move on each lap, so that no lane is left with only bad rows, or none.
                    if share.has(count - 1) if share else (cursor["row"] - 1 + cursor["lap"]) % data.lanes == self.lane:
                        examples = stream.encoding.examples(file, record, self.tally, data.skip_bad_rows)
                        cursor.update(mark=[count, record.line, record.end], drawn=cursor["drawn"] + len(examples))
                        if examples:
                            barren_laps = 0
                            yield examples
                self.check_unchanged()
                cursor.update(file=cursor["file"] + 1, mark=list(Mark()))
            cursor.update(lap=cursor["lap"] + 1, file=0, row=0)
            yield None
        raise self.tally.nothing_to_learn(self.source.name, limit)


class _Lane:
    def __init__(self, stream: Stream, number: int, state: Json | None) -> None:
        self.stream, self.number = stream, number
        state = state or {"window": 0, "taken": 0, "cursors": [None] * len(stream.sources), "tally": {}}
        self.tally = Tally(**state["tally"])
        self.stripes = [_Stripe(stream, i, number, cursor, self.tally) for i, cursor in enumerate(state["cursors"])]
        self.sequences: list[list[Example]] | None = None
        """The window. It is read when first needed, so a lane costs nothing until the run reaches it."""
        self._begin_window(state["window"])
        self.taken = state["taken"]

    def state(self) -> Json:
        return {**self.start, "taken": self.taken}

    def take(self) -> list[Example]:
        if self.taken >= len(self.window()):  # beyond it, if the examples changed at a resume
            self._begin_window(self.start["window"] + 1)
        self.taken += 1
        return self.window()[self.taken - 1]

    def window(self) -> list[list[Example]]:
        if self.sequences is None:
            try:
                self.sequences = self._read_window(self.start["window"])
            finally:  # Also after a bad row, which a file that is being written would explain.
                for stripe in self.stripes:
                    stripe.check_unchanged()
        return self.sequences

    def _begin_window(self, window: int) -> None:
        cursors = [dict(stripe.cursor) for stripe in self.stripes]
        self.start: Json = {"window": window, "cursors": cursors, "tally": asdict(self.tally)}
        self.sequences, self.taken = None, 0

    def _read_window(self, window: int) -> list[list[Example]]:
        stream, data = self.stream, self.stream.data
        examples: list[Example] = []
        while len(examples) < data.window:
            row = next(min(self.stripes, key=_Stripe.is_due).rows)
            if row is None and examples and len(self.stripes) == 1:
                break  # or the shuffle would bring repeats before the lap's last rows
            examples += row or []
        if data.shuffle:
            examples = [examples[i] for i in permutation(len(examples), stream.seed, "window", self.number, window)]
        if self.tally.skipped and not self.start["tally"]["skipped"]:
            logger.warning(f"Skipping bad rows, such as {self.tally.first_skipped}")
        if not data.packing:
            return [[example] for example in examples]
        order, bounds = pack([example.length for example in examples], stream.encoding.max_seq_len)
        return [[examples[i] for i in order[a:b]] for a, b in itertools.pairwise(bounds)]


def without_offsets(position: Position) -> Position:
    """For data that has changed, in which a byte offset may lie within a row. The lanes then go by lines."""
    position = copy.deepcopy(position)
    for lane in position.get("lanes", {}).values():
        for cursor in filter(None, lane["cursors"]):
            cursor["mark"] = list(Mark(*cursor["mark"])._replace(end=0))
    return position


class StreamedSteps:
    def __init__(self, stream: Stream, batch_size: int, rank: int, ranks: int) -> None:
        self.stream, self.batch_size, self.fingerprint = stream, batch_size, stream.fingerprint
        self.rank, self.ranks = rank, ranks
        stream.warn_of_repeated_work(ranks)

    def local_sequences(
        self, state: Position, worker: int, workers: int, cut: Cut | None = None
    ) -> Iterator[LocalSequences]:
        """A `cut` needs the lengths of the whole step, so with one every rank reads every lane."""
        if cut is None:
            yield from self._read(state, self.rank, self.ranks)
            return
        for whole in self._read(state, 0, 1):
            yield whole._replace(sequences=cut(whole.sequences)[self.rank :: self.ranks])

    def _read(self, state: Position, rank: int, ranks: int) -> Iterator[LocalSequences]:
        saved, count = state.get("lanes", {}), self.stream.data.lanes
        served = range(rank % count, count, ranks)
        # With more ranks than lanes, several read the same lane and take turns at its sequences.
        turn, sharers = rank // count, len(range(rank % count, ranks, count))
        if state["position"] and (missing := [lane for lane in served if str(lane) not in saved]):
            raise UserError(f"The saved position lacks lane {missing[0]}. A resume needs the same data.lanes.")
        lanes = {lane: _Lane(self.stream, lane, saved.get(str(lane))) for lane in served}
        dummy_example = lanes[served[0]].window()[0][0]
        for start in itertools.count(state["position"], self.batch_size):
            sequences = []
            for slot in range(start, start + self.batch_size):
                if slot % count in lanes:
                    sequence = lanes[slot % count].take()
                    if slot // count % sharers == turn:
                        sequences.append(self._with_seeds(sequence, slot))
            dummy_example = min(itertools.chain(*sequences), key=lambda example: example.length, default=dummy_example)
            states = {str(number): lane.state() for number, lane in lanes.items()}
            tally = Tally()
            for lane in lanes.values():
                tally.add(lane.tally)
            position = {"epoch": state["epoch"], "position": start + self.batch_size, "lanes": states}
            yield LocalSequences(sequences, dummy_example, False, position, tally)

    def _with_seeds(self, sequence: list[Example], slot: int) -> list[Example]:
        """By its place in the stream, so that an example has other numbers on each lap."""
        first_place = slot * self.stream.data.window  # No sequence has more examples than a window.
        return [
            replace(
                each, seed=hash_seed(self.stream.seed, "stream", slot, at), place=first_place + at, is_training=True
            )
            for at, each in enumerate(sequence)
        ]
