"""Hash a file in a thread before its checksum is asked for, as a resume's shard while torch is being imported."""

import hashlib
import threading
from concurrent.futures import Future
from pathlib import Path

BLOCK_BYTES = 64 << 20
"""Large, since after each block the thread waits for the interpreter, which the imports keep busy."""

_started: dict[tuple[int, ...], Future[str | None]] = {}


def start_hashing(path: Path) -> None:
    future: Future[str | None] = Future()

    def work() -> None:
        try:
            digest, block = hashlib.sha256(), memoryview(bytearray(BLOCK_BYTES))
            with path.open("rb", buffering=0) as file:
                while count := file.readinto(block):
                    digest.update(block[:count])
            future.set_result(digest.hexdigest())
        except Exception:  # Whoever needs the checksum meets the error again, and knows what it means.
            future.set_result(None)

    _started[_version(path)] = future
    threading.Thread(target=work, name="hash ahead", daemon=True).start()


def take_checksum(path: Path) -> str | None:
    """Only once, and only if the file is as it was when the hashing began."""
    future = _started.pop(_version(path), None) if _started else None
    return future.result() if future else None


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
