"""`surefoot train`."""

import argparse

from trainer.build_options import BuildOptions
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched
from trainer.tasks import build_partly


def run(options: argparse.Namespace) -> int:
    with ending_all_ranks():
        with watched(options.recipe.debug.hang_seconds):
            trainer = build_partly(options.recipe, BuildOptions(trains_at_once=True))
        trainer.train()
    return 0
