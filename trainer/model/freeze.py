"""`model.freeze`."""

from torch import nn

from trainer.config.patterns import select
from trainer.config.schema import Recipe


def freeze(model: nn.Module, args: Recipe) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in select(parameters, args.model.freeze, "model.freeze", "weight", args):
        parameters[name].requires_grad_(False)
