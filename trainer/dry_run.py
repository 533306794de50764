"""`surefoot plan` takes a step with fake weights, on a CPU that may stand in for a GPU."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor

Target = Literal["cpu", "old_gpu", "modern_gpu"]


class DryRun(FakeTensorMode):
    """What is planned for. Each fake tensor carries it as its `fake_mode`, which is how a kernel learns of it."""

    def __init__(self, target: Target, gpu_memory: int) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.target = target
        self.gpu_memory = gpu_memory
        """In bytes."""
        self.is_pinning = False
        """Whether the tensor that is being made stands for host memory."""

    def pinned_like(self, tensor: Tensor) -> Tensor:
        self.is_pinning = True
        try:
            pinned = tensor.new_empty(tensor.shape)
        finally:
            self.is_pinning = False
        pinned.untyped_storage().is_on_host = True  # type: ignore[attr-defined]
        return pinned

    def fake_weights(self, model: nn.Module) -> None:
        """In place of loading them. Each stays the same object, so tied weights stay tied."""
        attributes = (value for module in model.modules() for value in vars(module).values())
        empty = {value for value in attributes if isinstance(value, Tensor) and value.is_meta}
        for tensor in {*model.parameters(), *model.buffers(), *empty}:
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            fake = FakeTensor(self, torch.empty(local.shape, dtype=local.dtype, device="meta"), torch.device("cpu"))
            value = DTensor(fake, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else fake
            value.requires_grad_(tensor.requires_grad)
            value._is_param = isinstance(tensor, nn.Parameter)  # type: ignore[union-attr]
            torch.utils.swap_tensors(tensor, value)


def stands_for_host_memory(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, "is_on_host")


def dry_run_of(tensor: Tensor) -> DryRun | None:
    mode = getattr(tensor, "fake_mode", None)
    return mode if isinstance(mode, DryRun) else None
