"""Tensors into torch's distributed checkpoint format, with no rank going through all the others' chunks.

`dcp.save` has rank 0 gather, check and scatter every rank's plan, and then sends all of the metadata to every rank.
"""

import hashlib
import json
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StoragePrefix
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from trainer.checkpoint.shard_index import Kind, ShardIndex
from trainer.checkpoint.shards import ShardFiles, chunk_region, first_cause
from trainer.errors import DiskError, UserError
from trainer.parallel.distributed import CpuGroup
from trainer.parallel.dtensor import Region
from trainer.storage.storage import Remote

T = TypeVar("T")

PROTOCOL = 3
"""The last in which a pickle numbers the objects that it refers back to, so that pickles can be joined."""


def write_shards(tensors: dict[str, Tensor], folder: Path, ranks: CpuGroup, remote: Remote | None = None) -> None:
    """All ranks call this together, and a failure on any raises an `OSError` on all."""
    writer = _Writer(folder, remote)
    kinds, regions = _together(ranks, lambda: sort_into_kinds(tensors))
    digest = hashlib.sha256(repr(kinds).encode()).digest()
    digests, every_ranks_regions = zip(*ranks.all_gather_object((digest, regions)), strict=True)
    index = ShardIndex.plan(kinds, every_ranks_regions) if len(set(digests)) == 1 else None
    if index is None:  # The ranks have different tensors, as a callback's state may.
        try:
            dcp.save(tensors, storage_writer=writer, process_group=ranks.group, no_dist=ranks.size == 1)
        except CheckpointException as error:  # not an `Exception`, so handlers would miss it
            raise OSError(first_cause(error)) from None
        return
    keys = index.stored_by(ranks.rank)
    own = {key: tensor for key, tensor in tensors.items() if key in keys}
    reports = ranks.gather_object(_together(ranks, lambda: report(writer.write_file(own, ranks.rank))))
    _together(ranks, lambda: None if ranks.rank else _write_metadata(index, reports, folder))


def sort_into_kinds(tensors: dict[str, Tensor]) -> tuple[list[Kind], list[Region]]:
    """With this rank's region of each."""
    groups: dict[tuple[object, ...], tuple[Kind, Region]] = {}
    for key in sorted(tensors):
        tensor = tensors[key]
        size, dtype, region = tuple(tensor.shape), str(tensor.dtype), chunk_region(tensor)
        sharding = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
        kind, _ = groups.setdefault((size, dtype, sharding, region), (Kind([], size, dtype), region))
        kind.keys.append(key)
    return [kind for kind, _ in groups.values()], [region for _, region in groups.values()]


def report(results: Sequence[WriteResult]) -> tuple[str, bytes]:
    """What one rank has written: its table for the index, and the pickle's opcodes that add it to `storage_data`."""
    table = {each.index.fqn: (each.storage_data.offset, each.storage_data.length) for each in results}
    pickled = pickle.dumps({each.index: each.storage_data for each in results}, PROTOCOL)
    return json.dumps(table), pickled.removeprefix(pickle.dumps({}, PROTOCOL)[:-1]).removesuffix(pickle.STOP)


def _write_metadata(index: ShardIndex, reports: Sequence[tuple[str, bytes]], folder: Path) -> None:
    """The ranks have each pickled their part of `.metadata`, which rank 0 would take a minute over."""
    tensors = index.tensors(with_chunks=True)
    metadata = Metadata(
        dict(tensors),
        planner_data={key: (key,) for key in tensors},
        storage_meta=StorageMeta(),
        version=CURRENT_DCP_VERSION,
    )
    with open(folder / ".metadata", "wb") as file:  # The object, and then a second state: {"storage_data": {...}}
        file.write(pickle.dumps(metadata, PROTOCOL).removesuffix(pickle.STOP))
        file.write(pickle.EMPTY_DICT + pickle.STRING + b"'storage_data'\n" + pickle.EMPTY_DICT)
        file.writelines(opcodes for _, opcodes in reports)
        file.write(pickle.SETITEM + pickle.BUILD + pickle.STOP)
    index.write(folder, [table for table, _ in reports])


def _together(ranks: CpuGroup, work: Callable[[], T]) -> T:
    """This rank's result, or the first rank's failure."""
    results: list[T] = []
    failure = None
    try:
        results.append(work())
    except Exception as error:
        is_told = isinstance(error, (UserError, DiskError))  # by a bucket, in one line
        failure = error if is_told else OSError(f"on rank {ranks.rank}: {error!r}")
    if failures := list(filter(None, ranks.all_gather_object(failure))):
        raise failures[0]
    return results[0]


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, remote: Remote | None) -> None:
        # Copying ahead uses a CUDA stream of the thread's current device, even for tensors that are on the host.
        super().__init__(folder, per_thread_copy_ahead=0, sync_files=remote is None)
        self.fs, self.remote = ShardFiles(remote), remote

    def write_file(self, tensors: dict[str, Tensor], rank: int) -> list[WriteResult]:
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(dict(tensors))
        plan = SavePlan(planner.create_local_plan().items, storage_data=_StoragePrefix(f"__{rank}_"))
        return self.write_data(plan, planner).wait()

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        write = super().write_data
        try:
            return self.remote.retrying(lambda: write(plan, planner)) if self.remote else write(plan, planner)
        except RuntimeError as error:
            # On a full disk torch.save goes on to fail with "unexpected pos", and only that would reach other ranks.
            cause = error.__context__
            while cause is not None and not isinstance(cause, OSError):
                cause = cause.__context__
            if cause is None:
                raise
            raise cause from None

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # by default it pickles the folder's path, under a class that differs by platform
