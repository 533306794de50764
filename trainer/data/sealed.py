"""The cache's files: each appears whole or not at all, and the small JSON ones hold a checksum of themselves."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.aliases import Json


@contextmanager
def writing(path: Path, scratch: Path) -> Iterator[BinaryIO]:
    """Under a name of its own in the folder `scratch`, which also holds where locks do not reach across nodes."""
    temporary = scratch / f"{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Moved first: on NFS a folder whose files others have open cannot be removed, and its name is needed."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_suffix(f".{os.urandom(4).hex()}.damaged")), ignore_errors=True)


def write_sealed(path: Path, values: Json) -> None:
    with writing(path, path.parent) as stream:
        stream.write(_with_seal(values))


def read_sealed(path: Path) -> Json:
    """Raises ValueError unless the file is, to the byte, what `write_sealed` wrote."""
    data = path.read_bytes()
    try:
        values = json.loads(data)["values"]
    except (ValueError, LookupError, TypeError):
        values = None
    if values is None or _with_seal(values) != data:
        raise ValueError(f"{path.name} does not match its checksum")
    return values


def _with_seal(values: Json) -> bytes:
    seal = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    return json.dumps({"values": values, "sha256": seal}, indent=1).encode()
