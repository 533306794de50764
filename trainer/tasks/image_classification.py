"""One class for each image, through the model's own image processor."""

import functools
from dataclasses import dataclass, field, replace

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoModelForImageClassification, PreTrainedConfig

from trainer import BaseTrainer, Batch, Example, Loss, Row, Step, setting
from trainer.data import Dataset, DataSource, workers_for_images
from trainer.tasks.augmentation import Augmentation
from trainer.tasks.confusion import count_confusion, macro_f1
from trainer.tasks.image_files import open_unchanged, read_image, stamp_images
from trainer.tasks.image_models import Preprocessing, count_image_flops, outermost_stages, settle_classes


class ImageClassificationTrainer(BaseTrainer):
    @dataclass
    class Task:
        labels: list[str] = setting([], "The classes, in the order of their ids. Default: those in `data.train`.")
        processor: dict[str, object] = setting({}, "Settings of the model's image processor, such as its `size`.")
        augment: Augmentation = field(default_factory=Augmentation)

    def build_tokenizer(self) -> None:
        return None

    def build_config(self) -> PreTrainedConfig:
        args, config = self.args, super().build_config()
        if config is None or type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise args.error("model", "must be one that can classify images, such as google/vit-base-patch16-224.")
        if args.data.packing:
            raise args.error("data.packing", "is for text. Remove it.")
        self.images = Preprocessing(args, config, self.task.processor)
        self.labels = settle_classes(args, config, self.task.labels, self.world.run_on_rank0)
        # In the recipe, so that a checkpoint needs no training data to open.
        args.task = {**args.task, "labels": list(self.labels.ids), "processor": self.images.settings}
        args.train.micro_batch_size = args.train.micro_batch_size or self.images.micro_batch_size
        return config

    def build_model(self) -> nn.Module:
        return self.empty_model(AutoModelForImageClassification)

    def find_blocks(self, model: nn.Module) -> list[nn.Module]:
        return super().find_blocks(model) or list(outermost_stages(model))

    def build_forward(self) -> None:
        self.image_flops = count_image_flops(self.model, self.images.shape, self.args)

    def encode(self, row: Row) -> Example:
        if "image" not in row or "label" not in row:
            row.refuse(("image", "label"))
        return Example({"labels": self.labels.id_of(row["label"]), **read_image(row)}, length=1)

    def build_dataset(self, source: DataSource, train: bool) -> Dataset:
        self.image_stamps = stamp_images(self.args, source, train)
        return super().build_dataset(source, train)

    def encoding_settings(self) -> dict[str, object]:
        task = {key: value for key, value in self.args.task.items() if key not in ("augment", "processor")}
        return {"task": task, "ids": self.labels.known, "images": self.image_stamps}

    def transform(self, example: Example) -> Example:
        image = open_unchanged(example)
        if example.is_training:
            image = self.task.augment.apply(image, self.example_generators()[0])
        return replace(example, fields={"pixel_values": self.images.pixels(image), "labels": example["labels"]})

    @functools.cached_property
    def num_workers(self) -> int:
        return workers_for_images(self.args, self.device)

    def compute_loss(self, batch: Batch) -> Loss:
        logits = self.model(pixel_values=batch["pixel_values"]).logits.float()
        true, chosen = (F.one_hot(ids, logits.shape[-1]) for ids in (batch["labels"], logits.argmax(-1)))
        confusion = count_confusion(true, chosen)
        metrics = {"accuracy": confusion[0].sum(), "confusion": confusion}
        return Loss(F.cross_entropy(logits, batch["labels"], reduction="sum"), metrics=metrics)

    def compute_metrics(self, means: dict[str, Tensor]) -> dict[str, float]:
        return {**super().compute_metrics(means), "macro_f1": macro_f1(means["confusion"])}

    def count_flops(self, step: Step) -> tuple[float, float]:
        return self.image_flops * len(step.lengths), self.image_flops * len(step.lengths)

    def export_files(self) -> dict[str, str]:
        return self.images.files()
