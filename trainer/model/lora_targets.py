"""What `model.lora.target_modules` names: linear layers, and stacks of experts."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers.pytorch_utils import Conv1D

from trainer.config.patterns import matches, select
from trainer.config.schema import Recipe
from trainer.model.lora_experts import expert_stacks

logger = logging.getLogger("surefoot")

KEY = "model.lora.target_modules"
ALL_LINEAR = "all-linear"
STORED_NAMES = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}
"""What the parts of a stack are called in models' files, and so in other trainers' recipes."""


@dataclass
class Targets:
    linear: list[str]
    stacks: dict[str, int] = field(default_factory=dict)
    """By the weight's name. Where its two halves were named, each counts, and it gets twice the rank, as in peft."""


def find_targets(model: nn.Module, blocks: Sequence[nn.Module], modules_to_save: list[str], args: Recipe) -> Targets:
    """Those that are named and are neither frozen nor trained whole."""
    assert args.model.lora is not None
    patterns, layers = args.model.lora.target_modules, linear_layers(model)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    tied = {name for name, layer in layers.items() if uses[id(layer.weight)] > 1}
    named = named_targets(model, args)
    if shared := sorted(tied.intersection(named.linear)):
        advice = "Leave it out, or train it whole with model.lora.train_modules."
        raise args.error(KEY, f"matches {shared[0]}, whose weight another layer shares. {advice}")
    chosen = set(named.linear)
    if not patterns or ALL_LINEAR in patterns:
        places = [model] if patterns or not blocks else blocks
        inside = {module for place in places for module in place.modules()}
        inside.discard(getattr(model, "get_output_embeddings", lambda: None)())
        chosen |= {name for name in layers.keys() - tied if layers[name] in inside and _suits(model, name)}

    def is_open(weight: str) -> bool:
        return not is_frozen(model, weight) and not is_inside(weight, modules_to_save)

    linear = [name for name in layers if name in chosen and is_open(f"{name}.weight")]
    stacks = {name: parts for name, parts in named.stacks.items() if is_open(name)}
    if not linear and not stacks:
        raise args.error(KEY, "leaves no linear layer to adapt that is neither frozen nor trained whole.")
    if not stacks and (left_out := list(filter(is_open, expert_stacks(model)))):
        wider = ", ".join([*(patterns or [ALL_LINEAR]), left_out[0].split(".")[-2]])
        logger.info(f"LoRA leaves out the stacked experts. To adapt them too, in a new run, set {KEY}: [{wider}].")
    return Targets(linear, stacks)


def named_targets(model: nn.Module, args: Recipe) -> Targets:
    """Experts are asked for by a pattern that matches no linear layer. All the patterns then apply to them."""
    assert args.model.lora is not None
    patterns = [pattern for pattern in args.model.lora.target_modules if pattern != ALL_LINEAR]
    layers, stacks = linear_layers(model), expert_stacks(model)
    asking = [pattern for pattern in patterns if not any(matches(name, pattern) for name in layers)]
    if not stacks or not asking:
        return Targets(select(layers, patterns, KEY, "linear layer", args))
    spellings = [
        (stack, [f"{stack.rpartition('.')[0]}.{part}" for part in parts])
        for stack in stacks
        for parts in STORED_NAMES.get(stack.rpartition(".")[2], ())
    ]
    known = [*layers, *stacks, *(part for _, parts in spellings for part in parts)]
    chosen = set(select(known, patterns, KEY, "linear layer or stack of experts", args))
    counts = dict.fromkeys(chosen.intersection(stacks), 1)
    for stack, parts in spellings:
        named = [part for part in parts if any(matches(part, pattern) for pattern in asking)]
        if named and stack not in counts:
            if len(named) < len(parts):
                both, whole = " and ".join(part.rpartition(".")[2] for part in parts), stack.rpartition(".")[2]
                raise args.error(KEY, f"names one of the experts' {both}, which are one weight. Name both, or {whole}.")
            counts[stack] = len(parts)
    return Targets(
        [name for name in layers if name in chosen], {name: counts[name] for name in stacks if name in counts}
    )


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    # nn.MultiheadAttention reads its projection's weight without calling it.
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, (nn.Linear, Conv1D)) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }


def is_frozen(model: nn.Module, weight: str) -> bool:
    return not attrgetter(weight)(model).requires_grad


def is_inside(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _suits(model: nn.Module, name: str) -> bool:
    """Whether an adapter on this linear layer would work."""
    import peft
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    # A router returns its choices, and DeepSeek V4's grouped layer a product for each group: neither can be added to.
    if re.search("Router|GroupedLinear", type(model.get_submodule(name)).__name__):
        return False
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, name.rpartition(".")[2])  # their kernels bypass some
    except ValueError:
        return False
    return True
