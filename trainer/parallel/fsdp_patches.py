"""Changes to FSDP2, alike for torch 2.11 and later: silent faults, weights of mixed types, and `train.exact`.

Only this file reads FSDP's private state. `scripts/test_torch_versions.py` tries it on each version.
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.utils._pytree import tree_leaves

from trainer.parallel.dtensor import own_part, to_local

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup


def zero_unused_gradients(module: FSDPModule) -> None:
    """Give each weight that this rank did not use a zero gradient, just before the module's are reduced.

    FSDP joins the gradients that exist into one buffer, so ranks that used different weights would add one weight's
    gradient to another's. `set_reduce_scatter_unused_params` needs torch 2.13, and fails on accumulated bf16 gradients.
    """
    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:  # it has no weights of its own
        return
    post_backward = group.post_backward

    def fill_and_reduce(*args: object) -> None:
        if group.reduce_grads:
            _fill_gradients(group)
        post_backward(*args)

    group.post_backward = fill_and_reduce  # type: ignore[method-assign, assignment]


def follow_dataclass_outputs(module: FSDPModule) -> None:
    """torch 2.11 does not look into a dataclass that a module returns, and so never sees its backward pass begin."""
    state = module._get_fsdp_state()

    def hook(_module: nn.Module, _args: object, output: object) -> None:
        hidden = [tensor for leaf in tree_leaves(output) if not isinstance(leaf, Tensor) for tensor in _tensors(leaf)]
        if hidden:
            state._register_pre_backward_hook(hidden)

    assert isinstance(module, nn.Module)
    module.register_forward_hook(hook)


def follow_view_outputs(module: FSDPModule) -> None:
    """An edit in place of a view, as in `logits /= 2`, drops FSDP's hook from it, and no gradient would be reduced.

    A hook on the tensor that it is a view of stays.
    """
    state = module._get_fsdp_state()

    def hook(_module: nn.Module, args: object, kwargs: object, output: object) -> None:
        bases = {each._base for each in _tensors(output) if each._base is not None and each._base.grad_fn}
        # An input's gradient comes when the module's backward pass is over.
        if bases and (own := bases - {each if each._base is None else each._base for each in _tensors((args, kwargs))}):
            state._register_pre_backward_hook(list(own))

    assert isinstance(module, nn.Module)
    module.register_forward_hook(hook, with_kwargs=True)
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(.*\) returned a view tensor")


def gather_as_stored(module: FSDPModule, weights: Collection[Tensor]) -> None:
    """Exempt these weights from the module's mixed precision, which FSDP has only for all of its weights or none."""

    def exempt(each: "FSDPParam") -> None:
        init_dtype_attrs = each.init_dtype_attrs

        def init_without_cast(mp_policy: MixedPrecisionPolicy) -> None:
            init_dtype_attrs(mp_policy)
            each.param_dtype = None

        each.init_dtype_attrs = init_without_cast  # type: ignore[method-assign]

    for each in _weights_of(module):
        if each.sharded_param in weights:
            exempt(each)


def keep_edits(module: FSDPModule, weights: Collection[Tensor]) -> None:
    """While one of these is frozen, what a forward pass writes to its gathered copy reaches its shard."""

    def watch(each: "FSDPParam") -> None:
        to_unsharded, to_sharded = each.to_unsharded, each.to_sharded
        as_gathered: list[tuple[Tensor, Tensor]] = []

        def copy_part() -> Tensor:
            return own_part(each.sharded_param, each.unsharded_param.detach()).to(each.sharded_param.dtype, copy=True)

        def note_and_unshard() -> None:
            to_unsharded()
            as_gathered[:] = [] if each.sharded_param.requires_grad else [(each.unsharded_param.data, copy_part())]

        def write_and_shard() -> None:
            if as_gathered:
                memory, before = as_gathered.pop()
                now, shard = copy_part(), to_local(each.sharded_param).data
                shard.copy_(torch.where(now == before, shard, now))  # The shard may have been edited too.
                each.unsharded_param.data = memory  # `weight.data = value` has cut it off from the next gather.
            to_sharded()

        each.to_unsharded, each.to_sharded = note_and_unshard, write_and_shard  # type: ignore[method-assign]

    for each in _weights_of(module):
        if each.sharded_param in weights and not each.is_dtensor:
            watch(each)


