"""peft's LoRA layers, put into the model in place so that it keeps its class and its hooks."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as replace_fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.config import require_extra
from trainer.config.patterns import select
from trainer.config.schema import LoraConfig, Recipe
from trainer.errors import UserError
from trainer.hub.files import ModelFiles
from trainer.model.adapter import OTHER_BASE, LoraLayer, MatchedAdapter
from trainer.model.config import is_causal
from trainer.model.dora import add_magnitude, magnitude_of, start_magnitude
from trainer.model.dropout import in_eval_mode
from trainer.model.fresh import replace
from trainer.model.lora_experts import ParameterAdapters, factor_shapes, from_peft, to_peft
from trainer.model.lora_targets import ALL_LINEAR, KEY, Targets, find_targets, is_frozen, is_inside, named_targets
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
            _stored_targets(model, stored, args) if stored else find_targets(model, blocks, self.modules_to_save, args)
        )
        weights = [*(f"{name}.weight" for name in targets.linear), *targets.stacks]
        if both := [name.removesuffix(".weight") for name in weights if is_inside(name, self.modules_to_save)]:
            raise args.error("model.name_or_path", f"adapts {both[0]}, which would be trained whole. {MERGE_FIRST}")
        if targets.stacks:
            _check_suits_experts(settings, args)
        trained = [
            p for name in self.modules_to_save for p in model.get_submodule(name).parameters() if p.requires_grad
        ]
        frozen = {name for name in weights if is_frozen(model, name)}
        self.config = peft.LoraConfig(
            r=settings.r,
            lora_alpha=settings.alpha or 2 * settings.r,
            lora_dropout=settings.dropout,
            target_modules=targets.linear,
            fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in targets.linear[:1]),
        )
        self._set_sizes(targets)
        if not targets.linear:
            model.requires_grad_(False)
        else:
            config = replace_fields(self.config)
            config.rank_pattern, config.alpha_pattern = (
                {name: value for name, value in sizes.items() if name not in targets.stacks}
                for sizes in (config.rank_pattern, config.alpha_pattern)
            )
            try:
                peft.inject_adapter_in_model(config, model, ADAPTER)
            except ValueError as error:
                raise args.error(KEY, f"is refused by peft: {error}") from None
        for parameter in trained:
            parameter.requires_grad_(True)
        self.modules_to_save += _with_statistics(model, self.modules_to_save)
        self._unfrozen_base: list[str] = []
        self.layers: dict[str, Any] = {name: model.get_submodule(name) for name in targets.linear}
        self.stacks: dict[str, ParameterAdapters] = {}
        """By the name of each adapted weight that is no linear layer's."""
        for name in self.layers:
            self._start_layer(name, trained=f"{name}.weight" not in frozen)
        for name in targets.stacks:
            self._start_stack(name, trained=name not in frozen)

    def _set_sizes(self, targets: Targets) -> None:
        """Note in the config each rank and alpha that is not the common one."""
        config, stored = self.config, self.stored
        if stored:
            config.use_rslora = bool(stored.settings.get("use_rslora"))
            names = {name: f"{name}.weight" for name in targets.linear} | {name: name for name in targets.stacks}
            sizes = {name: (stored.layers[weight].r, stored.alpha_of(weight)) for name, weight in names.items()}
        else:
            sizes = {name: (parts * config.r, parts * config.lora_alpha) for name, parts in targets.stacks.items()}
        config.rank_pattern = {name: r for name, (r, _) in sizes.items() if r != config.r}
        config.alpha_pattern = {name: alpha for name, (_, alpha) in sizes.items() if alpha != config.lora_alpha}

    def _start_layer(self, name: str, trained: bool) -> None:
        layer = self.layers[name]
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        first, second = self._first_values(name, f"{name}.weight", down.shape, up.shape)
        replace(down, first)
        replace(up, second)
        if self.args.model.lora and self.args.model.lora.dora:
            given = self.stored.layers[f"{name}.weight"].magnitude if self.stored else None
            add_magnitude(layer, ADAPTER, None if given is None else given.to(torch.float32, copy=True))
        if not trained:
            layer.requires_grad_(False)

    def _start_stack(self, name: str, trained: bool) -> None:
        path, _, own = name.rpartition(".")
        module, config = self.model.get_submodule(path), self.config
        if not isinstance(module.forward, ParameterAdapters):
            module.forward = ParameterAdapters(module)
        adapters = self.stacks[name] = module.forward
        down, up = self._first_values(name, name, *factor_shapes(module, own, config.rank_pattern.get(name, config.r)))
        scale = self.stored.layers[name].scale if self.stored else config.lora_alpha / config.r
        adapters.add(own, down, up, scale, trained)

    def _first_values(self, name: str, weight: str, down: torch.Size, up: torch.Size) -> tuple[Tensor, Tensor]:
        """The stored ones, or peft's own distribution, drawn so that no rank, layout or other layer has a say in it."""
        if self.stored is None:
            draw, bound = torch.Generator().manual_seed(derive_seed(self.args.train.seed, name)), down[-1] ** -0.5
            return torch.empty(down).uniform_(-bound, bound, generator=draw), torch.zeros(up)
        layer = self.stored.layers[weight]
        if (layer.down.shape, layer.up.shape) != (down, up):
            raise UserError(f"{self.stored.stored.name} does not fit {name} of its base. {OTHER_BASE}")
        return layer.down.to(torch.float32, copy=True), layer.up.to(torch.float32, copy=True)

    def start_magnitudes(self) -> None:
        """For a new DoRA adapter, once the weights are loaded. All ranks call this together."""
        for layer in self.layers.values() if self.stored is None else ():
            if magnitude_of(layer, ADAPTER) is not None:
                start_magnitude(layer, ADAPTER)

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
        layers = [*self.layers.values(), *self.stacks.values()]
        for layer in layers:
            layer._disable_adapters = True
        try:
            with torch.no_grad(), in_eval_mode(self.model):
                yield
        finally:
            for layer in layers:
                layer._disable_adapters = False

    def adapter_tensors(self) -> dict[str, Tensor]:
        """What an adapter's file holds, under peft's names. `as_stored` gives them peft's shapes."""
        self.check_adapter_is_whole()
        prefixes = {f"{name}.weight": name for name in self.layers}
        for name, adapters in self.stacks.items():
            path, _, own = name.rpartition(".")
            prefixes[name] = path + adapters.peft_path(own)
        tensors: dict[str, Tensor] = {}
        for name, prefix in prefixes.items():
            live = self._live(name)
            down, up = live.down, live.up
            if self.stored and down.dtype != torch.float32:  # One that has never been trained is held rounded.
                down = nn.Parameter(self.stored.layers[name].down, requires_grad=False)
            if self.stored and up.dtype != torch.float32:
                up = nn.Parameter(self.stored.layers[name].up, requires_grad=False)
            tensors |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
            if live.magnitude is not None:
                tensors[f"{prefix}.lora_magnitude_vector"] = live.magnitude
        for name in self.modules_to_save:
            tensors |= self.model.get_submodule(name).state_dict(prefix=f"{name}.", keep_vars=True)
        if self.stored:  # it may also hold weights that it did not train, such as a resized embedding
            state = self.model.state_dict(keep_vars=True)
            tensors |= {
                name: state[name] for name in state if name.replace(".base_layer.", ".") in self.stored.replaced
            }
        return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}

    def as_stored(self, key: str, value: Tensor) -> Tensor:
        """The whole value of one of `adapter_tensors`, as the file has it."""
        return to_peft(key, value) if self._is_stacked(key, value) else value

    def as_held(self, key: str, value: Tensor, like: Tensor) -> Tensor:
        """Undoes `as_stored`, for a value that has the shape which that gives `like`."""
        return from_peft(key, value, len(like)) if self._is_stacked(key, like) else value

    def _is_stacked(self, key: str, held: Tensor) -> bool:
        path, is_factor, _ = key.removeprefix("base_model.model.").rpartition(".lora_")
        return bool(is_factor) and held.ndim == 3 and path not in self.layers

    def base_tensors(self) -> dict[str, Tensor]:
        """The model's state dict as it would be without adapters."""
        tensors = self.model.state_dict(keep_vars=True)
        return {name.replace(".base_layer.", "."): value for name, value in tensors.items() if ".lora_" not in name}

    def gather(self, name: str) -> LoraLayer | None:
        """The adapter of the base's tensor of this name, whole, for merging. All ranks call this together."""
        if name not in self.stacks and not (name.endswith(".weight") and name.removesuffix(".weight") in self.layers):
            return None
        live = self._live(name)
        magnitude = None if live.magnitude is None else full_tensor(live.magnitude)
        return replace_fields(live, down=full_tensor(live.down), up=full_tensor(live.up), magnitude=magnitude)

    def _live(self, name: str) -> LoraLayer:
        """With the model's own parameters, which may be shards."""
        path, _, own = name.rpartition(".")
        if adapters := self.stacks.get(name):
            down, up = adapters.factors(own)
            return LoraLayer(down, up, adapters.scaling[own], adapters.transposed[own], stacked=down.ndim == 3)
        layer = self.layers[path]
        down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        transposed = isinstance(layer.base_layer, Conv1D)
        return LoraLayer(down, up, layer.scaling[ADAPTER], transposed, magnitude_of(layer, ADAPTER))

    def write_config(self, folder: Path) -> None:
        config = replace_fields(self.config, inference_mode=True, modules_to_save=self.modules_to_save or None)
        config.target_modules, config.target_parameters = list(self.layers), list(self.stacks) or None
        config.use_dora = any(magnitude_of(layer, ADAPTER) is not None for layer in self.layers.values())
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
    theirs["dora"] = bool(stored.settings.get("use_dora"))
    for name, value in theirs.items():
        is_set = getattr(given, name) != getattr(default, name) or f"model.lora.{name}" in args.places
        if is_set and getattr(given, name) not in (value, None):
            shown = value if name == "dora" else f"{value:g}"
            problem = f"is {getattr(given, name)}, but the adapter {stored.stored.name} has {shown}."
            raise args.error(f"model.lora.{name}", f"{problem} Remove the key to train that adapter on. {MERGE_FIRST}")
    if not given.dropout and "model.lora.dropout" not in args.places:
        theirs["dropout"] = float(stored.settings.get("lora_dropout") or 0)
    args.model.lora = replace_fields(given, **theirs)


