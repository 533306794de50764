"""What a run takes from outside itself: the source model, frozen models, and the user's code.

A checkpoint knows each by its content, so a resume accepts the same thing from any place, and no other.
"""

import copy
import filecmp
import functools
import hashlib
import inspect
import logging
import os
from contextlib import suppress
from pathlib import Path

from transformers import AutoTokenizer

from trainer.aliases import Json, StateDict
from trainer.checkpoint.changes import START_ANEW, Changes, check_changed_examples, compare_recipes
from trainer.checkpoint.lineage import read_lineage
from trainer.checkpoint.places import describe_places
from trainer.checkpoint.provenance import Provenance
from trainer.config import ModelConfig, Recipe, from_dict, import_target
from trainer.config.functions import REWARDS, named_functions
from trainer.data.tokenizer import text_tokenizer
from trainer.errors import UserError
from trainer.model.config import stored_config
from trainer.model.digests import SourceDigests
from trainer.storage.ownership import About

logger = logging.getLogger("surefoot")

NO_WEIGHTS = hashlib.sha256().hexdigest()
"""The digest of a frozen model that the user's code has loaded itself."""


class Sources:
    """As they were when the run began. They may be edited or deleted while it goes on."""

    def __init__(self, provenance: Provenance, code: dict[str, str | None]) -> None:
        """`code` is from `digest_code`."""
        self.provenance = provenance
        self.args = provenance.args
        self.config = _source_config(provenance)
        self.code = code
        self.places = describe_places(self.args)
        self.first_fingerprint: str | None = None
        """Of the weights that the run's first step began from, if a checkpoint has said."""

    @functools.cached_property
    def frozen_configs(self) -> dict[str, Json]:
        return {name: _read_config(self.args, ModelConfig(at)) for name, at in _frozen_names(self.provenance).items()}

    def describe(self) -> About:
        """For a checkpoint's `surefoot.json`."""
        provenance = self.provenance
        return {
            "lineage": provenance.lineage.to_dict(),
            "frozen_models": {name: model.digest for name, model in provenance.frozen.items()},
            "frozen_configs": self.frozen_configs,
            "source_config": self.config,
            "source_fingerprint": self.first_fingerprint or provenance.model.weights.fingerprint,
            "code": self.code,
            "places": self.places,
        }

    def state_dict(self) -> StateDict:
        """For this rank's file: each model's digests, with what will show cheaply that they still hold."""
        trained = self.provenance.model.weights.digests
        return {
            name: {
                "evidence": digests.evidence(),
                "frozen": digests.frozen,
                "fingerprint": digests.fingerprint if digests is trained else None,
            }
            for name, digests in self._digests().items()
        }

    def recognise(self, saved: StateDict) -> None:
        """Take from `state_dict` the digests that still hold, in place of reading whole models on every rank.

        All ranks call this together. In another layout their parts of the frozen weights differ, so those are read.
        """
        world = self.provenance.model.dims.world
        for name, digests in self._digests().items():
            stored, evidence = saved.get(name, {}), digests.evidence()
            kinds = ("frozen", "fingerprint")
            agreed = world.all_gather_numbers([stored.get("evidence", {}).get(k) == evidence[k] for k in kinds])
            digests.adopt(*(stored[kind] if all(same) else None for kind, same in zip(kinds, agreed, strict=True)))

    def _digests(self) -> dict[str, SourceDigests]:
        frozen = {f"frozen.{name}": model.weights.digests for name, model in self.provenance.frozen.items()}
        return {"model": self.provenance.model.weights.digests, **frozen}

    def check_same_run(self, about: About, folder: Path) -> tuple[Changes, Changes]:
        """Refuse another run's checkpoint. Returns the recipe's changes, and apart those that only move a source."""
        moved = self._find_moved(about, folder)
        changes = compare_recipes(self.args, _with_new_values(about["recipe"], moved), folder)
        if about["data_fingerprint"] != self.provenance.data_fingerprint:
            check_changed_examples(self.args, about["recipe"], about["step"], folder)
        check_sources(self.provenance, about, folder)
        return changes, moved

    def _find_moved(self, about: About, folder: Path) -> Changes:
        """The keys that name the same thing as in the checkpoint in another way, with their old and new values."""
        old, args = about["recipe"], self.args
        moved: Changes = {}
        was = {key: old["model"].get(key) for key in ("name_or_path", "revision")}
        if was != {key: getattr(args.model, key) for key in was} and self._is_same_model(about, folder):
            moved |= {f"model.{key}": (value, getattr(args.model, key)) for key, value in was.items()}
        if old["model"]["tokenizer"] != args.model.tokenizer and self._is_same_tokenizer(folder):
            moved["model.tokenizer"] = old["model"]["tokenizer"], args.model.tokenizer
        # `check_sources` then holds each of these to its digest.
        digests = about["frozen_models"]
        known = [
            at for name, at in _frozen_names(self.provenance).items() if digests.get(name, NO_WEIGHTS) != NO_WEIGHTS
        ]
        for key, value in args.task.items():
            if isinstance(value, str) and any(_is_same_place(value, at) for at in known):
                moved[f"task.{key}"] = old["task"].get(key), value
        targets = {"trainer": (old["trainer"], args.trainer)}
        targets["optimizer.name"] = old["optimizer"]["name"], args.optimizer.name
        if rewards := named_functions(args, REWARDS):
            earlier = named_functions(from_dict(old), REWARDS)
            targets |= {key: (earlier[key], now) for key, now in rewards.items() if key in earlier}
        for key, (before, now) in targets.items():
            if key in self.code and self._is_same_code(key, before, now, about, folder):
                moved[key] = before, now
        return {key: values for key, values in moved.items() if values[0] != values[1]}

    def take_over(self, about: About, folder: Path) -> None:
        """From a checkpoint that has been accepted, so that the next ones still know a source that is gone."""
        self.provenance.lineage = read_lineage(folder)[0]
        name, fingerprint = self.args.model.name_or_path, self.provenance.model.weights.fingerprint
        self.config, self.first_fingerprint = self.config or about["source_config"], about.get("source_fingerprint")
        if self.args.origin.checkpoint:
            self.places = about.get("places", {}) | self.places
            logger.info(f"{name} is not there any more. The run does not need it, since {folder} has every weight.")
        elif fingerprint and self.first_fingerprint not in (None, fingerprint):
            logger.warning(f"{name} has other weights than when the run began. It goes on from those in {folder}.")

    def _is_same_model(self, about: About, folder: Path) -> bool:
        before, now = about["recipe"]["model"]["name_or_path"], self.args.model.name_or_path
        if not before or not now:
            return False
        if before != now and _is_same_place(before, now):
            return True
        if (fingerprint := self.provenance.model.weights.fingerprint) is None:  # it is gone, or own code has loaded it
            return False
        if stored := about.get("source_fingerprint"):
            is_same = stored == fingerprint
        else:  # Release 1 has only the config and the digest of frozen weights, which `check_sources` compares.
            files = [path.name for path in Path(before).expanduser().glob("*model*.safetensors")]
            is_same = not filecmp.cmpfiles(os.path.expanduser(before), os.path.expanduser(now), files, False)[1]
        if not is_same:
            problem = f"is {now!r}, but {folder} was trained with {before!r}, which had other weights."
            raise self.args.error("model.name_or_path", f"{problem} {START_ANEW}")
        return True

    def _is_same_tokenizer(self, folder: Path) -> bool:
        """The data's fingerprint covers how it divides the text."""
        if self.provenance.tokenizer is None:
            return False
        ours = text_tokenizer(self.provenance.tokenizer)
        with suppress(OSError, ValueError, AttributeError):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).get_vocab() == ours.get_vocab()
        return False

    def _is_same_code(self, key: str, before: str, now: str, about: About, folder: Path) -> bool:
        (old_file, _, old_name), (new_file, _, new_name) = before.rpartition(":"), now.rpartition(":")
        if not old_file or old_name != new_name:
            return False
        is_edited = about.get("code", {}).get(key) not in (None, self.code[key])
        if is_edited and not _is_same_place(old_file, new_file):
            problem = f"is {now!r}, but {folder} was trained with {before!r}, which had other code."
            raise self.args.error(key, f"{problem} Move the file as it was, and edit it once the run has saved again.")
        if is_edited and new_file.endswith(".py"):
            logger.info(f"{new_file} has been edited since {folder} was saved.")
        return True


