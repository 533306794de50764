"""What the bookkeeping of a Llama 70B checkpoint with AdamW costs a rank, on 8, 128 and 1,024 ranks.

    python scripts/measure_metadata.py [--ranks 8 128 1024] [--torch-up-to 128]

Rank 0 saves and plans a load on torch's fake process group. The tensors are on the meta device and no shard is written.
The other ranks' reports are made up beforehand, and pickled as they would arrive. Beside it are the two costs of
`dcp.save` and `dcp.load` that Surefoot avoids: the global plan on rank 0, and unpickling `.metadata` on every rank.
"""

import argparse
import dataclasses
import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.futures import Future
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

from trainer.checkpoint import shard_writer
from trainer.checkpoint.shard_index import INDEX
from trainer.checkpoint.shards import ShardReader
from trainer.parallel.distributed import CpuGroup
from trainer.parallel.dtensor import Region

T = TypeVar("T")

LAYER = {
    **{f"self_attn.{name}_proj": (8192, 8192) for name in "qo"},
    **{f"self_attn.{name}_proj": (1024, 8192) for name in "kv"},
    **{f"mlp.{name}_proj": (28672, 8192) for name in ("gate", "up")},
    "mlp.down_proj": (8192, 28672),
    **{f"{name}_layernorm": (8192,) for name in ("input", "post_attention")},
}
WEIGHTS = {f"model.layers.{number}.{name}": shape for number in range(80) for name, shape in LAYER.items()}
WEIGHTS |= {"model.embed_tokens": (128256, 8192), "model.norm": (8192,), "lm_head": (128256, 8192)}
KEYS = ("model.{}.weight", "optimizer.{}.weight.exp_avg", "optimizer.{}.weight.exp_avg_sq")
SHAPES = {key.format(name): shape for name, shape in WEIGHTS.items() for key in KEYS}


def region_of(shape: tuple[int, ...], rank: int, ranks: int) -> Region:
    rows = -(-shape[0] // ranks)
    start = min(rank * rows, shape[0])
    return Region((min(rows, shape[0] - start), *shape[1:]), (start, *(0 for _ in shape[1:])))


def results_of(rank: int, ranks: int) -> list[WriteResult]:
    regions = {shape: region_of(shape, rank, ranks) for shape in set(SHAPES.values())}
    name, offset, results = f"__{rank}_0.distcp", 0, []
    for key, shape in SHAPES.items():
        if size := 4 * torch.Size(regions[shape].shape).numel():
            place = _StorageInfo(name, offset, size + 1577)  # with torch.save's framing
            results.append(WriteResult(MetadataIndex(key, regions[shape].offset), place.length, place))
            offset += place.length
    return results


class MadeUpRanks(CpuGroup):
    def __init__(self, ranks: int, tensors: dict[str, Tensor]) -> None:
        super().__init__(0, ranks, fake=True)
        kinds, _ = shard_writer.sort_into_kinds(tensors)
        self.regions = [pickle.dumps([region_of(each.size, rank, ranks) for each in kinds]) for rank in range(ranks)]
        self.reports = [pickle.dumps(shard_writer.report(results_of(rank, ranks))) for rank in range(1, ranks)]

    def all_gather_object(self, value: T) -> list[T]:
        if not isinstance(value, tuple):
            return super().all_gather_object(value)
        return cast(list[T], [(value[0], pickle.loads(regions)) for regions in self.regions])

    def gather_object(self, value: T) -> list[T]:
        return [value, *map(pickle.loads, self.reports)]


@contextmanager
def timed(what: str) -> Iterator[None]:
    began = time.process_time()
    yield
    print(f"  {what}: {time.process_time() - began:.2f} CPU s", flush=True)


def finished(*args: object) -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


def plans_of_all_ranks(tensors: dict[str, Tensor], ranks: int) -> tuple[dcp.DefaultSavePlanner, list[SavePlan]]:
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(dict(tensors), is_coordinator=True)
    plan = planner.create_local_plan()

    def moved(item: WriteItem, rank: int) -> WriteItem:
        assert item.tensor_data is not None
        shape, offset = map(torch.Size, region_of(tuple(item.tensor_data.size), rank, ranks))
        data = dataclasses.replace(item.tensor_data, chunk=ChunkStorageMetadata(offset, shape))
        return dataclasses.replace(item, index=MetadataIndex(item.index.fqn, offset), tensor_data=data)

    return planner, [dataclasses.replace(plan, items=[moved(i, rank) for i in plan.items]) for rank in range(ranks)]


def measure(ranks: int, with_torch_plan: bool) -> None:
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    mesh, tensors = init_device_mesh("cpu", (ranks,)), {}
    for key, shape in SHAPES.items():
        part, whole = torch.empty(region_of(shape, 0, ranks).shape, device="meta"), torch.empty(shape, device="meta")
        tensors[key] = DTensor.from_local(part, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    wanted = cast(dict[str, Tensor], tensors)
    group, written = MadeUpRanks(ranks, wanted), Future[list[WriteResult]]()
    written.set_result(results_of(0, ranks))
    print(f"{ranks:,} ranks, {len(tensors):,} tensors")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with patch.object(shard_writer._Writer, "write_data", return_value=written), timed("a save, on rank 0"):
            shard_writer.write_shards(wanted, folder, group)
        with (
            patch.object(dcp.FileSystemReader, "read_data", finished),
            patch("torch.distributed.checkpoint.default_planner._init_state_dict"),  # It would allocate the tensors.
            timed("a load, on each rank"),
        ):
            ShardReader(folder).read_into(wanted)
        print(f"  in a save, each rank receives {sum(map(len, group.regions)) / 1e6:.2f} MB", end="")
        print(f", and rank 0 a further {sum(map(len, group.reports)) / 1e6:.0f} MB")
        print(
            "  "
            + ", ".join(f"{name} has {(folder / name).stat().st_size / 1e6:.2f} MB" for name in (INDEX, ".metadata"))
        )
        del group
        with timed("torch's unpickling of .metadata"):
            metadata = dcp.FileSystemReader(folder).read_metadata()
        print(f"  it has {len(metadata.storage_data):,} chunks")
    if with_torch_plan:
        planner, plans = plans_of_all_ranks(wanted, ranks)
        with timed("torch's global plan for a save"):
            planner.create_global_plan(plans)


def in_own_process(work: Callable[..., None], *args: object) -> None:
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--torch-up-to", type=int, default=128, help="the most ranks for which torch's plan is made")
    options = parser.parse_args()
    for ranks in options.ranks:
        in_own_process(measure, ranks, ranks <= options.torch_up_to)


if __name__ == "__main__":
    main()
