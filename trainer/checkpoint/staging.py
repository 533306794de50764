"""Copies on the host of the tensors that a background save writes while training goes on."""

import logging

import torch
from torch import Tensor

from trainer.device import pinned_like
from trainer.parallel.dtensor import sharded_like, to_local

logger = logging.getLogger("surefoot")


class Staging:
    """Pinned buffers for a GPU's tensors. They are kept between saves, since pinning takes longer than copying."""

    def __init__(self) -> None:
        self.buffers: dict[str, Tensor] = {}
        self.can_pin = True

    @torch.no_grad()
    def copy_to_host(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Waits for the device once. It overwrites the last call's copies, so that save must have ended."""
        parts = {key: to_local(tensor) for key, tensor in tensors.items()}
        on_device = {key: part for key, part in parts.items() if part.device.type != "cpu"}
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if _fits(buffer, on_device.get(key))}
        for key, part in on_device.items():
            if key not in self.buffers:
                self.buffers[key] = self._allocate(part)
            self.buffers[key].copy_(part, non_blocking=True)
        copies = {key: self.buffers[key] if key in on_device else part.clone() for key, part in parts.items()}
        for device in {part.device for part in on_device.values()}:
            torch.get_device_module(device).synchronize(device)
        return {key: sharded_like(tensors[key], copy) for key, copy in copies.items()}

    def _allocate(self, like: Tensor) -> Tensor:
        if self.can_pin:
            try:
                return pinned_like(like)
            except RuntimeError as error:  # a slower save is better than none
                self.can_pin = False
                cause = str(error).partition("\n")[0]
                logger.warning(f"Background saves will be slower to start: no more memory can be pinned ({cause}).")
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def _fits(buffer: Tensor, part: Tensor | None) -> bool:
    return part is not None and (buffer.shape, buffer.dtype) == (part.shape, part.dtype)
