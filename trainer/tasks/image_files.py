"""The cache holds an image's path and digest, not its pixels. These keep the two in step with the file."""

import hashlib
import os
from contextlib import suppress
from typing import TYPE_CHECKING

from trainer import Example, Recipe, Row, RowError, UserError
from trainer.data import DataSource, read_rows
from trainer.tasks.images import describe_image, locate_image, open_image

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_ASPECT_RATIO = 200
"""Processors scale the short side up, so a line of pixels would fill the memory."""


def read_image(row: Row) -> dict[str, str]:
    """An example's fields for the row's image, which is decoded once so that a bad one is found before training."""
    source = locate_image(row["image"], row)
    width, height = open_image(source).size
    if max(width, height) > MOST_ASPECT_RATIO * min(width, height):
        problem = f"is {width:,} x {height:,} pixels, and the limit for their ratio is {MOST_ASPECT_RATIO}"
        raise RowError(f"{describe_image(source)} {problem}. Crop it.")
    return {"image": source, "image_digest": _digest(source)}


def open_unchanged(example: Example) -> "Picture":
    source = example["image"]
    try:
        image = open_image(source)
        if _digest(source) != example["image_digest"]:
            raise RowError(f"{describe_image(source)} has changed since it was cached.")
    except RowError as error:
        raise UserError(f"{example.origin}: {error} Put it back as it was, and start again.") from None
    return image


def stamp_images(args: Recipe, sources: DataSource, train: bool) -> str:
    """Changes when an image that the rows name is written, so that the cache is built again with its new digest."""
    stamps = hashlib.sha256()
    if train and args.data.streaming:
        return ""
    for source in sources if isinstance(sources, list) else [sources]:
        for row in read_rows(args, source, train=train):
            with suppress(RowError, OSError, ValueError):  # `encode` tells of these
                if (path := locate_image(row["image"], row)).startswith("data:"):
                    break  # The images are in the data file, which the cache watches.
                status = os.stat(path)
                stamps.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return stamps.hexdigest()


def _digest(source: str) -> str:
    if source.startswith("data:"):
        return ""
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
