"""The model that a policy is held to: one of its own, or the policy with its adapters off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from trainer import BaseTrainer, ModelConfig
from trainer.forward import CausalForward


def build_reference(trainer: BaseTrainer, name_or_path: str | None) -> dict[str, nn.Module]:
    """For `build_frozen_models`. `name_or_path` is the recipe's `task.reference`."""
    if name_or_path is None:
        if trainer.lora and trainer.lora.starts_as_base:
            return {}
        return {"reference": trainer.empty_initial_model(AutoModelForCausalLM)}
    reference = trainer.empty_model(AutoModelForCausalLM, ModelConfig(name_or_path), "task.reference")
    if reference.config.get_text_config().vocab_size != cast(CausalForward, trainer.forward).vocabulary:
        raise trainer.args.error("task.reference", "has another vocabulary than the model.")
    return {"reference": reference}


@contextmanager
def as_reference(trainer: BaseTrainer) -> Iterator[CausalForward]:
    """Inside, the forward that it gives is the reference's, without gradients."""
    own, frozen = cast(CausalForward, trainer.forward), trainer.frozen.get("reference")
    counting, own.count_experts = own.count_experts, False  # The reference's choices are no load on the experts.
    with trainer.lora.switched_off() if trainer.lora and frozen is None else torch.no_grad():
        yield own if frozen is None else cast(CausalForward, frozen.forward)
    own.count_experts = counting
