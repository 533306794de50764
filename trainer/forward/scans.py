"""Convolutions and scans along a flat row, each example apart.

transformers' recurrent layers mix tokens only in a few functions, which all its hybrids share by name. Each is given
the examples in a form in which they cannot meet. The arithmetic stays transformers' own, or its kernel's.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from trainer.dry_run import dry_run_of
from trainer.forward.agreement import first_line, is_close
from trainer.forward.varlen import VarlenMetadata, spread
from trainer.parallel.context_parallel import ALL_TOKENS

logger = logging.getLogger("surefoot")

Output = Tensor | tuple[Tensor | None, ...]
Function = Callable[..., Output]


@dataclass(frozen=True)
class Scan:
    axis: int
    """Of the tokens, in the result and in each argument of three or more dimensions. The others are weights."""
    package: str | None = None
    """That has a variable-length kernel for it."""
    boundaries: Literal["cu_seqlens", "seq_idx"] = "cu_seqlens"
    """The argument that tells this kernel where examples end."""


CONVOLUTION = Scan(axis=2)
SCANS = {
    "causal_conv1d_fn": CONVOLUTION,
    "torch_chunk_gated_delta_rule": Scan(axis=1, package="fla"),
    "chunk_kimi_delta_attention": Scan(axis=1, package="fla"),
    "mamba2_chunk_scan": Scan(axis=1, package="mamba_ssm", boundaries="seq_idx"),
    "mamba_selective_scan": Scan(axis=2),
}
PROBE_LENGTHS = (70, 2, 33, 151)
"""Examples end inside a kernel's chunks and span several. One is shorter than a convolution."""

_proved: dict[Hashable, bool] = {}


@dataclass
class _Call:
    """A call of a scan that can be made again on other tokens."""

    scan: Scan
    function: Function
    arguments: dict[int | str, object]
    """By position or by name."""
    by_token: list[int | str]
    """Those that have a value for each token."""
    others: int | None = None
    """If it returns a tuple: how many final states follow the output."""

    def __call__(self, *batches: Tensor, **more: Tensor) -> Tensor:
        """On [examples, length, ...], whatever its own order of dimensions."""
        moved = (each.movedim(1, self.scan.axis) for each in batches)
        arguments = self.arguments | dict(zip(self.by_token, moved, strict=True))
        named = {key: value for key, value in arguments.items() if isinstance(key, str)}
        output = self.function(*(value for key, value in arguments.items() if isinstance(key, int)), **named | more)
        if isinstance(output, tuple):
            self.others = len(output) - 1
            assert output[0] is not None
            output = output[0]
        return output.movedim(self.scan.axis, 1)


def scan_apart(
    scan: Scan, function: Function, varlen: VarlenMetadata, args: Sequence[object], kwargs: dict[str, object]
) -> Output:
    """What `function(*args, **kwargs)` gives for each example alone, end to end. It gives no final state."""
    arguments: dict[int | str, object] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    by_token = {key: value for key, value in arguments.items() if isinstance(value, Tensor) and value.ndim > 2}
    call = _Call(scan, function, arguments, list(by_token))
    context, total = varlen.context or ALL_TOKENS, sum(varlen.lengths)
    tokens = [context.join(each.movedim(scan.axis, 1).squeeze(0), total) for each in by_token.values()]
    if len(varlen.lengths) == 1:
        output = call(*(each[None] for each in tokens)).squeeze(0)
    elif scan is CONVOLUTION:
        output = _with_gaps(call, varlen, tokens)
    elif _kernel_works(call, tokens):
        output = _by_kernel(call, varlen, tokens)
    else:
        output = varlen.in_batches(call, tokens)
    output = context.take(output)[None].movedim(1, scan.axis)
    return output if call.others is None else (output, *[None] * call.others)


def _with_gaps(call: _Call, varlen: VarlenMetadata, tokens: list[Tensor]) -> Tensor:
    """One call, with as many zeros before each example as the convolution would put there."""
    weight, dilation = call.arguments.get(1, call.arguments.get("weight")), call.arguments.get("dilation", 1)
    assert isinstance(weight, Tensor) and isinstance(dilation, int)
    gap, (states,) = (weight.shape[-1] - 1) * dilation, tokens
    places = torch.arange(len(states), device=states.device) + gap * varlen.owners
    output = call(spread(states, places, len(states) + gap * (len(varlen.lengths) - 1))[None])
    return output.squeeze(0).contiguous().index_select(0, places)


def _by_kernel(call: _Call, varlen: VarlenMetadata, tokens: Sequence[Tensor]) -> Tensor:
    name = call.scan.boundaries
    boundaries = varlen.cu_seqlens if name == "cu_seqlens" else varlen.owners[None].int()
    return call(*(each[None] for each in tokens), **{name: boundaries}).squeeze(0)


def _kernel_works(call: _Call, tokens: Sequence[Tensor]) -> bool:
    """transformers drops an argument that the installed kernel does not know, so only the result can tell."""
    if call.scan.package not in sys.modules or dry_run_of(tokens[0]):
        return False
    device = tokens[0].device
    key = call.function, device, *((each.dtype, each.shape[1:]) for each in tokens)
    if key not in _proved:
        try:
            problem = None if _agrees(call, tokens) else "it gives another result than for each example alone"
        except Exception as error:
            problem = first_line(error)
        if problem and device.type != "cpu":
            logger.warning(f"Scans run without the variable-length kernel of {call.scan.package}: {problem}.")
        _proved[key] = problem is None
    return _proved[key]


def _agrees(call: _Call, tokens: Sequence[Tensor]) -> bool:
    """The output and all gradients, on made-up values of the real sizes, with states that fade slowly."""
    generator = torch.Generator().manual_seed(0)
    total = sum(PROBE_LENGTHS)

    def made_up(real: Tensor, shape: Sequence[int], signed: bool = False) -> Tensor:
        values = torch.rand(*shape, generator=generator)
        is_log_decay = bool((real <= 0).all())
        values = values - 0.5 if signed else values * -0.02 if is_log_decay else values
        return values.to(real.device, real.dtype).requires_grad_()

    # The first call may come under activation checkpointing, which must not count these tensors among its own.
    unchanged = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), unchanged:
        # The first two are queries and keys, or inputs and raw steps. Gates, which must be positive, come later.
        states = [made_up(each, (total, *each.shape[1:]), signed=at < 2) for at, each in enumerate(tokens)]
        weights = {
            key: made_up(value, value.shape)
            for key, value in call.arguments.items()
            if isinstance(value, Tensor) and value.is_floating_point() and key not in call.by_token
        }
        call = replace(call, arguments=call.arguments | weights)
        offsets = torch.tensor((0, *PROBE_LENGTHS)).cumsum(0).to(tokens[0].device, torch.int32)
        varlen = VarlenMetadata(PROBE_LENGTHS, offsets, max(PROBE_LENGTHS))
        together = _by_kernel(call, varlen, states)
        examples = zip(*(each.split(PROBE_LENGTHS) for each in states), strict=True)
        apart = torch.cat([call(*(each[None] for each in example)).squeeze(0) for example in examples])
        upstream = made_up(apart, apart.shape, signed=True)
        differentiate = partial(torch.autograd.grad, inputs=[*states, *weights.values()], grad_outputs=upstream)
        pairs = zip((together, *differentiate(together)), (apart, *differentiate(apart)), strict=True)
    # These kernels multiply in TF32 or bf16, whatever they are given.
    return all(is_close(actual, expected, torch.bfloat16) for actual, expected in pairs)
