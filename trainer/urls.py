"""URLs of buckets, and the local folders that stand for them."""

import re
from pathlib import Path

from trainer.errors import UserError

_stand_ins: dict[str, str] = {}


def is_bucket_url(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith(("s3://", "gs://", "az://"))


def find_url_problem(url: str) -> str | None:
    """It never quotes the URL, which may hold a secret."""
    name, *parts = url.partition("://")[2].rstrip("/").split("/")
    if "?" in url or ":" in name or "@" in name or re.match(r"[^/]*:.*@", url.partition("://")[2]):
        return "is a URL with credentials, a port or a query. Set those in the provider's environment variables."
    if not re.fullmatch(r"[\w.-]+", name) or not name.strip(".") or any(part in ("", ".", "..") for part in parts):
        return "is a URL with an empty or odd part. Write it as s3://bucket/folder."
    return None


def clean_url(url: str, what: str) -> str:
    if problem := find_url_problem(url):
        raise UserError(f"{what} {problem}")
    return url[:2].lower() + url[2:].rstrip("/")


def stand_in(root: Path, url: str) -> Path:
    """The place for `url` under the new folder `root`. From now on, `as_url` names all there by its URL."""
    scheme, _, rest = url.partition("://")
    _stand_ins[f"{root / scheme}/"] = f"{scheme}://"
    return root / scheme / rest


def as_url(text: str | Path) -> str:
    """`text`, with the URL in the place of each local copy that it names."""
    text = str(text)
    for folder, start in list(_stand_ins.items()):
        text = text.replace(folder, start)
    return text
