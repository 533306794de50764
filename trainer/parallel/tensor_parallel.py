"""Tensor parallelism: the layers that the model's own plan names, each sharded over a group of ranks.

Each style calls the layer's own `forward` on this rank's part of its weights.
transformers' own styles are not used to run them: they know no adapters, give only whole logits, and plan each
product anew for every number of tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.parallel.bucket import GradBucket
from trainer.parallel.group import ParallelGroup, substituted
from trainer.parallel.plans import UnsupportedLayout, read_plan


class ColwiseParallel:
    """A linear layer's forward pass where each rank computes some of the outputs."""

    dim, adapter = 0, "lora_B"

    def __init__(self, layer: nn.Linear, bucket: GradBucket, gather: bool = False) -> None:
        self.layer = layer
        self.forward = layer.forward
        self.bucket = bucket
        self.group = bucket.group
        self.gather = gather
        self.reduces_input_grad = True
        """False inside a LoRA layer, where `LoraColwiseParallel` has done that."""
        if layer.bias is not None:
            bucket.weights.append((layer, "bias"))

    def weights(self) -> tuple[Tensor, Tensor | None]:
        """This rank's rows of the weight and of the bias."""
        weight = self.group.split(self.layer.weight, 0)
        if self.layer.bias is None:
            return weight, None
        return weight, self.group.local_slice(self.bucket.all_reduce_grad(self.layer.bias))

    def local_outputs(self, inputs: Tensor) -> Tensor:
        if self.reduces_input_grad:
            inputs = self.bucket.all_reduce_grad(inputs)
        weight, bias = self.weights()
        with substituted(self.layer, weight=weight, bias=bias):
            return self.forward(inputs)

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = self.local_outputs(inputs)
        return self.group.all_gather(outputs, -1, self.layer.out_features) if self.gather else outputs


class LoraColwiseParallel:
    """The forward pass of peft's LoRA layer around `ColwiseParallel`.

    Every rank applies all of A for its own part of B, so A's gradient is a sum over the ranks, as the input's is.
    """

    def __init__(self, layer: Any, bucket: GradBucket) -> None:
        self.bucket, self.forward = bucket, layer.forward
        for divided in (layer.base_layer, *layer.lora_B.values()):
            divided.forward.reduces_input_grad = False
        for whole in layer.lora_A.values():
            whole.forward = ReplicatedWithGradAllReduce(whole, bucket)

    def __call__(self, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.forward(self.bucket.all_reduce_grad(inputs), *args, **kwargs)


class RowwiseParallel:
    """A linear layer's forward pass where each rank reads some of the inputs."""

    dim, adapter = 1, "lora_A"

    def __init__(self, layer: nn.Linear, bucket: GradBucket, scatter: bool = False) -> None:
        self.layer = layer
        self.forward = layer.forward
        self.group = bucket.group
        self.scatter = scatter

    def __call__(self, inputs: Tensor) -> Tensor:
        group, bias = self.group, self.layer.bias
        inputs = group.split(inputs, -1) if self.scatter else inputs
        with substituted(self.layer, weight=group.split(self.layer.weight, 1), bias=None):
            outputs = group.all_reduce(self.forward(inputs))
        return outputs if bias is None else outputs + bias


class VocabParallelEmbedding:
    """An embedding's forward pass where each rank knows some of the vocabulary."""

    dim = 0

    def __init__(self, layer: nn.Embedding, bucket: GradBucket) -> None:
        self.layer, self.group, self.forward = layer, bucket.group, layer.forward

    def __call__(self, ids: Tensor) -> Tensor:
        layer, (start, length) = self.layer, self.group.local_range(self.layer.num_embeddings)
        padding = -1 if layer.padding_idx is None else layer.padding_idx - start
        elsewhere = (ids < start) | (ids >= start + length)
        weight = self.group.split(layer.weight, 0)
        with substituted(layer, weight=weight, padding_idx=padding if 0 <= padding < length else None):
            found = self.forward((ids - start).masked_fill(elsewhere, 0))
        return self.group.all_reduce(found.masked_fill(elsewhere[..., None], 0))


class ReplicatedWithGradAllReduce:
    """The forward pass of a whole layer that each rank applies to its own heads."""

    dim = None

    def __init__(self, layer: nn.Module, bucket: GradBucket) -> None:
        self.layer, self.bucket, self.forward = layer, bucket, layer.forward
        self.names = [name for name, _ in layer.named_parameters(recurse=False)]
        bucket.weights += [(layer, name) for name in self.names]

    def __call__(self, *args: object, **kwargs: object) -> object:
        weights = {name: self.bucket.all_reduce_grad(getattr(self.layer, name)) for name in self.names}
        with substituted(self.layer, **weights):
            return self.forward(*args, **kwargs)


STYLES: dict[str, Callable[[Any, GradBucket], Any]] = {
    "colwise": ColwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, gather=True),
    "rowwise": RowwiseParallel,
    "rowwise_split_input": partial(RowwiseParallel, scatter=True),
    "embedding_rowwise": VocabParallelEmbedding,
    "replicated_with_grad_allreduce": ReplicatedWithGradAllReduce,
}


