"""Where the `surefoot` logger's messages go."""

import logging
import os
import re
import sys

from tqdm import tqdm

from trainer.urls import as_url

ON_ANY_RANK = {"on_any_rank": True}
"""A logging call's `extra`, for news that only this rank has."""
# Control characters but for tab and line feed, the marks that reorder a line, and file names' undecodable bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def for_terminal(text: str) -> str:
    """`text` with the characters that a terminal would act on written as escapes. Messages quote users' files."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), as_url(text))


class _Console(logging.Handler):
    """Writes above the progress bar. Ranks other than 0 would only repeat it, so they show errors alone."""

    def emit(self, record: logging.LogRecord) -> None:
        is_repeat = record.levelno < logging.ERROR and not hasattr(record, "on_any_rank")
        if is_repeat and os.environ.get("RANK", "0") != "0":
            return
        try:
            is_warning = record.levelno >= logging.WARNING
            stream = sys.stderr if is_warning else sys.stdout
            prefix = f"{record.levelname.lower()}: " if is_warning else ""
            tqdm.write(prefix + for_terminal(self.format(record)), file=stream)
            stream.flush()
        except Exception:
            self.handleError(record)


def _is_not_torchaos_noise(record: logging.LogRecord) -> bool:
    """transformers imports torchao wherever it is installed, and that complains of kernels that nothing here uses."""
    return not re.search(
        r"^Failed to load |^Skipping import of cpp|is an Enum subclass and is now", record.getMessage()
    )


def set_up_logging() -> None:
    """Safe to call again. Records still reach the root logger, for programs that collect them there."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_not_torchaos_noise)
    logger = logging.getLogger("surefoot")
    if not any(isinstance(handler, _Console) for handler in logger.handlers):
        logger.addHandler(_Console())
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.INFO)
