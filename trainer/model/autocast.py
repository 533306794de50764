"""A model computes in the same way whoever calls it: the step, a callback, or `generate`."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from trainer.model.compute_copies import ComputeCopies
from trainer.model.native_types import NarrowTable
from trainer.model.precision import Precision, has_own_code

ACTIVATIONS = re.compile(r"^(pixel_values|input_features|encoder_outputs)|(_embeds|hidden_states|attention_mask)$")
"""A language model's arguments that go straight into its bf16 layers. Labels, times and the like are never cast."""

Arguments = tuple[tuple[object, ...], dict[str, object]]


class Autocast:
    """Hooks that switch `torch.autocast` on around a model, and off inside a language model that needs none."""

    def __init__(self, dtype: torch.dtype, narrow: set[str], copies: ComputeCopies | None) -> None:
        """`narrow` are the weights that are computed with in `dtype`. With no `copies`, each call makes its own."""
        self.dtype = dtype
        self.narrow = narrow
        self.copies = copies
        self._calls: list[ExitStack] = []
        self._is_on = False
        self._in_language_model = False

    def __deepcopy__(self, memo: dict[int, object]) -> "Autocast":
        """A copy of the model shares nothing with it, and holds no second set of weights."""
        return Autocast(self.dtype, self.narrow, None)

    def attach(self, model: nn.Module, precision: Precision) -> None:
        parts: list[nn.Module] = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
        hooks: dict[nn.Module, Callable[..., Arguments]] = dict.fromkeys(parts, self._enter)
        hooks[model] = self._enter_model
        if precision.language_models and model not in precision.language_models:
            hooks |= dict.fromkeys(model.children(), self._enter)  # A head may be called apart, on bf16 states.
        narrow = {weight for name, weight in model.named_parameters() if name in self.narrow}
        for language_model in precision.language_models:
            enter = self._enter_own_language_model if has_own_code(language_model) else self._enter_language_model
            for each in filter(hooks.__contains__, language_model.modules()):
                hooks[each] = partial(enter, {name for name, weight in each.named_parameters() if weight in narrow})
        for module, hook in hooks.items():
            module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            module.register_forward_hook(self._leave, always_call=True)
        for module, key in precision.tables:
            NarrowTable(module, key, self.dtype)

    @contextmanager
    def switched_on(self, device: torch.device) -> Iterator[None]:
        was_on, self._is_on = self._is_on, True
        try:
            with self._autocast(device, enabled=True):
                yield
        finally:
            self._is_on = was_on

    def _autocast(self, device: torch.device, enabled: bool) -> torch.autocast:
        # The cache would hold every block's gathered weights, and add up the gradients of two calls in bf16.
        return torch.autocast(device.type, self.dtype, enabled=enabled, cache_enabled=False)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        call = ExitStack()
        self._calls.append(call)
        if self.copies is not None and not self.copies.depth:  # called from outside the step
            self.copies.refresh()
            call.enter_context(self.copies.standing_in())
        if not self._is_on:  # Otherwise the caller may have switched it off on purpose.
            call.enter_context(self.switched_on(_device(module, args, kwargs)))
        return args, kwargs

    @torch.compiler.disable
    def _enter_model(self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        self._enter(module, args, kwargs)
        if self.copies is None:
            self._calls[-1].enter_context(ComputeCopies(module, self.dtype, self.narrow).standing_in())
        return args, kwargs

    @torch.compiler.disable
    def _enter_own_language_model(
        self, narrow: set[str], module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        """One with the user's code in it, which may need autocast. `narrow` has the names that `module` uses."""
        self._enter(module, args, kwargs)
        if self._in_language_model:
            return args, kwargs
        call = self._calls[-1]
        self._in_language_model = True
        call.callback(setattr, self, "_in_language_model", False)
        if self.copies is None:
            call.enter_context(ComputeCopies(module, self.dtype, narrow).standing_in())
        names = [*inspect.signature(module.forward).parameters, *[""] * len(args)] if args else []
        args = tuple(self._cast(name, value) for name, value in zip(names, args, strict=False))
        return args, {name: self._cast(name, value) for name, value in kwargs.items()}

    @torch.compiler.disable
    def _enter_language_model(
        self, narrow: set[str], module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Arguments:
        is_outermost = not self._in_language_model
        args, kwargs = self._enter_own_language_model(narrow, module, args, kwargs)
        if is_outermost:
            tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            is_mixed = any(each.is_floating_point() and each.dtype != self.dtype for each in tensors)
            self._calls[-1].enter_context(self._autocast(_device(module, args, kwargs), enabled=is_mixed))
        return args, kwargs

    @torch.compiler.disable
    def _leave(self, *_: object) -> None:
        if self._calls:
            self._calls.pop().close()

    def _cast(self, name: str, value: object) -> object:
        if not ACTIVATIONS.search(name):
            return value
        return tree_map_only(Tensor, lambda each: each.to(self.dtype) if each.is_floating_point() else each, value)


def _device(module: nn.Module, *inputs: object) -> torch.device:
    """Asked at each call, since a copy of the model may have been moved."""
    if (weight := next(module.parameters(), None)) is not None:
        return weight.device
    return next((leaf.device for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)), torch.device("cpu"))
