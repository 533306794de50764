"""What the processes of a check do: take a few steps, or open an export."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from trainer.base import BaseTrainer
from trainer.check.draws import Change
from trainer.check.fingerprints import fingerprint
from trainer.check.observer import Observer, Trace
from trainer.config import Recipe
from trainer.data.loader import MicroBatch
from trainer.errors import UserError
from trainer.model.dropout import switch_off_dropout
from trainer.rng import seed_all
from trainer.state import TrainerState
from trainer.step.determinism import NondeterministicOperation
from trainer.step.global_loss import GlobalLossModule
from trainer.step.micro_batches import to_device
from trainer.step.sums import as_loss
from trainer.tasks import build_trainer

EVALUATION_STEPS = 2


@dataclass
class Score:
    """A model's loss on one batch, and its weights."""

    micro_batch: MicroBatch
    state: TrainerState
    loss: float
    weights: dict[str, int]


def train_as_written(args: Recipe, force_determinism: bool) -> Trace:
    args.debug.deterministic |= force_determinism
    try:
        return _observe(build_trainer(args), thorough=True)
    except NondeterministicOperation as error:
        if not force_determinism:  # the recipe itself asks for what cannot be had
            raise
        return Trace(nondeterministic=f"{error.problem} {error.way_around}".rstrip())


def train_plainly(
    args: Recipe, draws: Change | None = None, export: Path | None = None
) -> tuple[Trace, Score | str | None]:
    """In fp32 and without dropout. Returns the exported model's score too, or why it could not be exported."""
    args.train.precision, args.checkpoint.hf_dtype = "fp32", "fp32"
    args.train.exact = False  # It could leave all of a short step on one rank, and hide what the others do.
    switch_off_dropout()  # before the user's code imports the functions
    trainer = build_trainer(args)
    for module in trainer.model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    holds_batch_norm = _hold_batch_norm(trainer.model)
    if draws:
        draws(trainer)
    trace = _observe(trainer, thorough=False)
    trace.held_batch_norm = holds_batch_norm
    if export is None:
        return trace, None
    try:
        trainer.export(export)
    except Exception as error:
        return trace, f"{type(error).__name__}: {error}"
    assert trainer.step is not None
    return trace, _score(trainer, trainer.step.micro_batches[0], trainer.state)


def score_export(open_export: Callable[[Path, Recipe], BaseTrainer], args: Recipe, folder: Path, like: Score) -> Score:
    args.train.precision, args.train.exact = "fp32", False
    switch_off_dropout()
    trainer = open_export(folder, args)
    if isinstance(trainer.model, transformers.PreTrainedModel) and (folder / "config.json").exists():
        kind: Any = type(trainer.model)
        alone, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"transformers finds no {missing[0]} in it.")
        trainer.model.load_state_dict(alone.state_dict())
    return _score(trainer, like.micro_batch, like.state)


def _hold_batch_norm(model: nn.Module) -> bool:
    """At its running statistics, in a transformers model, where it is not the user's to replace. Whether it has any."""
    if not isinstance(model, transformers.PreTrainedModel):
        return False

    def hold(module: nn.Module, _args: object) -> None:
        module.eval()

    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for module in norms:
        module.register_forward_pre_hook(hold)
    return bool(norms)


def _observe(trainer: BaseTrainer, thorough: bool) -> Trace:
    observer, began = Observer(thorough), time.monotonic()
    trainer.callbacks.append(observer)
    trainer.max_eval_steps = EVALUATION_STEPS
    trainer.train()
    observer.trace.seconds = time.monotonic() - began
    return observer.trace


def _score(trainer: BaseTrainer, micro_batch: MicroBatch, state: TrainerState) -> Score:
    trainer.state = state
    trainer.model.eval()
    seed_all(0)
    with trainer.averaged_weights():  # as in the export
        with torch.no_grad(), trainer.example_rng.drawing_for(micro_batch.seeds, "loss"):
            batch = to_device(copy.deepcopy(micro_batch.batch), trainer.device)  # The family may edit it.
            if isinstance(trainer.train_module, GlobalLossModule):
                batch = trainer.represent_examples(batch)
            total = as_loss(trainer.compute_loss(batch)).total
        weights = {name: fingerprint(parameter) for name, parameter in trainer.model.named_parameters()}
    loss = float(total) / max(1, micro_batch.targets)
    return Score(micro_batch, state, loss, weights)
