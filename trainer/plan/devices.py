"""The devices that a run can be planned for."""

import re
from dataclasses import dataclass

from trainer.dry_run import Target
from trainer.errors import UserError

GIB = 2**30
USABLE = 0.9
"""The share of a GPU that tensors can count on. The rest goes to CUDA, NCCL and gaps between allocations."""

# Whole GiB, which for several cards is less than the figure on the box.
MEMORY = {
    "b200": 179,
    "h200": 140,
    "h100-nvl": 93,
    "h100": 79,
    "a100": 80,
    "a100-40gb": 40,
    "l40s": 44,
    "a40": 44,
    "l4": 22,
    "a10": 22,
    "a10g": 22,
    "rtx5090": 31,
    "rtx4090": 23,
    "rtx3090": 23,
    "mi300x": 191,
    "v100": 31,
    "v100-16gb": 15,
    "t4": 15,
}
WITHOUT_BF16 = ("v100", "v100-16gb", "t4")
WITHOUT_FP8 = (*WITHOUT_BF16, "a100", "a100-40gb", "a40", "a10", "a10g", "rtx3090", "mi300x")
"""The last has another format than e4m3."""


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    memory: int | None = None

    @property
    def usable(self) -> int | None:
        return self.memory and int(self.memory * USABLE)


def find_device(name: str) -> Device:
    def plain(text: str) -> str:
        return re.sub(r"[-_ ]|^nvidia|80gb$", "", text.lower())

    if name.lower() == "cpu":
        return Device("cpu", "cpu")
    if (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?gi?b", name, re.IGNORECASE)) and float(size[1]) * GIB > 1:
        return Device("GPU", "modern_gpu", int(float(size[1]) * GIB))
    for known, memory in MEMORY.items():
        if plain(name) == plain(known):
            return Device(known, "old_gpu" if known in WITHOUT_BF16 else "modern_gpu", memory * GIB)
    choices = f"cpu, {', '.join(MEMORY)}, or a GPU's memory such as 48GiB"
    raise UserError(f"surefoot plan: --device {name} is not known. Write {choices}.")
