"""Losses and log-probabilities of a causal language model, along the fastest path that is right for it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, cast
from weakref import WeakSet

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.forward.batch import Batch, sum_by_example, target_ids, token_places
from trainer.forward.call import CausalLMOutput, ForwardPath, Result, call_model
from trainer.forward.causal_probe import choose_path
from trainer.forward.cross_entropy import summed_loss, token_losses
from trainer.forward.experts import (
    ExpertCounter,
    balance_coefficient,
    balance_loss,
    expert_layers,
    experts_per_token,
    real_rows,
)
from trainer.forward.fused import fuse
from trainer.forward.head import Head
from trainer.forward.mixers import separate_examples
from trainer.forward.packing import set_attention
from trainer.forward.prefix_sharing import NoiseSettings, PrefixSharing
from trainer.forward.probing import announce
from trainer.forward.rotary import forget_lengths
from trainer.loss import Loss
from trainer.parallel.context_parallel import ALL_TOKENS, TokenLayout

logger = logging.getLogger("surefoot")


class CausalForward:
    """Runs batches from `collate_tokens` so that each example gives what it would give alone.

    Build it before sharding; the model may be on the meta device. Each method calls the model exactly once. Keyword
    arguments, such as `pixel_values`, go to the model, and such a call is padded: a row for each example.
    """

    _instances: ClassVar["WeakSet[CausalForward]"] = WeakSet()

    def __init__(self, model: nn.Module, *, max_seq_len: int, fast: bool = True) -> None:
        self.model = model
        inner = cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())  # peft's wrapper
        plan = choose_path(inner, max_seq_len, fast)
        if plan.attention is not None:
            set_attention(inner, plan.attention)
        if plan.path.mixers:
            separate_examples(inner)
        fuse(inner, plan.fusions)
        self._instances.add(self)
        self._path = plan.path
        self.inner = inner
        self.cp_unsupported_reason = plan.cp_unsupported_reason
        """Why context parallelism must be refused, if it must."""
        self.token_layout: TokenLayout = ALL_TOKENS
        """Which of a row's tokens this rank holds. Context parallelism sets it."""
        self.shares_prefixes = plan.cp_unsupported_reason is None
        self._noise = NoiseSettings(model)
        self.packed, self.chunked = plan.path.packed, plan.path.chunked
        self.one_at_a_time = plan.one_at_a_time
        """Whether a batch must hold a single example."""
        self.vocabulary: int = inner.config.get_text_config().vocab_size
        self._coefficient, self._top_k = balance_coefficient(inner), experts_per_token(inner) or 1
        layers = expert_layers(inner)
        self._counter = ExpertCounter(layers) if layers else None
        self.count_experts = False
        """Whether calls add to `expert_load`."""

        if plan.sees_later_tokens:
            advice = "Set model.config.is_decoder: true." if hasattr(inner.config, "is_decoder") else "Name a decoder."
            logger.warning(f"This model sees the tokens that it is to predict, so its loss means nothing. {advice}")
        announce(self.packed, self.one_at_a_time, plan.reasons, "chunked loss" if self.chunked else "whole logits")

    @classmethod
    def within(cls, model: nn.Module) -> list["CausalForward"]:
        """Those that run `model` or a part of it. A family may have built one of its own."""
        return [forward for module in model.modules() for forward in cls._instances if forward.inner is module]

    @property
    def expert_load(self) -> Tensor | None:
        """[MoE layers, experts]: how many real tokens chose each expert. Its reader zeroes it. None if dense."""
        return None if self._counter is None else self._counter.load

    @property
    def computes_prefixes_once(self) -> bool:
        """Whether a call would do so now, for a batch whose examples start alike."""
        return self.token_layout is ALL_TOKENS and self.shares_prefixes and not self._noise.any_on()

    def loss(self, batch: Batch, **inputs: object) -> Loss:
        """The summed cross-entropy of the targets and, for a mixture of experts, the balance loss."""
        path = self._choose(batch, inputs)
        context = path.context

        def finish(hidden: Tensor, head: Head, output: CausalLMOutput) -> tuple[Tensor, dict[str, Tensor]]:
            targets = context.local_slice(target_ids(batch))
            total = context.all_reduce(summed_loss(context.local_slice(hidden), head, targets, self.vocabulary))
            if not self._coefficient:
                return total, {}
            routers = real_rows(output.router_logits, batch, path.packed, context)
            return total, {"balance_loss": self._coefficient * balance_loss(routers, self._top_k, batch, context)}

        options = {"output_router_logits": True} if self._coefficient else {}
        return Loss(*self._call(path, batch, finish, **inputs, **options))

    def log_probs(self, batch: Batch, **inputs: object) -> Tensor:
        """[examples]: the summed log-probability of each example's targets."""
        path = self._choose(batch, inputs)
        context = path.context

        def finish(hidden: Tensor, head: Head, _output: CausalLMOutput) -> Tensor:
            losses = token_losses(
                context.local_slice(hidden), head, context.local_slice(target_ids(batch)), self.vocabulary
            )
            return context.all_reduce(
                sum_by_example({**batch, "predictors": context.local_slice(batch["predictors"])}, -losses)
            )

        return self._call(path, batch, finish, **inputs)

    def with_head(self, batch: Batch, function: Callable[[Tensor, Head], Result], **inputs: object) -> Result:
        """`function(hidden, head)`: `hidden` has a row for each target, and `head` turns rows into fp32 logits.

        `head` works only inside `function`, which returns tensors: bare, or in a tuple, dict or dataclass.
        """
        return self._call(self._choose(batch, inputs), batch, lambda hidden, head, _: function(hidden, head), **inputs)

    def _choose(self, batch: Batch, inputs: dict[str, object]) -> ForwardPath:
        # The probe saw text alone. Images can bring masks and positions of their own.
        if inputs:
            return replace(self._path, packed=False)
        context = self.token_layout
        if "copies" in batch and self.computes_prefixes_once:
            context = PrefixSharing(batch)
        return replace(self._path, context=context)

    def _call(
        self,
        path: ForwardPath,
        batch: Batch,
        finish: Callable[[Tensor, Head, CausalLMOutput], Result],
        **inputs: object,
    ) -> Result:
        if self.one_at_a_time:
            if len(batch["lengths"]) > 1:
                raise ValueError(f"This model takes one example at a time, and the batch has {len(batch['lengths'])}.")
            forget_lengths(self.model)
        if self._counter is None or not self.count_experts:
            return call_model(self.model, path, batch, finish, **inputs)
        self._counter.tokens = path.context.real(token_places(batch, path.packed))
        try:
            return call_model(self.model, path, batch, finish, **inputs)
        finally:
            self._counter.tokens = None
