"""`surefoot eval`."""

import argparse
import json
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from trainer.base import BaseTrainer
from trainer.checkpoint.provenance import read_about
from trainer.cli.stored import check_folder, open_stored, stored_recipe
from trainer.config.functions import METRICS, REWARDS, named_functions
from trainer.config.schema import DebugConfig, Recipe
from trainer.errors import UserError
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched
from trainer.step.samples import decode_rows
from trainer.storage.bucket.fetch import local_copy
from trainer.storage.ownership import ABOUT


def run(options: argparse.Namespace) -> int:
    with ending_all_ranks():
        with watched((options.recipe.debug if options.recipe else DebugConfig()).hang_seconds):
            folder = local_copy(options.path, "PATH")
            check_folder(folder)
        args = options.recipe or stored_recipe(folder, options.trainer, options.overrides)
        args.trainer = options.trainer or args.trainer
        if not args.data.named_eval_sets():
            raise args.error("data.eval", "is not set, so there is nothing to score. Add data.eval=FILE.")
        if not options.recipe:
            _refuse_stored_functions(args, options.overrides, folder)
        if options.samples:
            args.logging.max_samples = sys.maxsize
        with watched(args.debug.hang_seconds):
            trainer = open_stored(folder, args)
            if options.samples and not (args.eval.metrics or trainer.has_rollout):
                raise UserError("--samples lists the answers that eval.metrics scores. Add eval.metrics.em=exact_match")
            trainer.eval_dataloaders = trainer.build_eval_dataloaders()
            if args.data.eval_fraction:
                _warn_of_another_split(trainer, folder)
            metrics = trainer.evaluate()
    if trainer.rank == 0:
        print(json.dumps(metrics), flush=True)
        if options.samples:
            _write_samples(trainer, options.samples)
    return 0


def _refuse_stored_functions(args: Recipe, overrides: Sequence[str], folder: Path) -> None:
    """A folder may come from anyone, so only the command can name code to run."""
    stored = named_functions(args, METRICS) | named_functions(args, REWARDS)
    for key, target in stored.items():
        if not any(re.search(rf"[=\s'\"]{re.escape(target)}($|[\s,}}'\"])", override) for override in overrides):
            entry = key.removesuffix("._target_")
            ways = f"If you trust that code, add {key}={target}. To leave it out, add {entry}=null"
            raise UserError(f"{folder} was scored by {target}, and Surefoot runs no code on its word. {ways}")


def _write_samples(trainer: BaseTrainer, path: Path) -> None:
    with path.open("x", encoding="utf-8") as file:
        for name, rows in decode_rows(trainer.record.pending_samples).items():
            file.writelines(json.dumps({"name": name, **row}) + "\n" for row in rows)


def _warn_of_another_split(trainer: BaseTrainer, folder: Path) -> None:
    trained_on = read_about(folder).get("data_fingerprint") if (folder / ABOUT).exists() else None
    if trained_on and trained_on != trainer.build_dataloader(trainer.args.data.train, train=True).fingerprint:
        logging.getLogger("surefoot").warning(
            f"data.train, data.eval_fraction and train.seed do not give the examples that {folder} was trained on, "
            "so it may have seen the rows that are held out now."
        )
