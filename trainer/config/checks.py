"""Checks that look at more than one key."""

import dataclasses
import os
from typing import Any

from trainer.config.limits import check_limits
from trainer.config.schema import Recipe
from trainer.urls import find_url_problem, is_bucket_url

_OPTIMIZER_OF = {"betas": "adamw", "eps": "adamw", "momentum": "sgd"}
TAKEN_NAMES = ("loss", "reward", "step", "name", "logged_by", "origin", "prompt", "completion", "reference")
"""By a record's own figures, or by the other columns of samples.jsonl."""


def check_recipe(recipe: Recipe) -> None:
    _check_required(recipe)
    _check_buckets(recipe)
    check_limits(recipe)
    _check_training(recipe)
    _check_activations(recipe)
    _check_evaluation(recipe)
    for name, entry in recipe.callbacks.items():
        if not isinstance(entry, dict) or not isinstance(entry.get("_target_"), str):
            example = f"{name}: {{_target_: path/file.py:Class}}"
            raise recipe.error(f"callbacks.{name}", f"needs a `_target_` that names its class, as in `{example}`.")
    for position, path in enumerate(recipe.checkpoint.extra_files):
        if not os.path.exists(path):
            raise recipe.error(f"checkpoint.extra_files.{position}", f"is {path!r}, which does not exist.")
    _run_own_checks(recipe, recipe)


def _has_own_trainer(recipe: Recipe) -> bool:
    """A user's class may build its own model and datasets."""
    return ":" in recipe.trainer


def _check_required(recipe: Recipe) -> None:
    if not recipe.output_dir.strip():
        raise recipe.error("output_dir", "is empty. Name the run folder, such as outputs/run.")
    if not (recipe.model.name_or_path or recipe.model.config or recipe.model.tokenizer or _has_own_trainer(recipe)):
        way = "model.name_or_path to a hub name or a folder, or model.config to train from scratch"
        raise recipe.error("model", f"is required. Set {way}.")
    if not recipe.data.train and not _has_own_trainer(recipe):
        raise recipe.error("data.train", "is required. Set it to a file, a glob, a folder or a hub name.")


def _check_buckets(recipe: Recipe) -> None:
    for key, place in {"output_dir": recipe.output_dir, "checkpoint.load_path": recipe.checkpoint.load_path}.items():
        if is_bucket_url(place) and (problem := find_url_problem(str(place))):
            raise recipe.error(key, problem)
    has_server = recipe.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if is_bucket_url(recipe.output_dir) and recipe.mlflow.enabled and not has_server:
        raise recipe.error("mlflow.tracking_uri", "is required, since MLflow's own database cannot live in a bucket.")


def _check_training(recipe: Recipe) -> None:
    if recipe.train.max_steps is not None and recipe.train.num_epochs is not None:
        raise recipe.error("train.num_epochs", "and train.max_steps both set the length of the run. Keep one.")
    if recipe.train.exact and recipe.train.compile:
        problem = "picks its kernels by the first sizes that each rank meets, so it cannot give train.exact's bits."
        raise recipe.error("train.compile", f"{problem} Set one of the two to false.")
    if recipe.scheduler.warmup_steps and recipe.scheduler.warmup_ratio:
        raise recipe.error("scheduler.warmup_ratio", "and scheduler.warmup_steps both set the warm-up. Set one to 0.")
    if recipe.ema.decay == 1:
        raise recipe.error("ema.decay", "is 1, so the average would never leave the initial weights. Try 0.999.")
    for number, group in enumerate(recipe.optimizer.groups):
        if not group.params:
            raise recipe.error(f"optimizer.groups.{number}", "names no weights. Give it params, such as [lm_head].")
    if recipe.train.precision == "fp8" and recipe.model.quantize:
        problem = "is fp8, but model.quantize has the same layers multiply in bf16, from 4-bit weights."
        raise recipe.error("train.precision", f"{problem} Set train.precision=bf16, or leave out model.quantize.")
    optimizer = recipe.optimizer.name.lower()
    kind = optimizer.removesuffix("_8bit")
    for name, owner in _OPTIMIZER_OF.items():
        if kind in _OPTIMIZER_OF.values() and kind != owner and getattr(recipe.optimizer, name) is not None:
            problem = f"is for {owner}, but optimizer.name is {optimizer}. Remove it, or set it to null."
            raise recipe.error(f"optimizer.{name}", problem)


def _check_activations(recipe: Recipe) -> None:
    train = recipe.train
    if "activations" in train.offload and not train.activation_checkpointing:
        problem = "has activations, which moves what checkpointed blocks keep. Set train.activation_checkpointing=true."
        raise recipe.error("train.offload", problem)
    if train.activation_checkpointing == "selective" and train.compile:
        problem = "is selective, but train.compile's code reuses the memory of the results that it would keep."
        raise recipe.error("train.activation_checkpointing", f"{problem} Set it to true, or train.compile to false.")


def _check_evaluation(recipe: Recipe) -> None:
    if not recipe.data.named_eval_sets() and not _has_own_trainer(recipe):
        for name, default in vars(Recipe().eval).items():
            if getattr(recipe.eval, name) != default:
                problem = "is set, but there is nothing to evaluate on. Set data.eval or data.eval_fraction."
                raise recipe.error(f"eval.{name}", problem)
    for name in recipe.eval.metrics:
        if name in TAKEN_NAMES or "/" in name or not name.strip():
            problem = f"needs another name: one without a slash, and none of {', '.join(TAKEN_NAMES)}."
            raise recipe.error(f"eval.metrics.{name}", problem)
    if recipe.generation.min_new_tokens > recipe.generation.max_new_tokens:
        raise recipe.error("generation.min_new_tokens", "is above generation.max_new_tokens. Lower it.")
    for name in ("patience", "greater_is_better"):
        if getattr(recipe.eval, name) is not None and recipe.eval.best_metric is None:
            raise recipe.error(f"eval.{name}", "needs a metric to watch. Set eval.best_metric, such as eval/loss.")


def _run_own_checks(parent: Any, recipe: Recipe) -> None:
    for field in dataclasses.fields(parent):
        section = getattr(parent, field.name)
        if dataclasses.is_dataclass(section):
            if callable(check := getattr(section, "check", None)):
                check(recipe)
            _run_own_checks(section, recipe)
