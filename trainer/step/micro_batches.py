"""One rank's part of a step, divided into micro-batches for gradient accumulation."""

import copy
import math
from collections.abc import Sequence

from torch import nn

from trainer.data import Example
from trainer.data.loader import LocalBatch, MicroBatch, Prepare, prepare_seeded
from trainer.device import Rank, device_kind, gpu_memory
from trainer.forward import Batch
from trainer.parallel.dims import ParallelDims
from trainer.transfer import to_device

MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
FILLS_A_GPU = 1_500_000_000
"""Parameters. With fewer, a GPU is through with 8,192 tokens about as soon as the host has launched their kernels."""
GPU_MEMORY_PER_MICRO_BATCH = 19 * 2**30


def micro_batch_tokens(model: nn.Module, rank: Rank, exact: bool = False) -> int:
    """Up to four times the usual number for a small model on a large GPU, whose memory an `exact` run ignores."""
    usual = MICRO_BATCH_TOKENS[device_kind(rank)]
    if exact:
        return usual
    parameters = sum(parameter.numel() for parameter in model.parameters())
    times = min(4, FILLS_A_GPU // max(1, parameters), gpu_memory(rank) // GPU_MEMORY_PER_MICRO_BATCH)
    return usual * max(1, times)


def group_examples(
    sequences: Sequence[list[Example]], size: int | None, tokens: int, for_any_ranks: bool = False
) -> list[list[Example]]:
    """Groups of `size` sequences; with no size, the fewest even groups of about `tokens` tokens.

    A global batch that is cut `for_any_ranks` must keep them all equally busy. So groups of a `size` get like numbers
    of tokens, and the count of groups with no size is a power of two, which the usual numbers of ranks divide.
    """
    if size is not None and for_any_ranks:
        return _deal_evenly(sequences, math.ceil(len(sequences) / size))
    if size is not None:
        starts = range(0, len(sequences), size)
        return [[example for sequence in sequences[at : at + size] for example in sequence] for at in starts]
    # By length, so that a model that needs padding gets little.
    examples = sorted((example for sequence in sequences for example in sequence), key=lambda each: -each.length)
    total = sum(example.length for example in examples)
    count = max(1, math.ceil(total / tokens))
    if for_any_ranks:
        count = 2 ** (count - 1).bit_length()
    groups: list[list[Example]] = [[] for _ in range(count)]
    before = 0
    for example in examples:
        groups[min(count - 1, (2 * before + example.length) * count // max(1, 2 * total))].append(example)
        before += example.length
    return [group for group in groups if group]


def _deal_evenly(sequences: Sequence[list[Example]], count: int) -> list[list[Example]]:
    """From the longest sequence down, to and fro over the groups."""
    groups: list[list[Example]] = [[] for _ in range(count)]
    for at, sequence in enumerate(sorted(sequences, key=lambda each: -sum(example.length for example in each))):
        lap, place = divmod(at, count)
        groups[-1 - place if lap % 2 else place] += sequence
    return groups


class Step:
    """A step's data, with the counts that the ranks have agreed on. Callbacks find it as `trainer.step`."""

    def __init__(self, local_batch: LocalBatch, number: int, dims: ParallelDims, prepare: Prepare) -> None:
        """All ranks call this together. They agree over a CPU group, so it does not wait for the device."""
        self.dims = dims
        self.number = number
        """Counted from 1."""
        self.skipped = False
        """Whether its update is left out. That is settled by `on_step_end`."""
        self.data_wait = local_batch.wait
        """Seconds that this rank waited for the loader."""
        self.rollout_time = local_batch.rollout_time
        """Seconds in which its prompts were turned into examples."""
        self.rolled_out = local_batch.rolled_out
        """This rank's examples, if a rollout has made them."""
        self.has_signal = local_batch.has_signal
        """False if each example of a rollout, on all ranks, has an `advantage` of 0."""
        self.ends_epoch = local_batch.ends_epoch
        self.micro_batches = local_batch.micro_batches
        self.lengths = local_batch.lengths
        """Of this rank's examples, which its tensor- and context-parallel neighbours have too."""
        self.origins = local_batch.origins
        """The file and line of this rank's examples."""
        self.own_targets = sum(micro.targets for micro in self.micro_batches)
        self.dummy_example = local_batch.dummy_example
        self._dummy: tuple[int, MicroBatch] | None = None
        self._prepare = prepare

        own = [len(self.micro_batches), self.own_targets, sum(self.lengths), len(self.lengths)]
        micro_batches, targets, tokens, examples = (
            _once(each, dims.sharing) for each in dims.world.all_gather_numbers(own)
        )
        self.num_micro_batches = int(max(micro_batches))
        """Every rank runs this many forward passes, since each is a collective."""
        self.global_micro_batches = round(sum(micro_batches))
        """Over all ranks, without dummies."""
        self.targets = round(sum(targets))
        """Over all ranks: what the summed loss is divided by."""
        self.tokens = round(sum(tokens))
        """Over all ranks, without padding."""
        self.examples = round(sum(examples))
        """Over all ranks."""

    @classmethod
    def without_data(cls, number: int, ends_epoch: bool, dims: ParallelDims) -> "Step":
        """Stands for a step that an earlier process took, while its evaluation is caught up on."""
        return cls(LocalBatch([], [], [], Example({}, 0), ends_epoch), number, dims, lambda _: [])

    def gather_origins(self) -> list[str]:
        """The source rows of the whole step. All ranks call this together."""
        by_rank = self.dims.world.all_gather_object(self.origins)
        return [origin for origins in by_rank[:: self.dims.sharing] for origin in origins]

    def micro_batch(self, number: int) -> MicroBatch:
        """Past this rank's last, a dummy. That is made anew for each number, since a loss may change its batch."""
        if number < len(self.micro_batches):
            return self.micro_batches[number]
        if self._dummy is None or self._dummy[0] != number:
            self._dummy = number, prepare_seeded(self._prepare, [[copy.deepcopy(self.dummy_example)]])[0]
        return self._dummy[1]

    def batch_on_device(self, number: int) -> tuple[Batch, float]:
        """A micro-batch with the weight 1, or a dummy with the weight 0."""
        weight = float(number < len(self.micro_batches))
        return to_device(self.micro_batch(number).batch, self.dims.world.device), weight


def _once(counts: list[float], sharing: int) -> list[float]:
    """One count for each group of ranks that work on the same examples."""
    if any(count != counts[rank - rank % sharing] for rank, count in enumerate(counts)):
        raise RuntimeError(
            "Tensor- or context-parallel ranks have loaded different batches. A dataset, `transform` or `collate` "
            "must not depend on the rank, and must take its random numbers from the global generators."
        )
    return counts[::sharing]
