"""Finds the fastest path that gives a language model's own results, by trying each on a tiny copy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.forward.agreement import agree, first_line
from trainer.forward.attention_probe import differing_attention
from trainer.forward.batch import Batch, collate_tokens
from trainer.forward.call import ForwardPath, call_model
from trainer.forward.fused import Forward, linear_fusion, prove_fusions
from trainer.forward.head import Head
from trainer.forward.mixers import is_mixer, separate_examples
from trainer.forward.packing import HYBRID_LAYERS, PREFIX, has_attention, set_attention
from trainer.forward.probing import LENGTH_DEPENDENT, PADDING_MATTERS, TURNED_OFF, Probe, isolated
from trainer.forward.rotary import depends_on_length, forget_lengths
from trainer.parallel.context_parallel import TokenLayout

ONE_BY_ONE: list[tuple[int, ...]] = [(0,), (1,)]
SCALES = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@dataclass
class ForwardPlan:
    path: ForwardPath = field(default_factory=ForwardPath)
    attention: str | None = None
    """The attention that the model must be switched to."""
    one_at_a_time: bool = False
    fusions: dict[type, Forward] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    """Why it is not the fastest path."""
    cp_unsupported_reason: str | None = "it runs on the padded path"
    """Why it must be given all of a row's tokens in order, if it must."""
    sees_later_tokens: bool = False
    """Whether a token's logits depend on the tokens after it, as an encoder's do."""


def choose_path(model: PreTrainedModel, max_seq_len: int, fast: bool) -> ForwardPlan:
    """The result depends on the model's class and config alone, so ranks agree without talking."""
    plan = ForwardPlan()
    if depends_on_length(model.config.get_text_config(), max_seq_len):
        plan.one_at_a_time = True
        plan.reasons.append(LENGTH_DEPENDENT)
    if not fast:
        plan.reasons.append(TURNED_OFF)
        return plan
    try:
        with isolated():
            return _CausalProbe(model, plan.one_at_a_time).judge(replace(plan, reasons=[*plan.reasons]))
    except Exception as error:
        plan.reasons.append(f"the fast path could not be checked: {first_line(error)}")
        return plan


