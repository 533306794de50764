"""Tensors in and out of torch's distributed checkpoint format, which any number of ranks can read."""

import dataclasses
import io
import os
import pickle
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from trainer.errors import UserError
from trainer.parallel.distributed import CpuGroup
from trainer.storage.bucket.pointer import open_content
from trainer.storage.storage import Remote

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

METADATA_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
}


def write_shards(tensors: dict[str, Tensor], folder: Path, ranks: CpuGroup, remote: Remote | None = None) -> None:
    try:
        dcp.save(tensors, storage_writer=_Writer(folder, remote), process_group=ranks.group, no_dist=ranks.size == 1)
    except CheckpointException as error:  # not an `Exception`, so handlers would miss it
        raise OSError(_first_cause(error)) from None


class ShardReader(dcp.FileSystemReader):
    """Reads without running code: DCP's own reader unpickles whatever `.metadata` names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.fs = _Files(None)
        with open_content(folder / ".metadata") as file:
            self.metadata: Metadata = _MetadataUnpickler(file, folder).load()
        self.stored: dict[str, Any] = self.metadata.state_dict_metadata
        if not all(isinstance(entry, TensorStorageMetadata) for entry in self.stored.values()):
            raise UserError(f"{folder} holds pickled objects among its tensors. Surefoot does not load those.")

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """From a file's start to its end, so that what is read ahead is not wasted."""
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        return super().read_data(dataclasses.replace(plan, items=items), planner)

    def _slice_file(self, file: BinaryIO, sinfo: _StorageInfo) -> IO[bytes]:
        """In one read. `torch.load` jumps about, and in a bucket each jump is a request."""
        file.seek(sinfo.offset)
        return io.BytesIO(file.read(sinfo.length))

    def empty(self, key: str, like: Tensor | None) -> Tensor:
        """Room for a stored tensor: divided among the ranks as `like` is, if that has its shape."""
        size, dtype = self.stored[key].size, self.stored[key].properties.dtype
        if like is not None and like.shape == size:
            return torch.zeros_like(like.detach(), dtype=dtype)
        return torch.zeros(size, dtype=dtype)

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        """Each rank reads its own parts, and needs no other rank for it."""
        try:
            dcp.load(tensors, storage_reader=self, no_dist=True)
        except CheckpointException as error:
            raise OSError(f"{self.path} could not be read: {_first_cause(error)}") from None


class _Files(FileSystem):
    def __init__(self, remote: Remote | None) -> None:
        self.remote = remote

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        path = Path(path)
        remote = self.remote if path.suffix == ".distcp" else None
        with open_content(path) if mode == "rb" else remote.create(path.name) if remote else path.open(mode) as file:
            yield cast(io.IOBase, file)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, remote: Remote | None) -> None:
        # Copying ahead uses a CUDA stream of the thread's current device, even for tensors that are on the host.
        super().__init__(folder, per_thread_copy_ahead=0, sync_files=remote is None)
        self.fs, self.remote = _Files(remote), remote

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


class _MetadataUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file)
        self.folder = folder

    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in METADATA_GLOBALS.get(module, ()):
            raise UserError(f"{self.folder / '.metadata'} names {module}.{name}. Surefoot runs no code from it.")
        return super().find_class(module, name)


def _first_cause(error: CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"on rank {rank}: {cause!r}"
