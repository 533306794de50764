"""The recipe's own trainer, built with no run around it, and with stand-ins for what this machine lacks."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedConfig

from trainer.build_options import BuildOptions, Stage
from trainer.config import Recipe
from trainer.config.data import DataSource
from trainer.data import build_tokenizer
from trainer.data.datasets import Dataset
from trainer.data.tokenizer import Tokenizer
from trainer.dry_run import DryRun
from trainer.errors import UserError
from trainer.plan.made_up import make_up_example
from trainer.plan.workload import missing_data
from trainer.tasks import find_trainer, new_trainer
from trainer.tasks.image_classification import ImageClassificationTrainer
from trainer.tasks.problem_types import MULTI, REGRESSION
from trainer.tasks.sequence_classification import SequenceClassificationTrainer
from trainer.tasks.vision_language import VisionLanguageTrainer


class StandIns:
    """Its methods take the place of the trainer's own on the one instance. A subclass would miss the token cache."""

    def __init__(self, args: Recipe, dry_run: DryRun) -> None:
        self.args = args
        self.kind = find_trainer(args)
        self.notes: list[str] = []
        missing = missing_data(args)
        self.no_data = missing and f"{missing} is not on this machine"
        """Why the real examples cannot be used, if they cannot."""
        self.trainer = new_trainer(self.kind, BuildOptions(Stage.STEP, dry_run=dry_run))
        for name in ("build_tokenizer", "build_config", "build_model", "build_dataset"):
            setattr(self.trainer, name, getattr(self, name))
        self.kind.__init__(self.trainer, args)

    def build_tokenizer(self) -> Tokenizer | None:
        model = self.args.model
        try:
            return self.kind.build_tokenizer(self.trainer)
        except UserError:
            knows_vocabulary = model.name_or_path or "vocab_size" in model.config
            if not knows_vocabulary or isinstance(self.trainer, VisionLanguageTrainer):
                raise
        self.no_data = self.no_data or "There is no tokenizer to read the data with"
        tokenizer = build_tokenizer(replace(self.args, model=replace(model, tokenizer="bytes")))
        tokenizer.mask_token = tokenizer.pad_token
        return tokenizer

    def build_config(self) -> PreTrainedConfig | None:
        model, task = self.args.model, self.trainer.task
        classifies = isinstance(self.trainer, (SequenceClassificationTrainer, ImageClassificationTrainer))
        if self.no_data and classifies and not task.labels:
            is_regression = getattr(task, "problem_type", None) == REGRESSION
            task.labels = ["score"] if is_regression else ["0", "1"]
            self.notes += [] if is_regression else ["Two classes are assumed. List the real ones in task.labels."]
        if self.no_data and getattr(task, "problem_type", None) == MULTI:
            task.multi_hot = True  # or the data would be read to find out
        try:
            return self.kind.build_config(self.trainer)
        except UserError as error:
            if not model.name_or_path or "could not be opened" not in str(error):
                raise
            if "model_type" not in model.config:
                way = "To plan without it, give the values of its config.json as model.config."
                raise UserError(f"{error}\n{way}") from None
        self.notes.append(f"{model.name_or_path} could not be opened, so model.config alone describes the model.")
        self.args.model = replace(model, name_or_path=None)
        return self.kind.build_config(self.trainer)

    def build_model(self) -> nn.Module:
        try:
            with torch.device("meta"):
                return self.kind.build_model(self.trainer)
        except (RuntimeError, TypeError) as error:
            if "from_pretrained" in str(error):
                problem = "loads weights in `build_model`, and a plan loads none. Build with `self.empty_model`."
                raise self.args.error("trainer", problem) from None
        self.notes.append("`build_model` needs real tensors, so it was run with them.")
        return self.kind.build_model(self.trainer)

    def build_dataset(self, source: DataSource, train: bool) -> Dataset:
        if not self.no_data:
            return self.kind.build_dataset(self.trainer, source, train)
        self.args.data.packing, self.args.data.eval_fraction = False, 0.0
        example, assumption = make_up_example(self.trainer)
        self.notes.insert(0, f"{self.no_data}, so {assumption}.")
        return [example] * self.args.train.global_batch_size
