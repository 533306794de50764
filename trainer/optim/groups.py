"""The optimizer's groups as they grow in mid-run: by `add_param_group`, and by weights that are unfrozen."""

import logging
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.aliases import StateDict
from trainer.config.schema import Recipe
from trainer.errors import UserError
from trainer.optim.muon import Muon
from trainer.optim.optimizer import RECIPE_GROUP, Group, recipe_groups
from trainer.optim.schedule import follow_schedule_of, leading_group

logger = logging.getLogger("surefoot")


class ParameterGroups:
    """It takes the place of the optimizer's `add_param_group`, so that adding a group again after a load is no error.

    Make it before the scheduler, while the groups have their peak rates.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module, args: Recipe, blocks: Sequence[nn.Module]) -> None:
        self.optimizer = optimizer
        self.model = model
        self.args = args
        self.blocks = blocks
        self._weights: dict[str, Tensor] = dict(model.named_parameters())
        self._names = {weight: name for name, weight in self._weights.items()}
        self._as_built = [list(group["params"]) for group in optimizer.param_groups]
        self._peak_rates = [group.get("lr", 0.0) for group in optimizer.param_groups]
        members = self._members()
        # A weight that was trainable, and that the optimizer's builder did not take, has been left out on purpose.
        self._may_join = [each for each in self._weights.values() if not each.requires_grad and each not in members]
        self._before_run: list[Group] | None = None
        self._has_loaded = False
        self._add_group = optimizer.add_param_group
        optimizer.add_param_group = self.add  # type: ignore[method-assign]

    def add(self, param_group: Group) -> None:
        """As torch's. Weights that have joined a group of the recipe by themselves move to this one."""
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else given if isinstance(given, set) else list(given)
        weights = {entry[1] if isinstance(entry, tuple) else entry for entry in entries}
        if self._has_loaded and weights <= {each for group in self._users_groups() for each in group["params"]}:
            return  # The checkpoint has brought it back, with its state and its rate.
        moving = weights.intersection(self._may_join)
        for group in self.optimizer.param_groups:
            if RECIPE_GROUP in group and not moving.isdisjoint(group["params"]):
                self._set_members(group, [each for each in group["params"] if each not in moving])
        param_group["params"] = entries
        param_group.pop(RECIPE_GROUP, None)  # It may have been copied from another group.
        self._add_group(param_group)

    def join_unfrozen(self) -> None:
        """Each trainable weight that is in no group joins the one that the recipe would have given it."""
        unfrozen = [weight for weight in self._may_join if weight.requires_grad]
        members = self._members() if unfrozen else set()
        if missing := [weight for weight in unfrozen if weight not in members]:
            self._join(missing)
            logger.info(f"{len(missing):,} unfrozen weight(s), from {self._names[missing[0]]} on, join the optimizer.")

    def begin_run(self) -> None:
        """What has been added by the first step or load is part of the set-up, and no checkpoint undoes it."""
        if self._before_run is None:
            self._before_run = [{**group, "params": list(group["params"])} for group in self._users_groups()]

    def state_dict(self) -> StateDict:
        """The names of the weights that each group has gained."""
        built = {weight for members in self._as_built for weight in members}
        groups = self.optimizer.param_groups
        gained = [[self._names[each] for each in group["params"] if each not in built] for group in groups]
        return {"built": len(self._as_built), "gained": gained}

    def restore(self, saved: StateDict | None, settings: list[Group], is_same_recipe: bool) -> None:
        """Go to a checkpoint's groups, whose `settings` these are. Release 1 `saved` nothing of their growth."""
        self.begin_run()
        self._has_loaded = True
        groups = self.optimizer.param_groups
        del groups[len(self._as_built) :]
        for group, members in zip(groups, self._as_built, strict=True):
            self._set_members(group, members)
        if saved is None:
            self.repeat_set_up()
            return
        if is_same_recipe and saved["built"] != len(self._as_built):
            raise UserError(
                f"The checkpoint's optimizer was built with {saved['built']} group(s), and this one with "
                f"{len(self._as_built)}. Build it as it was, and in mid-run use add_param_group, not a new optimizer."
            )
        placed = self._members()
        homeless: list[Tensor] = []
        for number, (names, stored) in enumerate(zip(saved["gained"], settings, strict=True)):
            gained = [self._weights[name] for name in names if self._weights[name] not in placed]
            is_new = number >= saved["built"]
            if is_new and (is_same_recipe or RECIPE_GROUP not in stored):
                self._append(stored, gained)
            elif is_same_recipe and gained:
                self._set_members(groups[number], [*groups[number]["params"], *gained])
            else:
                homeless += gained
        self._join(homeless)

    def repeat_set_up(self) -> None:
        """After a checkpoint has been loaded."""
        for group in self._before_run or ():
            self.add({**group, "params": self._entries(group["params"])})

    def _join(self, weights: list[Tensor]) -> None:
        if not weights:
            return
        groups = self.optimizer.param_groups
        for wanted in recipe_groups(self.model, self.args, self.blocks, isinstance(self.optimizer, Muon), weights):
            if group := next((each for each in groups if each.get(RECIPE_GROUP) == wanted[RECIPE_GROUP]), None):
                self._set_members(group, [*group["params"], *wanted["params"]])
                continue
            self._append(wanted, wanted["params"])
            leader = leading_group(self._peak_rates)
            follow_schedule_of(groups[leader], self._peak_rates[leader], groups[-1])

    def _append(self, settings: Group, weights: list[Tensor]) -> None:
        group = {**settings, "params": list(weights)}
        if self._has_names():
            group["param_names"] = [self._names[weight] for weight in weights]
        self._add_group(group)

    def _set_members(self, group: Group, weights: list[Tensor]) -> None:
        group["params"][:] = weights
        if "param_names" in group:
            group["param_names"] = [self._names.get(weight, "") for weight in weights]

    def _entries(self, weights: Iterable[Tensor]) -> list[Tensor | tuple[str, Tensor]]:
        return [(self._names[weight], weight) if self._has_names() else weight for weight in weights]

    def _has_names(self) -> bool:
        return "param_names" in self.optimizer.param_groups[0]

    def _users_groups(self) -> list[Group]:
        return [group for group in self.optimizer.param_groups[len(self._as_built) :] if RECIPE_GROUP not in group]

    def _members(self) -> set[Tensor]:
        return {weight for group in self.optimizer.param_groups for weight in group["params"]}
