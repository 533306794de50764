"""The recipe's `model` section as a transformers config, and an empty model of it."""

import copy
import dataclasses
import difflib
import functools
import logging
import re
from collections.abc import Container, Sized
from contextlib import suppress
from pathlib import Path
from typing import TypeGuard, cast

import torch
import transformers
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from trainer.aliases import Json
from trainer.config.schema import ModelConfig, Recipe
from trainer.data.tokenizer import Tokenizer, text_tokenizer
from trainer.errors import UserError
from trainer.hub.files import NotOpened
from trainer.hub.layer_configs import layer_configs
from trainer.hub.source import Source, open_source, opening, recipe_source
from trainer.model.adapter import StoredAdapter
from trainer.model.fresh import allocate
from trainer.model.quantized_source import is_nf4
from trainer.model.text_only import is_image_text
from trainer.model.untied_head import build_with_own_head, keep_untied
from trainer.model.vocabulary import needed_vocabulary, set_vocabulary

logger = logging.getLogger("surefoot")

AutoClass = type[_BaseAutoModelClass]
"""Such as `AutoModelForCausalLM`."""
DEFAULT_MAX_SEQ_LEN = 2048
# Accepted by every config without being one of its fields.
COMMON_KEYS = ("num_labels", "attn_implementation", "experts_implementation", "rope_theta", "rope_scaling", "head_dim")
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# These count positions from the pad token's id on, so that RoBERTa's 514 hold 512 tokens.
POSITIONS_AFTER_PADDING = {"roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"}
POSITIONS_AFTER_PADDING |= {"data2vec-text", "ibert", "longformer", "luke", "mpnet"}


def load_model_config(args: Recipe, tokenizer: Tokenizer | None, initial: ModelConfig) -> PreTrainedConfig | None:
    """None if the recipe names no transformers model, as for a subclass that builds its own.

    `initial` is the `model` section that the run began with, which decides how far the vocabulary grows.
    """
    if args.origin.checkpoint:
        return _read_config(args.origin.checkpoint / "config.json")
    if args.model.name_or_path:
        return _pretrained_config(args, "model.name_or_path", tokenizer, initial)
    return _new_config(args, tokenizer)


def stored_config(args: Recipe) -> Json:
    """The source model's config.json, as its file has it. Empty if there is none to open."""
    with suppress(UserError):
        if args.model.name_or_path:
            return recipe_source(args).base.read_json("config.json") or {}
    return {}


def source_vocab_size(args: Recipe) -> int:
    """Before the recipe's overrides and its tokenizer have changed it."""
    plain = copy.copy(args)
    plain.model = dataclasses.replace(args.model, config={})
    return getattr(
        _pretrained_config(plain, "model.name_or_path", None, plain.model).get_text_config(), "vocab_size", 0
    )


def _new_config(args: Recipe, tokenizer: Tokenizer | None) -> PreTrainedConfig | None:
    settings = copy.deepcopy(args.model.config)
    if "model_type" not in settings:
        return None
    model_type = settings.pop("model_type")
    if model_type not in CONFIG_MAPPING:
        hint = _nearest(str(model_type), list(CONFIG_MAPPING.keys()))
        raise args.error("model.config.model_type", f"is {model_type!r}, which transformers does not have.{hint}")
    if tokenizer is not None and "text_config" not in CONFIG_MAPPING[model_type].sub_configs:
        settings = {
            "vocab_size": len(cast(Sized, tokenizer)),
            **{key: getattr(tokenizer, key) for key in SPECIAL_IDS},
            **settings,
        }
    if "transformers_version" not in settings:  # else a whole config.json, which may hold keys of older versions
        _check_keys(args, CONFIG_MAPPING[model_type], {})
    return _construct(args, CONFIG_MAPPING[model_type], settings)


def load_other_config(
    args: Recipe, section: ModelConfig, key: str, tokenizer: Tokenizer | None, length: int, initial: ModelConfig
) -> PreTrainedConfig | None:
    """The config of a second model, which the recipe names at `key` and which must take `length` tokens."""
    other = copy.copy(args)
    other.model, other.data = section, dataclasses.replace(args.data, max_seq_len=length)
    # A copy of the trained model grows with it. Any other keeps its own vocabulary.
    is_copy = section in (args.model, initial)
    config: PreTrainedConfig | None
    if section.name_or_path:
        config = _pretrained_config(other, key, tokenizer if is_copy else None, initial)
    else:
        config = _new_config(other, tokenizer)
    if config and section.quantize:  # `Part` takes this, as it does a 4-bit source's own.
        whole = {"train_modules": section.lora.train_modules if section.lora else []}
        config.quantization_config = (getattr(config, "quantization_config", None) or {}) | whole
    choose_max_seq_len(other, config, key)
    return config