def digest_code(args: Recipe) -> dict[str, str | None]:
    """Of the file of each class and reward function of the user's that the recipe names."""
    targets = {"trainer": args.trainer, "optimizer.name": args.optimizer.name, **named_functions(args, REWARDS)}
    return {key: _digest_file(target, key, args) for key, target in targets.items() if ":" in target}


def check_sources(provenance: Provenance, about: About, folder: Path) -> None:
    args, frozen = provenance.args, about["frozen"]
    if frozen and frozen["sha256"] != provenance.model.digest:
        problem = f"does not have the frozen weights that {folder} was trained on, from {', '.join(frozen['sources'])}."
        raise args.error("model.name_or_path", f"{problem} {START_ANEW}")
    for name, model in provenance.frozen.items():
        if about["frozen_models"].get(name, model.digest) != model.digest:
            raise UserError(f"The {name}'s weights are not those that {folder} was trained with. {START_ANEW}")
    for name, at in _frozen_names(provenance).items():
        old = about.get("frozen_configs", {}).get(name, {})
        if change := _compare_configs(old, _read_config(args, ModelConfig(at)), folder):
            raise UserError(f"The {name} {change} {START_ANEW}")
    if change := _compare_configs(about["source_config"], _source_config(provenance), folder):
        raise args.error("model.name_or_path", f"{change} {START_ANEW}")


