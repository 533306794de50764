"""What the step does about weights that a callback has frozen or unfrozen, and groups that it has added."""

import zlib

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.errors import UserError
from trainer.model.parallel_model import ParallelModel
from trainer.optim.groups import ParameterGroups
from trainer.optim.offload import offload_state
from trainer.optim.schedule import cover_new_groups


class TrainedWeights:
    def __init__(self, model: ParallelModel, optimizer: Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.groups = ParameterGroups(optimizer, model.module, model.args, model.blocks)
        self.offload = offload_state(optimizer, model.args, model.dims.world)

    def begin_step(self) -> None:
        self.model.unfreezing.begin_run()
        self.groups.begin_run()

    def before_forward(self, scheduler: LRScheduler) -> None:
        """After `model.refresh()`."""
        lora = self.model.lora
        if lora and not lora.merge:
            lora.check_adapter_is_whole()
        self.groups.join_unfrozen()
        cover_new_groups(scheduler, self.optimizer)

    def before_update(self, scheduler: LRScheduler) -> None:
        cover_new_groups(scheduler, self.optimizer)

    def check_ranks_agree(self) -> None:
        """Before a step's first backward pass, or FSDP would add one weight's gradient to another's."""
        world = self.model.dims.world
        if world.size == 1:
            return
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        digest = zlib.crc32(repr(sizes).encode() + bytes(self.model.unfreezing.trainable.values()))
        if len(set(world.all_gather_numbers([digest])[0])) > 1:
            raise UserError(
                "The ranks differ in which weights they train, or in their optimizer's groups. "
                "Call requires_grad_ and add_param_group on every rank, in a hook without rank_zero_only."
            )
