"""What a store's error means, in one line that holds no credential."""

import errno
import os
import re

from trainer.errors import DiskError, UserError

CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
ASKS_FOR_CREDENTIALS = re.compile(
    r"/latest/(api/token|meta-data)|/computeMetadata/|//oauth2\.|/oauth2/(v[\d.]+/)?token\b|token request"
)
MAY_PASS = ("RequestTimeout", "IncompleteBody", "BadDigest", "InvalidPart", "NoSuchUpload")
"""Of an upload that was disturbed, though their status blames the request."""


class Outage(DiskError):
    """An error that may pass."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.ETIMEDOUT, message)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Outage, (str(self),)


class Conflict(Outage):
    """A conditional request has found another object than it expected."""


def no_credentials(url: str) -> UserError:
    return UserError(f"{url} cannot be opened: no usable credentials were found. Set {CREDENTIALS[url[:2]]}.")


def explain(error: Exception, url: str, has_worked: bool) -> Exception:
    """The client's own text is never passed on: it quotes requests and answers, which may hold keys and signatures."""
    text = str(error).partition("\n\nDebug source")[0]
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else None
    code = found[1] if (found := re.search(r"<Code>([A-Za-z.]{1,60})</Code>", text)) else ""
    answer = " ".join(filter(None, [str(status or ""), code]))
    if ASKS_FOR_CREDENTIALS.search(text):
        return Outage(f"{url}: the credentials could not be renewed.") if has_worked else no_credentials(url)
    if code in MAY_PASS:
        return Outage(f"{url}: the store answers {answer}.")
    if code in ("NoSuchBucket", "ContainerNotFound") or (status == 404 and not _is_about_one_object(error)):
        return UserError(f"{url}: there is no such bucket. Make it, or check its name and the endpoint.")
    if type(error).__name__ in ("AlreadyExistsError", "PreconditionError"):
        return Conflict(f"{url} has been changed by someone else.")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    if status in (401, 403) or "Token" in code:
        return UserError(f"{url}: the store refuses access ({answer}). Check the rights of {CREDENTIALS[url[:2]]}.")
    if "illegal character sequence" in text or "empty path segment" in text:
        return UserError(f"{url} holds an object whose name has //, a part . or .., or a control character. Rename it.")
    if "incorrectly configured region" in text:
        return UserError(f"{url} is in another region. Set AWS_REGION to the bucket's.")
    if status in (400, 405, 411, 413, 501):
        return UserError(f"{url}: the store does not take the request ({answer}). Check the endpoint and the region.")
    return Outage(f"{url}: the store {f'answers {answer}' if answer else 'cannot be reached'}.")


def _is_about_one_object(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or type(error).__name__ == "PreconditionError"
