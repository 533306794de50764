"""The global gradient norm, clipping by it, and a digest of the gradients' bits."""

import itertools
import math
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from trainer.device import device_kind
from trainer.parallel.distributed import DistContext
from trainer.parallel.dtensor import count_shards, to_local
from trainer.transfer import to_device

PRIME = 2**39 - 7
"""The digest's modulus. The terms of 16,384 ranks still add up exactly in float64."""
BUCKET = {"cpu": 2**17, "cuda": 2**24}
"""Elements that are widened to integers at a time: what stays in a CPU's cache, and what keeps a GPU busy."""


class Gradients:
    """This rank's parts of a step's gradients. Their norm and digest come from `terms`, summed over all ranks."""

    def __init__(self, optimizer: Optimizer, world: DistContext) -> None:
        self.world = world
        self.parts: list[Tensor] = []
        self.shards: list[int] = []
        """Into how many parts each is divided. Weighted by this, every element counts once for each rank."""
        for group in optimizer.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
                # FSDP gives an unused weight zeros. So does one process, or the update would depend on the layout.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self.parts.append(to_local(parameter.grad))
                self.shards.append(count_shards(parameter))

    def terms(self) -> dict[str, Tensor]:
        return {"gradients/digest": self.digest_term(), **self._norm_terms()}

    def norm(self, totals: Mapping[str, float]) -> float:
        return math.sqrt(totals["gradients/squared_norm"])

    def digest_term(self) -> Tensor:
        """The sum of the elements' bits as integers, which no order of adding changes, and any one flipped bit does.

        It misses elements that change places, and flips that cancel. Those show in the next step.
        """
        sums: dict[int, list[Tensor]] = {}
        for shards, bucket in self._buckets():
            sums.setdefault(shards, []).append(bucket.view(torch.int32).sum(dtype=torch.int64))
        term = torch.zeros((), dtype=torch.int64, device=self.world.device)
        for shards, some in sums.items():
            term = (term + (torch.stack(some) % PRIME).sum() % PRIME * shards) % PRIME
        return term

    def digest(self, total: float) -> str:
        return f"{int(total) * pow(self.world.size, -1, PRIME) % PRIME:010x}"

    def clip(self, norm: float, limit: float) -> None:
        if 0 < limit < norm:
            torch._foreach_mul_(self.parts, limit / (norm + 1e-6))

    def _norm_terms(self) -> dict[str, Tensor]:
        device = self.world.device
        shares = torch.tensor([shards / self.world.size for shards in self.shards], dtype=torch.float64)
        if device.type == "cpu":  # here a dot product is both faster and more exact than a norm
            term = torch.stack([part.flatten() @ part.flatten() for part in self.parts]).double() @ shares
        else:
            term = torch.stack(torch._foreach_norm(self.parts)).double().square() @ to_device(shares, device)
        return {"gradients/squared_norm": term}

    def _buckets(self) -> Iterator[tuple[int, Tensor]]:
        """All elements, flat and in fp32, with their weights' `shards`. A dry run needs only one, for its memory."""
        size = BUCKET[device_kind(self.world)]
        by_shards: dict[int, list[Tensor]] = {}
        for shards, part in zip(self.shards, self.parts, strict=True):
            by_shards.setdefault(shards, []).append(part)
        buckets = ((shards, each) for shards, parts in by_shards.items() for each in _in_buckets(parts, size))
        return itertools.islice(buckets, 1 if self.world.dry_run else None)


class ExactGradients(Gradients):
    """The norm adds up integers, so that no division into shards can change it.

    The square of the largest element on any rank becomes 2**48, and the others are rounded down in proportion.
    For a billion elements, that costs the norm at most two parts in a million.
    """

    ROW = 4096
    """So many squares add up within int64."""
    DIGITS, DIGIT_BITS = 7, 9
    """A row's sum is split into digits, whose sums over a trillion elements and 16,384 ranks are exact in float64."""

    def norm(self, totals: Mapping[str, float]) -> float:
        if not math.isfinite(scale := totals["gradients/scale"]) or not scale:
            return math.inf if scale == 0 else math.nan
        digits = (int(totals[f"gradients/digit_{at}"]) << at * self.DIGIT_BITS for at in range(self.DIGITS))
        return math.sqrt(sum(digits) / self.world.size) / scale

    def _norm_terms(self) -> dict[str, Tensor]:
        device = self.world.device
        scale = 2.0**24 / self._largest().clamp(min=1e-30)
        shifts = torch.arange(self.DIGITS, device=device) * self.DIGIT_BITS
        rows: dict[int, list[Tensor]] = {}
        for shards, bucket in self._buckets():
            padded = F.pad(bucket, (0, missing)) if (missing := -len(bucket) % self.ROW) else bucket
            rows.setdefault(shards, []).append((padded * scale).square_().long().view(-1, self.ROW).sum(1))
        digits = torch.zeros_like(shifts)
        for shards, some in rows.items():
            digits = digits + ((torch.cat(some)[:, None] >> shifts) % 2**self.DIGIT_BITS).sum(0) * shards
        terms = {f"gradients/digit_{at}": digit for at, digit in enumerate(digits)}
        return terms | {"gradients/scale": scale if self.world.rank == 0 else torch.zeros_like(scale)}

    def _largest(self) -> Tensor:
        """The largest magnitude on any rank, or NaN. As an integer NaN is the largest, on every backend."""
        ends = [end for _, bucket in self._buckets() for end in bucket.aminmax()]
        bits = torch.stack([torch.zeros((), device=self.world.device), *ends]).abs().view(torch.int32).amax(0, True)
        if self.world.size > 1:
            dist.all_reduce(bits, dist.ReduceOp.MAX)
        return bits.view(torch.float32)[0]


def _in_buckets(parts: list[Tensor], size: int) -> Iterator[Tensor]:
    """A large part is split without a copy, and small ones are joined."""
    waiting: list[Tensor] = []
    count = 0
    for part in parts:
        flat = (torch.view_as_real(part) if part.is_complex() else part).reshape(-1).float()
        if len(flat) >= size // 2:
            yield from (flat[start : start + size] for start in range(0, len(flat), size))
            continue
        waiting.append(flat)
        count += len(flat)
        if count >= size // 2:
            yield torch.cat(waiting)
            waiting, count = [], 0
    if count:
        yield torch.cat(waiting)
