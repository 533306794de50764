"""One transformers model and its source: the values to load, and what became of each stored tensor."""

import copy
import hashlib
import os
from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from trainer.aliases import Json
from trainer.errors import UserError
from trainer.hub.source import Source, open_source
from trainer.hub.stored_tensors import StoredTensors
from trainer.model.adapter import MatchedAdapter, StoredAdapter
from trainer.model.pretrained import KeyMap, Loaded
from trainer.model.quantize import Slot, packing_of
from trainer.model.quantized_layers import SUFFIX, Packing
from trainer.model.quantized_source import Dequantized
from trainer.model.source_layout import SourceLayout
from trainer.model.vocabulary import grown

SAMPLED_VALUES = 16384


class Part:
    """A transformers model within the trainer's model, and an untouched copy that knows its weights' names."""

    def __init__(self, model: PreTrainedModel, commits: dict[str, str], trains_adapter: bool) -> None:
        self.quantization: Json | None = vars(model.config).pop("quantization_config", None)
        """Set if its source is stored in 4 bits, or if it is a copy of a model that the recipe quantizes."""
        self.model, self.meta_model, self.trains_adapter = model, copy.deepcopy(model), trains_adapter
        self.name: str = model.config.name_or_path or ""
        self.source: Source | None = None
        self.adapter: MatchedAdapter | None = None
        if self.name:
            self.source = open_source(self.name, getattr(model.config, "_commit_hash", None), commits)
        if self.source and self.source.adapter:
            self.adapter = MatchedAdapter(StoredAdapter(self.source.adapter), self.meta_model)
        self.stored_names = set(model.state_dict())
        # Wrappers change a module's path and sharding replaces its parameters, but the module itself stays.
        paths = {name: name.rpartition(".") for name, _ in named_tensors(model, remove_duplicate=False)}
        self.slots = {name: (model.get_submodule(path), key) for name, (path, _, key) in paths.items()}
        self.layout = SourceLayout()
        self.fingerprint: str | None = None
        """Of a sample of each of the base model's tensors, as it is stored, once they have been read for it."""
        self._count_loaded = 0
        self._grown: dict[str, tuple[torch.Size, torch.Size]] = {}
        self._carried: list[str] = []
        self._left_out: list[str] = []

    def tensor(self, name: str) -> Tensor:
        """The bytes, for a weight that is quantized."""
        module, key = self.slots[name]
        return getattr(module, key + SUFFIX if self.packing(name) else key)

    def packing(self, name: str) -> Packing | None:
        return packing_of(*self.slots[name])

    def as_held(self, name: str, value: Tensor) -> Tensor:
        """A whole value in the form that `tensor(name)` has."""
        packing = self.packing(name)
        return packing.pack(value, self.tensor(name).device) if packing else value

    def left_dense(self, is_plan: bool) -> set[Slot]:
        """What a 4-bit source has not quantized, such as its most sensitive layers. A plan opens no weights."""
        if self.source is None or self.quantization is None:
            return set()
        if is_plan:
            skipped = self.quantization.get("llm_int8_skip_modules")
            return {slot for name, slot in self.slots.items() if not should_convert_module(name, skipped)}
        stored, key_map = self._open()
        dense = (name for name, parts in key_map.sources.items() if any(key not in stored.packed for key, _ in parts))
        return {self.slots[name] for name in dense} if stored.packed else set()

    def read(self, with_fingerprint: bool, unwanted: Collection[str] = ()) -> Iterator[tuple[str, Tensor]]:
        """The source's values in the model's shapes. This notes how they were stored, for the export to do the same.

        The `unwanted` may come on the meta device.
        """
        for loaded in self._read(with_fingerprint, unwanted):
            self._note(loaded)
            yield from loaded.tensors.items()

    def read_again(self) -> Iterator[tuple[str, Tensor]]:
        return (item for loaded in self._read() for item in loaded.tensors.items())

    def take_fingerprint(self) -> str:
        stored, key_map = self._open()
        for _ in self._sampling(key_map.read(stored)):
            pass
        assert self.fingerprint is not None
        return self.fingerprint

    def stamp(self) -> str:
        """Changes with the weights that the source has for this model, as far as that shows without reading them."""
        assert self.source is not None
        base = self.source.base
        files = {} if base.commit else base.matching(["*.safetensors", "*.bin", "*.index.json"])
        times = [(name, path.stat().st_size, path.stat().st_mtime_ns) for name, path in files.items()]
        return repr((base.commit or os.path.realpath(base.name), times, sorted(self.stored_names)))

    def account(self, count_loaded: int, exact: set[str], for_export: bool) -> None:
        """Decide the fate of the stored tensors that were not loaded. Those named in `exact` are carried as well."""
        stored, key_map = self._open()
        # As `from_pretrained` does, for saving to undo them.
        self.model._weight_conversions = key_map.conversions  # type: ignore[assignment]
        self._count_loaded = count_loaded
        if not self._is_same_architecture():
            self.layout.keys, self.layout.converted, self._left_out = {}, [], key_map.unused
            return
        self._carried = self._foreign_to_source(key_map.unused) if for_export else []
        self._left_out = sorted(set(key_map.unused) - set(self._carried))
        if for_export and not (dist.is_initialized() and dist.get_rank()):
            rounded = [key for name in exact for key in self.layout.keys.get(name, ())]
            rounded += [key for names, keys in self.layout.converted if exact.issuperset(names) for key in keys]
            self.layout.carried = {key: self._follow_growth(stored[key]) for key in (*self._carried, *rounded)}

    def describe(self, new: list[str]) -> str:
        assert self.source is not None
        commit = self.source.named.commit
        counts = [f"{self._count_loaded:,} tensors loaded", f"{len(new):,} new" + (f" ({some(new)})" if new else "")]
        if self.adapter:
            counts.insert(1, f"{len(self.adapter.stored.tensors):,} from the adapter")
        for names, fate in (
            (list(self._grown), "grown for new tokens"),
            (self._carried, "carried through to exports"),
            (self._left_out, "left out"),
        ):
            counts += [f"{len(names):,} {fate} ({some(names)})"] if names else []
        return f"Weights of {self.name}{f' at {commit[:7]}' if commit else ''}: {', '.join(counts)}."

    def _open(self) -> tuple[Dequantized, KeyMap]:
        assert self.source is not None
        stored = Dequantized(StoredTensors(self.source.base), self.source.base.name)
        key_map = KeyMap(self.meta_model, stored)
        for name, parts in key_map.sources.items() if stored.packed else ():
            if isinstance(self.meta_model.get_submodule(name.rpartition(".")[0]), Conv1D):
                stored.transposed.update(key for key, _ in parts)
        return stored, key_map

    def _read(self, with_fingerprint: bool = False, unwanted: Collection[str] = ()) -> Iterator[Loaded]:
        stored, key_map = self._open()
        base = self._sampling(key_map.read(stored)) if with_fingerprint else key_map.read(stored, unwanted)
        for loaded in self._with_adapter(base):
            if loaded.keys and loaded.keys[0] in stored.packed:
                loaded.dtype = stored.dtype_before(loaded.keys[0])
            fitted = {name: self._fit(name, value) for name, value in loaded.tensors.items()}
            loaded.tensors = {name: value for name, value in fitted.items() if value is not None}
            if self.adapter and not self.trains_adapter:
                loaded.tensors = {name: self.adapter.merged(name, value) for name, value in loaded.tensors.items()}
            if loaded.tensors:
                yield loaded

    def _sampling(self, base: Iterator[Loaded]) -> Iterator[Loaded]:
        """The samples are so evenly spread that they touch nearly every page of the files."""
        digest = hashlib.sha256()
        for loaded in base:
            for value in loaded.tensors.values():
                step = max(1, value.numel() // SAMPLED_VALUES)
                sample = value.flatten()[::step].clone(memory_format=torch.contiguous_format)
                digest.update(repr(tuple(value.shape)).encode() + sample.view(torch.uint8).numpy().tobytes())
            yield loaded
        self.fingerprint = digest.hexdigest()

    def _with_adapter(self, base: Iterator[Loaded]) -> Iterator[Loaded]:
        """An adapter may hold whole tensors, which replace the base's."""
        if self.adapter is None:
            yield from base
            return
        paths = {module: name for name, module in self.meta_model.named_modules()}
        ends = (self.meta_model.get_input_embeddings(), self.meta_model.get_output_embeddings())
        embedding, head = (f"{paths.get(module)}.weight" for module in ends)
        replaced = {id(self.meta_model.get_parameter_or_buffer(name)): name for name in self.adapter.replaced}
        seen: dict[str, Tensor | None] = {}
        for loaded in base:
            for name, value in loaded.tensors.items():
                seen[name] = value if name == embedding else None
                own = self.adapter.whole(replaced.get(id(self.meta_model.get_parameter_or_buffer(name)), ""))
                loaded.tensors[name] = value if own is None else own
            yield loaded
        rest = {name: self.adapter.whole(name) for name in self.adapter.replaced if name not in seen}
        if head in self.slots and head not in {*seen, *rest} and not self._are_tied(head, embedding):
            rest[head] = seen.get(embedding)  # the base ties them, and the adapter has changed one
        for name, extra in rest.items():
            if extra is not None:
                yield Loaded({name: extra}, [], False, extra.dtype)

    def _fit(self, name: str, value: Tensor) -> Tensor | None:
        """None for a head that is made anew, as for another number of classes."""
        tensor = self.meta_model.get_parameter_or_buffer(name)
        if value.shape == tensor.shape:
            return value
        predicts_tokens = self.meta_model.can_generate() or type(self.meta_model).__name__.endswith("ForMaskedLM")
        if not predicts_tokens and not name.startswith(f"{self.meta_model.base_model_prefix}."):
            return None
        vocab_size = getattr(self.meta_model.config.get_text_config(), "vocab_size", None)
        if vocab_size:
            is_embedding = tensor is getattr(self.meta_model.get_input_embeddings(), "weight", None)
            if (larger := grown(value, tensor.shape, vocab_size, is_embedding)) is not None:
                self._grown[name] = value.shape, larger.shape
                return larger
        shapes = f"{tuple(value.shape)}, but the model needs {tuple(tensor.shape)}"
        raise UserError(f"{self.name}: {name} has the shape {shapes}. Check model.config.")

    def _follow_growth(self, value: Tensor) -> Tensor:
        """A module for predicting further tokens has an embedding and a head of its own."""
        shape = dict(self._grown.values()).get(value.shape)
        larger = None if shape is None else grown(value, shape, shape[0], True)
        return value.clone(memory_format=torch.contiguous_format) if larger is None else larger

    def _note(self, loaded: Loaded) -> None:
        if not loaded.keys:
            return
        names = [self._exported_name(name) for name in loaded.tensors]
        self.layout.dtypes |= dict.fromkeys(names, loaded.dtype)
        if loaded.converted:
            self.layout.converted.append((names, loaded.keys))
        else:
            self.layout.keys.setdefault(names[0], []).extend(loaded.keys)

    def _exported_name(self, name: str) -> str:
        """An export goes through tied weights once, by the name of the one that the others are tied to."""
        other = self.meta_model.all_tied_weights_keys.get(name, name)
        return other if self._are_tied(name, other) else name

    def _are_tied(self, name: str, other: str) -> bool:
        find = self.meta_model.get_parameter_or_buffer
        return other in self.slots and find(name) is find(other)

    def _is_same_architecture(self) -> bool:
        """With another head, as for a classifier made of a language model, an export has transformers' own names."""
        known = [name for name in self.meta_model.config.architectures or () if hasattr(transformers, name)]
        return type(self.meta_model).__name__ in known or (not known and self.meta_model.can_generate())

    def _foreign_to_source(self, unused: list[str]) -> list[str]:
        """Those that the source's own model would not load either. The others were cut away by `model.config`."""
        assert self.source is not None
        if not unused:
            return []
        config: PreTrainedConfig = AutoConfig.from_pretrained(str(self.source.base.find("config.json")))
        if type(config) is not type(self.meta_model.config):
            return []
        with torch.device("meta"):
            return KeyMap(type(self.meta_model)(config), unused).unused


def named_tensors(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=remove_duplicate)
    yield from model.named_buffers(remove_duplicate=remove_duplicate)


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
