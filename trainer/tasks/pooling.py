"""From a text's states to one vector, and the files in which sentence-transformers keeps that choice."""

import json
import logging
from typing import Literal, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from trainer import Recipe, read_model_file

logger = logging.getLogger("surefoot")

Pooling = Literal["mean", "cls", "last"]
FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def pool(states: Tensor, mask: Tensor, pooling: Pooling) -> Tensor:
    """In fp32. The padding is on the right."""
    lengths = mask.sum(1)
    if pooling == "mean":
        return states.float().masked_fill(mask[..., None] == 0, 0).sum(1) / lengths[:, None]
    places = lengths - 1 if pooling == "last" else torch.zeros_like(lengths)
    return states.take_along_dim(places[:, None, None], dim=1)[:, 0].float()


def choose_pooling(args: Recipe, config: PreTrainedConfig) -> Pooling:
    """The source model's. One whose vectors come about in another way is refused."""
    kept = getattr(config, "sentence_pooling", None)
    if kept and args.origin.checkpoint:  # The source may be gone.
        return kept
    modes = [kept or "mean"]  # The files come first: sentence-transformers saves this note whatever it pools by.
    for module in json.loads(read_model_file(args, "modules.json") or "[]"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            modes = _modes(json.loads(read_model_file(args, f"{module['path']}/config.json") or "{}"))
        if kind not in MODULES or len(modes) != 1 or modes[0] not in FLAGS:
            what = f"a {kind} module" if kind not in MODULES else f"the pooling {' and '.join(modes) or 'unknown'}"
            advice = f"To train and export it without, set task.pooling to one of {', '.join(FLAGS)}."
            raise args.error("model.name_or_path", f"has {what}, which `embedding` does not run. {advice}")
    logger.info(f"Pooling: {modes[0]}.")
    return cast(Pooling, modes[0])


def warn_of_lost_settings(args: Recipe, tokenizer: PreTrainedTokenizerBase) -> None:
    """What sentence-transformers does to a text for the source model, and neither the run nor its export will."""
    if args.origin.restoring:
        return

    def read(name: str) -> dict[str, object]:
        return json.loads(read_model_file(args, name) or "{}")

    prompts = read("config_sentence_transformers.json").get("prompts")
    has_prompts = isinstance(prompts, dict) and any(prompts.values())
    if has_prompts and not {"query_prompt", "document_prompt"} & args.task.keys():
        logger.warning(f"The model has the prompts {prompts}. To use them, set task.query_prompt and document_prompt.")
    if read("1_Pooling/config.json").get("include_prompt") is False:
        logger.warning("The model leaves a prompt's tokens out of its pooling. This run and its export pool them too.")
    if read("sentence_bert_config.json").get("do_lower_case") and tokenizer.encode("A") != tokenizer.encode("a"):
        logger.warning("The model expects lower case, but this run and its export take texts as they are.")


def sentence_transformers_files(config: PreTrainedConfig, max_seq_len: int, prompts: dict[str, str]) -> dict[str, str]:
    flags = {flag: name == config.sentence_pooling for name, flag in FLAGS.items()}
    files = {
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(MODULES.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": config.get_text_config().hidden_size, **flags},
        "sentence_bert_config.json": {"max_seq_length": max_seq_len, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": prompts, "similarity_fn_name": "cosine"},
    }
    return {name: json.dumps(value, indent=2) + "\n" for name, value in files.items()}


def _modes(settings: dict[str, object]) -> list[str]:
    """Older files have a flag for each mode, and newer ones its name."""
    names = {flag: name for name, flag in FLAGS.items()} | {"lasttoken": "last"}
    named = settings.get("pooling_mode") or [key for key in settings if "pooling_mode_" in key and settings[key]]
    return [names.get(mode, mode) for mode in (named if isinstance(named, list) else [str(named)])]
