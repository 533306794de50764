"""CUDA's rules of autocast, for the simulated accelerator. They differ from a CPU's, most of all for norms."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

KEY = "AutocastPrivateUse1"
NARROW = (
    "_convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d "
    "conv_transpose2d conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell "
    "matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention _scaled_dot_product_flash_attention"
)
PROMOTED = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"


def register(device_type):
    """Every other operator that CUDA's autocast knows runs in fp32. Returns the libraries, which must be kept."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY)
    for full_name in torch._C._dispatch_get_all_op_names():
        if full_name.startswith("aten::") and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "AutocastCUDA"):
            overloaded = full_name.removeprefix("aten::")
            name, _, overload = overloaded.partition(".")
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(overloaded, functools.partial(_run, device_type, op, name), KEY)
    return others, aten


def _run(device_type, op, name, *args, **kwargs):
    def is_cast(tensor):
        return tensor.device.type == device_type and tensor.is_floating_point() and tensor.dtype != torch.float64

    dtypes = {each.dtype for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and is_cast(each)}
    is_narrow = name in NARROW.split() or (name in PROMOTED.split() and torch.float32 not in dtypes)
    dtype = torch.get_autocast_dtype(device_type) if is_narrow else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if is_cast(x) else x, (args, kwargs))
        return op(*args, **kwargs)
