"""A sharded model for forward passes that each rank makes in its own number and order, as in generation.

FSDP's own hooks gather each block for each pass, so that a rank with fewer passes would leave the others waiting.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainer.device import gpu_memory
from trainer.parallel.distributed import DistContext
from trainer.parallel.fsdp_patches import without_forward_hooks
from trainer.progress import note_progress


def fits_unsharded(model: nn.Module, dtype: torch.dtype, world: DistContext) -> bool:
    """Whether the whole weights take at most half of the memory that is free on this rank."""
    if world.device.type == "cpu":
        free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    else:
        free = gpu_memory(world) - torch.get_device_module(world.device).memory_allocated(world.device)
    return unsharded_bytes(model, dtype) <= free // 2


def unsharded_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    return sum(weight.numel() * min(weight.itemsize, dtype.itemsize) for weight in model.parameters())


@contextmanager
def kept_unsharded(model: nn.Module, but_for: Sequence[nn.Module] = ()) -> Iterator[None]:
    """Inside, a forward pass neither gathers nor frees. All weights are whole, `but_for` those of some blocks."""
    left_out = {unit for block in but_for for unit in _units(block)}
    with ExitStack() as stack:
        for unit in _units(model):
            stack.enter_context(without_forward_hooks(unit))
            stack.callback(unit.reshard)
            if unit not in left_out:
                unit.unshard()
        yield


@contextmanager
def gathered_block_by_block(blocks: Sequence[nn.Module], world: DistContext) -> Iterator[None]:
    """Inside `kept_unsharded`, for the blocks that it has left out. A rank holds one of them at a time."""
    sweeps = _Sweeps(blocks, world)
    with ExitStack() as stack:
        for number, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(partial(sweeps.go_to, number), prepend=True))
        yield
    while blocks and sweeps.begin_another(wanted=False):
        pass


class _Sweeps:
    """All ranks gather the blocks from first to last, again and again, for as long as any rank needs one.

    A rank that needs a block gathers and frees those before it. So the collectives match, whatever each rank runs.
    """

    def __init__(self, blocks: Sequence[nn.Module], world: DistContext) -> None:
        self.units = [_units(block) for block in blocks]
        self.world = world
        self.held = len(blocks)
        """The block that is whole. Past the last, no sweep is under way."""

    def go_to(self, number: int, *_: object) -> None:
        if number < self.held:
            self.begin_another(wanted=True)
        self._advance(number)

    def begin_another(self, wanted: bool) -> bool:
        self._advance(len(self.units))
        note_progress()
        if goes_on := any(self.world.all_gather_numbers([wanted])[0]):
            self.held = -1
        return goes_on

    def _advance(self, number: int) -> None:
        while self.held < number:
            for unit in self.units[self.held] if self.held >= 0 else ():
                unit.reshard()
            self.held += 1
            for unit in self.units[self.held] if self.held < len(self.units) else ():
                unit.unshard()


def _units(module: nn.Module) -> list[FSDPModule]:
    return [each for each in module.modules() if isinstance(each, FSDPModule)]
