"""`surefoot report`: draw runs on one offline HTML page."""

import argparse
import logging
from pathlib import Path

from trainer.errors import UserError
from trainer.report.page import render_page
from trainer.report.runs import read_run

logger = logging.getLogger("surefoot")


def run(options: argparse.Namespace) -> int:
    folders = list(dict.fromkeys(map(Path, options.runs)))
    out = Path(options.out or (folders[0] / "report.html" if len(folders) == 1 else "report.html"))
    try:
        page = render_page([read_run(folder) for folder in folders])
    except OSError as error:
        raise UserError(f"{error.filename}: cannot read the run: {error.strerror}.") from None
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"{out}: cannot write the report: {error.strerror}. Name another file with --out.") from None
    logger.info(f"Wrote {out}")
    return 0
