"""`surefoot prepare`: build the token cache, and a large data set's order, ahead of a run."""

import argparse

from trainer.build_options import BuildOptions, Stage
from trainer.data import stored_arrays
from trainer.data.datasets import IndexedDataset
from trainer.data.steps import IndexedSteps
from trainer.tasks import build_partly


def run(options: argparse.Namespace) -> int:
    recipe = options.recipe
    trainer = build_partly(recipe, BuildOptions(Stage.TOKENIZER))
    dataset = trainer.build_dataset(recipe.data.train, train=True)
    if isinstance(dataset, IndexedDataset) and len(dataset) > stored_arrays.STORED_ABOVE:
        steps = trainer.build_dataloader(recipe.data.train, train=True).steps
        if isinstance(steps, IndexedSteps):
            steps.plan(0)
            steps.count_steps(1 if recipe.train.max_steps else recipe.train.num_epochs or 1)
    for spec in recipe.data.named_eval_sets().values():
        trainer.build_dataset(spec, train=False)
    if recipe.eval.metrics and not trainer.has_rollout:
        trainer.open_prompt_sets()
    print("The data is ready." + (" Streamed data has no cache: its first rows were checked." * recipe.data.streaming))
    return 0
