"""Optional libraries, and how to install one that is missing."""

import importlib
import importlib.util
import sys
from types import ModuleType

from trainer.errors import UserError

_PIP_NAMES = {"PIL": "pillow"}


def require_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Import `module`, or stop with the command that installs it."""
    if problem := missing_extra(module, extra):
        raise UserError(f"{needed_for} {problem}.")
    return importlib.import_module(module)


def missing_extra(module: str, extra: str) -> str | None:
    """What to say if `module` is not installed. It is not imported, which may take seconds."""
    top = module.partition(".")[0]
    # A run leaves folders such as wandb/ behind, which Python would take as packages with no code.
    if sys.modules.get(top) or getattr(importlib.util.find_spec(top), "origin", None):
        return None
    package = _PIP_NAMES.get(top, top)
    way = f'Run `pip install {package}`, or `pip install ".[{extra}]"` in a clone of Surefoot'
    return f"needs {package}, which is not installed. {way}"
