"""fp32 matrix products through numpy, where its OpenBLAS is faster than torch's MKL."""

import functools
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

SMALLEST_FOR_OPENBLAS = 2**22
"""Multiplications. In a smaller product, the way through numpy costs more than it saves."""


@functools.cache
def prefers_openblas() -> bool:
    """On AMD's CPUs, the MKL in torch multiplies fp32 matrices about a fifth slower than the OpenBLAS in numpy.

    Only with one thread, as under torchrun: the two libraries' thread pools would compete for the cores. The choice
    is not made by timing, which could fall otherwise on a resume.
    """
    cpuinfo = Path("/proc/cpuinfo")
    return (
        os.environ.get("OMP_NUM_THREADS") == "1"
        and torch.backends.mkl.is_available()
        and "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def suits_openblas(left: Tensor, right: Tensor) -> bool:
    return (
        left.device.type == "cpu"
        and left.dtype == right.dtype == torch.float32
        and all(type(each) in (Tensor, torch.nn.Parameter) for each in (left, right))
        and left.numel() * right.shape[-1] >= SMALLEST_FOR_OPENBLAS
        and prefers_openblas()
    )


def openblas_matmul(left: Tensor, right: Tensor) -> Tensor:
    if torch._C._len_torch_dispatch_stack():  # Selective checkpointing sees only operators.
        return torch.ops.surefoot.openblas_matmul(left.detach(), right.detach())
    return _multiply(left, right)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    product = left.new_empty(*left.shape[:-1], right.shape[1])
    # Not `.numpy()`, after which a tensor's memory cannot be resized. FSDP frees a gathered weight that way.
    rows = np.from_dlpack(left.detach().reshape(-1, left.shape[-1]))
    with np.errstate(all="ignore"):  # The step itself reports what is not finite.
        np.matmul(rows, np.from_dlpack(right.detach()), out=product.view(-1, right.shape[1]).numpy())
    return product


torch.library.define("surefoot::openblas_matmul", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("surefoot::openblas_matmul", "cpu", _multiply)
