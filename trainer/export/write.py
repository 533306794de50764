"""The source checkpoint with the trained tensors changed, gathered and written one block at a time."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.checkpoint.provenance import Provenance
from trainer.export.rounding import RoundingLoss
from trainer.export.shards import ShardWriter
from trainer.export.target import ExportTarget
from trainer.model.adapter import LoraLayer
from trainer.model.lora import Lora
from trainer.model.parallel_model import ParallelModel
from trainer.model.quantize import dense_name, packed_weights
from trainer.model.source_layout import SourceLayout, is_weight_dtype
from trainer.model.weights import Originals
from trainer.parallel.blocks import group_by_block
from trainer.parallel.dtensor import full_tensor

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

StateDictAdapter = Callable[[dict[str, Tensor]], dict[str, Tensor]]
"""A family's `export_weights`."""


def export_model(
    provenance: Provenance, target: ExportTarget, adapt: StateDictAdapter | None, files: dict[str, str]
) -> None:
    """All ranks call this together. `adapt` runs on rank 0, and `files` are the family's own."""
    model = provenance.model
    world = model.dims.world
    model.weights.refuse_missing()
    with target.staged(world) as folder:
        with model.sharded():
            writer = ShardWriter(folder, "adapter_model" if adapter_of(model) else "model", world)
            _write_weights(model, writer, adapt)
            target.described = writer.close()
        if adapter := adapter_of(model):
            weights = model.weights
            base = {"base_sha256": model.digest, "base_fingerprint": weights.fingerprint}
            base["continues"] = weights.adapter.stored.name if weights.adapter else None
            world.run_on_rank0(lambda: provenance.capture_assets(_source_dtype(model), base, adapter)(folder))
        else:
            world.run_on_rank0(lambda: provenance.capture_assets(export_dtype(model), {})(folder))
        world.run_on_rank0(lambda: _write_files(folder, files))


def _write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError(f"export_files gave the path {name!r}, which is outside the export.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _write_weights(model: ParallelModel, writer: ShardWriter, adapt: StateDictAdapter | None) -> None:
    module, lora, world = model.module, model.lora, model.dims.world
    is_adapter = adapter_of(model) is not None
    layout = SourceLayout() if is_adapter else model.weights.layout
    tensors = tensors_to_store(model)
    originals = Originals(model.weights)
    packings = {id(packed): packing for packed, packing in packed_weights(module)}
    chosen, dtype = _chosen_dtype(model), export_dtype(model)
    carried = world.run_on_rank0(lambda: set(layout.carried))
    rounding = RoundingLoss()

    def write(gathered: dict[str, tuple[Tensor, LoraLayer | None]], rank: int) -> None:
        if rank != world.rank:
            return
        block = {}
        for name, (value, lora_layer) in gathered.items():
            value = originals.unrounded(tensors[name], value)
            if packing := packings.get(id(tensors[name])):  # These values, not the source's, are what was adapted.
                value = packing.unpack(value, torch.float32)
            if lora_layer is not None:
                value = lora_layer.merged(value)
            if lora and is_adapter:
                value = lora.as_stored(name, value)
            kept = None if chosen else layout.dtypes.get(name)
            is_weight = isinstance(tensors[name], nn.Parameter) and value.is_floating_point()
            block[name] = value.to(_weight_dtype(module, name, kept, dtype) if is_weight else kept or value.dtype)
            if is_weight and not is_adapter:
                rounding.add(value, block[name].dtype)
        if not is_adapter:
            block = adapt(block) if adapt else block
            block = layout.to_stored(module, block) if isinstance(module, PreTrainedModel) else block
        writer.add({key: value for key, value in block.items() if key not in carried})

    def add_carried() -> None:
        for key, value in layout.carried.items():
            writer.add({key: value.to(chosen) if chosen and value.dtype == layout.main_dtype else value})

    blocks = sorted(_group(tensors, layout), key=lambda names: max(originals.place(tensors[name]) for name in names))
    if adapt or originals.places:  # The originals are read from the source in one pass.
        rounds = [[0] * len(blocks)]
    else:
        rounds = writer.share_out([dtype.itemsize * sum(tensors[name].numel() for name in each) for each in blocks])
    unwritten = iter(blocks)
    for number, ranks in enumerate(rounds):
        if number:
            writer.flush()
        for rank, names in zip(ranks, unwritten, strict=False):
            gathered = {name: (full_tensor(tensors[name]), lora.gather(name) if lora else None) for name in names}
            world.run_on_all_ranks(functools.partial(write, gathered, rank))
    world.run_on_rank0(add_carried)
    rounding.warn_if_large(world)


def adapter_of(model: ParallelModel) -> Lora | None:
    """Its LoRA, if that is exported alone and not merged."""
    return model.lora if model.lora and not model.lora.merge else None


def export_dtype(model: ParallelModel) -> torch.dtype:
    """The type that the export's config names. Where none is chosen, each tensor keeps the one it had in the source."""
    return _chosen_dtype(model) or (torch.float32 if adapter_of(model) else _source_dtype(model))


def tensors_to_store(model: ParallelModel) -> dict[str, Tensor]:
    if adapter := adapter_of(model):
        return adapter.adapter_tensors()
    module = model.module
    state = model.lora.base_tensors() if model.lora else module.state_dict(keep_vars=True)
    tensors = {dense_name(name): value for name, value in state.items() if isinstance(value, Tensor)}
    if not isinstance(module, PreTrainedModel):
        return tensors
    tied = {name for name, source in module.all_tied_weights_keys.items() if tensors.get(name) is tensors.get(source)}
    left_out = tied | (set(module._keys_to_ignore_on_save or ()) - model.weights.layout.keys.keys())
    return {name: value for name, value in tensors.items() if name not in left_out}


def _group(tensors: dict[str, Tensor], layout: SourceLayout) -> list[list[str]]:
    """The names in each block. Tensors that the source stores as one stay together."""
    fused = {names[0]: names for names, _ in layout.converted if set(names) <= tensors.keys()}
    followers = {name for names in fused.values() for name in names[1:]}
    blocks = group_by_block(name for name in tensors if name not in followers).values()
    return [[each for name in block for each in fused.get(name, [name])] for block in blocks]


def _chosen_dtype(model: ParallelModel) -> torch.dtype | None:
    if chosen := model.args.checkpoint.hf_dtype:
        return DTYPES[chosen]
    is_overridden = {"dtype", "torch_dtype"} & model.args.model.config.keys()
    return _source_dtype(model) if is_overridden and not adapter_of(model) else None


def _source_dtype(model: ParallelModel) -> torch.dtype:
    return model.source_dtype or torch.float32


def _weight_dtype(model: nn.Module, name: str, kept: torch.dtype | None, dtype: torch.dtype) -> torch.dtype:
    """`kept` is the type that the source had, and `dtype` that of any other weight."""
    if kept and is_weight_dtype(kept):
        return kept
    needs_fp32 = any(part in name for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    return torch.float32 if needs_fp32 else dtype
