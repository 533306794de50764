"""This process among the ranks: its device, and a CPU group for agreeing on things."""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from trainer.device import claim_device
from trainer.dry_run import DryRun
from trainer.errors import UserError, one_line
from trainer.parallel.connect import TIMEOUT, choose_gloo_interface, connect, connecting_over

T = TypeVar("T")


class CpuGroup:
    """Collectives on a gloo group of their own, so that they never wait for a device. One thread to a group."""

    def __init__(self, rank: int, size: int, fake: bool = False) -> None:
        self.rank, self.size = rank, size
        self.group = dist.new_group(backend="gloo", timeout=TIMEOUT) if size > 1 and not fake else None
        """None for one process, and in a dry run, whose other ranks are taken to be like this one."""

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.group is None:
            return [value] * self.size
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.group is None:
            return [] if self.rank else [value] * self.size
        values = None if self.rank else [value] * self.size
        dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def all_gather_numbers(self, numbers: Sequence[float]) -> list[list[float]]:
        """For each of `numbers`, every rank's value. One collective, where `all_gather_object` takes two."""
        if self.group is None:
            return [[number] * self.size for number in numbers]
        table = torch.zeros(len(numbers), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self.group)
        return table.tolist()

    def run_on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. If it fails on one rank, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self.all_gather_object((None, _for_other_ranks(error, self.rank)))
            raise
        outcomes = self.all_gather_object((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait. All get its result, or its error."""
        if self.rank != 0:
            result, failure = self._from_rank0((None, None))
            if failure is not None:
                raise failure
            return cast(T, result)
        try:
            result = work()
        except Exception as error:
            self._from_rank0((None, _for_other_ranks(error, 0)))
            raise
        return self._from_rank0((result, None))[0]

    def _from_rank0(self, value: T) -> T:
        """Also a barrier. An all-gather would pad every rank's value to the size of rank 0's."""
        if self.group is None:
            return value
        data = pickle.dumps(value) if self.rank == 0 else b""
        size = torch.tensor(len(data))
        dist.all_reduce(size, group=self.group)
        buffer = bytearray(data or int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0, group=self.group)
        return cast(T, pickle.loads(buffer))


class DistContext(CpuGroup):
    """All the ranks of the job. Without a launcher that is one process, and no process group exists."""

    def __init__(self, dry_run: DryRun | None = None) -> None:
        self.dry_run = dry_run
        self.device = torch.device("cpu") if dry_run else claim_device()
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            connect(self.device)
        elif dist.is_initialized() and not dry_run:  # by the user's program, whose ranks may arrive hours apart
            choose_gloo_interface(dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        with connecting_over("gloo") if size > 1 else nullcontext():
            super().__init__(rank, size, fake=dry_run is not None)
            self.background = CpuGroup(rank, size, fake=dry_run is not None)
        """For the thread that writes checkpoints."""
        self.store = dist.distributed_c10d._get_default_store() if self.size > 1 else dist.HashStore()
        """Reaches the other ranks while they are stuck in a collective."""


@functools.cache
def init_distributed() -> DistContext:
    """Connect to the other ranks, once in a process."""
    return DistContext()


def _for_other_ranks(error: Exception, rank: int) -> Exception:
    """An error that surely pickles. One that is told in a line stays so, whichever rank gets to tell it."""
    if isinstance(error, UserError):
        return UserError(str(error))
    if isinstance(error, OSError):
        return error if one_line(error) else OSError(f"on rank {rank}: {error!r}")
    return Exception(f"on rank {rank}: {error!r}")
