"""FlashAttention for all examples of a flat row in one call, on a GPU where it proves to work."""

import functools
import logging
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainer.device import has_flash_attention
from trainer.dry_run import DryRun
from trainer.forward.agreement import first_line, is_close
from trainer.forward.fused_ops import Saved

logger = logging.getLogger("surefoot")


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    reach: tuple[int, int],
    scale: float,
    dropout: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """States are [tokens, heads, head size]. `reach` is how many earlier and later tokens a query sees; -1 is all.

    This is the operator under `torch.nn.attention.varlen`, which offers no dropout, nor grouped keys in torch 2.11.
    """
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    max_seqlen = max(max_seqlen, 2)  # With 1, the kernel takes the call for decoding, which has no backward pass.
    causal = reach == (-1, 0)
    options = {"scale": scale, "window_size_left": reach[0], "window_size_right": reach[1]}
    layout = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout, causal
    if sinks is not None:
        return _WithSinks.apply(query, key, value, sinks, layout, options)
    return torch.ops.aten._flash_attention_forward(query, key, value, *layout, False, **options)[0]


class _Saved(Saved):
    layout: tuple[object, ...]
    options: Mapping[str, float]


class _WithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, whose logarithm the kernel returns.

    The backward kernel rebuilds the weights from that logarithm, so given the new one it differentiates the new output.
    """

    @staticmethod
    def forward(
        ctx: _Saved,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        layout: tuple[object, ...],
        options: Mapping[str, float],
    ) -> Tensor:
        output, log_sums, *rng, _ = torch.ops.aten._flash_attention_forward(
            query, key, value, *layout, False, **options
        )
        with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])  # [heads, tokens]
        output = (output * (log_sums - with_sinks).exp().T[..., None]).to(output.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, with_sinks, *rng)
        ctx.layout, ctx.options = layout, options
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: _Saved, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, log_sums, *rng = ctx.saved_tensors
        d_states = torch.ops.aten._flash_attention_backward(
            d_output.contiguous(), query, key, value, output, log_sums, *ctx.layout, *rng, **ctx.options
        )
        taken = (sinks.float()[:, None] - log_sums).exp()
        d_sinks = -(taken * (d_output.float() * output).sum(-1).T).sum(-1)
        return *d_states, d_sinks, None, None


@functools.cache
def flash_works(
    device: torch.device, head_size: int, dropout: bool, windows: bool, dry_run: DryRun | None, sinks: bool = False
) -> bool:
    if not has_flash_attention(device, head_size, dropout, dry_run):
        return False
    if dry_run:
        return True
    try:
        reaches = [(3, 0), (3, 3)] if windows else [(-1, 0), (-1, -1)]
        if all(_agrees(device, head_size, reach, sinks) for reach in reaches):
            return True
        problem = "it gives another result than plain attention"
    except RuntimeError as error:
        problem = first_line(error)
    logger.warning(f"Attention runs without FlashAttention, which is slower: {problem}.")
    return False


def _agrees(device: torch.device, head_size: int, reach: tuple[int, int], sinks: bool) -> bool:
    """The output and the gradients for two examples, against a masked softmax on the CPU."""
    generator = torch.Generator().manual_seed(0)
    *states, upstream = (torch.randn(20, heads, head_size, generator=generator).bfloat16() for heads in (4, 2, 2, 4))
    if sinks:
        states.append(torch.linspace(0, 3, 4))
    owners, places = torch.arange(20) >= 7, torch.arange(20)
    earlier, later = (20 if each < 0 else each for each in reach)
    distance = places[:, None] - places
    unseen = (owners[:, None] != owners) | (distance > earlier) | (-distance > later)
    cu_seqlens = torch.tensor([0, 7, 20], dtype=torch.int32).to(device)
    scale = head_size**-0.5

    # The first call may come under activation checkpointing, which must not count these tensors among its own.
    unchanged = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unchanged:
        ours = [each.to(device).requires_grad_() for each in states]
        output = flash_attention(ours[0], ours[1], ours[2], cu_seqlens, 13, reach, scale, 0.0, *ours[3:])
        actual = output, *torch.autograd.grad(output, ours, upstream.to(device))

        plain = [each.float().requires_grad_() for each in states]
        query, key, value = (each.repeat_interleave(4 // each.shape[1], 1).transpose(0, 1) for each in plain[:3])
        scores = (query @ key.mT * scale).masked_fill(unseen, -torch.inf)
        scores = torch.cat([scores, *(each[:, None, None].expand(-1, 20, 1) for each in plain[3:])], -1)
        output = (scores.softmax(-1)[..., :20] @ value).transpose(0, 1)
        expected = output, *torch.autograd.grad(output, plain, upstream.float())
    pairs = zip(actual, expected, strict=True)
    return all(is_close(found.detach().cpu(), wanted, torch.bfloat16) for found, wanted in pairs)