class _CausalProbe(Probe):
    def __init__(self, model: PreTrainedModel, one_at_a_time: bool) -> None:
        super().__init__(model)
        self.alone = [self._alone(row)[0, :-1] for row in self.rows]
        # Without padding, a model may drop its mask and take another branch.
        self.groups = ONE_BY_ONE if one_at_a_time else [(0, 1, 2, 3), (1, 2)]
        mixers = separate_examples(self.tiny_model)
        self.packed = ForwardPath(packed=True, mixers=mixers, attends=has_attention(self.config))

    def judge(self, plan: ForwardPlan) -> ForwardPlan:
        changed_end = torch.cat(
            [self.rows[0][:-1], (self.rows[0][-1:] + 1) % self.tiny_model.config.get_text_config().vocab_size]
        )
        plan.sees_later_tokens = not agree(self._alone(changed_end)[0, :-1], self.alone[0])
        plan.fusions = prove_fusions(self.tiny_model) | linear_fusion()
        if reason := self._unpackable():
            plan.reasons.append(reason)
            if self._difference(ForwardPath(), self.ordinary):
                plan.attention = "eager"
                if self._difference(ForwardPath(), "eager"):
                    plan.one_at_a_time, self.groups = True, ONE_BY_ONE
                    plan.reasons.append(PADDING_MATTERS)
        else:
            plan.path, plan.attention = self.packed, PREFIX + self.ordinary
            plan.cp_unsupported_reason = self._cp_unsupported_reason(plan.one_at_a_time)
        for scale, cap in self._logit_changes():
            path = replace(plan.path, chunked=True, logit_scale=scale, logit_cap=cap)
            if not self._difference(path, plan.attention or self.ordinary):
                plan.path = path
                break
        else:
            plan.reasons.append("its logits are more than its output layer, a scale and a soft cap")
        return plan

    def _unpackable(self) -> str | None:
        if reason := self.packing_unsupported_reason(HYBRID_LAYERS):
            return reason
        for check in (self._packed_difference, self._leak, self._attention_difference):
            try:
                problem = check()
            except Exception as error:
                problem = f"it cannot run: {first_line(error)}"
            if problem:
                return f"without padding {problem}"
        return None

    def _packed_difference(self) -> str | None:
        difference = self._difference(self.packed, PREFIX + self.ordinary)
        if difference or not self.packed.mixers:
            return difference
        with self._training_mixers():
            return self._difference(self.packed, PREFIX + self.ordinary)

    @contextmanager
    def _training_mixers(self) -> Iterator[None]:
        """Some take another branch in training. The other layers stay as they are, since they would draw noise."""
        with ExitStack() as stack:
            for mixer in filter(is_mixer, self.tiny_model.modules()):
                mixer.training = True
                stack.callback(setattr, mixer, "training", False)
            yield

    def _leak(self) -> str | None:
        """An example's logits must have a gradient of exactly zero at its neighbours' tokens.

        Unlike a comparison of logits, this shows a leak however faint the random weights make it.
        """
        if len(self.groups[0]) == 1:
            return None
        embedded: list[Tensor] = []

        def watch(_layer: nn.Module, _args: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()  # which the model may change in place

        batch = self._collate(self.groups[0])
        is_watched = batch["owners"] == 2
        embedding = self.tiny_model.get_input_embeddings()
        with torch.enable_grad(), self._training_mixers(), embedding.register_forward_hook(watch):
            logits = call_model(self.tiny_model, self.packed, batch, lambda hidden, head, _: head(hidden))
            watched = logits[is_watched[batch["predictors"]]]
            (gradient,) = torch.autograd.grad(watched, embedded[0], torch.randn_like(watched))
        return "its examples see each other" if gradient[0, ~is_watched].any() else None

    def _attention_difference(self) -> str | None:
        layer = self.packed.attends and differing_attention(self.tiny_model, self.rows[1])
        return f"the attention of {layer} changes" if layer else None

    def _cp_unsupported_reason(self, one_at_a_time: bool) -> str | None:
        if one_at_a_time:
            return "its rotary scaling depends on the longest position that a rank holds"
        if self._difference(replace(self.packed, context=_Reversed()), PREFIX + self.ordinary):
            return "outside attention, it depends on a token's place in the row"
        return None

    def _collate(self, group: tuple[int, ...]) -> Batch:
        return collate_tokens([dict.fromkeys(("input_ids", "labels"), self.rows[i].numpy()) for i in group])

    def _alone(self, row: Tensor) -> Tensor:
        set_attention(self.tiny_model, "eager")
        forget_lengths(self.tiny_model)
        return self.tiny_model(input_ids=row[None], use_cache=False, return_dict=True).logits

    def _difference(self, path: ForwardPath, attention: str) -> str | None:
        """What goes wrong on this path, if anything."""
        set_attention(self.tiny_model, attention)
        for group in self.groups:
            batch = self._collate(group)
            forget_lengths(self.tiny_model)
            logits = partial(call_model, self.tiny_model, path, batch, lambda hidden, head, _: head(hidden))
            if difference := self.difference(logits, torch.cat([self.alone[i] for i in group])):
                return difference
        return None

    def _logit_changes(self) -> list[tuple[float, float | None]]:
        """The scales and caps from the config that explain what the model does after its output layer.

        The layer's output is replaced by logits that are large enough for any cap, and as many as the real model's.
        """
        layer = self.tiny_model.get_output_embeddings()
        if not isinstance(layer, nn.Linear):
            return []
        raw = torch.linspace(-200, 200, self.config.vocab_size).expand(1, len(self.rows[-1]), -1)
        try:
            with layer.register_forward_hook(lambda *_: raw.clone()):
                final = self._alone(self.rows[-1])
        except Exception:
            return []
        factors = [value for name in SCALES if (value := getattr(self.config, name, None))]
        caps = [value for name in CAPS if (value := getattr(self.config, name, None))]
        changes = product([1.0, *factors, *(1 / factor for factor in factors)], [None, *caps])
        return [(scale, cap) for scale, cap in changes if agree(Head(layer, scale, cap).finish(raw), final)]


class _Reversed(TokenLayout):
    """A model that gives the same results on a reversed row, set right for attention alone, can do with a part."""

    def take(self, tokens: Tensor) -> Tensor:
        return tokens.flip(0)

    def join(self, own: Tensor, total: int) -> Tensor:
        return own.flip(0)
