"""The one order in which a model is made ready: types, division, compilation, recomputation, sharding, weights."""

from collections.abc import Sequence

import torch
from torch import nn

from trainer import dry_run
from trainer.config.schema import Recipe
from trainer.forward.fused import unfuse
from trainer.model.blocks import compile_in_place, recompute_in_backward
from trainer.model.precision import ComputeCopies, set_storage_types
from trainer.model.weights import InitialWeights
from trainer.parallel.divide import divide_model
from trainer.parallel.layout import Layout
from trainer.parallel.shard import schedule_gathers, shard_model


def prepare_model(
    weights: InitialWeights, blocks: Sequence[nn.Module], args: Recipe, layout: Layout, dtype: torch.dtype
) -> ComputeCopies:
    """Make `weights.model` ready to run, in place."""
    model = weights.model
    set_storage_types(model, dtype)
    experts = divide_model(model, layout, args)
    if args.train.compile:  # Inside the recomputation: around it, one graph break would leave a whole block eager.
        unfuse(model)
        for module in blocks or [model]:
            compile_in_place(module)
    if args.train.activation_checkpointing:
        if not blocks:
            problem = "needs the model's repeated blocks, and none are known. Return them from `find_blocks`."
            raise args.error("train.activation_checkpointing", problem)
        for block in blocks:
            recompute_in_backward(block)
    if layout.mesh is not None:
        shard_model(model, blocks, experts, layout, dtype)
        schedule_gathers(model, blocks, layout, args)
    if dry_run.target:
        dry_run.fake_weights(model)
    else:
        weights.load(layout.world.device)
    return ComputeCopies(model, dtype if layout.mesh is None else None)
