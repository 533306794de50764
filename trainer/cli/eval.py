"""`surefoot eval`."""

import argparse
import json
from pathlib import Path

from trainer.cli.stored import check_folder, open_stored, stored_recipe
from trainer.config.schema import DebugConfig
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched


def run(options: argparse.Namespace) -> int:
    folder = Path(options.path)
    with ending_all_ranks():
        with watched((options.recipe.debug if options.recipe else DebugConfig()).hang_seconds):
            check_folder(folder)
        args = options.recipe or stored_recipe(folder, options.trainer, options.overrides)
        args.trainer = options.trainer or args.trainer
        if not args.data.named_eval_sets():
            raise args.error("data.eval", "is not set, so there is nothing to score. Add data.eval=FILE.")
        with watched(args.debug.hang_seconds):
            trainer = open_stored(folder, args)
            trainer.eval_dataloaders = trainer.build_eval_dataloaders()
            metrics = trainer.evaluate()
    if trainer.rank == 0:
        print(json.dumps(metrics))
    return 0
