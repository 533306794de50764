"""`surefoot eval`."""

import argparse
import json
import logging
from pathlib import Path

from trainer.base import BaseTrainer
from trainer.checkpoint.provenance import read_about
from trainer.cli.stored import check_folder, open_stored, stored_recipe
from trainer.config.schema import DebugConfig
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched
from trainer.storage.ownership import ABOUT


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
            if args.data.eval_fraction:
                _warn_of_another_split(trainer, folder)
            metrics = trainer.evaluate()
    if trainer.rank == 0:
        print(json.dumps(metrics))
    return 0


def _warn_of_another_split(trainer: BaseTrainer, folder: Path) -> None:
    trained_on = read_about(folder).get("data_fingerprint") if (folder / ABOUT).exists() else None
    if trained_on and trained_on != trainer.build_dataloader(trainer.args.data.train, train=True).fingerprint:
        logging.getLogger("surefoot").warning(
            f"data.train, data.eval_fraction and train.seed do not give the examples that {folder} was trained on, "
            "so it may have seen the rows that are held out now."
        )
