"""Random changes to a training image, drawn from the example's own generator."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from trainer import setting

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_STRETCH = 4 / 3


@dataclass
class Augmentation:
    """Each is off by default, since only the user knows which changes leave an image in its class."""

    crop: float = setting(1.0, "Show a random window with at least this share of the image's area.", above=0, most=1)
    flip: bool = setting(False, "Mirror half of the images, left to right.")
    rotate: float = setting(0.0, "Turn by up to this many degrees, either way.", least=0, most=180)
    color: float = setting(0.0, "Change brightness, contrast and saturation by up to this share.", least=0, most=1)

    def apply(self, image: "Picture", generator: torch.Generator) -> "Picture":
        """The size stays, so that the model's processor can follow as it does in an evaluation."""
        from PIL import Image, ImageEnhance, ImageOps

        angle, area, stretch, left, top, mirror, *strengths = torch.rand(9, generator=generator).tolist()
        if self.rotate:
            image = image.rotate(self.rotate * (2 * angle - 1), Image.Resampling.BILINEAR)
        if self.crop < 1:
            share = self.crop + (1 - self.crop) * area
            ratio = min(MOST_STRETCH, 1 / share) ** (2 * stretch - 1)  # Any more, and the window would not fit.
            width, height = math.sqrt(min(1, share * ratio)), math.sqrt(min(1, share / ratio))
            x, y = left * (1 - width), top * (1 - height)
            box = x * image.width, y * image.height, min(1, x + width) * image.width, min(1, y + height) * image.height
            image = image.resize(image.size, Image.Resampling.BICUBIC, box)
        if self.flip and mirror < 0.5:
            image = ImageOps.mirror(image)
        if self.color:
            qualities = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
            for quality, strength in zip(qualities, strengths, strict=True):
                image = quality(image).enhance(1 + self.color * (2 * strength - 1))
        return image
