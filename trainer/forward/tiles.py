"""MLPs and experts that work through a long sequence in tiles, so that their wide activations never exist whole."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from trainer.config.schema import Recipe
from trainer.device import Rank, device_kind
from trainer.dry_run import dry_run_of
from trainer.forward.agreement import agree, first_line
from trainer.forward.attention import VarlenMetadata
from trainer.forward.experts import expert_layers
from trainer.forward.mixers import MixerMask
from trainer.forward.probing import isolated
from trainer.forward.tiny_model import build_tiny_model
from trainer.parallel.group import substituted
from trainer.parallel.selective import keeping_nothing
from trainer.rng import preserved_rng, torch_generators

logger = logging.getLogger("surefoot")

LONG_SEQUENCE = {"cpu": 4096, "cuda": 16_384}
"""A micro-batch is tiled if it has an example of more tokens."""
TILE = {"cpu": 1024, "cuda": 4096}
MLP = re.compile("MLP|Mlp|FeedForward|FFN|ActDense")
ROUTING = re.compile("expert|router", re.IGNORECASE)

Forward = Callable[..., Tensor]


def prove_tiles(model: nn.Module, args: Recipe, rank: Rank) -> list[nn.Module]:
    """The layers that a tiny copy of the model shows to treat each token apart. None if no sequence can be long."""
    longest = LONG_SEQUENCE[device_kind(rank)]
    if not args.model.fast_path or (args.data.max_seq_len or 0) <= longest:
        return []
    inner = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    layers, reason = [], "it has no MLP that is shown to treat each token apart"
    if inner is not None:
        try:
            with isolated():
                kinds = _token_wise_classes(build_tiny_model(inner, "eager"))
            layers = [each for each in _candidates(inner) if type(each) in kinds and not _is_patched(each)]
        except Exception as error:
            reason = f"that could not be checked: {first_line(error)}"
    if layers:
        logger.info(f"MLPs work in tiles on sequences of more than {longest:,} tokens.")
    else:
        logger.info(f"This model's MLPs take a long sequence whole ({reason}).")
    return layers


def apply_tiles(blocks: Sequence[nn.Module], layers: Sequence[nn.Module]) -> None:
    """The block decides, since it sees where examples end. On short ones it runs its layers untouched."""
    for block in blocks:
        if own := [each for each in block.modules() if each in layers]:
            block.forward = partial(_run_block, block.forward, own)


def _run_block(forward: Callable[..., object], layers: list[nn.Module], /, *args: object, **kwargs: object) -> object:
    inputs = [each.varlen if isinstance(each, MixerMask) else each for each in tree_leaves((args, kwargs))]
    hidden = next((each for each in inputs if isinstance(each, Tensor) and each.ndim > 1), None)
    if hidden is None or torch._C._are_functorch_transforms_active():
        return forward(*args, **kwargs)
    longest = next((each.max_seqlen for each in inputs if isinstance(each, VarlenMetadata)), hidden.shape[-2])
    with ExitStack() as stack:
        for layer in layers if longest > LONG_SEQUENCE[device_kind(hidden)] else ():
            if not _is_watched(layer):
                stack.enter_context(_tiling(layer, TILE[device_kind(hidden)]))
        return forward(*args, **kwargs)


@contextmanager
def _tiling(layer: nn.Module, rows: int) -> Iterator[None]:
    own = vars(layer).get("forward")
    layer.forward = partial(_in_tiles, layer, layer.forward, rows)
    try:
        yield
    finally:
        del layer.forward
        if own is not None:
            layer.forward = own


@torch.compiler.disable
def _in_tiles(layer: nn.Module, forward: Forward, rows: int, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    inputs = [*args, *kwargs.values()]
    if not _are_by_token(inputs) or inputs[0].shape[:-1].numel() <= rows:
        return forward(*args, **kwargs)
    call = _Call(layer, forward, list(kwargs), rows, inputs[0].device)
    tiles = call.split(inputs)
    with torch.no_grad(), keeping_nothing():
        first = call.run(tiles[0])
    # The rest is filled in afterwards: activation checkpointing stops recomputing once the inputs have been saved.
    output = _Tiled.apply(call, (*inputs[0].shape[:-1], first.shape[-1]), first.dtype, *inputs, *call.trained)
    with torch.no_grad(), keeping_nothing():
        for number, (target,) in enumerate(call.split([output])):
            target.copy_(call.run(tiles[number]) if number else first)
    return output


class _Call:
    """One call of a layer, with all that it takes to repeat it: the weights, autocast and the random numbers."""

    def __init__(self, layer: nn.Module, forward: Forward, names: list[str], rows: int, device: torch.device) -> None:
        self.forward = forward
        self.names = names
        self.rows = rows
        self.weights: list[tuple[nn.Module, str, Tensor]] = [
            (module, name, weight)
            for module in layer.modules()
            for name, weight in module._parameters.items()
            if weight is not None
        ]
        self.trained = [weight for _, _, weight in self.weights if weight.requires_grad]
        self.autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.rng_states = [generator.get_state() for generator in torch_generators()]

    def split(self, tensors: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Each tile has as many dimensions as the whole."""
        flat = [each.detach().reshape(*[1] * (each.ndim - 2), -1, each.shape[-1]) for each in tensors]
        starts = range(0, flat[0].shape[-2], self.rows)
        if dry_run_of(flat[0]):  # A plan would take minutes over the later tiles, which need no more than the second.
            starts = starts[:2]
        return [tuple(each[..., start : start + self.rows, :] for each in flat) for start in starts]

    def run(self, tile: Sequence[Tensor]) -> Tensor:
        count = len(tile) - len(self.names)
        return self.forward(*tile[:count], **dict(zip(self.names, tile[count:], strict=True)))

    @contextmanager
    def repeating(self) -> Iterator[list[Tensor]]:
        """Yields stand-ins for the trained weights, whose own hooks must see one gradient and not each tile's."""
        leaves = []
        with ExitStack() as stack:
            stack.enter_context(preserved_rng(only_torch=True))
            for generator, state in zip(torch_generators(), self.rng_states, strict=True):
                generator.set_state(state)
            for module, name, weight in self.weights:
                if any(weight is each for each in self.trained):
                    leaves.append(weight := weight.detach().requires_grad_())
                stack.enter_context(substituted(module, **{name: weight}))
            yield leaves


