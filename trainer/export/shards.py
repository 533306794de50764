"""Tensors that come a block at a time, as the safetensors files that transformers loads."""

import itertools
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.hub.stored_tensors import save_tensors
from trainer.parallel.distributed import CpuGroup
from trainer.storage import atomic
from trainer.storage.manifest import Entry, describe

SHARD_BYTES = 5 * 10**9
"""A rank's shard waits in host memory until it is full."""


class Shard(NamedTuple):
    path: Path
    names: list[str]
    tensor_bytes: int
    entry: Entry


class ShardWriter:
    """Gives `model.safetensors`, or numbered shards and their index. Any rank may `add`, and all call the rest."""

    def __init__(self, folder: Path, stem: str, ranks: CpuGroup) -> None:
        self.folder = folder
        self.stem = stem
        self.ranks = ranks
        self.written: list[Shard] = []
        self._token = ranks.run_on_rank0(lambda: uuid.uuid4().hex)
        self._added: set[str] = set()
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0

    def share_out(self, sizes: Sequence[int]) -> list[list[int]]:
        """For blocks of these sizes, the rank that is to write each, in rounds that end with a `flush`.

        A rank gets one shard's worth in a round. Only those take part that see the folder, and as far apart as may be.
        """
        runs: list[list[int]] = [[]]
        for size in sizes:
            if runs[-1] and sum(runs[-1]) + size > SHARD_BYTES:
                runs.append([])
            runs[-1].append(size)
        self.ranks.run_on_rank0(self._path(0, 0).touch)
        sees = self.ranks.all_gather_numbers([os.path.exists(self._path(0, 0))])[0]
        writers = [rank for rank in range(self.ranks.size) if sees[rank]]
        writers = writers[:: max(1, len(writers) // len(runs))]
        if len(writers) == 1:
            return [[0] * len(sizes)]
        rounds = (runs[start : start + len(writers)] for start in range(0, len(runs), len(writers)))
        return [[rank for rank, run in zip(writers, each, strict=False) for _ in run] for each in rounds]

    def add(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if name in self._added:
                raise ValueError(f"The export has two tensors named {name}.")
            if tensor.dtype == torch.complex128:  # The format has no such type, and loading casts it back.
                tensor = tensor.to(torch.complex64)
            if self._waiting and self._waiting_bytes + tensor.nbytes > SHARD_BYTES:
                self._write_shard()
            # A copy, since `save_file` refuses tied weights and views, and `export_weights` may reuse a buffer.
            copy = tensor.detach().resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)
            self._waiting[name] = copy
            self._waiting_bytes += tensor.nbytes
            self._added.add(name)

    def flush(self) -> None:
        """All ranks write and hash what they hold, at the same time."""
        is_due = self._waiting or not (self.written or self.ranks.rank)
        self.ranks.run_on_all_ranks(lambda: self._write_shard() if is_due else None)

    def close(self) -> dict[str, Entry]:
        """Only now is the number of shards, which is in their names, known. Returns their checksums by name."""
        self.flush()
        by_rank = self.ranks.gather_object(self.written)
        shards = [shard for turn in itertools.zip_longest(*by_rank) for shard in turn if shard]
        return self.ranks.run_on_rank0(lambda: self._name(shards))

    def _name(self, shards: list[Shard]) -> dict[str, Entry]:
        count = len(shards)
        suffixes = [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else [""]
        named = {f"{self.stem}{suffix}.safetensors": shard for suffix, shard in zip(suffixes, shards, strict=True)}
        weight_map: dict[str, str] = {}
        for name, shard in named.items():
            if twice := weight_map.keys() & shard.names:
                raise ValueError(f"The export has two tensors named {min(twice)}.")
            weight_map |= dict.fromkeys(shard.names, name)
            shard.path.rename(self.folder / name)
        if count > 1:
            index = {"metadata": {"total_size": sum(each.tensor_bytes for each in shards)}, "weight_map": weight_map}
            (self.folder / f"{self.stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))
        return {name: shard.entry for name, shard in named.items()}

    def _path(self, rank: int, number: int) -> Path:
        return self.folder / f"{self._token}_{rank}_{number}"

    def _write_shard(self) -> None:
        path = self._path(self.ranks.rank, len(self.written))
        save_tensors(self._waiting, path)
        if self.ranks.rank:
            atomic.sync(path)  # On a network file system, rank 0 cannot flush another machine's writes.
        self.written.append(Shard(path, list(self._waiting), self._waiting_bytes, describe(path)))
        self._waiting = {}
        self._waiting_bytes = 0
