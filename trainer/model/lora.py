"""peft's LoRA layers, put into the model in place so that it keeps its class and its hooks."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.config import require_extra
from trainer.config.patterns import select
from trainer.config.schema import LoraConfig, Recipe
from trainer.errors import UserError
from trainer.hub.files import ModelFiles
from trainer.model.adapter import OTHER_BASE, MatchedAdapter
from trainer.model.config import is_causal
from trainer.model.dropout import in_eval_mode
from trainer.model.fresh import replace
from trainer.parallel.dtensor import full_tensor
from trainer.rng import derive_seed

ADAPTER = "default"
MERGE_FIRST = "For a new adapter, run `surefoot export --merge ADAPTER OUT` and name OUT."


class Lora:
    """Adds adapters to `model` and freezes the rest, but for a task's head and `train_modules`."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        args: Recipe,
        stored: MatchedAdapter | None = None,
        base: ModelFiles | None = None,
        also_saved: Sequence[str] = (),
    ) -> None:
        """`stored` is an adapter to go on from, `base` the files under it, and `also_saved` more modules to train."""
        peft, settings = require_extra("peft", "peft", "model.lora"), args.model.lora
        assert settings is not None
        self.model, self.args, self.merge, self.stored, self.base = model, args, settings.merge, stored, base
        also_saved = [*also_saved, *(stored.trained_modules if stored else ())]
        self.modules_to_save = _modules_to_save(model, settings.train_modules, also_saved, args)
        """Trained without adapters, and exported whole."""
        targets = (
            _stored_targets(model, stored, args) if stored else _find_targets(model, blocks, self.modules_to_save, args)
        )
        if both := [name for name in targets if _is_inside(name, self.modules_to_save)]:
            raise args.error("model.name_or_path", f"adapts {both[0]}, which would be trained whole. {MERGE_FIRST}")
        trained = [
            p for name in self.modules_to_save for p in model.get_submodule(name).parameters() if p.requires_grad
        ]
        frozen = [name for name in targets if not model.get_submodule(name).weight.requires_grad]
        self.config = peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha or 2 * settings.r,
            lora_dropout=settings.dropout,
            target_modules=targets,
            fan_in_fan_out=isinstance(model.get_submodule(targets[0]), Conv1D),
        )
        if stored:
            layers, self.config.use_rslora = stored.layers.items(), bool(stored.settings.get("use_rslora"))
            self.config.rank_pattern = {name: each.r for name, each in layers if each.r != self.config.r}
            self.config.alpha_pattern = {name: each.alpha for name, each in layers if each.alpha != settings.alpha}
        try:
            peft.inject_adapter_in_model(replace_fields(self.config), model, ADAPTER)
        except ValueError as error:
            raise args.error("model.lora.target_modules", f"is refused by peft: {error}") from None
        for parameter in trained:
            parameter.requires_grad_(True)
        self.modules_to_save += _with_statistics(model, self.modules_to_save)
        self._unfrozen_base: list[str] = []
        self.layers: dict[str, Any] = {name: model.get_submodule(name) for name in targets}
        for name, layer in self.layers.items():
            down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
            first, second = _stored_values(stored, name, down, up) if stored else _new_values(name, down, up, args)
            replace(down, first)
            replace(up, second)
            if name in frozen:
                layer.requires_grad_(False)

    @property
    def starts_as_base(self) -> bool:
        """Whether the model with its adapters switched off is, and stays, the model that the run began with."""
        return not self.modules_to_save and self.stored is None

    def check_pretrained(self, random: dict[str, Tensor]) -> None:
        """An adapter is of no use without its base, so no frozen weight of that may be a random one."""
        if frozen := [name for name, tensor in random.items() if not tensor.requires_grad]:
            problem = f"would leave {frozen[0]} frozen at random values. Add its module to model.lora.train_modules."
            raise self.args.error("model.lora", problem)

    def note_unfrozen(self, weights: Mapping[str, Tensor]) -> None:
        """All that have been unfrozen in mid-run, by name."""
        exported = {weight for name in self.modules_to_save for weight in self.model.get_submodule(name).parameters()}
        self._unfrozen_base = [name for name, each in weights.items() if ".lora_" not in name and each not in exported]

    def check_adapter_is_whole(self) -> None:
        """Whether an adapter's file would hold all that has been trained."""
        if self._unfrozen_base:
            raise UserError(
                f"{self._unfrozen_base[0].replace('.base_layer.', '.')} has been unfrozen, but an adapter cannot hold "
                "a weight of its base. Set model.lora.merge=true, or export with --merge, for a whole model."
            )

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """The model without its adapters, in eval mode and without gradients."""
        if self._unfrozen_base:
            raise UserError(
                f"{self._unfrozen_base[0].replace('.base_layer.', '.')} has been unfrozen, so the model without its "
                "adapters is no longer the base. Leave it frozen, or name a reference model (for dpo, task.reference)."
            )
        # Not peft's `enable_adapters`, which also freezes them: FSDP would take that to be for good.
        for layer in self.layers.values():
            layer._disable_adapters = True
        try:
            with torch.no_grad(), in_eval_mode(self.model):
                yield
        finally:
            for layer in self.layers.values():
                layer._disable_adapters = False

    def adapter_tensors(self) -> dict[str, Tensor]:
        """What an adapter's file holds, under peft's names."""
        self.check_adapter_is_whole()
        tensors = {
            f"{name}.{side}.weight": getattr(layer, side)[ADAPTER].weight
            for name, layer in self.layers.items()
            for side in ("lora_A", "lora_B")
        }
        for name, layer in self.stored.layers.items() if self.stored else ():
            for key, value in ((f"{name}.lora_A.weight", layer.down), (f"{name}.lora_B.weight", layer.up)):
                if tensors[key].dtype != torch.float32:  # One that has never been trained is held rounded.
                    tensors[key] = nn.Parameter(value, requires_grad=False)
        for name in self.modules_to_save:
            tensors |= self.model.get_submodule(name).state_dict(prefix=f"{name}.", keep_vars=True)
        if self.stored:  # it may also hold weights that it did not train, such as a resized embedding
            state = self.model.state_dict(keep_vars=True)
            tensors |= {
                name: state[name] for name in state if name.replace(".base_layer.", ".") in self.stored.replaced
            }
        return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}

    def base_tensors(self) -> dict[str, Tensor]:
        """The model's state dict as it would be without adapters."""
        tensors = self.model.state_dict(keep_vars=True)
        return {name.replace(".base_layer.", "."): value for name, value in tensors.items() if ".lora_" not in name}

    def update_of(self, name: str) -> Tensor | None:
        """What merging adds to the tensor of this name, whole and in fp32. All ranks call this together."""
        if not name.endswith(".weight") or (layer := self.layers.get(name.removesuffix(".weight"))) is None:
            return None
        up, down = (full_tensor(side[ADAPTER].weight).float() for side in (layer.lora_B, layer.lora_A))
        update = up @ down * layer.scaling[ADAPTER]
        return update.T if isinstance(layer.base_layer, Conv1D) else update

    def write_config(self, folder: Path) -> None:
        config = replace_fields(self.config, inference_mode=True, modules_to_save=self.modules_to_save or None)
        config.target_modules = list(self.layers)
        if isinstance(self.model, PreTrainedModel):
            base, kind = self.base or ModelFiles(str(self.model.config.name_or_path)), type(self.model).__name__
            kind = kind.removeprefix("FSDP")
            config.base_model_name_or_path = os.path.abspath(base.name) if os.path.isdir(base.name) else base.name
            config.revision = base.commit
            reads_text = type(self.model.config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if kind.endswith("ForSequenceClassification"):
                config.task_type = "SEQ_CLS"
            elif is_causal(self.model) and self.model.config.get_text_config() is self.model.config:
                config.task_type = "CAUSAL_LM"
            elif self.model.can_generate() and self.model.config.is_encoder_decoder and reads_text:
                config.task_type = "SEQ_2_SEQ_LM"
            else:
                config.auto_mapping = {"base_model_class": kind, "parent_library": "transformers"}
        config.save_pretrained(str(folder), auto_mapping_dict=config.auto_mapping)


def adopt_settings(stored: MatchedAdapter, args: Recipe) -> None:
    """Make `model.lora` describe the adapter that the run goes on from. What the recipe sets must agree with it."""
    given, default = args.model.lora or LoraConfig(), LoraConfig()
    theirs = {"r": stored.settings.get("r", 8), "alpha": float(stored.settings.get("lora_alpha", 8))}
    for name, value in theirs.items():
        is_set = getattr(given, name) != getattr(default, name) or f"model.lora.{name}" in args.places
        if is_set and getattr(given, name) not in (value, None):
            problem = f"is {getattr(given, name)}, but the adapter {stored.stored.name} has {value:g}."
            raise args.error(f"model.lora.{name}", f"{problem} Remove the key to train that adapter on. {MERGE_FIRST}")
    if not given.dropout and "model.lora.dropout" not in args.places:
        theirs["dropout"] = float(stored.settings.get("lora_dropout") or 0)
    args.model.lora = replace_fields(given, **theirs)


def _stored_targets(model: nn.Module, stored: MatchedAdapter, args: Recipe) -> list[str]:
    assert args.model.lora is not None
    key, patterns = "model.lora.target_modules", args.model.lora.target_modules
    if not stored.layers:
        raise args.error("model.name_or_path", "is an adapter that holds no LoRA layer. Fetch or copy it again.")
    if patterns and patterns != ["all-linear"]:
        asked = select(_linear_layers(model), patterns, key, "linear layer", args)
        if other := {name for name in {*asked} ^ {*stored.layers} if model.get_submodule(name).weight.requires_grad}:
            problem = f"and the adapter {stored.stored.name} differ about {min(other)}."
            raise args.error(key, f"{problem} Remove the key to train that adapter on. {MERGE_FIRST}")
    return list(stored.layers)


def _stored_values(stored: MatchedAdapter, name: str, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    layer = stored.layers[name]
    if (layer.down.shape, layer.up.shape) != (down.shape, up.shape):
        raise UserError(f"{stored.stored.name} does not fit {name} of its base. {OTHER_BASE}")
    return layer.down.to(torch.float32, copy=True), layer.up.to(torch.float32, copy=True)


def _new_values(name: str, down: Tensor, up: Tensor, args: Recipe) -> tuple[Tensor, Tensor]:
    """peft's own distribution, drawn so that no rank, layout or other layer has a say in it."""
    draw, bound = torch.Generator().manual_seed(derive_seed(args.train.seed, name)), down.shape[1] ** -0.5
    return torch.empty(down.shape).uniform_(-bound, bound, generator=draw), torch.zeros(up.shape)


def _modules_to_save(model: nn.Module, patterns: list[str], also: Sequence[str], args: Recipe) -> list[str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen = {id(parameters[name]) for name in select(parameters, patterns, "model.lora.train_modules", "weight", args)}
    chosen |= {id(parameter) for name in also for parameter in model.get_submodule(name).parameters()}
    owners = [*also, *(name.rpartition(".")[0] for name, parameter in parameters.items() if id(parameter) in chosen)]
    if "" in owners:
        raise args.error("model.lora.train_modules", "matches a weight of the model itself. Put it in a module.")
    if isinstance(model, PreTrainedModel) and _has_task_head(model, args):
        heads = (name for name, child in model.named_children() if child is not model.base_model)
        owners += [name for name in heads if list(model.get_submodule(name).parameters())]
    return [name for name in dict.fromkeys(owners) if not _is_inside(name.rpartition(".")[0], owners)]


def _with_statistics(model: nn.Module, modules_to_save: list[str]) -> list[str]:
    """The other modules whose running statistics change in training, although their weights are frozen."""
    norms = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.modules.batchnorm._NormBase))
    changing = [name for name, each in norms if each.track_running_stats and each.training]
    return [name for name in changing if not _is_inside(name, modules_to_save)]


def _has_task_head(model: PreTrainedModel, args: Recipe) -> bool:
    """A masked language model's head is pretrained, and tied to the embedding, which an adapter would not hold."""
    predicts_tokens = type(model).__name__.endswith("ForMaskedLM") and not args.origin.legacy
    return model.base_model is not model and not model.can_generate() and not predicts_tokens


def _find_targets(model: nn.Module, blocks: Sequence[nn.Module], modules_to_save: list[str], args: Recipe) -> list[str]:
    assert args.model.lora is not None
    key, patterns = "model.lora.target_modules", args.model.lora.target_modules
    layers = _linear_layers(model)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    tied = {name for name, layer in layers.items() if uses[id(layer.weight)] > 1}
    if patterns and patterns != ["all-linear"]:
        names = select(layers, patterns, key, "linear layer", args)
        if shared := sorted(tied.intersection(names)):
            advice = "Leave it out, or train it whole with model.lora.train_modules."
            raise args.error(key, f"matches {shared[0]}, whose weight another layer shares. {advice}")
    else:
        places = [model] if patterns or not blocks else blocks
        inside = {module for place in places for module in place.modules()}
        inside.discard(getattr(model, "get_output_embeddings", lambda: None)())
        names = [name for name, layer in layers.items() if layer in inside and name not in tied and _suits(model, name)]
    names = [name for name in names if layers[name].weight.requires_grad and not _is_inside(name, modules_to_save)]
    if not names:
        raise args.error(key, "leaves no linear layer to adapt that is neither frozen nor trained whole.")
    return names


def _linear_layers(model: nn.Module) -> dict[str, Any]:
    # nn.MultiheadAttention reads its projection's weight without calling it.
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, (nn.Linear, Conv1D)) and not isinstance(module, NonDynamicallyQuantizableLinear)
    }


def _suits(model: nn.Module, name: str) -> bool:
    """Whether an adapter on this linear layer would work."""
    import peft
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    if "Router" in type(model.get_submodule(name)).__name__:  # it returns its choices, not a product to add to
        return False
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, name.rpartition(".")[2])  # their kernels bypass some
    except ValueError:
        return False
    return True


def _is_inside(name: str, modules: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
