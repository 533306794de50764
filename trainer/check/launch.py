"""Where a check's trials run: each in a process of its own, forked from this interpreter or from a second one."""

import functools
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from trainer.console import set_up_logging
from trainer.data.workers import serve_parent
from trainer.run.processes import run_apart

T = TypeVar("T")


@functools.cache
def second_interpreter() -> ProcessPoolExecutor:
    """Forks share one seed for hashing strings, and so the order of every set. A real resume does not."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(1, context, serve_parent, (os.getpid(),))
    home = str(Path(__file__).parents[2])
    sys.path.insert(0, home)  # which it inherits, or a user's callbacks.py could hide our package there
    try:
        pool.submit(_import_ahead)
    finally:
        sys.path.remove(home)
    return pool


def run_elsewhere(work: Callable[[], T], environment: dict[str, str]) -> T:
    """As `run_apart`, from the second interpreter. `work` must be picklable."""
    return second_interpreter().submit(_run, work, os.getcwd(), sys.path, {**os.environ, **environment}).result()


def _import_ahead() -> None:
    set_up_logging()
    importlib.import_module("trainer.check.trials")


def _run(work: Callable[[], T], folder: str, path: list[str], environment: dict[str, str]) -> T:
    os.chdir(folder)
    sys.path[:] = path
    return run_apart(work, environment=environment)