@contextmanager
def without_forward_hooks(module: FSDPModule) -> Iterator[None]:
    """Inside, a call of the module uses its weights as they are, and FSDP's state knows nothing of it."""
    assert isinstance(module, nn.Module)
    state = module._get_fsdp_state()
    before, after = module._forward_pre_hooks, module._forward_hooks
    first, last = state._pre_forward_hook_handle.id, state._post_forward_hook_handle.id  # type: ignore[union-attr]
    hooks = before[first], after[last]
    before[first] = after[last] = lambda *_: None  # In their places, since the hooks' order matters.
    try:
        yield
    finally:
        before[first], after[last] = hooks


def follow_weights(module: FSDPModule) -> None:
    """After weights have been frozen, unfrozen or given another type. FSDP looks at that only once by itself."""
    group = module._get_fsdp_state()._fsdp_param_group
    if group is not None:
        for each in group.fsdp_params:
            each.reset_sharded_param()
        group._init_mp_dtypes()


def _weights_of(module: FSDPModule) -> list["FSDPParam"]:
    group = module._get_fsdp_state()._fsdp_param_group
    return [] if group is None else group.fsdp_params


class UnshardedGrad(NamedTuple):
    parameter: nn.Parameter
    """The sharded one."""
    grad: Tensor
    """This rank's own, from one backward pass. Under tensor or expert parallelism, of this rank's part."""
    dim: int
    """On which FSDP shards it."""
    was_used: bool


def mesh_of(module: FSDPModule) -> DeviceMesh | None:
    """None for a module with no weights of its own."""
    group = module._get_fsdp_state()._fsdp_param_group
    return None if group is None else group.mesh_info.mesh


def divert_gradients(
    module: FSDPModule, is_wanted: Callable[[], bool], take: Callable[[list[UnshardedGrad]], None]
) -> None:
    """While `is_wanted()`, the module's gradients go to `take`, and FSDP reduces none.

    `set_custom_reduce_scatter` would not do: FSDP skips it where `shard` is 1, and all-reduces replicas by itself.
    """
    group = module._get_fsdp_state()._fsdp_param_group
    assert group is not None
    post_backward = group.post_backward

    def take_and_reshard(*args: object) -> None:
        if not is_wanted():
            return post_backward(*args)
        grads = [_take_gradient(each) for each in _trained(group)]
        reduces, group.reduce_grads = group.reduce_grads, False
        post_backward(*args)
        group.reduce_grads = reduces
        if grads:
            take(grads)

    group.post_backward = take_and_reshard  # type: ignore[method-assign, assignment]


def _take_gradient(each: "FSDPParam") -> UnshardedGrad:
    weight = each.unsharded_param
    was_used = weight.grad is not None
    if not was_used:
        weight.grad = torch.zeros_like(weight)
    grad, weight.grad = each.unsharded_grad_data, None
    return UnshardedGrad(each.sharded_param, grad, each.fsdp_placement.dim, was_used)


def _trained(group: "FSDPParamGroup") -> list["FSDPParam"]:
    # A module that has never run has no gathered weights, and FSDP passes over it on every rank.
    gathered = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")]
    return [each for each in gathered if each.unsharded_param.requires_grad]


def _fill_gradients(group: "FSDPParamGroup") -> None:
    trained = _trained(group)
    # All must have one type. Sums from earlier micro-batches are in fp32, and FSDP adds this one's gradients to them.
    accumulating = any(each.unsharded_accumulated_grad is not None for each in trained)
    accumulating |= len({each.unsharded_param.dtype for each in trained}) > 1
    for each in trained:
        if accumulating and each.unsharded_accumulated_grad is None:
            each.unsharded_accumulated_grad = torch.zeros_like(each.unsharded_param, dtype=each.reduce_dtype)
        elif not accumulating and each.unsharded_param.grad is None:
            each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)


def _tensors(value: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from _tensors([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
