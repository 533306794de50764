"""Which rank stores which chunk of a tensor, and where in its file: DCP's `.metadata` without the repetition.

`.metadata` has objects for each tensor on each rank, two million for a 70B model on 1,024 ranks. Yet a model has few
shapes, and most ranks' files are laid out alike.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from trainer.parallel.dtensor import Region
from trainer.storage.bucket.pointer import content_size, open_content

INDEX = "shard_index.json"
VERSION = 1


class Kind(NamedTuple):
    """Tensors of one shape and type that are sharded in one way."""

    keys: list[str]
    size: tuple[int, ...]
    dtype: str


class Chunk(NamedTuple):
    """The same region of each tensor of a kind."""

    shape: Sequence[int]
    offset: Sequence[int]
    holders: list[int]
    """The ranks that have it. They take turns to store it."""

    def overlaps(self, region: Region) -> bool:
        sides = zip(self.offset, self.shape, region.offset, region.shape, strict=True)
        return all(start < other + length and other < start + size for start, size, other, length in sides)

    def to_dcp(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offset), torch.Size(self.shape))


@dataclass
class ShardIndex:
    kinds: list[Kind]
    chunks: list[list[Chunk]]
    """Of each kind."""
    files: Sequence[Mapping[str, Sequence[int]]] = ()
    """For each rank, the offset and length of each tensor in its file."""

    def __post_init__(self) -> None:
        numbered = ((key, number) for number, kind in enumerate(self.kinds) for key in kind.keys)
        self._places = {key: (number, turn) for turn, (key, number) in enumerate(numbered)}
        self._overlapping: dict[tuple[int, Region], list[Chunk]] = {}

    @classmethod
    def plan(cls, kinds: list[Kind], regions: Sequence[Sequence[Region]]) -> "ShardIndex | None":
        """From each rank's region of each kind. None if those do not add up to whole tensors."""
        chunks = []
        for number, kind in enumerate(kinds):
            holders: dict[Region, list[int]] = {}
            for rank, own in enumerate(regions):
                holders.setdefault(own[number], []).append(rank)
            chunks.append([Chunk(*region, ranks) for region, ranks in holders.items() if all(region.shape)])
            if sum(math.prod(chunk.shape) for chunk in chunks[-1]) != math.prod(kind.size):
                return None
        return cls(kinds, chunks)

    def stored_by(self, rank: int) -> set[str]:
        """The keys of which `rank` writes its part."""
        own = [[chunk for chunk in chunks if rank in chunk.holders] for chunks in self.chunks]
        places = self._places.items()
        return {key for key, (number, _) in places for chunk in own[number] if self._writer(key, chunk) == rank}

    def tensors(self, with_chunks: bool) -> dict[str, TensorStorageMetadata]:
        """Those of a kind share one object, which a pickle then holds once."""
        described: dict[str, TensorStorageMetadata] = {}
        for kind, chunks in zip(self.kinds, self.chunks, strict=True):
            described |= dict.fromkeys(kind.keys, _describe(kind, chunks if with_chunks else []))
        return described

    def metadata_for(self, regions: Mapping[str, Region]) -> Metadata:
        """As much of `.metadata` as it takes to read these."""
        metadata = Metadata({}, storage_data={})
        for key, region in regions.items():
            number, _ = self._places[key]
            if (number, region) not in self._overlapping:
                self._overlapping[number, region] = [chunk for chunk in self.chunks[number] if chunk.overlaps(region)]
            chunks = self._overlapping[number, region]
            metadata.state_dict_metadata[key] = _describe(self.kinds[number], chunks)
            for chunk in chunks:
                rank = self._writer(key, chunk)
                offset, length = self.files[rank][key]
                place = _StorageInfo(f"__{rank}_0.distcp", offset, length)
                metadata.storage_data[MetadataIndex(key, chunk.offset)] = place
        return metadata

    def write(self, folder: Path, files: Sequence[str]) -> None:
        """After `.metadata`. `files` has each rank's offsets and lengths as JSON."""
        numbers = {table: number for number, table in enumerate(dict.fromkeys(files))}
        values = {
            "version": VERSION,
            "metadata_bytes": (folder / ".metadata").stat().st_size,
            "kinds": self.kinds,
            "chunks": self.chunks,
            "tables": [json.loads(table) for table in numbers],
            "table_of_rank": [numbers[table] for table in files],
        }
        (folder / INDEX).write_text(json.dumps(values, separators=(",", ":")), encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "ShardIndex | None":
        """None for an older checkpoint, and for one whose `.metadata` another program has written anew."""
        if not (folder / INDEX).is_file():
            return None
        with open_content(folder / INDEX) as file:
            values = json.load(file)
        if (values.get("version"), values.get("metadata_bytes")) != (VERSION, content_size(folder / ".metadata")):
            return None
        return cls(
            kinds=[Kind(keys, tuple(size), dtype) for keys, size, dtype in values["kinds"]],
            chunks=[[Chunk(*chunk) for chunk in chunks] for chunks in values["chunks"]],
            files=[values["tables"][number] for number in values["table_of_rank"]],
        )

    def _writer(self, key: str, chunk: Chunk) -> int:
        return chunk.holders[self._places[key][1] % len(chunk.holders)]


def _describe(kind: Kind, chunks: Sequence[Chunk]) -> TensorStorageMetadata:
    properties = TensorProperties(vars(torch)[kind.dtype.removeprefix("torch.")])
    return TensorStorageMetadata(properties, torch.Size(kind.size), [chunk.to_dcp() for chunk in chunks])
