"""An example as a step will load it, with what the family's `transform` and `collate` draw and change."""

import copy
import pickle
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from trainer.base import BaseTrainer
from trainer.data import Example
from trainer.errors import UserError
from trainer.forward import Batch


class Loaded(NamedTuple):
    example: Example
    caveat: str = ""
    """How the model's input may still differ."""


def load_example(trainer: BaseTrainer, example: Example) -> Loaded:
    """Through the trainer's own `make_micro_batch`, which seeds both. No model has been built."""
    loaded, collate = Loaded(example), trainer.collate
    method = "transform"

    def observe(examples: list[Example]) -> Batch:
        nonlocal loaded, method
        loaded, method = Loaded(replace(example, fields=copy.deepcopy(examples[0].fields))), "collate"
        if not collate.__module__.startswith(("trainer.base", "trainer.tasks.")):  # Ours only lay examples out.
            before = _global_random_state()
            batch = collate(examples)
            caveat = "collate draws from the global generators, so the step will draw otherwise"
            loaded = Loaded(_with_row_of(batch, loaded.example), caveat * (before != _global_random_state()))
        return {}

    with patch.multiple(trainer, collate=observe, finish_batch=lambda _: None, count_targets=lambda _: 0):
        try:
            trainer.make_micro_batch([copy.deepcopy(example)])
        except Exception as error:
            if isinstance(error, UserError):
                raise
            caveat = f"shown before {method}, which fails on one example and no model ({type(error).__name__}: {error})"
            return Loaded(loaded.example, caveat.partition("\n")[0])
    return loaded


def _with_row_of(batch: Batch, example: Example) -> Example:
    """The fields that `collate` has changed or added, where they are a row for the one example."""
    fields = dict(example.fields)
    for name, value in batch.items() if isinstance(batch, Mapping) else ():
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (1,):
            continue
        # New whole numbers of other names are bookkeeping, such as masks and places.
        if name in fields or name.endswith(("input_ids", "labels")) or value.is_floating_point():
            row = Example({name: value[0]}, 0)[name]
            is_renamed = name == "labels" and np.array_equal(row, fields.get("decoder_labels", ()))
            if not is_renamed and not np.array_equal(row, fields.get(name, ())):
                fields[name] = row
    return replace(example, fields=fields)


def _global_random_state() -> tuple[object, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()