def choose_max_seq_len(args: Recipe, config: PreTrainedConfig | None, whose: str = "the model") -> int:
    text = config.get_text_config() if config else None
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return args.data.max_seq_len or DEFAULT_MAX_SEQ_LEN
    if (args.data.max_seq_len or 0) > limit:
        if not (getattr(text, "rope_parameters", None) or getattr(text, "alibi", None)):
            raise args.error("data.max_seq_len", f"is {args.data.max_seq_len}, but {whose} has {limit} positions.")
        logger.warning(f"data.max_seq_len is {args.data.max_seq_len}, beyond {whose}'s {limit} positions.")
    length = args.data.max_seq_len or min(limit, DEFAULT_MAX_SEQ_LEN)
    if text and text.model_type in POSITIONS_AFTER_PADDING:
        return min(length, limit - (getattr(text, "pad_token_id", None) or 0) - 1)
    return length


def is_causal(model: nn.Module) -> TypeGuard[PreTrainedModel]:
    """Whether it is a transformers model that predicts the next token."""
    return isinstance(model, PreTrainedModel) and model.can_generate() and not model.config.is_encoder_decoder


def empty_model(auto_class: AutoClass, config: PreTrainedConfig, args: Recipe, key: str = "model") -> PreTrainedModel:
    """A model on the meta device. The trainer streams its weights in once it is sharded."""
    if auto_class is AutoModelForCausalLM and is_image_text(config) and not args.origin.legacy:
        auto_class = AutoModelForImageTextToText
    if type(config) not in cast(Container[type], auto_class._model_mapping):
        raise args.error(
            key, f"is a {config.model_type} model, which {auto_class.__name__} cannot build. {_way(config)}"
        )
    try:
        with torch.device("meta"):
            build = functools.partial(auto_class.from_config, dtype=torch.float32, trust_remote_code=False)
            model = build_with_own_head(build, copy.deepcopy(config))
    except ImportError as error:
        raise args.error(key, f"needs a package that is missing: {' '.join(str(error).split())}") from None
    except (ValueError, AssertionError, ArithmeticError) as error:
        raise args.error(key, f"has a config that transformers cannot build: {' '.join(str(error).split())}") from None
    except (RuntimeError, TypeError) as error:
        if not re.search("overflow|negative dimension", str(error), re.IGNORECASE):
            raise
        raise args.error(key, "has a size in its config that no tensor can have. Check model.config.") from None
    if getattr(config, "attention_type", None) == "block_sparse":
        logger.warning(
            "BigBird gives up its block-sparse attention at the first short batch, until the next start, so a resumed "
            f"run may be another run. Set {key}.config.attention_type: original_full."
        )
    if config.name_or_path and not model.config.name_or_path and args.origin.legacy:
        logger.warning(
            f"This run never loaded the weights of {config.name_or_path}: Surefoot 0.1 began it from random ones. "
            "It goes on as it was. To train the published weights, start again in another output_dir."
        )
    elif config.name_or_path:  # a model that is built from a part of the config does not know where that came from
        model.config.name_or_path, model.config._commit_hash = (
            config.name_or_path,
            getattr(config, "_commit_hash", None),
        )
    for tensor in model.state_dict(keep_vars=True).values() if model.config.name_or_path else ():
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:  # some of torch's functions ignore the device
            allocate(tensor, torch.device("meta"))
    if model.can_generate() and (stored := _generation_config(args, config, key)):
        model.generation_config = stored
    return model


def _way(config: PreTrainedConfig) -> str:
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and config.is_encoder_decoder:
        return "Set trainer: seq2seq, or build it in a subclass's `build_model`."
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not config.is_encoder_decoder:
        return "Set trainer: sequence_classification, or build it in a subclass's `build_model`."
    return "Train it with a subclass that has its own `build_model` and `compute_loss`."


def _generation_config(args: Recipe, config: PreTrainedConfig, key: str) -> GenerationConfig | None:
    if config.name_or_path:
        with opening(args, key, config.name_or_path):
            source = open_source(config.name_or_path, getattr(config, "_commit_hash", None), args.origin.commits)
            path = source.find("generation_config.json")
    elif args.origin.checkpoint:
        path = args.origin.checkpoint / "generation_config.json"
    else:
        return None
    if path is None or not path.exists():
        return None
    try:
        return GenerationConfig.from_pretrained(path.parent)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {' '.join(str(error).split())} Mend or remove it.") from None


