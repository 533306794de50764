"""The output layer of T5 1.1, flan-T5 and mT5, which is not their embedding although their config class says so.

transformers ties the two whatever config.json says, and parts them again when it finds different stored values.
Weights that are streamed into a sharded model come too late for that, so here the file's word counts.
"""

from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.aliases import Json

ALWAYS_TIED = ("t5", "mt5", "umt5", "longt5")


def keep_untied(config: PreTrainedConfig, values: Json) -> None:
    """`values` are those that `config` was made from."""
    if config.model_type in ALWAYS_TIED and values.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False


def build_with_own_head(
    build: Callable[[PreTrainedConfig], PreTrainedModel], config: PreTrainedConfig
) -> PreTrainedModel:
    """The encoder and the decoder share one embedding all the same, which an untied config would not give them."""
    if config.model_type not in ALWAYS_TIED or config.tie_word_embeddings:
        return build(config)
    config.tie_word_embeddings = True
    model = build(config)
    model.config.tie_word_embeddings = False
    if model.all_tied_weights_keys.pop("lm_head.weight", None):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model
