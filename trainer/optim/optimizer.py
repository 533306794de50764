"""The recipe's `optimizer` section as an optimizer."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.aliases import Json
from trainer.config import import_target
from trainer.config.patterns import select
from trainer.config.schema import ParameterGroup, Recipe
from trainer.optim.adamw import PaddedAdamW
from trainer.optim.adamw_8bit import AdamW8bit, EagerAdamW8bit
from trainer.optim.muon import Muon, PaddedMuon

BUILT_IN: dict[str, type[Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw_8bit": AdamW8bit,
    "sgd": torch.optim.SGD,
    "muon": Muon,
}
FASTEST = {torch.optim.AdamW: {"fused": True}, torch.optim.SGD: {"foreach": True}}  # DTensor has no fused SGD
EXACT: dict[type[Optimizer], type[Optimizer]] = {
    torch.optim.AdamW: PaddedAdamW,
    AdamW8bit: EagerAdamW8bit,
    Muon: PaddedMuon,
}
RECIPE_GROUP = "recipe_group"
"""The key that says which of the recipe's groups a group is. A user's own has none."""

Group = dict[str, Any]


def find_optimizer(args: Recipe) -> tuple[type[Optimizer], Json]:
    """The class and its arguments, checked against each other."""
    config = args.optimizer
    if config.name.lower() in BUILT_IN:
        kind: Any = BUILT_IN[config.name.lower()]
        options: Json = dict(FASTEST.get(kind, {}))
    elif ":" in config.name:
        kind, options = import_target(config.name, "optimizer.name", args), {}
    else:
        choices = f"{', '.join(BUILT_IN)}, or a class such as torch.optim:RMSprop"
        raise args.error("optimizer.name", f"is {config.name!r}. Write {choices}.")
    given = {"lr": config.lr, "betas": config.betas, "eps": config.eps, "momentum": config.momentum}
    options |= {key: value for key, value in given.items() if value is not None} | config.options
    signature = inspect.signature(kind)
    if config.weight_decay or "weight_decay" in signature.parameters:
        options["weight_decay"] = config.weight_decay
    try:
        signature.bind([], **options)
    except TypeError as error:
        raise args.error("optimizer", f"does not suit {config.name}: {error}.") from None
    if "optimizer" in args.train.offload:
        check_can_offload(kind, args)
    return kind, options


def check_can_offload(kind: type[Optimizer], args: Recipe) -> None:
    """An offloaded optimizer is stepped on a few weights at a time, which would mislead one that looks at them all."""
    is_torchs = getattr(torch.optim, kind.__name__, None) is kind and kind is not torch.optim.LBFGS
    if not is_torchs and kind not in (*BUILT_IN.values(), *EXACT.values()):
        problem = f"has optimizer, but {kind.__name__} is not known to update each weight by itself"
        way = f"Use {', '.join(BUILT_IN)} or one of torch.optim but LBFGS, or take optimizer out of train.offload."
        raise args.error("train.offload", f"{problem}. {way}")


def build_optimizer(
    model: nn.Module, args: Recipe, blocks: Sequence[nn.Module] = (), dtype: torch.dtype = torch.float32
) -> Optimizer:
    """`blocks` and the compute type matter only to Muon."""
    kind, options = find_optimizer(args)
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    groups = recipe_groups(model, args, blocks, kind is Muon, trained)
    if not groups:
        raise args.error("model", "has no weight left to train.")
    if kind is Muon and not any(group.get("muon") for group in groups):
        raise args.error("optimizer.name", "is muon, but no matrix in the model's blocks is trained. Write adamw.")
    if args.train.exact and (kind in (Muon, AdamW8bit) or options.get("fused")):
        kind = EXACT.get(kind, kind)
    try:
        optimizer = kind(groups, **options)
    except ValueError as error:
        raise args.error("optimizer", f"does not suit {args.optimizer.name}: {error}") from None
    if isinstance(optimizer, Muon):
        optimizer.compute_dtype = dtype
    return optimizer


def recipe_groups(
    model: nn.Module, args: Recipe, blocks: Sequence[nn.Module], is_muon: bool, weights: Iterable[Tensor]
) -> list[Group]:
    """Of `weights`: those in no group of the recipe, then each group's. Each as for Muon, decayed, and undecayed."""
    chosen, wanted = _find_members(model, args), set(weights)
    hidden = _hidden_matrices(model, blocks) if is_muon else set()
    groups: list[Group] = []
    for number, config in [(None, ParameterGroup()), *enumerate(args.optimizer.groups)]:
        members = [(name, each) for name, each in model.named_parameters() if chosen.get(id(each)) == number]
        decays = [_decays(model, name, parameter) for name, parameter in members]
        given = {"lr": config.lr, "weight_decay": config.weight_decay}
        own = {key: value for key, value in given.items() if value is not None}
        # A group of nothing but norms and biases can only mean its weight decay for those.
        undecayed = own | {"weight_decay": 0.0} if any(decays) else {"weight_decay": 0.0} | own
        kinds = {"muon": own | {"muon": True}, "decayed": own, "undecayed": undecayed}
        three: dict[str, Group] = {
            kind: {"params": [], RECIPE_GROUP: f"{'other' if number is None else number}/{kind}", **settings}
            for kind, settings in kinds.items()
        }
        for (_, parameter), decay in zip(members, decays, strict=True):
            if parameter in wanted:
                kind = "undecayed" if not decay else "muon" if id(parameter) in hidden else "decayed"
                three[kind]["params"].append(parameter)
        groups += [group for group in three.values() if group["params"]]
    return groups


def _find_members(model: nn.Module, args: Recipe) -> dict[int, int]:
    """By a weight's id, the number of the first of `optimizer.groups` that matches it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen: dict[int, int] = {}
    for number, group in enumerate(args.optimizer.groups):
        key = f"optimizer.groups.{number}.params"
        for name in select(parameters, group.params, key, "weight", args):
            chosen.setdefault(id(parameters[name]), number)
        if number not in chosen.values():
            raise args.error(key, "matches only weights that an earlier group has taken. Put this group first.")
    return chosen


def _hidden_matrices(model: nn.Module, blocks: Sequence[nn.Module]) -> set[int]:
    """The ids of the matrices in the blocks; with no blocks, of every linear layer's but the last, the head."""
    places = blocks or [module for module in model.modules() if isinstance(module, nn.Linear)][:-1]
    return {
        id(parameter)
        for place in places
        for module in place.modules()
        if not isinstance(module, (nn.Embedding, nn.modules.conv._ConvNd))
        for parameter in module.parameters(recurse=False)
        if parameter.ndim > 1 and min(parameter.shape[-2:]) > 1
    }


def _decays(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    owner = model.get_submodule(name.rpartition(".")[0])
    return parameter.ndim > 1 and not name.endswith("bias") and "Norm" not in type(owner).__name__
