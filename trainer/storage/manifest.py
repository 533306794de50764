"""A checksum of every file in a checkpoint or an export. DCP does not notice a damaged shard."""

import errno
import hashlib
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

import xxhash

from trainer.aliases import Json
from trainer.errors import PASSING, UserError
from trainer.storage.bucket.pointer import content_size, open_content, read_pointer

T = TypeVar("T")

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
RETRY_PAUSES = (0.5, 2.0, 8.0)
"""Seconds before each further try at a read that has failed in a way that may pass."""
ALWAYS_HASH_BYTES = 16 << 20
BLOCK_BYTES = 256 << 10


class Entry(TypedDict):
    bytes: int
    sha256: str
    mtime_ns: NotRequired[int]
    xxh3_128: NotRequired[str]
    """Of a checkpoint's large files, for loading. SHA-256 would take longer than the load itself."""


def describe(path: Path) -> Entry:
    written = path.stat().st_mtime_ns
    return {"bytes": content_size(path), "sha256": _checksum(path), "mtime_ns": written}


def is_as_written(path: Path, entry: Entry) -> bool:
    """Whether nobody has changed the file. A large one is read only if its time of modification has changed."""
    if pointer := read_pointer(path):
        return (pointer.bytes, pointer.sha256) == (entry["bytes"], entry["sha256"])
    status = path.stat()
    if status.st_size > ALWAYS_HASH_BYTES and status.st_mtime_ns == entry.get("mtime_ns"):
        return status.st_size == entry["bytes"]
    return not _retrying(lambda: _compare(path, entry))


def describe_own_files(folder: Path, rank: int) -> dict[str, Entry]:
    """The files that this rank wrote, which it is likely to have in its page cache."""
    described = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if (_owner(name) or 0) == rank and path.is_file():
            described[name] = _describe_twice(path) if path.stat().st_size > ALWAYS_HASH_BYTES else describe(path)
    return described


def write_manifest(folder: Path, parts: list[dict[str, Entry]]) -> None:
    files = {name: entry for part in parts for name, entry in part.items()}
    write_sealed(folder / MANIFEST, {"format_version": FORMAT_VERSION, "files": files})


def write_sealed(path: Path, body: Json) -> None:
    path.write_bytes(sealed(body))


def read_sealed(path: Path) -> Json | None:
    """None if the file is missing, or is not as `write_sealed` left it."""
    try:
        data = _retrying(path.read_bytes)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    return parse_sealed(data)


def parse_sealed(data: bytes) -> Json | None:
    return json.loads(data) if _is_sealed(data) else None


def find_damage(folder: Path, rank: int = 0, ranks: int = 1, quick: bool = False) -> list[str]:
    """What is wrong with this rank's share of the files, a line for each. Nothing, if they are sound.

    It reads every byte either way. With `quick`, it takes the faster checksum of a file that has two.
    """
    manifest: Json = {}

    def read_manifest(path: Path) -> str:
        if not _is_sealed(data := path.read_bytes()):
            return "is corrupt"
        manifest.update(json.loads(data))
        return ""

    if problem := _examine(folder / MANIFEST, read_manifest):
        return [problem]
    if manifest["format_version"] > FORMAT_VERSION:
        versions = f"has format {manifest['format_version']}, and this Surefoot reads up to {FORMAT_VERSION}"
        raise UserError(f"{folder} {versions}. Upgrade Surefoot to open it.")
    files = manifest["files"]
    largest_first = sorted(files, key=lambda name: -files[name]["bytes"])
    own: list[str] = []
    if {_owner(name) for name in files} - {None} == set(range(ranks)):  # Loading will then find them in the page cache.
        own = [name for name in files if _owner(name) == rank]
        largest_first = [name for name in largest_first if _owner(name) is None]
    entries = {folder / name: files[name] for name in (*own, *largest_first[rank::ranks])}
    problems = (_examine(path, lambda path: _compare(path, entries[path], quick), folder) for path in entries)
    return [problem for problem in problems if problem]


def list_inner(folder: Path) -> list[Path]:
    """The checkpoints in a run folder, or in its `checkpoints/`, that was named in place of one of them."""
    found = [*folder.glob("step_*[0-9]"), *folder.glob("checkpoints/step_*[0-9]")]
    return sorted((path for path in found if not path.suffix), key=lambda path: (len(path.name), path.name))


def _owner(name: str) -> int | None:
    """The rank that has written this file of a checkpoint, and reads it in the same layout."""
    match = re.fullmatch(r"__(\d+)_\d+\.distcp|rank_(\d+)\.pt", name)
    return int(match[1] or match[2]) if match else None


def _retrying(read: Callable[[], T]) -> T:
    for pause in RETRY_PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno not in PASSING:
                raise
        time.sleep(pause)
    return read()


def _examine(path: Path, judge: Callable[[Path], str], folder: Path | None = None) -> str:
    try:
        verdict = _retrying(lambda: judge(path))
    except OSError as error:
        # Other errors, such as a refused permission, say nothing about the checkpoint itself.
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO):
            error.filename = error.filename or str(path)
            raise
        verdict = "cannot be read" if error.errno == errno.EIO else "is missing"
    return verdict and f"{path.relative_to(folder or path.parent)} {verdict}"


def _compare(path: Path, entry: Entry, quick: bool = False) -> str:
    if (size := content_size(path)) != entry["bytes"]:
        return f"has {size} bytes instead of {entry['bytes']}"
    if quick and "xxh3_128" in entry:
        is_same = _quick_checksum(path) == entry["xxh3_128"]
    else:
        is_same = _checksum(path) == entry["sha256"]
    return "" if is_same else "does not match its checksum"


def _describe_twice(path: Path) -> Entry:
    """With both checksums, from one read."""
    written, sha256 = path.stat(), hashlib.sha256()
    quick = _quick_checksum(path, also=sha256.update)
    return {"bytes": written.st_size, "sha256": sha256.hexdigest(), "mtime_ns": written.st_mtime_ns, "xxh3_128": quick}


def _quick_checksum(path: Path, also: Callable[[bytes], None] | None = None) -> str:
    digest = xxhash.xxh3_128()
    with open_content(path) as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            if also:
                also(block)
    return digest.hexdigest()


def _checksum(path: Path) -> str:
    with open_content(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def sealed(body: Json) -> bytes:
    """The manifest covers itself: it has one spelling, and holds the checksum of the rest."""
    seal = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
    return json.dumps({**body, "sha256": seal}, indent=1, sort_keys=True).encode() + b"\n"


def _is_sealed(data: bytes) -> bool:
    try:
        body = json.loads(data)
        return data == sealed({key: value for key, value in body.items() if key != "sha256"})
    except (ValueError, AttributeError):
        return False
