"""What some encoder-decoders need: a start token, care with LayerDrop, and the tokens that name languages."""

import logging

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from trainer import Recipe


def as_encoder_decoder(config: PreTrainedConfig | None, args: Recipe) -> PreTrainedConfig:
    if config is None or not config.is_encoder_decoder:
        raise args.error("model", "must have an encoder and a decoder. For a decoder, set trainer: causal_lm")
    if config.model_type.endswith("t5") and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id  # A new config lacks what all published ones have.
    return config


def drops_layers(model: nn.Module) -> bool:
    return any(getattr(module, "layerdrop", 0) for module in model.modules())


def check_layerdrop(model: nn.Module, args: Recipe) -> None:
    if not drops_layers(model):
        return
    advice = "Set model.config: {encoder_layerdrop: 0.0, decoder_layerdrop: 0.0}"
    if args.train.activation_checkpointing:
        raise args.error("train.activation_checkpointing", f"does not work with LayerDrop. {advice}")
    logging.getLogger("surefoot").info(f"With LayerDrop, ranks gather all layers at once. {advice} to save memory.")


def set_languages(tokenizer: PreTrainedTokenizerBase, source: str | None, target: str | None, args: Recipe) -> None:
    """Left alone, such a tokenizer would mark every completion as English."""
    if not hasattr(tokenizer, "src_lang"):
        if source or target:
            key = "task.src_lang" if source else "task.tgt_lang"
            raise args.error(key, f"is set, but a {type(tokenizer).__name__} has no language tokens. Remove it.")
        return
    for name, given in (("src_lang", source), ("tgt_lang", target)):
        code = given or getattr(tokenizer, name, None)
        if not _has_language(tokenizer, code):
            problem = f"is {code!r}, but must be" if code else "is missing. It must be"
            known = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.all_special_tokens[-3:]
            raise args.error(
                f"task.{name}", f"{problem} one of the tokenizer's languages, such as {next(iter(known))}."
            )
        setattr(tokenizer, name, code)
        tokenizer.init_kwargs[name] = code  # which an export saves


def start_in_target_language(generation: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """A completion begins with its language. Or, for the first mBART, it ends with it, and the decoder starts there."""
    if not hasattr(tokenizer, "src_lang"):
        return
    frame = tokenizer(text_target="")["input_ids"]
    if frame[-1] != tokenizer.eos_token_id:
        generation.decoder_start_token_id = frame[-1]
    elif len(frame) > 1:
        generation.forced_bos_token_id = frame[0]


def _has_language(tokenizer: PreTrainedTokenizerBase, code: str | None) -> bool:
    return code is not None and (code in getattr(tokenizer, "lang_code_to_id", ()) or code in tokenizer.get_vocab())
