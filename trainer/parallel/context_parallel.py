"""Ulysses context parallelism: a rank holds some of a row's tokens and, in attention, all tokens for some heads.

A hybrid's convolutions and scans run on the gathered row, on every rank.
Every rank ends up with the whole loss and differentiates it, so FSDP divides the summed gradients by their number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.hub.layer_configs import layer_configs
from trainer.parallel.group import ParallelGroup
from trainer.parallel.plans import UnsupportedLayout
from trainer.rng import preserved_rng, torch_generators

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class TokenLayout:
    """Which of a row's tokens this rank holds: here, all. Tokens are the first dimension of every tensor."""

    def take(self, tokens: Tensor) -> Tensor:
        """What the model is given."""
        return tokens

    def join(self, own: Tensor, total: int) -> Tensor:
        """Undoes `take`."""
        return own

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, total: int) -> Tensor:
        return self.take(attention(*(self.join(states, total) for states in (query, key, value))))

    def real(self, places: Tensor) -> Tensor:
        """Given the places of a row's real tokens, those of this rank's among the tokens that it holds."""
        return places

    def local_slice(self, rows: Tensor) -> Tensor:
        """This rank's share of work that every rank could do. It may be empty."""
        return rows

    def all_reduce(self, term: Tensor) -> Tensor:
        """The sum over the ranks' shares."""
        return term

    @contextmanager
    def running(self) -> Iterator[None]:
        yield


ALL_TOKENS = TokenLayout()


class ContextParallel(TokenLayout):
    """Equal runs of tokens. The row is filled up with copies of its last token, which nothing sees."""

    def __init__(self, group: ParallelGroup) -> None:
        self.group = group

    def take(self, tokens: Tensor) -> Tensor:
        filler = tokens[-1:].expand(-len(tokens) % self.group.size, *tokens.shape[1:])
        return self.group.local_slice(torch.cat([tokens, filler]))

    def join(self, own: Tensor, total: int) -> Tensor:
        return self.group.all_reduce_grad(self.group.all_gather(own, 0, len(own) * self.group.size))[:total]

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor, total: int) -> Tensor:
        group, own = self.group, len(query)

        def by_heads(states: Tensor) -> Tensor:
            if (copies := group.size // math.gcd(states.shape[1], group.size)) > 1:  # too few key heads to go round
                states = states.repeat_interleave(copies, dim=1)
            return group.all_to_all(states.unflatten(1, (group.size, -1)).transpose(0, 1)).flatten(0, 1)[:total]

        output = attention(by_heads(query), by_heads(key), by_heads(value))
        output = F.pad(output, (0, 0, 0, 0, 0, own * group.size - total)).unflatten(0, (group.size, own))
        return group.all_to_all(output).transpose(0, 1).flatten(1, 2)

    def real(self, places: Tensor) -> Tensor:
        return places[: self.group.local_range(len(places))[1]]

    def local_slice(self, rows: Tensor) -> Tensor:
        return self.group.local_slice(rows)

    def all_reduce(self, term: Tensor) -> Tensor:
        total = self.group.all_reduce_grad(self.group.all_reduce(term))
        return total.clone()  # FSDP warns of a model that returns a view.

    @contextmanager
    def running(self) -> Iterator[None]:
        """The ranks' generators agree, so that they load the same examples. Their dropout masks must not."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.group.rank
        with preserved_rng(only_torch=True):
            for generator in torch_generators():
                generator.manual_seed(seed)
            yield


class SplittableForward(Protocol):
    """What context parallelism needs of a `CausalForward`."""

    inner: PreTrainedModel
    cp_unsupported_reason: str | None
    token_layout: TokenLayout


def plan_cp(model: nn.Module, forwards: Sequence[SplittableForward], size: int, tensor: int) -> None:
    """Raises `UnsupportedLayout` unless `size` ranks can split the tokens of the `forwards` that run `model`."""
    if not forwards:
        raise UnsupportedLayout(
            f"only causal language models can divide their tokens, and this is a {type(model).__name__}"
        )
    for forward in forwards:
        if reason := forward.cp_unsupported_reason:
            raise UnsupportedLayout(f"{type(forward.inner).__name__} cannot divide its tokens: {reason}")
        layers = layer_configs(forward.inner.config)
        counts = [getattr(layer, "num_attention_heads", 0) for layer in layers]  # Mamba has no attention.
        if heads := next((count for count in counts if count % (size * tensor)), 0):
            ranks = f"{size} x {tensor} context- and tensor-parallel" if tensor > 1 else size
            raise UnsupportedLayout(f"the model has {heads} attention heads, which {ranks} ranks cannot share evenly")
