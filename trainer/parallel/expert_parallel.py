"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.dry_run import dry_run_of
from trainer.parallel.group import ParallelGroup, substituted
from trainer.parallel.plans import UnsupportedLayout, read_plan


def plan_ep(model: nn.Module, size: int) -> list[Any]:
    """The modules whose experts `size` ranks can share. For more than one rank that must be all of them."""
    plan, modules, found = read_plan(model, "ep_plan"), dict(model.named_modules()), []
    for name, style in plan.items():
        if name in modules and style == "ep_dispatch_experts" and _is_stack(name, modules[name], plan):
            found.append(modules[name])
            if (count := found[-1].num_experts) % size:
                raise UnsupportedLayout(f"{name} has {count} experts, which {size} ranks cannot share evenly")
        elif size > 1 and (name in modules or style != "grouped_gemm"):
            raise UnsupportedLayout(f"{name}, with the style {style!r}, is not a plain stack of experts")
    if size > 1 and not found:
        raise UnsupportedLayout(
            f"{type(model).__name__} has no experts for which transformers has an expert-parallel plan"
        )
    return found


def apply_ep(module: Any, experts: ParallelGroup | None, tensor: ParallelGroup | None) -> None:
    if experts is not None:
        for name, weight in list(module.named_parameters()):
            setattr(module, name, experts.distribute(weight, 0))
    module.forward = _Dispatch(module, experts, tensor)


def _is_stack(path: str, module: Any, plan: dict[str, str]) -> bool:
    """Whether it follows transformers' experts interface, and each weight has one entry for each expert."""
    return (
        hasattr(module, "_apply_gate")
        and not list(module.buffers())
        and all(
            (plan.get(f"{path}.{name}") == "grouped_gemm" or name.startswith("lora_"))
            and len(weight) == module.num_experts
            and "." not in name
            for name, weight in module.named_parameters()
        )
    )


class _Dispatch:
    """The experts' forward pass. Tensor-parallel ranks hold the same tokens, so each takes a part of them."""

    def __init__(self, module: Any, experts: ParallelGroup | None, tensor: ParallelGroup | None) -> None:
        self.module, self.experts, self.tensor = module, experts, tensor
        self.forward, self.signature = module.forward, inspect.signature(module.forward)

    @torch.compiler.disable  # Every call has other sizes.
    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, chosen, weights = self.signature.bind(*args, **kwargs).arguments.values()
        run, group = self._run if self.experts is None else self._send, self.tensor
        if group is None:
            return run(hidden, chosen, weights)
        return group.all_gather(
            run(group.split(hidden, 0), group.local_slice(chosen), group.split(weights, 0)), 0, len(hidden)
        )

    def _send(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        group, module = self.experts, self.module
        assert group is not None
        own = module.num_experts // group.size
        wanted, order = chosen.flatten().long().sort(stable=True)
        leaving = wanted.new_zeros(module.num_experts).index_add_(0, wanted, torch.ones_like(wanted))
        arriving = group.all_to_all(leaving)
        counts = torch.stack([leaving, arriving]).view(2, group.size, own).sum(-1)
        even = [group.local_range(len(wanted), rank)[1] for rank in range(group.size)]
        send, receive = (even, even) if dry_run_of(hidden) else counts.tolist()  # waits for a GPU

        rows = group.all_to_all(hidden.index_select(0, order // chosen.shape[1]), send, receive)
        ids = (
            torch.arange(own, device=rows.device).repeat(group.size).repeat_interleave(arriving, output_size=len(rows))
        )
        local = {name: group.split(weight, 0) for name, weight in module.named_parameters()}
        with substituted(module, num_experts=own, **local):
            results = self._run(rows, ids[:, None], rows.new_ones(len(rows), 1))

        results = group.all_to_all(results, receive, send).index_select(0, order.argsort())
        return (results.unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)

    def _run(self, *inputs: Tensor) -> Tensor:
        # With one token of no weight, a rank that has no others still takes part in the backward pass.
        if len(inputs[0]):
            return self.forward(*inputs)
        return self.forward(*(F.pad(each, (0, 0, 0, 1)) for each in inputs))[:0]
