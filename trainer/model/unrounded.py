"""The fp32 values of frozen weights that are held in bf16 and come from no file, in case they are unfrozen."""

import logging
import os
import tempfile
from typing import BinaryIO

import torch
from torch import Tensor

from trainer.parallel.dtensor import own_part

logger = logging.getLogger("surefoot")


class UnroundedValues:
    """This rank's parts, in a temporary file that has no name. They take no memory."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self._offsets: dict[int, int] = {}
        self._has_failed = False

    def keep(self, weight: Tensor, whole: Tensor) -> None:
        part = own_part(weight, whole).to("cpu", torch.float32).contiguous()
        if self._has_failed or torch.equal(part.to(weight.dtype).float(), part):
            return
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the model)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(part.numpy().tobytes())
            self._file.flush()
            self._offsets[id(weight)] = offset
        except OSError as error:
            self._has_failed = True
            logger.warning(
                f"The frozen weights' fp32 values could not be set aside ({error}), so any that are unfrozen would "
                "start from their bf16 values. Set TMPDIR to a folder with more room."
            )

    def read(self, weight: Tensor, shape: torch.Size) -> Tensor | None:
        """None if rounding has lost nothing of it."""
        if self._file is None or id(weight) not in self._offsets:
            return None
        self._file.seek(self._offsets[id(weight)])
        return torch.frombuffer(bytearray(self._file.read(4 * shape.numel())), dtype=torch.float32).view(shape)
