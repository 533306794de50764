"""What an image classifier takes: its processor's pixels, its classes, its blocks and its FLOPs."""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedConfig

from trainer import Recipe, RowError, UserError
from trainer.data import build_image_processor, read_rows
from trainer.tasks.label_cells import name_of
from trainer.tasks.labels import LIST_THEM, Labels, choose_classes, own_labels

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MICRO_BATCH_PIXELS = 32 * 224 * 224
"""The same on every device, since BatchNorm's result depends on the micro-batch."""
MOST_IMAGES = 256
IF_FOLDERS = "If the classes are folders and this file is not data, name their folder as {path: ..., format: images}."
SETTLED = ("size", "crop_size", "crop_pct", "resample", "rescale_factor", "image_mean", "image_std")


class Preprocessing:
    """The model's image processor, with the recipe's `task.processor`."""

    def __init__(self, args: Recipe, config: PreTrainedConfig, changes: Mapping[str, object]) -> None:
        self.processor = build_image_processor(args, config, changes)
        try:
            wide, tall = (self.pixels(self._blank(*size)).shape for size in ((40, 30), (30, 50)))
        except (ValueError, TypeError) as error:
            raise args.error("task.processor", f"is refused by transformers: {' '.join(str(error).split())}") from None
        if wide != tall:
            advice = "Set its size to a height and a width, or do_center_crop: true."
            raise args.error("task.processor", f"must give all images one size, but this processor does not. {advice}")
        self.shape: tuple[int, ...] = wide
        self.micro_batch_size = max(1, min(MOST_IMAGES, MICRO_BATCH_PIXELS // math.prod(wide[-2:])))
        stored = json.loads(self.processor.to_json_string())
        self.settings = {key: stored[key] for key in SETTLED if stored.get(key) is not None} | dict(changes)
        """For the run's recipe, so that a resume refuses a source whose processor has been edited."""

    def pixels(self, image: "Picture") -> np.ndarray:
        return np.asarray(self.processor(image)["pixel_values"][0], np.float32)

    def files(self) -> dict[str, str]:
        """transformers prefers the second, so an export must not be left with the source's."""
        text = self.processor.to_json_string()
        nested = json.dumps({"image_processor": json.loads(text)}, indent=2)
        return {"preprocessor_config.json": text, "processor_config.json": nested}

    def _blank(self, width: int, height: int) -> "Picture":
        from PIL import Image

        return Image.new("RGB", (width, height))


def settle_classes(
    args: Recipe, config: PreTrainedConfig, given: list[str], once: Callable[[Callable[[], list[str]]], list[str]]
) -> Labels:
    """Writes them into `config`. `once` runs a function on one rank, for all."""
    names = given or once(lambda: _find_classes(args))
    own = own_labels(config)
    # A classifier keeps its classes, unless the data has only a few, as with ImageNet's `lemon` and `orange`.
    if not given and set(names) <= set(own) and len(own) == len(set(own)) <= 2 * len(names):
        names = own
    if len(names) < 2 or len(set(names)) < len(names):
        raise args.error("task.labels", f"is {names}, but must be two or more different classes.")
    labels = Labels(names)
    config.id2label, config.label2id = dict(enumerate(names)), dict(labels.ids)
    config.problem_type = "single_label_classification"  # whatever the source was trained for
    return labels


def _find_classes(args: Recipe) -> list[str]:
    found: dict[str, str] = {}  # each label, and where it first stands
    for row in read_rows(args, args.data.train):
        try:
            if "image" not in row or "label" not in row:
                row.refuse(("image", "label"))
            found.setdefault(name_of(row["label"]), row.origin)
        except RowError as error:
            if not args.data.skip_bad_rows:
                raise UserError(f"{row.origin}: {error}\n{IF_FOLDERS}") from None
    return choose_classes(args, PreTrainedConfig(), found, advice=LIST_THEM)


def count_image_flops(model: nn.Module, shape: Sequence[int], args: Recipe) -> float:
    """Of one image's forward and backward pass, on a copy without weights. It also tries the processor's size."""
    outline = copy.deepcopy(model).to("meta")
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    try:
        with counter:
            logits = outline(pixel_values=torch.empty(2, *shape, device="meta")).logits
            if logits.requires_grad:
                logits.sum().backward()
    except (ValueError, RuntimeError) as error:
        if "meta" in str(error).lower():  # It needs values. The run goes on without a count.
            return 0.0
        problem = f"gives images of {shape[-2]} x {shape[-1]} pixels, which the model refuses"
        raise args.error("task.processor", f"{problem}: {' '.join(str(error).split())}") from None
    return counter.get_total_flops() / 2


def _convolution_backward(
    output: Sequence[int], _input: Sequence[int], weight: Sequence[int], *settings: Sequence[bool], **_: object
) -> int:
    """torch's own formula ignores groups, and so counts a depthwise layer's gradient once for each channel."""
    wanted = settings[-1][:2]  # the gradients of the input and of the weight
    return 2 * math.prod(output) * math.prod(weight[1:]) * sum(wanted)


def outermost_stages(module: nn.Module) -> Iterator[nn.Module]:
    """Blocks for a model in which transformers declares none, such as ResNet."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and list(child.parameters()):
            yield child
        else:
            yield from outermost_stages(child)
