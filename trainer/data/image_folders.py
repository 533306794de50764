"""Images in a folder for each class, read as rows with an `image` and a `label`."""

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from trainer.data.file_hashes import hash_json
from trainer.data.record import Record
from trainer.errors import UserError
from trainer.progress import note_progress

logger = logging.getLogger("surefoot")

# With some that pillow reads only through a plugin, so that they are refused by name and not passed over.
IMAGE = re.compile(r".*\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|hei[cf]|jp2|jxl|p[bgnp]m)\s*", re.I | re.S)
LITTER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|thumbs\.db|ehthumbs\.db|desktop\.ini|Icon\r|.*:Zone\.Identifier", re.I
)
SPLIT = re.compile(r"(.*[_ -])?(train(ing)?|test(ing)?|val(id(ation)?)?)([_ -]?(set|data|images))?", re.I)


def find_classes(folder: str) -> list[str]:
    """The folders in `folder` that hold images."""
    entries = _entries(folder)
    inner = [entry.path for entry in entries if entry.is_dir()]
    classes = [path for path in inner if any(map(IMAGE.fullmatch, _files_below(path)))]
    if not classes:
        return []
    splits = [path for path in classes if SPLIT.fullmatch(os.path.basename(path))]
    if len(splits) >= 2 or splits == classes:
        first = next((path for path in splits if "train" in os.path.basename(path).lower()), splits[0])
        raise UserError(
            f"{folder} holds {' and '.join(map(os.path.basename, splits))}, which would be taken for classes. "
            f"Name the folder that has a folder for each class, such as {first}."
        )
    if loose := [entry.path for entry in entries if entry.path not in inner and IMAGE.fullmatch(entry.name)]:
        _warn_once(f"{folder}: left out {len(loose):,} image(s) that are in no class's folder, such as {loose[0]}.")
    if empty := [path for path in inner if path not in classes]:
        _warn_once(f"{folder}: {len(empty):,} folder(s) hold no image and are no class, such as {empty[0]}.")
    return classes


def read_class(folder: Path) -> Iterator[Record]:
    """A row for each image below it, in the order of their paths, which start at the folder above."""
    label = _composed(folder.name)
    names = list(_files_below(str(folder)))
    others = [name for name in names if not IMAGE.fullmatch(name)]
    warning = others and f"{folder}: left out {len(others):,} file(s) not named as images, such as {others[0]}."
    for number, name in enumerate(filter(IMAGE.fullmatch, names), 1):
        row = {"image": os.path.relpath(name, folder.parent), "label": label}
        yield Record(number, row, _stamp(name)[0], warning=warning or "")


def describe_class(folder: Path) -> str:
    """Changes when a file below it is added, removed, renamed or written. To hash them all would slow every start."""
    return hash_json([[os.path.relpath(name, folder.parent), _stamp(name)] for name in _files_below(str(folder))])


def _files_below(folder: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Links are followed, since splits are often made of them."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files_below(entry.path, above | {real})
        else:
            yield entry.path


def _entries(folder: str) -> list[os.DirEntry[str]]:
    note_progress()
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (each for each in entries if not LITTER.fullmatch(each.name)), key=lambda e: _composed(e.name)
            )
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None


def _composed(name: str) -> str:
    """macOS writes an accented letter as two characters."""
    return unicodedata.normalize("NFC", name)


def _stamp(path: str) -> tuple[int, int, int]:
    note_progress()
    try:
        status = os.stat(path)
    except OSError:  # a link to nothing, which is named when it is opened
        return 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
