"""`surefoot report`: draw runs on one offline HTML page."""

import argparse
import logging
import os
from pathlib import Path

from trainer.errors import UserError, local_path
from trainer.report.page import render_page
from trainer.report.runs import read_run
from trainer.storage import atomic
from trainer.storage.bucket.fetch import run_copy
from trainer.urls import is_bucket_url

logger = logging.getLogger("surefoot")


def run(options: argparse.Namespace) -> int:
    folders = list(dict.fromkeys(run_copy(given, "RUN", records_only=True) for given in options.runs))
    is_beside = len(folders) == 1 and not is_bucket_url(options.runs[0])
    out = local_path(options.out or (folders[0] / "report.html" if is_beside else "report.html"), "--out")
    try:
        page = render_page([read_run(folder) for folder in folders])
    except OSError as error:
        raise UserError(f"{error.filename}: cannot read the run: {error.strerror}.") from None
    try:
        if out.is_dir() or (out.is_file() and not _is_report(out)):
            raise UserError(
                f"{out} exists and is not an earlier report, so it is left alone. Name a new file with --out."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_file(out, page.encode(errors="replace"), _is_report)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UserError(f"{out}: cannot write the report: {cause}. Name another file with --out.") from None
    logger.info(f"Wrote {out}")
    return 0


def _is_report(path: Path) -> bool:
    """An empty file counts too, such as one from `mktemp`."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    return not head or (head.startswith(b"<!doctype html>") and " · Surefoot</title>".encode() in head)
