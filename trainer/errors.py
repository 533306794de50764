"""The errors that commands tell in one line: the user's mistakes, and the disk's refusals."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DISK_ADVICE = {
    errno.ENOSPC: "Make room, and run the same command again.",
    errno.EDQUOT: "Make room or raise the quota, and run the same command again.",
    errno.EFBIG: "Raise the limit on a file's size, or use another file system.",
    errno.EROFS: "Use a folder that can be written.",
    errno.EACCES: "Change its permissions, or use another folder.",
    errno.EPERM: "Change its permissions, or use another folder.",
    errno.ENOTDIR: "Name another place.",
    errno.ENAMETOOLONG: "Use a shorter name.",
    errno.ELOOP: "Mend the link, or name another place.",
}
"""Errors of the set-up, which come again until someone acts."""
PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.EAGAIN)
"""What a network file system answers while its server is away."""


class UserError(Exception):
    """A mistake in the recipe or the data. Commands print it without a traceback and exit 2.

    The message names the place, the cause and the way out.
    """


class DiskError(OSError):
    """The file system refused. The message names the place and the cause, and `errno` is the cause's."""

    def __str__(self) -> str:
        return str(self.strerror)


def disk_error(error: BaseException, what: str, detail: str = "") -> DiskError | None:
    """`error` as the line "`what`: cause. Advice.", or None if the disk is not its cause."""
    if isinstance(error, DiskError):
        return error
    if isinstance(error, UserError) or (code := _find_errno(error)) is None:
        return None
    advice = DISK_ADVICE.get(code, "Run the same command again once the file system works.")
    return DiskError(code, " ".join(filter(None, [f"{what}: {os.strerror(code)}.", detail, advice])))


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Name `place` in an error of the disk. One from `write` or `fsync` names no file by itself."""
    try:
        yield
    except Exception as error:
        if (named := disk_error(error, f"{place} could not be written")) and named is not error:
            raise named from error
        raise


def one_line(error: BaseException) -> tuple[str, int] | None:
    """The message and exit code of an error that needs no traceback. Code 2 means that a retry cannot help."""
    if isinstance(error, UserError):
        return str(error), 2
    if isinstance(error, DiskError) or (isinstance(error, OSError) and error.filename):
        named = disk_error(error, str(error.filename))
        return None if named is None else (str(named), 1 if named.errno in PASSING else 2)
    return None


def local_path(given: str | Path, what: str, takes_buckets: bool = False) -> Path:
    """`given` with `~` expanded. As a path, a URL would be a local folder named after its scheme."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(given)):  # `Path` leaves one of the two slashes
        advice = "Name a folder of this machine or of a mounted file system"
        advice += ", or a bucket as s3://, gs:// or az://." if takes_buckets else "."
        without_secrets = re.sub(r"(:/+).*@|\?.*", r"\1", str(given))
        raise UserError(f"{what} is {without_secrets}, which is a URL. {advice}")
    return Path(given).expanduser()


def _find_errno(error: BaseException | None) -> int | None:
    """Libraries in Rust and C++, and other ranks, pass an error on only as text."""
    while error is not None:
        for code in (*DISK_ADVICE, *PASSING):
            number = error.errno if isinstance(error, OSError) else None
            if number == code or (number is None and os.strerror(code) in str(error)):
                return code
        error = error.__cause__ or error.__context__
    return None