def _read_config(path: Path | None) -> PreTrainedConfig:
    if path is None:
        raise NotOpened("it has no config.json.")
    try:
        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # configs raise several kinds of error for a bad value
        raise NotOpened(str(error).strip().splitlines()[0]) from None
    keep_untied(config, PreTrainedConfig.get_config_dict(path)[0])
    config.name_or_path = ""
    return config


def _pretrained_config(args: Recipe, key: str, tokenizer: Tokenizer | None, initial: ModelConfig) -> PreTrainedConfig:
    name, settings = str(args.model.name_or_path), copy.deepcopy(args.model.config)
    source = recipe_source(args, key)
    with opening(args, key, name):
        path = source.find("config.json")
        config = _read_config(path)
        if source.adapter:  # Only the base knows how it is stored, and it may not be the one that was trained on.
            vars(config).pop("quantization_config", None)
            if of_base := (source.base.read_json("config.json") or {}).get("quantization_config"):
                config.quantization_config = of_base
    if (quantization := getattr(config, "quantization_config", None)) and not is_nf4(quantization):
        only = "Of quantized weights, only bitsandbytes' NF4 can be read."
        if source.adapter:
            advice = "Name the unquantized model as base_model_name_or_path in its adapter_config.json."
            raise args.error(key, f"is an adapter for {source.base.name}, which is quantized. {advice} {only}")
        raise args.error(key, f"is {name!r}, which is quantized. Name the unquantized model. {only}")
    if source.adapter:
        _fit_adapter(config, source)
    if settings and path:
        # Built anew from the file's own values, so that what a config derives from them follows the overrides.
        stored = config.to_dict() if source.adapter else PreTrainedConfig.get_config_dict(path)[0]
        _check_keys(args, type(config), stored)
        config = _construct(args, type(config), _merged(stored, settings))
    tokenizer = None if tokenizer is None else text_tokenizer(tokenizer)
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and not args.origin.legacy:
        set_vocabulary(config, needed_vocabulary(initial, config, tokenizer))
    config.name_or_path, config._commit_hash = name, source.named.commit
    return config


def _fit_adapter(config: PreTrainedConfig, source: Source) -> None:
    assert source.adapter is not None
    adapter = StoredAdapter(source.adapter)
    if (classes := adapter.count_classes()) and classes != config.num_labels:
        config.num_labels = classes
    with torch.device("meta"):
        outline = adapter.auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
    adapter.fit_config(config, outline)
    # Our adapters' own config names the architecture that was trained, which may have a new head.
    config.architectures = (source.base.read_json("config.json") or {}).get("architectures")


def _merged(base: Json, changes: Json) -> Json:
    nested = {key for key in changes if isinstance(base.get(key), dict) and isinstance(changes[key], dict)}
    return {**base, **changes, **{key: _merged(base[key], changes[key]) for key in nested - {"id2label", "label2id"}}}


def _construct(args: Recipe, config_class: type[PreTrainedConfig], values: Json) -> PreTrainedConfig:
    try:
        config = config_class(**values)
    except Exception as error:  # configs raise several kinds of error for a bad value
        raise args.error("model.config", f"is refused by transformers: {' '.join(str(error).split())}") from None
    keep_untied(config, values)
    text = config.get_text_config()
    for layer in layer_configs(config):
        heads, key_heads = (getattr(layer, f"num_{kind}_heads", None) for kind in ("attention", "key_value"))
        if isinstance(heads, int) and isinstance(key_heads, int) and (key_heads < 1 or heads % key_heads):
            fitting = ", ".join(str(count) for count in range(1, min(heads, 1024) + 1) if heads % count == 0)
            problem = f"is {key_heads}, which does not divide the {heads} attention heads. Set it to one of {fitting}."
            raise args.error(f"model.config.{'' if text is config else 'text_config.'}num_key_value_heads", problem)
    return config


def _check_keys(args: Recipe, config_class: type[PreTrainedConfig], stored: Json) -> None:
    """transformers keeps an unknown key without a word, so a misspelt size would train the default one."""
    known = {field.name for field in dataclasses.fields(config_class)} | {*config_class.attribute_map, *stored}
    known |= {"model_type", "tie_word_embeddings", *COMMON_KEYS, *SPECIAL_IDS}
    for key in args.model.config:
        if key not in known and not hasattr(config_class, key):
            problem = f"is not a setting of {config_class.model_type} models.{_nearest(key, sorted(known))}"
            raise args.error(f"model.config.{key}", problem)


def _nearest(word: str, choices: list[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, choices, n=1))
