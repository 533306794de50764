"""A model's processor: for images and text, with the recipe's tokens and chat template, or for images alone."""

import os
from collections.abc import Mapping

import transformers
from transformers import AutoProcessor, BaseImageProcessor, PreTrainedConfig, ProcessorMixin

from trainer.aliases import Json
from trainer.config import Recipe, require_extra
from trainer.data.tokenizer import add_tokens, build_tokenizer, text_tokenizer, tokenizer_files
from trainer.hub.files import ModelFiles
from trainer.hub.source import opening, recipe_source

IMAGE_SETTINGS = "preprocessor_config.json"


def build_processor(args: Recipe) -> ProcessorMixin:
    """That of `model.tokenizer`, or else of the model."""
    require_extra("PIL", "pillow", f"trainer: {args.trainer}")
    is_named = args.model.tokenizer or args.model.name_or_path or args.model.config.get("model_type")
    tokenizer = build_tokenizer(args) if is_named else None
    if tokenizer is None or not tokenizer.name_or_path:
        raise args.error("model", "needs a name_or_path or a tokenizer with a processor for images.")
    try:
        processor = AutoProcessor.from_pretrained(tokenizer.name_or_path, revision=tokenizer_files(args).commit)
    except (OSError, ValueError, ImportError) as error:
        raise args.error("model", f"has no processor that loads: {' '.join(str(error).split())}") from None
    if not hasattr(processor, "image_processor"):
        raise args.error("model", f"is {tokenizer.name_or_path}, which has no processor for images.")
    if args.data.chat_template or not processor.chat_template:
        processor.chat_template = tokenizer.chat_template
    add_tokens(args, text_tokenizer(processor))
    text_tokenizer(processor).pad_token = tokenizer.pad_token or tokenizer.eos_token
    return processor


def build_image_processor(args: Recipe, config: PreTrainedConfig, settings: Mapping[str, object]) -> BaseImageProcessor:
    """The model's own, or without a source model the default for its type. `settings` are those of `task.processor`.

    It always works with pillow: torchvision resizes a little differently, and a run must not depend on having it.
    """
    require_extra("PIL", "pillow", f"trainer: {args.trainer}")
    stored = _stored_settings(args)
    if stored is None and args.model.name_or_path and not args.origin.checkpoint:
        advice = "Save the model's image processor into that folder, with its `save_pretrained`."
        raise args.error("model.name_or_path", f"is {args.model.name_or_path}, which has no {IMAGE_SETTINGS}. {advice}")

    def load(changes: Mapping[str, object]) -> BaseImageProcessor:
        values = {**(stored or {}), **changes}
        return transformers.AutoImageProcessor.from_pretrained(  # Given these, it reads no file.
            os.curdir, config=config, processor_config=values, backend="pil", trust_remote_code=False
        )

    try:
        known = {*(own := load({})).to_dict(), *own.valid_kwargs.__annotations__}
    except (ValueError, TypeError, ImportError) as error:
        raise args.error("model", f"has no image processor that loads: {' '.join(str(error).split())}") from None
    for key in sorted(settings.keys() - known):
        raise args.error(f"task.processor.{key}", f"is not a setting of {own.to_dict()['image_processor_type']}.")
    try:
        return load(settings)
    except (ValueError, TypeError) as error:
        raise args.error("task.processor", f"is refused by transformers: {' '.join(str(error).split())}") from None


def _stored_settings(args: Recipe) -> Json | None:
    places = []
    if args.origin.checkpoint:
        places = [ModelFiles(str(args.origin.checkpoint))]
    elif args.model.name_or_path:
        source = recipe_source(args)
        places = [source.named, source.base]
    with opening(args, "model.name_or_path", str(args.model.name_or_path)):
        for files in places:
            nested = (files.read_json("processor_config.json") or {}).get("image_processor")
            if (settings := nested or files.read_json(IMAGE_SETTINGS)) is not None:
                return settings
    return None
