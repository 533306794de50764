"""One call of the model on a flat batch, along a given path."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeCausalLMOutputWithPast as CausalLMOutput

from trainer.forward.attention import VarlenMetadata
from trainer.forward.batch import Batch, token_places
from trainer.forward.head import Head
from trainer.forward.mixers import packed_mixers
from trainer.forward.packing import packed_call
from trainer.parallel.context_parallel import ALL_TOKENS, TokenLayout

Result = TypeVar("Result")


@dataclass(frozen=True)
class ForwardPath:
    """How to run a model. The default asks nothing of it but a padding mask."""

    packed: bool = False
    chunked: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    context: TokenLayout = ALL_TOKENS
    """Which tokens of a packed row this rank's model is given."""
    mixers: tuple[type[nn.Module], ...] = ()
    """The classes of its convolution, state-space and linear-attention layers."""
    attends: bool = True


def call_model(
    model: nn.Module,
    path: ForwardPath,
    batch: Batch,
    finish: Callable[[Tensor, Head, CausalLMOutput], Result],
    **inputs: object,
) -> Result:
    """Return `finish(hidden states of the predictors, head, the model's output)`.

    `finish` runs inside the model's call and its result leaves as the model's output: FSDP keeps the head's weights
    whole only that long, and hangs its backward hooks on what comes out.
    """
    places = token_places(batch, path.packed)
    layer = cast(PreTrainedModel, model).get_output_embeddings() if path.chunked else nn.Identity()
    captured: list[Tensor] = []

    def capture_hidden_states(_layer: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        captured.append(args[0])
        return args[0][:, :0].detach()

    def conclude(_model: nn.Module, _args: object, output: CausalLMOutput) -> Result:
        stack.close()  # `finish` calls the head, and may call another model.
        (states,) = captured if path.chunked else [cast(Tensor, output.logits)]
        captured.clear()
        hidden = path.context.join(states.flatten(0, 1), len(places)).index_select(0, places[batch["predictors"]])
        return finish(hidden, Head(layer, path.logit_scale, path.logit_cap), output)

    with path.context.running(), ExitStack() as stack:
        stack.enter_context(layer.register_forward_pre_hook(capture_hidden_states, prepend=True))
        stack.enter_context(model.register_forward_hook(conclude, prepend=True))
        tokens = _packed_inputs(batch, path.context) if path.packed else _padded_inputs(batch, places)
        if path.packed:
            lengths, context = batch["lengths"], None if path.context is ALL_TOKENS else path.context
            varlen = VarlenMetadata(lengths, batch["offsets"], max(lengths), context=context)
            stack.enter_context(packed_call(varlen, path.attends))
            tokens |= stack.enter_context(packed_mixers(path.mixers, varlen))
        return model(**tokens, **inputs, use_cache=False, return_dict=True)


def _packed_inputs(batch: Batch, context: TokenLayout) -> dict[str, object]:
    tokens = {name: context.take(batch[name][0])[None] for name in ("input_ids", "position_ids")}
    # Given no mask, transformers looks for the boundaries in the positions, which waits for the device.
    return {**tokens, "attention_mask": torch.ones_like(tokens["input_ids"])}


def _padded_inputs(batch: Batch, places: Tensor) -> dict[str, object]:
    """Padding goes on the right, where no causal layer of any kind can see it."""
    ids, shape = batch["input_ids"][0], (len(batch["lengths"]), max(batch["lengths"]))
    empty = ids.new_zeros(shape[0] * shape[1])
    return {
        "input_ids": empty.index_copy(0, places, ids).view(shape),
        "attention_mask": empty.index_fill(0, places, 1).view(shape),
    }
