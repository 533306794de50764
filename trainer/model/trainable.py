"""Which weights train: all but those that the recipe freezes, or LoRA's adapters and what must train beside them."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel

from trainer.config.patterns import select
from trainer.config.schema import ModelConfig, Recipe
from trainer.data.tokenizer import Tokenizer, build_tokenizer, text_tokenizer
from trainer.errors import UserError
from trainer.model.adapter import StoredAdapter
from trainer.model.config import source_vocab_size
from trainer.model.freeze import freeze
from trainer.model.lora import Lora, adopt_settings
from trainer.model.quantize import check_quantize
from trainer.model.text_only import why_not_on_text
from trainer.model.vocabulary import vocabulary_modules
from trainer.model.weights import InitialWeights

logger = logging.getLogger("surefoot")


def choose_trainable(
    weights: InitialWeights,
    blocks: Sequence[nn.Module],
    unreached: list[nn.Parameter],
    tokenizer: Tokenizer | None,
    args: Recipe,
    initial: ModelConfig,
) -> Lora | None:
    """`unreached` are weights that no batch passes through. Frozen, they escape weight decay and need no optimizer."""
    model, root = weights.model, weights.root
    if unreached and root and (objection := why_not_on_text(root.meta_model)):
        advice = "Train it with a subclass whose `compute_loss` passes what it needs."
        raise args.error(
            "model", f"is a {type(model).__name__}, which does not run on text alone ({objection}). {advice}"
        )
    if weights.adapter:
        adopt_settings(weights.adapter, args)
    check_quantize(args)
    if weights.adapter and not args.model.quantize and not args.origin.restoring:
        _warn_of_dense_base(weights.adapter.stored, "To go on from the results that it had, set model.quantize: nf4.")
    for parameter in unreached:
        parameter.requires_grad_(False)
    if not args.model.lora and not args.model.freeze:
        weights.keep_in_checkpoints(unreached)
    freeze(model, args)
    vocabulary = []
    partly_frozen = (args.model.lora or args.model.freeze) and args.model.name_or_path
    if partly_frozen and isinstance(model, PreTrainedModel) and _has_new_tokens(model, tokenizer, args, initial):
        vocabulary = vocabulary_modules(model)
        if frozen := [name for name in vocabulary if not model.get_submodule(name).weight.requires_grad]:
            logger.warning(f"model.freeze includes {frozen[0]}, so it cannot learn the new tokens. Leave it out.")
        elif args.model.lora:
            logger.info(f"Beside the adapters, {' and '.join(vocabulary)} train whole, to learn the new tokens.")
    if not args.model.lora:
        return None
    if args.model.quantize:
        weights.never_quantized = _held_whole(weights, args.model.lora.train_modules, args)
    return Lora(model, blocks, args, weights.adapter, root.source.base if root and root.source else None, vocabulary)


def prepare_frozen(weights: InitialWeights, blocks: Sequence[nn.Module], args: Recipe) -> None:
    """A frozen model in 4 bits is quantized as the trained one is, and has a stored adapter beside its weights."""
    root = weights.root
    if root is None:
        return
    if root.quantization is None:
        is_told = root.name == args.model.name_or_path and not args.model.quantize
        if root.adapter and not is_told:
            advice = "For the results that it had, run `surefoot export --merge ADAPTER OUT` and name OUT."
            _warn_of_dense_base(root.adapter.stored, advice)
        return
    if args.parallel.tensor > 1:
        problem = f"cannot divide the 4-bit weights of {root.name}."
        raise args.error("parallel.tensor", f"{problem} Use parallel.shard or parallel.context instead.")
    weights.never_quantized = _held_whole(weights, root.quantization.get("train_modules", []), args)
    if root.source is None or root.adapter is None:
        return
    root.trains_adapter = True
    own = copy.copy(args)
    own.model, own.places = replace(args.model, lora=None), {}
    adopt_settings(root.adapter, own)
    Lora(weights.model.requires_grad_(True), blocks, own, root.adapter, root.source.base)
    weights.model.eval().requires_grad_(False)


def _held_whole(weights: InitialWeights, train_modules: list[str], args: Recipe) -> set[nn.Module]:
    """The modules that an adapter's file holds as they are, even if a part of them is frozen."""
    model, root = weights.model, weights.root
    names = list(root.adapter.replaced) if root and root.adapter else []
    for pattern in train_modules:
        with suppress(UserError):  # `Lora` tells of one that matches nothing.
            names += select(dict(model.named_parameters()), [pattern], "model.lora.train_modules", "weight", args)
    return {module for name in names for module in model.get_submodule(name.rpartition(".")[0]).modules()}


def _warn_of_dense_base(adapter: StoredAdapter, advice: str) -> None:
    recipe = (adapter.files.read_json("surefoot.json") or {}).get("recipe", {})
    if recipe.get("model", {}).get("quantize"):
        logger.warning(f"{adapter.name} was trained on 4-bit weights, and now gets dense ones. {advice}")


def _has_new_tokens(model: PreTrainedModel, tokenizer: Tokenizer | None, args: Recipe, initial: ModelConfig) -> bool:
    """Whether there are tokens that the source has not learnt. They may fit in spare rows of its embedding."""
    if args.origin.legacy or not model.config.name_or_path:
        return False
    if initial.add_tokens or getattr(model.config.get_text_config(), "vocab_size", 0) > source_vocab_size(args):
        return True
    if tokenizer is None or initial.tokenizer in (None, "bytes"):
        return False
    plain = copy.copy(args)
    plain.model = replace(args.model, tokenizer=None)
    try:
        return len(text_tokenizer(tokenizer)) > len(build_tokenizer(plain))
    except (UserError, TypeError):  # the source has no tokenizer, or the family has one of its own kind
        return False
