"""The fast path: a forward pass without padding and without whole logits, where that changes nothing."""

from trainer.forward.batch import Batch, collate_tokens, target_ids
from trainer.forward.causal import CausalForward
from trainer.forward.classifier import ClassifierForward, find_layout
from trainer.forward.cpu.kernel_cache import limit_kernel_cache
from trainer.forward.divergence import distillation_loss
from trainer.forward.flops import FlopCounter
from trainer.forward.head import Head, in_chunks
from trainer.forward.log_probs import token_log_probs
from trainer.forward.targets import TargetForward
from trainer.parallel.blocks import apply_activation_checkpointing

limit_kernel_cache()

__all__ = [
    "Batch",
    "CausalForward",
    "ClassifierForward",
    "FlopCounter",
    "Head",
    "TargetForward",
    "apply_activation_checkpointing",
    "collate_tokens",
    "distillation_loss",
    "find_layout",
    "in_chunks",
    "target_ids",
    "token_log_probs",
]
