"""`surefoot export`."""

import argparse

from trainer.build_options import Stage
from trainer.cli.merge import Merger, merging_recipe
from trainer.cli.stored import check_folder, is_checkpoint, open_stored, stored_recipe
from trainer.config.schema import DebugConfig
from trainer.errors import UserError, local_path
from trainer.run.failure import ending_all_ranks
from trainer.run.watchdog import watched
from trainer.storage.bucket.fetch import local_copy, place_for
from trainer.storage.ownership import ABOUT
from trainer.urls import clean_url, is_bucket_url


def run(options: argparse.Namespace) -> int:
    is_url = is_bucket_url(options.out)
    out = place_for(clean_url(options.out, "OUT")) if is_url else local_path(options.out, "OUT", takes_buckets=True)
    with ending_all_ranks(), watched(DebugConfig().hang_seconds):
        folder = local_copy(options.checkpoint, "CHECKPOINT")
        check_folder(folder)
    is_adapter = (folder / "adapter_config.json").exists()
    if is_adapter and not options.merge:
        raise UserError(f"{folder} is an adapter, which is an export already. To merge it into its base, add --merge.")
    if is_adapter and out.exists() and out.samefile(folder):
        raise UserError(f"{out} is the adapter that is to be merged, so it is left alone. Name a new folder.")
    if not is_adapter and not is_checkpoint(folder):
        raise UserError(f"{folder} is not a checkpoint or an adapter. Name a folder such as RUN/checkpoints/step_100.")
    is_foreign = is_adapter and not (folder / ABOUT).exists()
    if is_foreign and options.overrides:
        raise UserError(f"{folder} has no recipe for {options.overrides[0]} to change. Edit its adapter_config.json.")
    args = merging_recipe(folder) if is_foreign else stored_recipe(folder, options.trainer, options.overrides)
    args.checkpoint.hf_dtype = options.dtype or args.checkpoint.hf_dtype
    if options.merge and args.model.lora is None:
        raise UserError(f"{folder} was trained without LoRA, so there is nothing for --merge to merge.")
    with ending_all_ranks(), watched(args.debug.hang_seconds):
        trainer = Merger(args) if is_foreign else open_stored(folder, args, Stage.TRAINED_MODEL)
        if options.merge and trainer.lora:
            trainer.lora.merge = True
        trainer.export(options.out)
    return 0
