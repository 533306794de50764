"""Recipes: from YAML and overrides to typed dataclasses, and back. Nothing here imports torch."""

from trainer.config.dump import to_dict as to_dict
from trainer.config.dump import to_yaml as to_yaml
from trainer.config.extras import require_extra as require_extra
from trainer.config.imports import import_target as import_target
from trainer.config.load import from_dict as from_dict
from trainer.config.load import load_config as load_config
from trainer.config.parse import parse_section as parse_section
from trainer.config.schema import ModelConfig as ModelConfig
from trainer.config.schema import Recipe as Recipe
