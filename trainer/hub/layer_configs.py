"""Settings that may differ from layer to layer, as Gemma 4's heads do. transformers refuses them of a whole config."""

from transformers import PreTrainedConfig


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """The language model's, for each layer. Where all are alike, just one."""
    text = config.get_text_config()
    return list(text.per_layer_config) if text.is_heterogeneous else [text]