def source_folders(provenance: Provenance, has_frozen_models: bool = True) -> list[Path]:
    """The local folders that the model and any frozen models come from."""
    args = provenance.args
    names = [args.model.name_or_path, *provenance.model.weights.sources, *_frozen_names(provenance).values()]
    if not has_frozen_models:  # They have not been built, so any of the task's settings may name one.
        names += [value for value in args.task.values() if isinstance(value, str)]
    return [Path(name).expanduser() for name in names if name and os.path.isdir(os.path.expanduser(name))]


def _with_new_values(recipe: Json, changes: Changes) -> Json:
    recipe = copy.deepcopy(recipe)
    for key, (_, new) in changes.items():
        _set_value(recipe, key, new)
    return recipe


def _set_value(section: Json, key: str, value: object) -> None:
    """A reward's name may itself have dots."""
    for name, inner in section.items():
        if isinstance(inner, dict) and key not in section and key.startswith(f"{name}."):
            return _set_value(inner, key.removeprefix(f"{name}."), value)
    section[key] = value


def _frozen_names(provenance: Provenance) -> dict[str, str]:
    """The folder or hub name of each frozen model that has one."""
    configs = {name: getattr(each.module, "config", None) for name, each in provenance.frozen.items()}
    return {name: at for name, config in configs.items() if (at := getattr(config, "name_or_path", None))}


def _source_config(provenance: Provenance) -> Json:
    """Empty where a checkpoint takes the source's place."""
    args = provenance.args
    return {} if provenance.model_config is None or args.origin.checkpoint else _read_config(args, args.model)


def _read_config(args: Recipe, model: ModelConfig) -> Json:
    """As its file has it, since what transformers makes of it changes with the version."""
    args = copy.copy(args)
    args.model = model
    return {key: value for key, value in stored_config(args).items() if key[0] != "_" and key != "transformers_version"}


def _compare_configs(old: Json, new: Json, folder: Path) -> str | None:
    for key in {**old, **new} if old and new else ():
        if repr(old.get(key)) != repr(new.get(key)):
            return f"now has {key} {new.get(key)!r} in its config, but {folder} was trained with {old.get(key)!r}."
    return None


def _digest_file(target: str, key: str, args: Recipe) -> str | None:
    with suppress(UserError, OSError, TypeError):  # code from a notebook has no file
        found = import_target(target, key, args)
        if isinstance(found, type):
            file = inspect.getfile(found)
        else:  # A decorator or `functools.partial` hides where a function was written.
            file = import_target(f"{target.rpartition(':')[0]}:__file__", key, args)
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return None


def _is_same_place(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()
