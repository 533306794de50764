"""Read an export back into a model, where transformers cannot: an adapter, or a user's own module."""

from pathlib import Path

import torch

from trainer.checkpoint.provenance import read_about
from trainer.errors import UserError
from trainer.export.write import StateDictAdapter, adapter_of, tensors_to_store
from trainer.hub.files import ADAPTER_FILES, WEIGHT_FILES, ModelFiles
from trainer.hub.stored_tensors import StoredTensors
from trainer.model.parallel_model import ParallelModel
from trainer.parallel.blocks import group_by_block
from trainer.parallel.dtensor import assign


def load_export(model: ParallelModel, folder: Path, adapt: StateDictAdapter) -> None:
    """`adapt` is what the export was written through."""
    adapter = adapter_of(model)
    if adapter and read_about(folder).get("base_sha256") != model.digest:
        raise model.args.error("model.name_or_path", f"does not have the weights that {folder} was trained on.")
    with model.sharded():
        tensors = tensors_to_store(model)
    stored = StoredTensors(ModelFiles(str(folder)), (*WEIGHT_FILES, *ADAPTER_FILES))
    unused = set(stored)
    unread = {id(tensor): name for name, tensor in tensors.items()}
    for names in group_by_block(tensors).values():
        blanks = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype) for name in names}
        for blank in blanks.values():
            blank.fill_(torch.nan if blank.is_floating_point() else 0)
        # Where `export_weights` renames, splits or transposes, it gives views, and writing to those undoes it.
        views = blanks if adapter else adapt(dict(blanks))
        versions = {name: blank._version for name, blank in blanks.items()}
        for key, view in views.items():
            shape = (adapter.as_stored(key, view) if adapter else view).shape
            if key not in unused or (value := stored[key]).shape != shape:
                raise UserError(f"{folder} is of another model: it has no {key} of the shape {tuple(shape)}.")
            view.copy_(adapter.as_held(key, value, view) if adapter else value)
            unused.remove(key)
        for name, blank in blanks.items():
            if blank._version > versions[name] and not blank.isnan().any():
                assign(tensors[name], blank)
                unread.pop(id(tensors[name]), None)
    if unused:
        raise UserError(f"{folder} is of another model: it also has {min(unused)}.")
    if unread:
        problem = f"{next(iter(unread.values()))} cannot be recovered from what `export_weights` makes of it"
        raise UserError(f"{folder}: {problem}. Name a checkpoint instead.")
