"""Where the examples of a flat row end, and ways to give them to a function that knows only batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from trainer.device import device_kind
from trainer.forward.batch import padding_mask
from trainer.parallel.context_parallel import TokenLayout
from trainer.transfer import to_device

LEAST_FILLED = 0.6
"""The share of a bucket's rows that real tokens fill, at the least. It bounds the memory that padding takes."""


@dataclass(frozen=True)
class VarlenMetadata:
    """What stands in for an attention mask."""

    lengths: tuple[int, ...]
    cu_seqlens: Tensor
    """The running sum of `lengths`, from 0, as int32 on the device."""
    max_seqlen: int
    """Kept apart so that compiled code need not depend on `lengths`."""
    window: int | None = None
    """How many tokens a query sees, itself included; unless `causal`, how many it sees on each side."""
    context: TokenLayout | None = None
    """Set if the model is given only some of the tokens."""
    causal: bool = True

    def __getitem__(self, cuts: tuple[object, ...]) -> "VarlenMetadata":
        """Gemma cuts its masks to the tokens whose logits are wanted, which are all."""
        whole = (..., slice(None), slice(0, None))
        if not isinstance(cuts, tuple) or any(cut not in whole for cut in cuts):
            raise TypeError("it takes a part of its mask")
        return self

    @property
    def reach(self) -> tuple[int, int]:
        """How many earlier and how many later tokens a query sees. -1 is all."""
        if self.causal:
            return -1 if self.window is None else self.window - 1, 0
        return (-1, -1) if self.window is None else (self.window, self.window)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The count and the length of each run of neighbours of the same length."""
        return [(len(list(run)), length) for length, run in groupby(self.lengths)]

    def band(self, length: int) -> Tensor:
        """[queries, keys]: who sees whom in an example."""
        earlier, later = (length if each < 0 else each for each in self.reach)
        return self.cu_seqlens.new_ones(length, length, dtype=torch.bool).tril(later).triu(-earlier)

    @cached_property
    def owners(self) -> Tensor:
        """[tokens]: the number of each token's example."""
        return torch.repeat_interleave(self.cu_seqlens.diff().long(), output_size=sum(self.lengths))

    @cached_property
    def padded_layout(self) -> tuple[Tensor, Tensor]:
        """Each token's place among padded rows, and their mask [examples, 1, queries, keys]. All layers share them."""
        starts, owners = self.cu_seqlens[:-1].long(), self.owners
        places = owners * self.max_seqlen + torch.arange(len(owners), device=owners.device) - starts[owners]
        real = padding_mask(self.cu_seqlens.diff(), self.max_seqlen)
        # Padding sees padding, since no query may see nothing.
        return places, (real[:, None, :, None] == real[:, None, None, :]) & self.band(self.max_seqlen)

    @cached_property
    def buckets(self) -> tuple[Tensor, list[tuple[int, int]]]:
        """Each token's place among a few batches of examples of like lengths, and each batch's rows and width."""
        lengths = np.array(self.lengths)
        starts = np.zeros_like(lengths)
        shapes: list[tuple[int, int]] = []
        end = tokens = 0
        for example in np.argsort(-lengths, kind="stable"):
            length = self.lengths[example]
            if not shapes or tokens + length < LEAST_FILLED * (shapes[-1][0] + 1) * shapes[-1][1]:
                shapes.append((0, length))
                tokens = 0
            rows, width = shapes[-1]
            shapes[-1] = rows + 1, width
            starts[example] = end
            end += width
            tokens += length
        places = np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return to_device(torch.from_numpy(places), self.cu_seqlens.device), shapes

    def in_batches(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """`function`, which takes and gives [examples, length, ...], on `tensors` of [tokens, ...].

        A CPU takes the runs as they lie. A GPU would wait for so many launches, and takes buckets, which are padded on
        the right, where nothing causal can see it.
        """
        shapes, places = self.runs, None
        if len(shapes) == 1:  # Splitting and joining would copy everything, forwards and backwards.
            return function(*(each.unflatten(0, shapes[0]) for each in tensors)).flatten(0, 1)
        if self.causal and device_kind(tensors[0]) == "cuda":
            places, shapes = self.buckets
        sizes = [rows * width for rows, width in shapes]
        if places is not None:
            tensors = [spread(each, places, sum(sizes)) for each in tensors]
        batches = zip(shapes, *(each.split(sizes) for each in tensors), strict=True)
        outputs = [function(*(each.unflatten(0, shape) for each in parts)) for shape, *parts in batches]
        output = torch.cat([each.flatten(0, 1) for each in outputs])
        return output if places is None else output.index_select(0, places)


def spread(tokens: Tensor, places: Tensor, length: int) -> Tensor:
    """`tokens` at their `places` among `length` zeros."""
    return tokens.new_zeros(length, *tokens.shape[1:]).index_put((places,), tokens)
