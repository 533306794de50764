"""A stored LoRA adapter, ours or peft's, matched to the layers of its base model."""

import functools
import math
import re
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.pytorch_utils import Conv1D

from trainer.aliases import Json
from trainer.errors import UserError
from trainer.hub.files import ADAPTER_FILES, ModelFiles
from trainer.hub.stored_tensors import StoredTensors
from trainer.model.dora import rescaled
from trainer.model.lora_experts import factor_shapes, from_peft, is_transposed
from trainer.model.pretrained import KeyMap
from trainer.model.text_only import is_image_text
from trainer.model.vocabulary import set_vocabulary

# With one of these an adapter is neither LoRA nor DoRA, or `W` is not the stored weight.
OTHER_METHODS = (
    *("lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("trainable_token_indices", "arrow_config", "kasa_config", "megatron_config"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
MERGE_WITH_PEFT = "Merge it with peft's `merge_and_unload()`, save the result, and name that."
OTHER_BASE = "Check base_model_name_or_path in its adapter_config.json."
AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
WITHOUT_TASK_TYPE = ("AutoModelForImageClassification", "AutoModelForMaskedLM")
WRAPPED = re.compile(r"\.(modules_to_save|original_module)\.")
PART = re.compile(r"(.*?)((?:\.base_layer)*)\.lora_(?:[AB]\.weight|magnitude_vector)")
"""A key of an adapter's own: the module, and how deep among peft's wrappers of it the adapter lies."""


@dataclass(frozen=True)
class LoraLayer:
    """One weight's adapter, whole. For a stack of experts, each factor is a stack too."""

    down: Tensor
    up: Tensor
    scale: float
    transposed: bool = False
    magnitude: Tensor | None = None
    stacked: bool = False

    @property
    def r(self) -> int:
        return self.down.shape[1 if self.stacked else 0]

    def merged(self, weight: Tensor) -> Tensor:
        """In fp32."""
        weight, start = weight.mT if self.transposed else weight, 2 if self.stacked else 1
        update = self.up.float().flatten(start) @ self.down.float().flatten(start)  # A convolution's are kernels.
        weight = weight.float() + update.view(weight.shape) * self.scale
        if self.magnitude is not None:
            weight = rescaled(weight, self.magnitude.float())
        return (weight.mT if self.transposed else weight).contiguous()


class StoredAdapter:
    def __init__(self, files: ModelFiles) -> None:
        self.files, self.name = files, files.name
        self.settings: Json = files.read_json("adapter_config.json") or {}
        unusual = [key for key in OTHER_METHODS if self.settings.get(key)]
        if (kind := self.settings.get("peft_type", "LORA")) != "LORA":
            unusual.append(f"peft_type {kind}")
        if (start := self.settings.get("init_lora_weights", True)) not in PLAIN_STARTS:
            unusual.append(f"init_lora_weights {start}")
        if unusual:
            raise UserError(
                f"{self.name} is an adapter with {unusual[0]}, which is not LoRA or DoRA. {MERGE_WITH_PEFT}"
            )
        self.tensors = StoredTensors(files, ADAPTER_FILES)

    def auto_class(self, config: PreTrainedConfig) -> type[_BaseAutoModelClass]:
        """What builds the model that the adapter was trained on."""
        task = self.settings.get("task_type")
        if task in ("CAUSAL_LM", None) and is_image_text(config):
            return transformers.AutoModelForImageTextToText
        named = (self.settings.get("auto_mapping") or {}).get("base_model_class") or (config.architectures or [""])[0]
        names = [AUTO_CLASSES[task]] if task in AUTO_CLASSES else [*AUTO_CLASSES.values(), *WITHOUT_TASK_TYPE]
        for auto_class in (getattr(transformers, name) for name in names):
            kind = auto_class._model_mapping.get(type(config), None)
            if kind is not None and (task in AUTO_CLASSES or getattr(kind, "__name__", None) == named):
                return auto_class
        raise UserError(
            f"{self.name} is an adapter for a {task or named} model, which is not offered. {MERGE_WITH_PEFT}"
        )

    def fit_config(self, config: PreTrainedConfig, outline: PreTrainedModel) -> None:
        """Give the base's config the vocabulary and the ties that the adapter has. `outline` is its model."""
        matched = MatchedAdapter(self, outline)
        names = {module: name for name, module in outline.named_modules()}
        embedding, head = (
            names.get(each) for each in (outline.get_input_embeddings(), outline.get_output_embeddings())
        )
        first, last = (matched.whole(f"{name}.weight") for name in (embedding, head))
        for name, value in ((embedding, first), (head, last)):
            if name and value is not None:
                more = len(value) - len(outline.get_parameter(f"{name}.weight"))
                set_vocabulary(config, outline.config.get_text_config().vocab_size + more)
        if head and outline.get_parameter(f"{head}.weight") is outline.get_parameter(f"{embedding}.weight"):
            # peft trains a copy of each module in `modules_to_save`, and the other end keeps the base's weight.
            alike = first is not None and last is not None and torch.equal(first, last)
            if f"{head}.weight" in matched.layers or (not alike and {embedding, head} & set(matched.trained_modules)):
                config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False

    def count_classes(self) -> int | None:
        """The rows of a classifier's head, if the adapter has one."""
        heads = [key for key in self.tensors if re.search(r"\.(score|classifier(\.out_proj)?)\.weight$", key)]
        return len(self.tensors[heads[-1]]) if heads else None


class MatchedAdapter:
    """Every tensor of the adapter has its place in `model`, or this is an error."""

    def __init__(self, stored: StoredAdapter, model: PreTrainedModel) -> None:
        self.stored, self.settings, self.model = stored, stored.settings, model
        self._prefixes: dict[str, str] = {}
        """How the keys of each adapted weight begin, by its name in the model."""
        self.bare: set[str] = set()
        """Those of them that peft adapts as weights, and not through a layer: stacked experts, and routers."""
        self.replaced: dict[str, str] = {}
        """The key of each tensor that takes the place of the base's, by its name in the model."""
        # Beside a module that it trained whole, peft may store a second copy and the unused original.
        keys = set(stored.tensors)
        spare = {key for key in keys if WRAPPED.search(key) and WRAPPED.sub(".", key) in keys}
        paths = {key: _base_name(key) for key in stored.tensors if key not in spare}
        places = _find_places(model, {*paths.values(), *(name for key in paths for name in self._targeted(key))})
        for key, path in paths.items():
            part = PART.fullmatch(key)
            place = places.get(path)
            if part and (targeted := {places[name] for name in self._targeted(key) if name in places}):
                owner = min(targeted).rpartition(".")[0]
                own = model.get_submodule(owner).named_parameters(owner, recurse=False)
                outermost_first = [name for name, _ in own if name in targeted][::-1]
                place = dict(enumerate(outermost_first)).get(part[2].count("."))
                if place and type(model.get_submodule(owner)) is not nn.Linear:
                    self.bare.add(place)
            if place is None:
                problem = f"has {key}, for which a {type(model).__name__} has no place"
                raise UserError(f"{stored.name} {problem}. If it is this model's adapter: {MERGE_WITH_PEFT}")
            if part:
                self._prefixes[place] = part[1] + part[2]
            else:
                self.replaced[place] = key

    @functools.cached_property
    def layers(self) -> dict[str, LoraLayer]:
        """By the name of the weight that each adapts, in the model's order."""
        modules = self.model.named_modules()
        names = (name for path, module in modules for name, _ in module.named_parameters(path, recurse=False))
        return {name: self._read_layer(name) for name in names if name in self._prefixes}

    def alpha_of(self, name: str) -> float:
        """peft's patterns match a linear layer's name, or that of a weight in `target_parameters`."""
        prefix = self._prefixes[name]
        module = _base_name(f"{prefix}.lora_A.weight").removesuffix(".weight")
        weight = f"{module}.{name.rpartition('.')[2]}"
        target = weight if weight in self._targeted(f"{prefix}.lora_A.weight") else module
        patterns = self.settings.get("alpha_pattern") or {}
        own = [alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", target)]
        return own[0] if own else self.settings.get("lora_alpha", 8)

    @property
    def trained_modules(self) -> list[str]:
        """Those that the adapter holds whole and trained. It may hold others that it did not train."""
        endings = tuple(f".{name}" for name in self.settings.get("modules_to_save") or ())
        modules = []
        for name, key in self.replaced.items():
            parts, stored = name.split("."), key.split(".")
            depths = [depth for depth in range(1, len(parts)) if ".".join(stored[:-depth]).endswith(endings)]
            modules += [".".join(parts[: -max(depths)])] if depths else []
        return list(dict.fromkeys(modules))

    def whole(self, name: str) -> Tensor | None:
        return self.stored.tensors[self.replaced[name]] if name in self.replaced else None

    def merged(self, name: str, value: Tensor) -> Tensor:
        """The tensor of this name with the adapter's update, if it has one."""
        return self.layers[name].merged(value) if name in self.layers else value

    def _targeted(self, key: str) -> list[str]:
        """The weights of this key's module that `target_parameters` would match, if it has them."""
        if not PART.fullmatch(key):
            return []
        module = _base_name(key).removesuffix(".weight")
        names = ((f"{module}.{each.rpartition('.')[2]}", each) for each in self.settings.get("target_parameters") or ())
        return [name for name, target in names if f".{name}".endswith(f".{target}")]

    def _read_layer(self, name: str) -> LoraLayer:
        prefix, tensors = self._prefixes[name], self.stored.tensors
        keys = [f"{prefix}.lora_{side}.weight" for side in "AB"]
        keys += [f"{prefix}.lora_magnitude_vector"] if self.settings.get("use_dora") else []
        if missing := [key for key in keys if key not in tensors]:
            raise UserError(f"{self.stored.name} lacks {missing[0]}. Fetch or copy it again.")
        if len(keys) == 2 and f"{prefix}.lora_magnitude_vector" in tensors:
            raise UserError(f"{self.stored.name} has DoRA's magnitudes. Set use_dora in its adapter_config.json.")
        down, up, *magnitude = (tensors[key].clone() for key in keys)
        path, _, own = name.rpartition(".")
        module, weight = self.model.get_submodule(path), self.model.get_parameter(name)
        if magnitude and not isinstance(module, (nn.Linear, Conv1D)):
            raise UserError(f"{self.stored.name} has DoRA on {path}, which is no linear layer. {MERGE_WITH_PEFT}")
        if stacked := name in self.bare and weight.ndim == 3:
            r = len(down) // len(weight)
            (experts, _, inputs), (_, outputs, _) = factor_shapes(module, own, r)
            if (down.shape, up.shape) != ((experts * r, inputs), (outputs, experts * r)):
                raise UserError(f"{self.stored.name} does not fit {name} of its base. {OTHER_BASE}")
            down, up = from_peft(keys[0], down, experts), from_peft(keys[1], up, experts)
        else:
            r = len(down)
        scale = self.alpha_of(name) / (math.sqrt(r) if self.settings.get("use_rslora") else r)
        transposed = is_transposed(module, own) if name in self.bare else isinstance(module, Conv1D)
        return LoraLayer(down, up, scale, transposed, magnitude[0] if magnitude else None, stacked)


def _base_name(key: str) -> str:
    """The name of the base model's tensor that a key of the adapter belongs to, if its module is a linear layer."""
    key = key.removeprefix("base_model.model.")
    return f"{part[1]}.weight" if (part := PART.fullmatch(key)) else key.replace(".base_layer.", ".")


def _find_places(model: PreTrainedModel, paths: set[str]) -> dict[str, str]:
    """An adapter may have been trained under older names, or on the language model of an image-text model alone."""
    key_map = KeyMap(model, paths)
    places = {key: name for name, parts in key_map.sources.items() for key, pattern in parts if pattern is None}
    places |= {path: path for path in paths if path in key_map.expected}
    decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
    for path in paths - places.keys():
        for name in (f"{decoder}.{path}", f"{decoder}.{path.partition('.')[2]}"):
            if name in key_map.expected:
                places[path] = name
    return places
