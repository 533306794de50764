"""Read a transformers model's stored weights under the names and shapes that it has in memory."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


@dataclass
class Loaded:
    """Tensors of the model, and the stored ones that they came from."""

    tensors: dict[str, Tensor]
    keys: list[str]
    converted: bool
    """Whether they were fused, split or transposed, and not merely renamed."""
    dtype: torch.dtype


class KeyMap:
    """Which of a model's tensors each stored key belongs to, by transformers' own rules."""

    def __init__(self, model: PreTrainedModel, keys: Iterable[str]) -> None:
        self.model, self.expected = model, model.state_dict()
        conversions = get_model_conversion_mapping(model)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        """For a tensor's name, its stored keys, each with the converter's pattern that it matches."""
        self.unused: list[str] = []
        for key in sorted(keys, key=dot_natural_key):  # experts are stacked in this order
            name, pattern = rename_source_key(key, renamings, self.converters, model.base_model_prefix, self.expected)
            if name not in self.expected and key in self.expected:
                name, pattern = key, None
            if name in self.expected:
                self.sources[name].append((key, pattern))
            else:
                self.unused.append(key)
        self.conversions = [each for each in conversions if each.was_used()]

    def read(self, stored: Mapping[str, Tensor], unwanted: Collection[str] = ()) -> Iterator[Loaded]:
        """A file's tensors are mapped, so only converting reads them. The `unwanted` may come without values."""
        for name, parts in self.sources.items():
            keys, first_pattern = [key for key, _ in parts], parts[0][1]
            if first_pattern is None:
                value = stored[keys[0]]
                yield Loaded({name: value}, keys, False, value.dtype)
                continue
            if name in unwanted:
                empty = self._convert(name, {key: stored[key].to("meta") for key in keys})
                if all(at in unwanted and each.shape == self.expected[at].shape for at, each in empty.tensors.items()):
                    yield empty
                    continue
            yield self._convert(name, stored)

    def _convert(self, name: str, stored: Mapping[str, Tensor]) -> Loaded:
        parts = self.sources[name]
        converter = copy.deepcopy(next(each for each in self.converters if parts[0][1] in each.source_patterns))
        for key, pattern in parts:
            value = stored[key]
            converter.add_tensor(name, key, pattern, value)  # type: ignore[arg-type]
        results = converter.convert(name, model=self.model, config=self.model.config)
        tensors = {target: each[0] if isinstance(each, list) else each for target, each in results.items()}
        known = {target: tensors[target] for target in tensors if target in self.expected}
        return Loaded(known, [key for key, _ in parts], True, value.dtype)