def plan_tp(model: nn.Module, size: int) -> dict[str, str]:
    """The style of each module to divide among `size` ranks, by its path. Raises `UnsupportedLayout`."""
    plan, modules = read_plan(model, "tp_plan"), dict(model.named_modules())
    for name, style in plan.items():
        if style not in STYLES or name not in modules:
            raise UnsupportedLayout(
                f"the model's tensor-parallel plan gives {name} the style {style!r}, which is not supported"
            )
    if not any(style.startswith("rowwise") for style in plan.values()):
        raise UnsupportedLayout(f"transformers has no tensor-parallel plan for the layers of {type(model).__name__}")
    for name, style in plan.items():
        _plain_layers(name, modules[name], style)
        if style == "colwise":
            parent = name.rpartition(".")[0]
            _check_width(name, modules[name], modules[parent], size)
            _check_neighbours(parent, modules[parent], plan)
    return plan


def apply_tp(model: nn.Module, group: ParallelGroup, shards: int | None) -> None:
    """`shards` is into how many parts FSDP will divide each rank's part again. None if it must not matter."""
    dims = _replace_forwards(model, group)
    users: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            users.setdefault(parameter, []).append(module)
    # What is not divided here is stored whole, and cut when it is used.
    for weight, modules in users.items():
        dim, *others = {dims.get(module) for module in modules}
        if dim is None or others or weight.ndim != 2:
            continue
        # FSDP must then take the other dimension, since DTensor misplaces uneven parts of uneven parts.
        if dim == 1 or len(weight) % group.size == 0 or (shards and weight.shape[1] % shards == 0):
            divided = group.distribute(weight, dim)
            for module in modules:
                module.weight = divided


def _replace_forwards(model: nn.Module, group: ParallelGroup) -> dict[nn.Module, int | None]:
    """Returns the dimension along which each layer's weight is used in parts."""
    dims: dict[nn.Module, int | None] = {}
    buckets: dict[nn.Module, GradBucket] = {}
    for name, style in plan_tp(model, group.size).items():
        module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        if parent not in buckets:
            buckets[parent] = GradBucket(group)
            if not isinstance(parent, PreTrainedModel):  # its head is called apart, a chunk at a time
                buckets[parent].attach(parent)
        # A layer that has two paths must not be wrapped twice.
        layers = [layer for layer in _plain_layers(name, module, style) if layer not in dims]
        for layer in layers:
            layer.forward = forward = STYLES[style](layer, buckets[parent])
            dims[layer] = forward.dim
        if layers and style.startswith("colwise") and hasattr(module, "lora_A"):
            module.forward = LoraColwiseParallel(module, buckets[parent])
    return dims


def _plain_layers(name: str, module: Any, style: str) -> list[nn.Module]:
    """The module itself or, under peft's LoRA, its base layer and the adapter's matrix on the divided side."""
    base = getattr(module, "base_layer", module)
    if style == "embedding_rowwise":
        layers, known = [base], isinstance(base, nn.Embedding)
    elif style == "replicated_with_grad_allreduce":
        layers, known = [module], not list(module.children())
    else:
        side = (ColwiseParallel if style.startswith("colwise") else RowwiseParallel).adapter
        layers = [base, *getattr(module, side, {}).values()]
        known = all(type(layer).forward is nn.Linear.forward for layer in layers)
    if not known or (base is not module and not _is_known_adapter(module)):
        raise UnsupportedLayout(f"{name} is a {type(module).__name__}, to which its style {style!r} cannot be applied")
    return layers


def _is_known_adapter(module: nn.Module) -> bool:
    """Of peft's variants of LoRA, only one that says so takes divided layers into account."""
    variants = getattr(module, "lora_variant", {}).values()
    return hasattr(module, "lora_A") and all(getattr(each, "knows_tensor_parallelism", False) for each in variants)


def _check_width(name: str, layer: Any, parent: nn.Module, size: int) -> None:
    if getattr(parent, "activation_sparsity", 0):  # Gemma 3n
        raise UnsupportedLayout(f"the mean and the spread of all the outputs of {name} decide which of them are kept")
    count, what = layer.out_features, "outputs"
    if "Attention" in type(parent).__name__:
        head_size = getattr(parent, "head_dim", None) or getattr(parent, "head_size", None)
        if not head_size or count % head_size:
            raise UnsupportedLayout(f"the size of the heads of {name} is not known")
        count, what = count // head_size, "head(s)"
    if count % size:
        raise UnsupportedLayout(f"{name} has {count} {what}, which {size} ranks cannot share evenly")


def _check_neighbours(path: str, parent: nn.Module, plan: dict[str, str]) -> None:
    """A whole weight that meets divided activations would get only a part of its gradient, without a word."""
    for name, _ in parent.named_parameters(path):
        parts = name.split(".")
        if not any(".".join(parts[:end]) in plan for end in range(1, len(parts))):
            raise UnsupportedLayout(
                f"the model's tensor-parallel plan divides {path} and does not say what becomes of {name}"
            )