class _Context(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    call: _Call


class _Tiled(torch.autograd.Function):
    """Saves only the inputs. The backward pass computes each tile again, and adds the weights' gradients in fp32."""

    @staticmethod
    def forward(ctx: _Context, call: _Call, shape: tuple[int, ...], dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*tensors[: len(tensors) - len(call.trained)])
        return tensors[0].new_empty(shape, dtype=dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, d_output: Tensor) -> tuple[Tensor | None, ...]:
        call, inputs = ctx.call, ctx.saved_tensors
        wanted = [number for number in range(len(inputs)) if ctx.needs_input_grad[3 + number]]
        d_inputs = {number: inputs[number].new_zeros(inputs[number].shape) for number in wanted}
        sums: dict[int, Tensor] = {}
        with call.repeating() as weights:
            for tile, (d_tile, *targets) in zip(
                call.split(inputs), call.split([d_output, *d_inputs.values()]), strict=True
            ):
                leaves = [tile[number].requires_grad_() for number in wanted]
                with torch.enable_grad(), torch.autocast(*call.autocast, cache_enabled=False):
                    output = call.run(tile)
                gradients = torch.autograd.grad(output, [*leaves, *weights], d_tile, allow_unused=True)
                for target, gradient in zip(targets, gradients, strict=False):
                    if gradient is not None:
                        target.copy_(gradient)
                for number, gradient in enumerate(gradients[len(leaves) :]):
                    if gradient is not None:
                        wide = torch.promote_types(gradient.dtype, torch.float32)
                        sums[number] = sums[number].add_(gradient) if number in sums else gradient.to(wide, copy=True)
                del output, gradients
        d_weights = [sums.pop(at).to(each.dtype) if at in sums else None for at, each in enumerate(call.trained)]
        return None, None, None, *map(d_inputs.get, range(len(inputs))), *d_weights


def _are_by_token(inputs: Sequence[object]) -> bool:
    tensors = [each for each in inputs if isinstance(each, Tensor) and each.ndim > 1]
    return len(tensors) == len(inputs) and len({each.shape[:-1] for each in tensors}) == 1


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    """Never a router: the balance loss and the monitors read its whole output."""
    for child in module.children():
        routes = any(ROUTING.search(f"{name} {type(each).__name__}") for name, each in child.named_modules() if name)
        if not routes and (MLP.search(type(child).__name__) or child in expert_layers(child)):
            yield child
        else:
            yield from _candidates(child)


def _token_wise_classes(tiny_model: PreTrainedModel) -> set[type]:
    verdicts: dict[type, list[bool]] = {}

    def judge(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], whole: object) -> None:
        verdicts.setdefault(type(layer), []).append(_gives_the_same(layer, args, kwargs, whole))

    for layer in _candidates(tiny_model):
        layer.register_forward_hook(judge, with_kwargs=True)
    ids = torch.randint(2, min(7, tiny_model.config.get_text_config().vocab_size), (2, 7))
    names = ("input_ids", "decoder_input_ids") if tiny_model.config.is_encoder_decoder else ("input_ids",)
    tiny_model(**dict.fromkeys(names, ids), use_cache=False)
    return {kind for kind, each in verdicts.items() if all(each)}


def _gives_the_same(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], whole: object) -> bool:
    attributes = (value for module in layer.modules() for value in vars(module).values())
    has_state = any(isinstance(each, Tensor) for each in (*attributes, *layer.buffers()))
    if has_state or not isinstance(whole, Tensor) or not _are_by_token([*args, *kwargs.values(), whole]):
        return False
    try:
        return agree(_in_tiles(layer, layer.forward, 3, *args, **kwargs), whole)
    except Exception:
        return False


def _is_patched(layer: nn.Module) -> bool:
    """By a user's code, which the tiny model lacks."""
    forwards = (vars(each)["forward"] for each in layer.modules() if "forward" in vars(each))
    return any(not type(each).__module__.startswith("trainer.") for each in forwards)


def _is_watched(layer: nn.Module) -> bool:
    """A hook inside it would meet tiles, and each one twice. Experts that are sharded apart exchange their tokens."""
    inside = (each for each in layer.modules() if each is not layer)
    return isinstance(layer, FSDPModule) or any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks
        for each in inside
    )
