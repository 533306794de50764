"""Shards that are written without DCP's global plan, held against DCP's own reader and writer."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from tests.ranks import run_on_ranks
from tests.runs import assert_identical
from trainer.checkpoint import shards
from trainer.checkpoint.shard_index import INDEX
from trainer.checkpoint.shard_writer import write_shards
from trainer.checkpoint.shards import ShardReader
from trainer.parallel.distributed import CpuGroup, init_distributed
from trainer.parallel.dtensor import full_tensor

SHAPES = {"even": (8, 4), "alike": (8, 4), "uneven": (5, 3), "thin": (1, 6), "experts": (3, 5, 2), "none": (0, 2)}
LAYOUTS = [
    [Shard(0), Shard(1)],
    [Replicate(), Shard(0)],
    [Shard(1), Replicate()],
    [_StridedShard(0, split_factor=2), Shard(0)],
]


def whole_tensors():
    draw = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=draw) for name, shape in SHAPES.items()}
    tensors["transposed"] = torch.randn(4, 8, generator=draw).T
    return tensors | {"bytes": torch.arange(12, dtype=torch.uint8).view(4, 3), "scalar": torch.tensor(2.5)}


def read_whole(folder):
    reader = ShardReader(folder)
    tensors = {key: reader.empty(key, None) for key in reader.stored}
    reader.read_into(tensors)
    return tensors


def write_and_read_in_each_layout(home):
    world, mesh, whole = init_distributed(), init_device_mesh("cpu", (2, 2)), whole_tensors()

    def sharded(layout):
        return {
            key: distribute_tensor(value, mesh, layout, src_data_rank=None) if value.ndim else value
            for key, value in whole.items()
        }

    shards._MetadataUnpickler = None
    for number, layout in enumerate(LAYOUTS):
        (folder := home / str(number)).mkdir(exist_ok=True)
        write_shards(sharded(layout), folder, world)
        for other in LAYOUTS:
            reader = ShardReader(folder)
            tensors = {key: reader.empty(key, like) for key, like in sharded(other).items()}
            reader.read_into(tensors)
            assert_identical({key: full_tensor(value) for key, value in tensors.items()}, whole)
    (folder := home / "unlike").mkdir(exist_ok=True)
    write_shards({f"of rank {world.rank}": torch.ones(2) * world.rank, **sharded(LAYOUTS[0])}, folder, world)


@pytest.mark.slow
def test_any_layout_reads_any_other_without_the_metadata_and_torch_reads_all_with_it(tmp_path):
    run_on_ranks(4, write_and_read_in_each_layout, tmp_path)
    whole = whole_tensors()
    for number in range(len(LAYOUTS)):
        dcp_to_torch_save(tmp_path / str(number), tmp_path / "joined.pt")
        assert_identical(torch.load(tmp_path / "joined.pt"), whole)
        assert_identical(read_whole(tmp_path / str(number)), whole)

    places = dcp.FileSystemReader(tmp_path / "1").read_metadata().storage_data
    assert len([each for each in places if each.fqn == "even"]) == 2  # Replicas store a chunk once, and take turns.
    assert len({place.relative_path for each, place in places.items() if each.fqn in ("even", "alike")}) == 4
    assert_identical(read_whole(tmp_path / "unlike"), whole | {f"of rank {n}": torch.ones(2) * n for n in range(4)})


def test_a_checkpoint_that_torch_has_written_anew_is_read_by_its_metadata(tmp_path):
    write_shards(whole_tensors(), tmp_path, CpuGroup(0, 1))
    ours = dcp.FileSystemReader(tmp_path).read_metadata()
    changed = {key: value + 1 for key, value in reversed(whole_tensors().items())}
    dcp.save(changed, storage_writer=dcp.FileSystemWriter(tmp_path), no_dist=True)
    theirs = dcp.FileSystemReader(tmp_path).read_metadata()
    assert (ours.version, ours.planner_data) == (theirs.version, theirs.planner_data)
    assert ours.state_dict_metadata["uneven"] == theirs.state_dict_metadata["uneven"]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(type(theirs)(**vars(theirs) | {"storage_meta": None})))
    assert (tmp_path / INDEX).exists()
    assert_identical(read_whole(tmp_path), changed)


def test_a_tensor_is_read_into_another_type_or_order_by_its_values(tmp_path):
    whole = whole_tensors()
    write_shards(whole, tmp_path, CpuGroup(0, 1))
    tensors = {"even": torch.empty(8, 4).double(), "alike": torch.empty(4, 8).T, "transposed": torch.empty(8, 4)}
    ShardReader(tmp_path).read_into(tensors)
    assert_identical({key: value.float() for key, value in tensors.items()}, {key: whole[key] for key in tensors})


def test_a_tensor_that_its_chunks_do_not_cover_is_an_error(tmp_path):
    write_shards(whole_tensors(), tmp_path, CpuGroup(0, 1))
    reader = ShardReader(tmp_path)
    reader.index.chunks[0].clear()
    with pytest.raises(OSError, match="do not cover"):
        reader.read_into({"alike": torch.empty(8, 4)})
