"""Fill a model that was built empty, after it is sharded, so that no rank ever holds all of it."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.config.origin import Origin
from trainer.config.schema import Recipe
from trainer.errors import UserError
from trainer.hub.source import files_to_carry
from trainer.model.adapter import OTHER_BASE, MatchedAdapter
from trainer.model.digests import SourceDigests
from trainer.model.fresh import allocate, fresh_weights, replace
from trainer.model.part import Part, named_tensors, some
from trainer.model.precision import Precision
from trainer.model.quantize import count_parameters, frozen_matrices, packed_weights, quantize
from trainer.model.source_layout import SourceLayout
from trainer.model.unrounded import UnroundedValues
from trainer.parallel.blocks import group_by_block, transformer_blocks
from trainer.parallel.dtensor import assign, own_part, to_local

logger = logging.getLogger("surefoot")


class InitialWeights:
    """Made before adapters or sharding change the model; `load` comes after them."""

    def __init__(self, model: nn.Module, seed: int, origin: Origin | None = None, *, trained: bool = False) -> None:
        """The `trained` model keeps a stored adapter apart, to train it on. Any other has it merged in."""
        self.model, self.seed, self.origin, self.trained = model, seed, origin or Origin(), trained
        self.parts = [Part(part, self.origin.commits, trained and part is model) for part in _empty_parts(model)]
        self.layout = SourceLayout()
        """For exports. It is known once the weights are loaded, and only if the model is a transformers model."""
        self.referenced: dict[int, int] = {}
        """Frozen weights that came from a pretrained model, by id, with a quick sum that shows a later change."""
        self.digests = SourceDigests(self.parts, is_lazy=self.origin.restoring)
        """So that a checkpoint can refuse another model's weights."""
        self.skips_stored = False
        """Whether `load` leaves out the weights that every checkpoint holds, since one is about to be loaded."""
        self.missing: set[int] = set()
        """The ids of the weights that have no values until a checkpoint gives them some, or `load_missing` does."""
        self.rounded: dict[int, tuple[Part, str]] = {}
        """Those that are held in a narrower type than their files have, by id, in the files' order."""
        self.random: dict[str, Tensor] = {}
        """Weights that a pretrained model lacks."""
        self.never_quantized: set[nn.Module] = set()
        self._checkpointed: set[str] = set()
        self._origins: dict[int, tuple[Part, str]] = {}
        self._given: dict[str, Tensor] = {}
        self._unrounded = UnroundedValues()

    @property
    def sources(self) -> list[str]:
        """The folders and hub names that the weights come from."""
        sources = [part.source for part in self.parts if part.source]
        return [files.name for source in sources for files in (source.base, source.adapter) if files]

    @property
    def fingerprint(self) -> str | None:
        """Identifies all of the source's weights, wherever they lie. None if none were read."""
        return self.digests.fingerprint

    @property
    def root(self) -> Part | None:
        """The model itself, if it is a transformers model that was built empty."""
        return next((part for part in self.parts if part.model is self.model), None)

    @property
    def adapter(self) -> MatchedAdapter | None:
        """The stored adapter that the run is to train on."""
        return self.root.adapter if self.root and self.trained else None

    def check_source(self, args: Recipe, config: PreTrainedConfig | None) -> None:
        """`config` is that of `model.name_or_path`. A model that is built from a part of it has lost that name."""
        if not (config and config.name_or_path and self.parts) or self.origin.legacy or self.sources:
            return
        built, parts = self.parts[0].meta_model, (getattr(config, name, None) for name in config.sub_configs)
        problem = (
            f"is {config.name_or_path}, but `build_model` gives a {type(built).__name__} that loads nothing from it."
        )
        if any(type(built.config) is type(part) for part in parts):
            raise args.error("model.name_or_path", f"{problem} Build it with `self.empty_model`.")
        logger.warning(f"model.name_or_path {problem} All its weights start from random values.")

    def keep_in_checkpoints(self, parameters: Iterable[Tensor]) -> None:
        """Although these are frozen, so that a full fine-tune needs no source to resume or export."""
        chosen = set(map(id, parameters))
        self._checkpointed |= {name for name, tensor in self.model.named_parameters() if id(tensor) in chosen}

    def keep_source_files(self, args: Recipe, has_processor: bool) -> None:
        """For exports: the processor's files and the like. `has_processor` if the trainer has one that saves itself."""
        if self.root and self.root.source:
            self.root.layout.files = files_to_carry(args, self.root.source, has_processor)

    def still_as_loaded(self) -> set[str]:
        """The weights that a checkpoint may refer to instead of holding them, going by this rank's parts."""
        frozen = [(name, p) for name, p in self.model.named_parameters() if id(p) in self.referenced]
        return {name for name, parameter in frozen if self.referenced[id(parameter)] == _quick_sum(parameter)}

    def quantize(self, blocks: Sequence[nn.Module], args: Recipe, dtype: torch.dtype, is_plan: bool) -> None:
        """Before sharding. The trained model is quantized if the recipe says so, and any other if its config does."""
        parts = [part for part in self.parts if part.quantization]
        if not (args.model.quantize if self.trained else parts):
            for part in parts:
                advice = "To keep it in 4 bits, set model.quantize: nf4. For full quality, name the unquantized model."
                logger.warning(f"{part.name} is stored in 4 bits, and is loaded as dense weights. {advice}")
            return
        slots = frozen_matrices(self.model, blocks or transformer_blocks(self.model))  # LayerDrop leaves no blocks.
        if not self.trained:
            wanted = {slot for part in parts for slot in part.slots.values()}
            slots = [slot for slot in slots if slot in wanted]
        elif not slots:
            problem = "finds no frozen linear layer or expert in the model's blocks. Remove it"
            raise args.error("model.quantize", f"{problem}, or return the blocks from `find_blocks`.")
        dense = {slot for part in parts for slot in part.left_dense(is_plan)}
        quantize([slot for slot in slots if slot not in dense and slot[0] not in self.never_quantized], dtype)
        packed = sum(math.prod(packing.shape) for _, packing in packed_weights(self.model))
        total = f"{type(self.model).__name__}'s {count_parameters(self.model):,} parameters"
        logger.info(f"NF4: {packed:,} of the {total} are held in 4 bits.")

    def set_storage_types(self, precision: Precision) -> None:
        """Before sharding. Buffers are left as they are."""
        for name, weight in self.model.named_parameters():
            wanted = precision.dtype if name in precision.stored_narrow else torch.float32
            if weight.is_floating_point() and weight.dtype != wanted:
                if self.trained and wanted != torch.float32 and not weight.is_meta:
                    self._given[name] = weight.data
                replace(weight, weight.detach().to(wanted))

    def unround(self, weights: Collection[Tensor], dtype: torch.dtype) -> None:
        """Give these fp32 weights back what `dtype` had lost of them. An element that has been changed stays."""

        def mend(weight: Tensor, original: Tensor) -> None:
            local = to_local(weight).detach()
            original = original.to(local.device, torch.float32)
            local.copy_(torch.where(original.to(dtype) == local, original, local))

        for weight in weights:
            if (original := self._unrounded.read(weight, to_local(weight).shape)) is not None:
                mend(weight, original)
        for weight, whole in self._read_again([weight for weight in weights if id(weight) in self.rounded]):
            mend(weight, own_part(weight, whole))

    def reload(self, weights: Collection[Tensor]) -> None:
        """Those of these that a checkpoint may refer to get their pretrained values again."""
        for weight, whole in self._read_again([weight for weight in weights if id(weight) in self.referenced]):
            assign(weight, whole)

    def _read_again(self, weights: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        wanted = {self._origins[id(weight)]: weight for weight in weights}
        for part in dict.fromkeys(part for part, _ in wanted):
            try:
                found = ((name, value) for name, value in part.read_again() if (part, name) in wanted)
                yield from ((wanted[part, name], part.as_held(name, value)) for name, value in found)
            except (OSError, UserError) as error:
                problem = f"{part.name} is needed again, for the values of weights that were frozen, but: {error}"
                raise UserError(f"{problem.rstrip('.')}. Put it back, and start the run again.") from None

    def load(self, device: torch.device) -> None:
        unset = {id(tensor): name for name, tensor in named_tensors(self.model) if tensor.is_meta}
        for _, tensor in list(named_tensors(self.model)):
            if tensor.is_meta:
                allocate(tensor, device)
        self.model.to(device)
        while self._given:
            name, value = self._given.popitem()
            self._unrounded.keep(self.model.get_parameter(name), value)
        stand_in = self.origin.checkpoint if self.trained else None
        self.digests.note_files()
        for part in self.parts:
            skipped = self._skippable(part, unset)
            if part.source:
                self._load_pretrained(part, unset, skipped)
            names = [name for name in part.slots if unset.pop(id(part.tensor(name)), None)]
            new = [name for name in names if name in part.stored_names]
            for name in new if stand_in else ():  # the checkpoint has them
                self._leave_out(part.tensor(name), 0)
                names.remove(name)
            for group in group_by_block(names).values():  # A group's tensors share a random generator.
                if all(name in skipped and part.tensor(name).requires_grad for name in group):
                    for name in group:
                        self._leave_out(part.tensor(name), math.nan)
                else:
                    self._initialise(part, group)
            if part.source:
                self._report(part, new)
            elif self.sources:
                logger.info(f"Weights of the {type(part.meta_model).__name__}: {len(new):,} tensors, all new.")
        if unset:
            raise RuntimeError(f"{some(list(unset.values()))}: on the meta device, outside any transformers model.")
        self._check_base()
        if stand_in:
            self.layout = SourceLayout.load(stand_in)
        elif self.root:
            self.layout = self.root.layout

    def load_missing(self) -> None:
        """What `load` has skipped, for when the initial values are needed after all."""
        for part in self.parts:
            loaded: dict[int, str] = {}
            for name, value in part.read_again() if part.source else ():
                if id(tensor := part.tensor(name)) in loaded:
                    _check_tied(part.name, name, loaded[id(tensor)], tensor, value)
                elif id(tensor) in self.missing:
                    assign(tensor, value)
                    loaded[id(tensor)] = name
            self.missing -= loaded.keys()
            fresh = []
            for name in part.slots:
                if id(part.tensor(name)) in self.missing:
                    self.missing.remove(id(part.tensor(name)))
                    fresh.append(name)
            self._initialise(part, fresh)

    def refuse_missing(self) -> None:
        if self.missing:
            raise UserError("model.name_or_path has no weights any more, and no checkpoint was loaded. Put it back.")

    def _skippable(self, part: Part, unset: dict[int, str]) -> set[str]:
        if not self.skips_stored or part.adapter:
            return set()
        tensors = {name: part.tensor(name) for name in part.slots if not part.packing(name)}
        stored = {id(each) for name, each in tensors.items() if each.requires_grad or name in self._checkpointed}
        stored &= set(map(id, self.model.parameters())) & unset.keys()
        return {name for name, each in tensors.items() if id(each) in stored}

    def _leave_out(self, tensor: Tensor, filler: float) -> None:
        to_local(tensor).detach().fill_(filler)
        self.missing.add(id(tensor))

    def _initialise(self, part: Part, names: list[str]) -> None:
        for name, value in fresh_weights(part.meta_model, names, self.seed):
            value = part.as_held(name, value)
            assign(tensor := part.tensor(name), value)
            if self.trained and isinstance(tensor, nn.Parameter) and tensor.dtype != value.dtype:
                self._unrounded.keep(tensor, value)

    def _load_pretrained(self, part: Part, unset: dict[int, str], skipped: set[str]) -> None:
        loaded: dict[int, str] = {}
        exact: set[str] = set()
        own: list[str] = []
        needs_fingerprint = part.adapter is not None or (self.trained and not self.origin.restoring)
        for name, value in part.read(needs_fingerprint, skipped):
            tensor = part.tensor(name)
            if id(tensor) in loaded:
                if name not in skipped:
                    _check_tied(part.name, name, loaded[id(tensor)], tensor, value)
            elif not unset.pop(id(tensor), None):
                own.append(name)
            else:
                if name in skipped:
                    self._leave_out(tensor, math.nan)
                else:
                    assign(tensor, part.as_held(name, value))
                loaded[id(tensor)] = name
                if not isinstance(tensor, nn.Parameter) or tensor.requires_grad:
                    continue
                is_rounded = tensor.dtype not in (value.dtype, torch.float32) and not part.packing(name)
                if name in self._checkpointed:
                    exact |= {name} if is_rounded else set()
                    continue
                self.referenced[id(tensor)] = _quick_sum(tensor)
                self._origins[id(tensor)] = part, name
                self.digests.add_frozen(part, name, value)
                if is_rounded:
                    self.rounded[id(tensor)] = part, name
        if not loaded:
            raise UserError(f"{part.name} holds none of the weights of a {type(part.meta_model).__name__}.")
        if own:
            logger.warning(f"`build_model` gave values to {some(own)}, so those of {part.name} are not loaded.")
        part.account(len(loaded), exact, for_export=self.trained and part is self.root)

    def _check_base(self) -> None:
        """Our own adapters say which weights they were trained on."""
        if not (self.root and self.root.adapter):
            return
        adapter = self.root.adapter
        about = adapter.stored.files.read_json("surefoot.json") or {}
        trained = {name for name in self.root.slots if self.root.tensor(name).requires_grad}
        if "base_fingerprint" in about:
            is_same = about["base_fingerprint"] == self.fingerprint
        else:  # release 1 has only the digest of the frozen weights, which fits if the same ones are frozen now
            is_same = (
                not self.trained
                or trained != adapter.replaced.keys()
                or about.get("base_sha256") in (None, self.digests.frozen)
            )
        if not is_same:
            advice = f"{OTHER_BASE} To use it on these weights all the same, delete its surefoot.json."
            raise UserError(
                f"{self.root.name} is an adapter that was trained on other weights than its base has. {advice}"
            )

    def _report(self, part: Part, new: list[str]) -> None:
        logger.info(part.describe(new))
        computed = part.meta_model._keys_to_ignore_on_save or ()  # such as Marian's sinusoids, which no file has
        new = [name for name in new if name not in computed]
        if new and not self.origin.restoring:
            logger.warning(f"{part.name} has no weights for {some(new)}. They start from random values.")
        self.random |= {name: part.tensor(name) for name in new if isinstance(part.tensor(name), nn.Parameter)}


class Originals:
    """Frozen weights as their files hold them, for an export. Little is held if they are asked for by `place`."""

    def __init__(self, weights: InitialWeights) -> None:
        self.places = {key: number for number, key in enumerate(weights.rounded)}
        self.unread = self._read(weights)
        self.waiting: dict[int, Tensor] = {}

    def place(self, tensor: Tensor) -> int:
        return self.places.get(id(tensor), -1)

    def unrounded(self, tensor: Tensor, value: Tensor) -> Tensor:
        """The original of `tensor`, if that still rounds to `value`; else `value`."""
        if id(tensor) not in self.places:
            return value
        while id(tensor) not in self.waiting and (found := next(self.unread, None)):
            self.waiting[found[0]] = found[1]
        original = self.waiting.pop(id(tensor), value).to(value.device)
        return original if torch.equal(original.to(value.dtype), value) else value

    def _read(self, weights: InitialWeights) -> Iterator[tuple[int, Tensor]]:
        keys = {place: key for key, place in weights.rounded.items()}
        for part in dict.fromkeys(part for part, _ in keys):
            try:
                yield from ((keys[part, name], value) for name, value in part.read_again() if (part, name) in keys)
            except (OSError, UserError):
                logger.warning(f"{part.name} cannot be read any more, so its frozen weights are exported rounded.")


def _empty_parts(module: nn.Module) -> Iterator[PreTrainedModel]:
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            yield from _empty_parts(child)
    elif any(parameter.is_meta for parameter in module.parameters()):
        yield module


def _check_tied(source: str, name: str, other: str, tensor: Tensor, value: Tensor) -> None:
    second = torch.empty_like(tensor.detach())
    assign(second, value)
    if not torch.equal(to_local(second), to_local(tensor)):
        advice = "Set model.config.tie_word_embeddings: false."
        raise UserError(f"{source} ties {name} to {other}, but stores different values for them. {advice}")


def _quick_sum(tensor: Tensor) -> int:
    values = to_local(tensor).detach().flatten()
    return int((values if values.itemsize == 1 else values.view(torch.int16)).sum(dtype=torch.int32))
