"""FSDP2, block by block."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from trainer.config.schema import Recipe
from trainer.device import device_kind
from trainer.errors import UserError
from trainer.parallel.dims import ParallelDims
from trainer.parallel.fsdp_patches import follow_dataclass_outputs, follow_view_outputs, zero_unused_gradients
from trainer.parallel.gathering import LARGEST_KEPT_GATHERED, GradSync, HsdpGradSync, KeepUnsharded, prefetch_blocks

# Weights are sharded over all the ranks that apply the same ones to different tokens.
DENSE = ("shard", "expert", "context")
EXPERTS = ("shard", "context", "tensor")


def apply_fsdp(
    model: nn.Module, blocks: Sequence[nn.Module], experts: Sequence[nn.Module], dims: ParallelDims, dtype: torch.dtype
) -> None:
    """Shard the experts, each block, then the rest as one group, which keeps tied embeddings together."""
    if torch.__version__ < "2.12" and any(each.dtype == torch.uint8 for each in model.parameters()):
        problem = f"Sharding 4-bit weights needs torch 2.12 or later, and this is {torch.__version__}."
        raise UserError(f"{problem} Upgrade torch, or run model.quantize on one process.")
    for modules, dimensions in ((experts, EXPERTS), ((*blocks, model), DENSE)):
        for module in modules:
            mesh = dims.fsdp_mesh(*dimensions)
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            place = partial(_placement, mesh.shape[-1])
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy, shard_placement_fn=place)
            # The loss is already divided by the step's global count, but each context rank differentiates all of it.
            sharded.set_gradient_divide_factor(float(dims.degree("context")))
            sharded.set_force_sum_reduction_for_comms(True)
            zero_unused_gradients(sharded)
            follow_dataclass_outputs(sharded)
            follow_view_outputs(sharded)


def schedule_gathers(model: nn.Module, blocks: Sequence[nn.Module], dims: ParallelDims, args: Recipe) -> list[GradSync]:
    """Set up prefetching. Returns what must be told of each micro-batch, to reduce gradients only in a step's last."""
    only_sharded = len(dims.degrees) == 1
    keep = args.train.keep_gathered
    grad_syncs: list[GradSync] = []
    if keep and not only_sharded:
        raise args.error("train.keep_gathered", "works with parallel.shard alone. Leave one of them out.")
    if keep is None:
        size = sum(parameter.numel() for parameter in model.parameters())
        keep = only_sharded and not args.train.exact and size <= LARGEST_KEPT_GATHERED[device_kind(dims.world)]
    if keep and any(parameter.requires_grad for parameter in model.parameters()):
        grad_syncs.append(KeepUnsharded(model, blocks))
    if dims.degree("replicate") > 1:
        grad_syncs.append(HsdpGradSync(model))
    if device_kind(dims.world) == "cuda":
        prefetch_blocks(model, blocks)
    return grad_syncs


def _placement(shards: int, parameter: nn.Parameter) -> Shard:
    """Shard on dim 0, or on dim 1 where dim 0 would need padding. FSDP cannot pad dim 1."""
    if parameter.ndim < 2 or parameter.shape[1] % shards:
        return Shard(0)
    if isinstance(parameter, DTensor) and parameter.placements == (Shard(0),):  # a vocabulary, or a rank's few experts
        return Shard(1 if len(parameter) % (parameter.device_mesh.size() * shards) else 0)
    return Shard(1 if parameter.ndim == 3 and len(parameter) < shards else 0)  # each rank would pad to a whole expert
