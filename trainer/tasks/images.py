"""Where a row keeps its images, and opening them."""

import base64
import io
import os
import re
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data import Message, Row, RowError, conversation_of

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Part = dict[str, Any]
"""Of a turn's content: text, or an image."""
PLACEHOLDER = "<image>"
MAX_PIXELS = 8192 * 8192
"""Of one image. A PNG of 20 KB can hold 169 million."""
MAX_ROW_PIXELS = 4 * MAX_PIXELS


def read_conversation(row: Row, turns: list[Message] | None = None) -> tuple[list[Message], list[str]]:
    """Turns whose content is text and image parts, and each image in order, as a path or a `data:` address.

    They are the row's conversation, or else the `turns` that have been taken from it.
    """
    messages = conversation_of(row) if turns is None else turns
    listed = row.get("images") or row.get("image") or []
    listed = listed if isinstance(listed, list) else [listed]
    for message in messages:
        message["content"] = [part for given in _as_list(message["content"]) for part in _parts(given)]
    if not _image_parts(messages) and (asker := next((m for m in messages if m["role"] == "user"), None)):
        asker["content"][:0] = [{"type": "image", "source": None} for _ in listed]
    if _image_parts([message for message in messages if message["role"] == "assistant"]):
        raise RowError("an assistant's turn has an image, which the model cannot learn to write.")
    sources = [part.pop("source") for part in _image_parts(messages)]
    if (places := sum(source is None for source in sources)) != len(listed):
        raise RowError(f"the conversation has {places} place(s) for an image, but the row lists {len(listed)}.")
    rest = iter(listed)
    return messages, [locate_image(next(rest) if source is None else source, row) for source in sources]


def count_images(messages: list[Message]) -> int:
    return len(_image_parts(messages))


def open_images(sources: list[str]) -> list["Picture"]:
    """A row's images, upright and in RGB."""
    images = []
    for source in sources:
        images.append(open_image(source))
        if sum(image.width * image.height for image in images) > MAX_ROW_PIXELS:
            raise RowError(f"the row's images have more than the limit of {MAX_ROW_PIXELS:,} pixels. Scale them down.")
    return images


def open_image(source: str) -> "Picture":
    from PIL import Image, ImageOps

    embedded = source.startswith("data:")
    name = describe_image(source)
    too_large = RowError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])) if embedded else source)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode[0] in "IF":
                return Image.fromarray(_in_8_bits(image, name)).convert("RGB")
            if not image.has_transparency_data:
                return image.convert("RGB")
            # Transparent pixels are often black underneath, like the text that is drawn on them.
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except RowError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception as error:  # pillow's decoders raise many kinds
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise RowError(f"{name} cannot be read ({cause}).") from None


def describe_image(source: str) -> str:
    return f"the image {'in the row' if source.startswith('data:') else repr(source)}"


def _in_8_bits(image: "Picture", name: str) -> np.ndarray:
    """pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255:
        raise RowError(f"{name} has 32-bit values from {low:g} to {high:g}. Save it with 8 or 16 bits.")
    return (np.rint(values * 255) if image.mode == "F" and high <= 1 else values).astype(np.uint8)


def _as_list(content: object) -> list[object]:
    return content if isinstance(content, list) else [content]


def _image_parts(messages: list[Message]) -> list[Part]:
    return [part for message in messages for part in message["content"] if part["type"] == "image"]


def _parts(given: object) -> list[Part]:
    if isinstance(given, dict) and given.get("type") in ("image", "image_url"):
        source = next((given[key] for key in ("image", "path", "url", "image_url") if given.get(key)), None)
        return [{"type": "image", "source": source}]
    text = given.get("text") if isinstance(given, dict) else given
    if not isinstance(text, str):
        raise RowError(f"a turn has a part that is neither text nor an image: {given!r:.60}.")
    pieces = [piece for piece in re.split(f"({PLACEHOLDER})", text) if piece] or [""]
    return [{"type": "image", "source": None} if p == PLACEHOLDER else {"type": "text", "text": p} for p in pieces]


def locate_image(image: object, row: Row) -> str:
    """A path or a `data:` address."""
    if isinstance(image, dict):  # as `datasets` and OpenAI's messages write one
        image = image.get("bytes") or image.get("path") or image.get("url")
    if hasattr(image, "convert"):  # pillow's
        image.convert("RGBA").save(buffer := io.BytesIO(), "png")
        image = buffer.getvalue()
    if isinstance(image, bytes):
        return f"data:;base64,{base64.b64encode(image).decode()}"
    if not isinstance(image, str):
        raise RowError(f"an image must be a file's path, not {image!r:.60}.")
    if re.match(r"\w+://", image):
        raise RowError(
            f"the image {image!r:.80} is an address. Surefoot fetches nothing: download it, and give its path."
        )
    return image if image.startswith("data:") else str(row.folder / os.path.expanduser(image))
