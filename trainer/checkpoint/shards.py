"""Tensors out of torch's distributed checkpoint format, which any number of ranks can read."""

import ctypes
import dataclasses
import io
import math
import os
import pickle
import sys
import warnings
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.distributed.tensor import DTensor
from torch.futures import Future

from trainer.checkpoint.shard_index import ShardIndex
from trainer.errors import UserError
from trainer.parallel.dtensor import Region, own_region
from trainer.storage.bucket.pointer import open_content, read_pointer
from trainer.storage.storage import Remote

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

READING_THREADS = 4
METADATA_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
}


class ShardReader(dcp.FileSystemReader):
    """Reads without running code: DCP's own reader unpickles whatever `.metadata` names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.fs = ShardFiles(None)
        self.index = ShardIndex.read(folder)
        if self.index:
            self.metadata = Metadata(dict(self.index.tensors(with_chunks=False)))
        else:
            with open_content(folder / ".metadata") as file:
                self.metadata = _MetadataUnpickler(file, folder).load()
        self.stored = cast(dict[str, TensorStorageMetadata], self.metadata.state_dict_metadata)
        self._wanted_elements = 0
        self._headers: dict[tuple[torch.Size, torch.dtype], bytes] = {}
        if not all(isinstance(entry, TensorStorageMetadata) for entry in self.stored.values()):
            raise UserError(f"{folder} holds pickled objects among its tensors. Surefoot does not load those.")

    def read_metadata(self, *args: object, **kwargs: object) -> Metadata:
        return self.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """From a file's start to its end, so that what is read ahead is not wasted."""
        if sum(math.prod(item.lengths) for item in plan.items) != self._wanted_elements:
            raise ValueError("Its chunks do not cover the tensors.")  # DCP would leave the rest as it is.
        items = sorted(plan.items, key=lambda item: self.storage_data[item.storage_index].offset)
        with ThreadPoolExecutor(READING_THREADS) as threads:
            reads, rest = [], []
            for item in items:
                target, place = planner.resolve_tensor(item), self.storage_data[item.storage_index]
                if (start := self._find_raw_bytes(target, place)) is None:
                    rest.append(item)
                else:
                    reads.append(threads.submit(_read_in_place, Path(self.path, place.relative_path), start, target))
            done = super().read_data(dataclasses.replace(plan, items=rest), planner)
            for read in reads:
                read.result()
        return done

    def _find_raw_bytes(self, target: Tensor, place: _StorageInfo) -> int | None:
        """Where a local file has exactly what belongs in the memory of `target`, which then needs no copy."""
        path = Path(self.path, place.relative_path)
        if type(target) is not Tensor or not target.is_cpu or not target.is_contiguous() or read_pointer(path):
            return None
        kind = target.shape, target.dtype
        with path.open("rb") as file:
            file.seek(place.offset)
            header = self._headers.get(kind)  # All that `torch.save` writes before the values, the pickle included.
            if header is None or file.read(len(header)) != header:
                stored = torch.load(self._slice_file(file, place), map_location="meta", weights_only=True)
                start = getattr(stored.untyped_storage(), "_checkpoint_offset", None)
                is_plain = stored.is_contiguous() and not (
                    stored.storage_offset() or stored.is_conj() or stored.is_neg()
                )
                if not start or not is_plain or (stored.shape, stored.dtype) != kind:
                    return None
                file.seek(place.offset)
                header = self._headers[kind] = file.read(start)
        return place.offset + len(header) if sys.byteorder.encode() in header else None

    def _slice_file(self, file: BinaryIO, sinfo: _StorageInfo) -> IO[bytes]:
        """From a bucket in one read, since `torch.load` jumps about and each jump would be a request."""
        if isinstance(getattr(file, "raw", None), io.FileIO):
            return super()._slice_file(file, sinfo)
        file.seek(sinfo.offset)
        return io.BytesIO(file.read(sinfo.length))

    def empty(self, key: str, like: Tensor | None) -> Tensor:
        """Room for a stored tensor: divided among the ranks as `like` is, if that has its shape."""
        size, dtype = self.stored[key].size, self.stored[key].properties.dtype
        if like is not None and like.shape == size:
            return torch.empty_like(like.detach(), dtype=dtype)
        return torch.empty(size, dtype=dtype)

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        """Each rank reads its own parts, and needs no other rank for it."""
        regions = {key: chunk_region(tensor) for key, tensor in tensors.items()}
        self._wanted_elements = sum(math.prod(region.shape) for region in regions.values())
        if self.index:
            self.metadata = self.index.metadata_for(regions)
        try:
            dcp.load(tensors, storage_reader=self, no_dist=True)
        except CheckpointException as error:
            raise OSError(f"{self.path} could not be read: {first_cause(error)}") from None


def _read_in_place(path: Path, start: int, target: Tensor) -> None:
    memory = (ctypes.c_char * target.nbytes).from_address(target.data_ptr())  # `.numpy()` would fix its size for good.
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(memory) != target.nbytes:
            raise EOFError(f"{path} ends early.")


def chunk_region(tensor: Tensor) -> Region:
    """This rank's part, as DCP sees it."""
    if not isinstance(tensor, DTensor):
        return own_region(tensor)
    if tensor.device_mesh.get_coordinate() is None:
        return Region((0,) * tensor.ndim, (0,) * tensor.ndim)
    (chunk,) = tensor.__create_chunk_list__()
    return Region(tuple(chunk.sizes), tuple(chunk.offsets))


class ShardFiles(FileSystem):
    def __init__(self, remote: Remote | None) -> None:
        self.remote = remote

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[io.IOBase, None, None]:
        path = Path(path)
        remote = self.remote if path.suffix == ".distcp" else None
        with open_content(path) if mode == "rb" else remote.create(path.name) if remote else path.open(mode) as file:
            yield cast(io.IOBase, file)


class _MetadataUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, folder: Path) -> None:
        super().__init__(file)
        self.folder = folder

    def find_class(self, module: str, name: str) -> object:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in METADATA_GLOBALS.get(module, ()):
            raise UserError(f"{self.folder / '.metadata'} names {module}.{name}. Surefoot runs no code from it.")
        return super().find_class(module, name)


def first_cause(error: CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"on rank {rank}: {cause!r}"
