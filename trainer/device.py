"""Every question about the device is answered here: which one this rank has, and what it can do.

What torch offers for any accelerator (streams, events, memory statistics) comes from `torch.get_device_module`.
"""

import logging
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

from trainer.dry_run import DryRun, dry_run_of
from trainer.errors import UserError

logger = logging.getLogger("surefoot")

DeviceKind = Literal["cpu", "cuda"]
Result = TypeVar("Result")


class Rank(Protocol):
    """A process's device. In a dry run that is a CPU, and the answers are those of the GPU that is planned for."""

    device: torch.device
    dry_run: DryRun | None


class Cuda:
    """What is particular to CUDA and ROCm. The tests put a simulated accelerator in its place."""

    type = "cuda"
    collective_backend = "nccl"

    def count(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def has_bf16(self, device: torch.device) -> bool:
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def has_flash_attention(self, device: torch.device, head_size: int, dropout: bool) -> bool:
        # Not by compute capability, which AMD cards report as 9 or more with or without the kernel.
        with torch.enable_grad():  # Some cards lack only the backward pass, for wide heads.
            states = torch.empty(1, 1, 8, head_size, dtype=torch.bfloat16, device=device, requires_grad=True)
            probe = torch.backends.cuda.SDPAParams(states, states, states, None, 0.1 * dropout, True, False)
            return torch.backends.cuda.can_use_flash_attention(probe)

    def compile(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """For any number of rows, and the other sizes of each call."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        # A code object of its own, since torch keeps only eight compiled forms for each.
        clone = FunctionType(function.__code__.replace(), function.__globals__, argdefs=function.__defaults__)
        compiled = torch.compile(clone, dynamic=False, options={"compile_threads": 1, "deterministic": deterministic})

        def run(*tensors: Tensor, **constants: object) -> Result:
            tensors = tuple(tensor.detach() for tensor in tensors)  # or the code would depend on what they are views of
            for tensor in tensors:
                torch._dynamo.mark_dynamic(tensor, 0)
            with torch.no_grad():
                return compiled(*tensors, **constants)

        return run

    def generator(self) -> torch.Generator:
        """The current device's default generator."""
        index = torch.cuda.current_device()  # first, since it fills `default_generators`
        return torch.cuda.default_generators[index]

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """Page-locked host memory, which the device copies to and from without stopping the host."""
        try:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            # CUDA's words would send the user looking for room on the GPU.
            raise MemoryError(f"{tensor.nbytes / 2**20:,.0f} MiB more of host memory could not be pinned.") from error


gpu = Cuda()


def gpu_count() -> int:
    return gpu.count()


def claim_device() -> torch.device:
    """This rank's device, which becomes the thread's current one."""
    count = gpu.count()
    if count == 0:
        _warn_of_unused_accelerator()
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        index = 0  # Slurm and Ray can show each rank its own GPU alone. torchrun shows all ranks the same ones.
    if index >= count:
        raise UserError(f"This machine has {count} GPU(s) but more ranks. Start it with --nproc-per-node {count}.")
    device = torch.device(gpu.type, index)
    set_current_device(device)
    # From Hopper on, SDPA prefers cuDNN, which plans anew for each shape. Nearly every batch has another one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def set_current_device(device: torch.device) -> None:
    """Each thread has its own, and a new thread's is GPU 0."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def collective_backend(device: torch.device) -> str:
    return "gloo" if device.type == "cpu" else gpu.collective_backend


def device_kind(where: Tensor | Rank) -> DeviceKind:
    """For choices of kernels and sizes."""
    dry_run = dry_run_of(where) if isinstance(where, Tensor) else where.dry_run
    on_cpu = dry_run.target == "cpu" if dry_run else where.device.type == "cpu"
    return "cpu" if on_cpu else "cuda"


def has_fast_bf16(rank: Rank) -> bool:
    if device_kind(rank) == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return rank.dry_run.target == "modern_gpu" if rank.dry_run else gpu.has_bf16(rank.device)


def has_flash_attention(device: torch.device, head_size: int, dropout: bool, dry_run: DryRun | None) -> bool:
    """In bf16, forwards and backwards."""
    if head_size % 8 or head_size > 256:
        return False
    if dry_run:
        return dry_run.target == "modern_gpu"
    return device.type != "cpu" and gpu.has_flash_attention(device, head_size, dropout)


def compile_kernel(function: Callable[..., Result]) -> Callable[..., Result]:
    return gpu.compile(function)


def gpu_memory(rank: Rank) -> int:
    """In bytes. 0 for a CPU."""
    if rank.device.type == "cpu":
        return rank.dry_run.gpu_memory if rank.dry_run else 0
    return torch.get_device_module(rank.device).get_device_properties(rank.device).total_memory


def device_model(device: torch.device) -> str:
    """Its name. Kernels, and so their rounding, are chosen by the model."""
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return f"{named[1].strip() if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def gpu_generator() -> torch.Generator | None:
    """What random operations on this rank's GPU draw from. None without a GPU."""
    return gpu.generator() if gpu.count() else None


def pinned_like(tensor: Tensor) -> Tensor:
    """Unset host memory. A plan counts it apart from the device's."""
    dry_run = dry_run_of(tensor)
    return dry_run.pinned_like(tensor) if dry_run else gpu.pinned_like(tensor)


def pinned_size(size: int) -> int:
    """The bytes that torch's allocator pins for a tensor of `size` bytes: the next power of two."""
    return size and 1 << (size - 1).bit_length()


def _warn_of_unused_accelerator() -> None:
    hidden = any(os.environ.get(name) in ("", "-1") for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"))
    if hidden:
        return
    if torch.backends.mps.is_available() or torch.xpu.is_available():
        cause = "Surefoot does not use Apple or Intel GPUs"
    elif not _has_nvidia_driver():
        return
    elif torch.backends.cuda.is_built():
        cause = "torch cannot reach this machine's NVIDIA GPU. Check `nvidia-smi`, and that the driver suits this torch"
    else:
        cause = f"torch {torch.__version__} is built without CUDA. Install a CUDA build to use this machine's GPU"
    logger.warning(f"Running on the CPU: {cause}. Set CUDA_VISIBLE_DEVICES= to choose the CPU without this warning.")


def _has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists()
