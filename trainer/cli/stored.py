"""A trainer with the weights of a checkpoint or an export, and no run around it."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path

from trainer.base import BaseTrainer
from trainer.build_options import BuildOptions, Stage
from trainer.checkpoint.model_state import load_weights
from trainer.checkpoint.places import relocate_sources
from trainer.checkpoint.provenance import read_about
from trainer.config import Recipe, from_dict, load_config, to_dict
from trainer.config.dump import escape
from trainer.config.origin import Origin
from trainer.config.schema import ParallelConfig
from trainer.errors import UserError
from trainer.export.read import load_export
from trainer.model.checksums import warn_of_changed_weights
from trainer.model.stop_tokens import restore_stop_tokens
from trainer.parallel.distributed import init_distributed
from trainer.storage.manifest import MANIFEST
from trainer.storage.ownership import ABOUT, About
from trainer.storage.storage import verify
from trainer.tasks import BUILT_IN, build_partly


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or any(folder.glob("*.distcp"))


def stored_recipe(folder: Path, target: str | None, overrides: Sequence[str] = ()) -> Recipe:
    """The recipe in `folder`, less all that only training needs. It gets to name no code to import."""
    if not (folder / ABOUT).exists():
        raise UserError(f"{folder} holds no recipe, so it is not a Surefoot checkpoint or export.")
    about = read_about(folder)
    args = from_dict(about["recipe"])
    relocate_sources(args, about, folder)
    if args.trainer in BUILT_IN and about.get("own_class") and target is None:
        name = about["own_class"]
        raise UserError(f"{folder} was trained by the class {name}. Say where it is: --trainer path/file.py:{name}")
    if target is None and args.trainer not in BUILT_IN:
        advice = f"If you trust that code, add --trainer {args.trainer}"
        raise UserError(f"{folder} was trained by {args.trainer}, and Surefoot runs no code on its word. {advice}")
    args.trainer, args.callbacks, args.parallel = target or args.trainer, {}, ParallelConfig()
    args.tensorboard.enabled = args.wandb.enabled = args.mlflow.enabled = False
    names = [Path(path).absolute().name for path in args.checkpoint.extra_files]
    args.checkpoint.extra_files = [str(folder / name) for name in names if (folder / name).exists()]
    if any(re.match(r"\W*data\.eval[=.]", override) for override in overrides):
        args.data.eval_fraction = 0.0  # The set that is named takes the place of the run's own split.
    return load_config(escape(to_dict(args)), overrides) if overrides else args


def open_stored(folder: Path, args: Recipe, stage: Stage = Stage.FROZEN_MODELS) -> BaseTrainer:
    try:
        return _open(folder, args, stage)
    except UserError as error:
        if missing := re.search(r"(model\.name_or_path|task\.\S+) is .*(could not be opened|no tokenizer)", str(error)):
            raise UserError(
                f"{str(error).rstrip('.')}. If it has moved, add {missing[1]}=FOLDER to the command."
            ) from None
        raise


def _open(folder: Path, args: Recipe, stage: Stage) -> BaseTrainer:
    args.train.compile = False
    if args.train.precision == "fp8" and stage < Stage.FROZEN_MODELS:  # An export multiplies nothing, on any GPU.
        args.train.precision = "bf16"
    asked = copy.deepcopy(args.model)
    options = BuildOptions(stage, initial_model=asked)
    about = read_about(folder) if (folder / ABOUT).exists() else {}
    if about:  # a family may have settled something there, such as the order of its classes
        stored = from_dict(about["recipe"])
        if stored.trainer.rpartition(":")[2] == args.trainer.rpartition(":")[2]:  # the class's file may have moved
            stored.task.pop("rewards", None)  # They name code.
            args.task = {**stored.task, **args.task}
        args.model.lora, args.model.freeze = stored.model.lora, stored.model.freeze
        if "model.quantize" not in args.places:
            args.model.quantize = stored.model.quantize
        args.model.add_tokens, args.origin = stored.model.add_tokens, Origin.from_about(about)
    if (folder / "tokenizer_config.json").exists():
        args.model.tokenizer, args.data.chat_template = str(folder), None
    if not is_checkpoint(folder):
        trainer = _open_export(folder, args, about, options)
        args.model.tokenizer = asked.tokenizer  # A merged model's recipe must not name its adapter's folder.
        # Not the lineage, by which a merged model would pass for a copy of its adapter and might replace it.
        trainer.state.global_step = about.get("step", 0)
        trainer.state.tokens_seen = about.get("tokens_seen", 0)
        trainer.state.tracker_ids = about.get("tracker_ids", {})
        trainer.data_fingerprint = about.get("data_fingerprint")
        return trainer
    if (folder / "config.json").exists() and not about["frozen"]:
        args.origin.checkpoint = folder  # It has every weight, so the source model is not needed.
    trainer = build_partly(args, options)
    load_weights(trainer.provenance, folder)
    restore_stop_tokens(trainer.model, folder)
    args.model = asked
    return trainer


def _open_export(folder: Path, args: Recipe, about: About, options: BuildOptions) -> BaseTrainer:
    is_adapter = (folder / "adapter_config.json").exists()
    if not is_adapter:
        args.model.lora = args.model.quantize = None
    # An adapter that the recipe's own source is under can be given that source's new place. Others name their base.
    if (folder / "config.json").exists() or (is_adapter and (not about or about.get("continues"))):
        args.model.name_or_path, args.model.revision, args.model.config = str(folder), None, {}
        args.origin.restoring = False
        return build_partly(args, options)
    trainer = build_partly(args, options)
    load_export(trainer.parallel_model, folder, trainer.export_weights)
    restore_stop_tokens(trainer.model, folder / "base")
    return trainer


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise UserError(f"{folder}: there is no such folder.")
    world = init_distributed()
    if not is_checkpoint(folder):
        warn_of_changed_weights(folder, world.rank, world.size)
    elif damage := verify(folder, world):
        raise UserError(f"{folder} is damaged: {damage}.")
