"""The one order in which a model is made ready: NF4, dtypes, fp8, CP, TP, EP, compile, tiles, checkpointing, FSDP."""

from collections.abc import Sequence
from pathlib import Path

import psutil
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainer.config.schema import Recipe
from trainer.device import gpu_memory
from trainer.errors import UserError
from trainer.forward import CausalForward
from trainer.forward.fused import unfuse
from trainer.forward.tiles import apply_tiles, prove_tiles
from trainer.model.checksums import warn_of_changed_weights
from trainer.model.float8 import apply_float8
from trainer.model.part import named_tensors
from trainer.model.precision import Precision
from trainer.model.quantize import is_quantized
from trainer.model.weights import InitialWeights
from trainer.parallel.blocks import apply_compile, checkpoint_blocks
from trainer.parallel.dims import ParallelDims
from trainer.parallel.distributed import DistContext
from trainer.parallel.dtensor import to_local
from trainer.parallel.fsdp import apply_fsdp, schedule_gathers
from trainer.parallel.fsdp_patches import gather_as_stored, keep_edits
from trainer.parallel.gathering import GradSync
from trainer.parallel.model_parallel import apply_model_parallel


def parallelize(
    weights: InitialWeights, blocks: Sequence[nn.Module], args: Recipe, dims: ParallelDims, precision: Precision
) -> list[GradSync]:
    """Make `weights.model` ready to run, in place. Its fast path has been probed and fused by now."""
    model = weights.model
    tiled = prove_tiles(model, args, dims.world)  # while its layers still have the classes of its config
    weights.quantize(blocks, args, precision.dtype, is_plan=bool(dims.world.dry_run))
    weights.set_storage_types(precision)
    if not is_quantized(model):  # A teacher that is stored in 4 bits multiplies in bf16.
        apply_float8(model, blocks, args, dims.world)
    if args.train.compile:
        unfuse(model)
    experts = apply_model_parallel(model, CausalForward.within(model), dims, args, weights.trained)
    if args.train.compile:  # Inside activation checkpointing: around it, a graph break would leave a whole block eager.
        for module in blocks or [model]:
            apply_compile(module)
    apply_tiles(blocks, tiled)
    if args.train.activation_checkpointing:
        checkpoint_blocks(blocks, args, dims.world)
    grad_syncs: list[GradSync] = []
    if dims.mesh is not None:
        apply_fsdp(model, blocks, experts, dims, precision.dtype)
        _apply_precision(model, precision, weights.trained)
        grad_syncs = schedule_gathers(model, blocks, dims, args)
    if dims.world.dry_run:
        dims.world.dry_run.fake_weights(model)
    else:
        _check_fits(model, dims.world)
        if not args.origin.restoring:  # A checkpoint replaces these weights, or holds them to a digest of its own.
            for name in weights.sources:
                warn_of_changed_weights(Path(name), dims.world.rank, dims.world.size)
        weights.load(dims.world.device)
    return grad_syncs


def _apply_precision(model: nn.Module, precision: Precision, trained: bool) -> None:
    weights = dict(model.named_parameters())
    wide = {weight for name, weight in weights.items() if name not in precision.computed_narrow}
    editable = {weight for name, weight in weights.items() if trained and name in precision.editable}
    for module in model.modules():
        if isinstance(module, FSDPModule):
            gather_as_stored(module, wide)
            keep_edits(module, editable)


def _check_fits(model: nn.Module, world: DistContext) -> None:
    """Before the allocator fails, or grants memory that the kernel then kills the process for using."""
    needed = sum(to_local(tensor).nbytes for _, tensor in named_tensors(model))
    memory = gpu_memory(world) or psutil.virtual_memory().total
    if needed > memory and world.device.type == "cpu":
        memory += psutil.swap_memory().total
    if needed > memory:
        name, largest = max(named_tensors(model), key=lambda item: item[1].numel())
        raise UserError(
            f"The weights of the {type(model).__name__} need {needed / 2**30:,.1f} GiB on a rank, whose device has "
            f"{memory / 2**30:,.1f} GiB. The largest is {name}, of the shape {tuple(largest.shape)}. "
            "Check the sizes in model.config, or use more ranks."
        )