def _stored_targets(model: nn.Module, stored: MatchedAdapter, args: Recipe) -> Targets:
    assert args.model.lora is not None
    if not stored.layers:
        raise args.error("model.name_or_path", "is an adapter that holds no LoRA layer. Fetch or copy it again.")
    patterns = args.model.lora.target_modules
    if patterns and ALL_LINEAR not in patterns:
        named = named_targets(model, args)
        asked = {*(f"{name}.weight" for name in named.linear), *named.stacks}
        if other := {name for name in asked ^ {*stored.layers} if not is_frozen(model, name)}:
            problem = f"and the adapter {stored.stored.name} differ about {min(other).removesuffix('.weight')}."
            raise args.error(KEY, f"{problem} Remove the key to train that adapter on. {MERGE_FIRST}")
    linear = [name.removesuffix(".weight") for name in stored.layers if name not in stored.bare]
    return Targets(linear, {name: 1 for name in stored.layers if name in stored.bare})


def _check_suits_experts(settings: LoraConfig, args: Recipe) -> None:
    for name in ("dropout", "dora"):
        if getattr(settings, name):
            problem = "cannot go with adapters on stacked experts: peft would not load the result"
            raise args.error(f"model.lora.{name}", f"{problem}. Remove the key, or take the experts out of {KEY}.")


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
    return [name for name in dict.fromkeys(owners) if not is_inside(name.rpartition(".")[0], owners)]


def _with_statistics(model: nn.Module, modules_to_save: list[str]) -> list[str]:
    """The other modules whose running statistics change in training, although their weights are frozen."""
    norms = ((name, each) for name, each in model.named_modules() if isinstance(each, nn.modules.batchnorm._NormBase))
    changing = [name for name, each in norms if each.track_running_stats and each.training]
    return [name for name in changing if not is_inside(name, modules_to_save)]


def _has_task_head(model: PreTrainedModel, args: Recipe) -> bool:
    """A masked language model's head is pretrained, and tied to the embedding, which an adapter would not hold."""
    predicts_tokens = type(model).__name__.endswith("ForMaskedLM") and not args.origin.legacy
    return model.base_model is not model and not model.can_generate() and not predicts_tokens
