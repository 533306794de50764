"""`surefoot prepare`: build the token cache ahead of a run."""

import argparse

from trainer.build_options import BuildOptions, Stage
from trainer.tasks import build_partly


def run(options: argparse.Namespace) -> int:
    recipe = options.recipe
    trainer = build_partly(recipe, BuildOptions(Stage.TOKENIZER))
    trainer.build_dataset(recipe.data.train, train=True)
    for spec in recipe.data.named_eval_sets().values():
        trainer.build_dataset(spec, train=False)
    if recipe.eval.metrics and not trainer.has_rollout:
        trainer.open_prompt_sets()
    print("The data is ready." + (" Streamed data has no cache: its first rows were checked." * recipe.data.streaming))
    return 0
