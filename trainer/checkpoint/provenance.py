"""Where a run's weights come from, and the files that say so: recipe, tokenizer, model config and `surefoot.json`."""

import copy
import json
import logging
import platform
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from trainer.aliases import Json
from trainer.checkpoint.lineage import Lineage, new_lineage
from trainer.config import Recipe, to_dict, to_yaml
from trainer.data.tokenizer import Tokenizer
from trainer.errors import UserError
from trainer.model.lora import Lora
from trainer.model.parallel_model import ParallelModel
from trainer.state import TrainerState
from trainer.storage.manifest import MANIFEST
from trainer.storage.ownership import ABOUT, About

LIBRARIES = ("surefoot", "torch", "transformers", "tokenizers", "torchdata", "numpy", "peft", "bitsandbytes")


@dataclass
class Provenance:
    """What lets a checkpoint or an export stand alone, and lets a resume tell whether it is the same run."""

    args: Recipe
    family: type
    """The trainer's class. A script can build one of its own, whatever the recipe's `trainer` says."""
    state: TrainerState
    model: ParallelModel
    frozen: Mapping[str, ParallelModel]
    model_config: PreTrainedConfig | None
    tokenizer: Tokenizer | None
    data_fingerprint: str | None = None
    lineage: Lineage = field(default_factory=new_lineage)

    def capture_assets(
        self, dtype: torch.dtype | None, more: About, adapter: Lora | None = None
    ) -> Callable[[Path], None]:
        """A function that writes the files as they are now, however much later it is called.

        `dtype` goes into the model's config, and `more` into `surefoot.json`.
        """
        about = {
            "step": self.state.global_step,
            "tokens_seen": self.state.tokens_seen,
            "tracker_ids": self.state.tracker_ids,
            "data_fingerprint": self.data_fingerprint,
            "versions": {"python": platform.python_version(), **_versions()},
            "recipe": to_dict(self.args),
            "own_class": None if self.family.__module__.startswith("trainer.") else self.family.__name__,
            "origin": self.args.origin.to_json(),
            **more,
        }
        texts = {ABOUT: json.dumps(about, indent=1) + "\n", "config.yaml": to_yaml(self.args)}
        stands_alone = "frozen" in more and not more["frozen"]  # a checkpoint that refers to no source
        module, layout = self.model.module, self.model.weights.layout
        quantization = root.quantization if adapter and (root := self.model.weights.root) else None

        def write(folder: Path) -> None:
            for name, text in texts.items():
                (folder / name).write_text(text, encoding="utf-8")
            if adapter:
                adapter.write_config(folder)
            if isinstance(module, PreTrainedModel):
                # Beside a config.json, transformers would look for the base model's weights in the adapter's folder.
                _write_model_config(module, dtype, folder / "base" if adapter else folder, quantization)
                if adapter and (generation := folder / "base" / "generation_config.json").exists():
                    shutil.copy(generation, folder)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder)
            _copy_extra_files(self.args, folder)
            layout.write_files(folder)
            if stands_alone and layout.dtypes:
                layout.save(folder)

        return write

    def try_assets(self) -> None:
        """Whatever would fail the first save, hours from now, is to fail at the start."""
        with tempfile.TemporaryDirectory() as folder:
            for name in (MANIFEST, "model.safetensors", "rank_0.pt"):
                Path(folder, name).touch()
            self.capture_assets(None, {})(Path(folder))


def read_about(folder: Path) -> About:
    if not (folder / ABOUT).is_file():
        raise UserError(f"{folder} has no {ABOUT}, so it is not a Surefoot checkpoint or export.")
    return json.loads((folder / ABOUT).read_text(encoding="utf-8"))


def _copy_extra_files(args: Recipe, folder: Path) -> None:
    for source in map(Path, args.checkpoint.extra_files):
        target = folder / source.absolute().name
        if target.exists():
            raise args.error("checkpoint.extra_files", f"has {source}, whose name is taken. Rename it.")
        if folder.resolve().is_relative_to(source.resolve()):
            problem = f"has {source}, which holds the folder that it would be copied into. Name its files one by one."
            raise args.error("checkpoint.extra_files", problem)
        if source.is_dir():
            shutil.copytree(source, target, ignore=_dangling_links)
        elif source.exists():
            shutil.copyfile(source, target)
        else:  # not worth losing the checkpoint for
            logging.getLogger("surefoot").warning(f"{source} of checkpoint.extra_files is gone, and is left out.")


def _write_model_config(
    model: PreTrainedModel, dtype: torch.dtype | None, folder: Path, quantization: Json | None
) -> None:
    config = copy.deepcopy(model.config)
    if quantization:  # or transformers could not load a 4-bit base with this config
        config.quantization_config = quantization
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        if part is not None and dtype is not None:
            part.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():  # not `save_pretrained`, which refuses settings that published models have
        model.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)


def _dangling_links(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not Path(folder, name).exists()]


def _versions() -> dict[str, str]:
    return {name: each.version for name in LIBRARIES for each in metadata.distributions(name=name)}
