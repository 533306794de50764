"""The optimizer and the scheduler in a checkpoint. Where the recipe's rates have changed, the recipe's count."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainer.aliases import StateDict
from trainer.checkpoint.changes import START_ANEW
from trainer.checkpoint.contents import IN_SHARDS, Checkpoint, LayoutAware, SplitState, is_in_shards
from trainer.checkpoint.plain import check_plain
from trainer.errors import UserError
from trainer.optim.offload import is_offloaded
from trainer.optim.schedule import load_schedule
from trainer.state import TrainerState
from trainer.step.train_module import TrainModule


class OptimizerState(LayoutAware):
    """By the parameters' names. Not torch's `get_optimizer_state_dict`, which steps an optimizer without state."""

    def __init__(self, module: TrainModule, progress: TrainerState) -> None:
        self.module = module
        self.progress = progress

    def state_dict(self) -> SplitState:
        with self.module.model.sharded() as model:
            names = _parameter_names(self.module.optimizer, model)
            sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
        stored = self.module.optimizer.state_dict()
        state = {names[number]: dict(values) for number, values in stored["state"].items()}
        tensors = {}
        for name, values in state.items():
            # A plain tensor beside a sharded weight may be this rank's own, and stays in its file.
            for key, value in values.items():
                if isinstance(value, DTensor) or (isinstance(value, Tensor) and value.ndim and not sharded):
                    tensors[f"optimizer.{name}.{key}"] = value
                    values[key] = IN_SHARDS
        groups = [{key: group[key] for key in group if key != "params"} for group in stored["param_groups"]]
        own = {"state": state, "groups": groups, "growth": self.module.trained_weights.groups.state_dict()}
        check_plain(own, "the optimizer")
        return SplitState(own, tensors)

    def check(self, own: StateDict, checkpoint: Checkpoint) -> None:
        if not checkpoint.same_layout:
            _check_no_rank_local_state(own["state"], checkpoint)

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        optimizer, growing = self.module.optimizer, self.module.trained_weights.groups
        has_new_rates = _has_new_rates(checkpoint, self.progress)
        with self.module.model.sharded() as model:
            growing.restore(own.get("growth"), own["groups"], is_same_recipe=not has_new_rates)
            parameters = dict(model.named_parameters())
            numbers = {name: number for number, name in enumerate(_parameter_names(optimizer, model))}
        optimizer.state.clear()
        offload = self.module.trained_weights.offload
        state, tensors = {}, {}
        on_host: dict[nn.Parameter, StateDict] = {}  # `load_state_dict` would move these to the device.
        for name, values in own["state"].items():
            if name not in numbers:
                raise UserError(
                    f"The checkpoint has optimizer state for {name}, which is not trained now. {START_ANEW}"
                )
            for key in [key for key, value in values.items() if is_in_shards(value)]:
                stored_key, weight = f"optimizer.{name}.{key}", parameters[name]
                stored = checkpoint.shards.stored[stored_key]
                if offload and is_offloaded(stored.size, weight):
                    tensors[stored_key] = offload.home(weight, key, stored.properties.dtype)
                    on_host.setdefault(weight, {})[key] = tensors[stored_key]
                    del values[key]
                else:
                    values[key] = tensors[stored_key] = checkpoint.shards.empty(stored_key, weight)
            state[numbers[name]] = values
        checkpoint.shards.read_into(tensors)

        groups = optimizer.state_dict()["param_groups"]
        if not has_new_rates:  # A callback may have changed the stored values.
            groups = [group | stored for group, stored in zip(groups, own["groups"], strict=True)]
        optimizer.load_state_dict({"state": state, "param_groups": groups})
        for weight, values in on_host.items():
            optimizer.state[weight].update(values)
        growing.repeat_set_up()


class SchedulerState(LayoutAware):
    """Load it after the optimizer and the step count."""

    def __init__(self, module: TrainModule, progress: TrainerState, build: Callable[[], LRScheduler]) -> None:
        self.module = module
        self.progress = progress
        self.build = build

    def state_dict(self) -> SplitState:
        own = self.module.scheduler.state_dict()
        check_plain(own, "the scheduler")
        return SplitState(own, about={"max_steps": self.progress.max_steps})

    def load_state_dict(self, own: StateDict, checkpoint: Checkpoint) -> None:
        if not _has_new_rates(checkpoint, self.progress):
            load_schedule(self.module.scheduler, own)
            return
        for group in self.module.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        self.module.scheduler = self.build()
        for _ in range(self.progress.global_step):  # Most of torch's schedulers build each rate on the last.
            self.module.scheduler.step()


def _has_new_rates(checkpoint: Checkpoint, progress: TrainerState) -> bool:
    return checkpoint.has_changed("optimizer", "scheduler") or checkpoint.about["max_steps"] != progress.max_steps


def _parameter_names(optimizer: Optimizer, model: nn.Module) -> list[str]:
    """In the order in which the optimizer's state_dict numbers them."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in names for parameter in parameters):
        raise ValueError("The optimizer has a parameter that is not in the model, so no checkpoint could hold it.")
    return [names[id(parameter)] for parameter in parameters]


def _check_no_rank_local_state(state: dict[str, StateDict], checkpoint: Checkpoint) -> None:
    for name, values in state.items():
        if any(isinstance(value, Tensor) and value.ndim for value in values.values()):
            problem = f"each rank has optimizer state of its own for {name}, which no other layout can take over"
            raise UserError(f"{checkpoint.folder}: {problem}. Resume with the layout {checkpoint.about['layout']}.")
