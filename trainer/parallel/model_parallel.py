"""Apply tensor, context and expert parallelism as the layout asks, or refuse with layouts that would work."""

from collections.abc import Sequence

from torch import nn

from trainer.config.schema import Recipe
from trainer.parallel.context_parallel import ContextParallel, SplittableForward, plan_cp
from trainer.parallel.dims import Degrees, ParallelDims, suggest
from trainer.parallel.expert_parallel import apply_ep, plan_ep
from trainer.parallel.fsdp import DENSE
from trainer.parallel.plans import UnsupportedLayout
from trainer.parallel.tensor_parallel import apply_tp, plan_tp


def apply_model_parallel(
    model: nn.Module, forwards: Sequence[SplittableForward], dims: ParallelDims, args: Recipe, trained: bool
) -> list[nn.Module]:
    """Returns the modules of experts that now see other tokens on every rank, and so are sharded apart."""
    if not trained and not forwards and _unsupported_reason(model, forwards, dims.degrees):
        return []  # No logits of a reward model must line up with the policy's, so each rank can run all of it.
    check_fit(model, forwards, dims.degrees, dims.world.size, args)
    tensor, context, expert = (dims.group(name) for name in ("tensor", "context", "expert"))
    if context:
        for forward in forwards:
            forward.token_layout = ContextParallel(context)
    if tensor:
        apply_tp(model, tensor, None if args.train.exact else dims.fsdp_mesh(*DENSE).shape[-1])
    stacks = plan_ep(model, dims.degree("expert")) if expert or tensor else []
    for module in stacks:
        apply_ep(module, expert, tensor)
    return stacks


def check_fit(
    model: nn.Module, forwards: Sequence[SplittableForward], degrees: Degrees, ranks: int, args: Recipe
) -> None:
    if found := _unsupported_reason(model, forwards, degrees):
        name, why = found
        others = suggest(degrees, ranks, lambda each: not _unsupported_reason(model, forwards, each))
        raise args.error(f"parallel.{name}", f"is {degrees[name]}, but {why}. These would work: {others}.")


def _unsupported_reason(
    model: nn.Module, forwards: Sequence[SplittableForward], degrees: Degrees
) -> tuple[str, str] | None:
    def plan_tokens(model: nn.Module, size: int) -> None:
        plan_cp(model, forwards, size, degrees.get("tensor", 1))

    for name, plan in (("tensor", plan_tp), ("context", plan_tokens), ("expert", plan_ep)):
        try:
            if name in degrees:
                plan(model, degrees[name])
        except UnsupportedLayout as why:
            return name, str(why)
    return None
