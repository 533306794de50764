"""A small file that stands, in a local copy, for an object that has stayed in the bucket."""

import json
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainer.storage.bucket.client import opened

START = b"This file's content is in a bucket: "
LONGEST = 4096


class Pointer(NamedTuple):
    url: str
    bytes: int
    etag: str | None
    sha256: str | None
    """What its manifest says, unless the object has been changed since."""

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(START + json.dumps(self._asdict()).encode() + b"\n")

    def replace(self, path: Path) -> None:
        """Other hard links to the file keep its content."""
        new = path.with_name(f".{path.name}.surefoot.partial")
        self.write(new)
        new.replace(path)

    @property
    def root(self) -> str:
        return "/".join(self.url.split("/")[:3])


def read_pointer(path: Path) -> Pointer | None:
    """None for any other file. A folder may come from anyone, so a pointer into a bucket that is not open is one."""
    if not opened or path.stat().st_size > LONGEST or not (data := path.read_bytes()).startswith(START):
        return None
    pointer = Pointer(**json.loads(data.removeprefix(START)))
    return pointer if pointer.root in opened else None


def open_content(path: Path) -> BinaryIO:
    if (pointer := read_pointer(path)) is None:
        return path.open("rb")
    return opened[pointer.root].open(pointer.url.removeprefix(f"{pointer.root}/"), pointer.bytes, pointer.etag)


def content_size(path: Path) -> int:
    return pointer.bytes if (pointer := read_pointer(path)) else path.stat().st_size
