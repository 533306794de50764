"""Import what a recipe names: a user's class, from a module or a file."""

import difflib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.config.schema import Recipe
from trainer.errors import UserError

_HOME = Path(__file__).resolve().parents[2]


def import_target(target: str, key: str, recipe: Recipe) -> Any:
    """What `pkg.module:Class` or `path/file.py:Class` names. `key` is where the recipe says so."""
    where, _, name = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        head, _, last = target.rpartition(".")
        guess = f" Did you mean {head}:{last}?" if head and last != "py" and not where else ""
        raise recipe.error(key, f"is {target!r}, but must be pkg.module:Class or path/file.py:Class.{guess}")
    path = Path(os.path.expanduser(where)) if where.endswith(".py") else _hidden_file(where)
    if path and not os.path.isfile(path):
        raise recipe.error(key, f"names the file {where}, which does not exist. Paths start at {Path.cwd()}.")

    _make_importable(Path.cwd())
    try:
        found: Any = _import_file(path.resolve()) if path else importlib.import_module(where)
    except UserError:
        raise
    except Exception as error:
        raise recipe.error(key, f"is {target}, which cannot be imported: {_describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            near = difflib.get_close_matches(part, dir(found), n=1)
            guess = f" Did you mean {near[0]}?" if near else ""
            raise recipe.error(key, f"is {target}, but {getattr(found, '__file__', where)} has no {part}.{guess}")
        found = getattr(found, part)
    return found


def _hidden_file(module: str) -> Path | None:
    """The user's own file, when it has the name of one of our two packages."""
    parts = module.split(".")
    if parts[0] not in ("trainer", "callbacks") or not all(parts):
        return None
    candidates = (Path(*parts).with_suffix(".py"), Path(*parts, "__init__.py"))
    return next((path for path in candidates if path.is_file() and Path.cwd().resolve() != _HOME), None)


def _make_importable(folder: Path) -> None:
    # Last, so that a user's tokenizers.py or datasets/ cannot hide a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    stem = re.sub(r"\W", "_", path.stem)
    name = f"_surefoot_{stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        _make_importable(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _describe(error: Exception) -> str:
    """The error, after the line of the imported file that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f"{frames[0].filename}:{frames[0].lineno}: " if frames else ""
    clash = ""
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in ("trainer", "callbacks"):
        clash = ". `trainer` and `callbacks` are Surefoot's packages: rename a module of yours that has such a name."
    return f"{place}{type(error).__name__}: {error}{clash}"
