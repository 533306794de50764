"""Read the command line, run the command, and turn a user's mistake into a short message and exit code 2."""

import argparse
import gc
import importlib
import importlib.metadata
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from trainer.config import load_config
from trainer.console import for_terminal, set_up_logging
from trainer.errors import UserError, one_line

WAIT_FOR_FIRST_RANK_SECONDS = 30.0


def main(arguments: Sequence[str] | None = None) -> int:
    set_up_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text must not end a run on an ASCII terminal.
    try:
        options = parse(arguments)
        return _import_command(options.command).run(options)
    except KeyboardInterrupt:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("Interrupted.", file=sys.stderr, flush=True)
        return 128 + signal.SIGINT
    except Exception as error:
        message, code = one_line(error) or ("", 1)
        if not getattr(error, "told", False):
            if not message:
                raise
            _tell_once(message, code)
        return code


def _import_command(name: str) -> ModuleType:
    """Only now, so that --help and a mistake in the recipe do not wait for torch."""
    if "torch" in sys.modules or not gc.isenabled():  # The process is a script's own.
        return importlib.import_module(f"trainer.cli.{name}")
    gc.disable()  # Collections would find next to nothing, and take a fifth of the imports' time.
    try:
        return importlib.import_module(f"trainer.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """The options of one command. Where it takes a recipe, `recipe` holds it, loaded."""
    parser = _build_parser()
    options, rest = parser.parse_known_args(arguments)
    takes_recipe = "overrides" in options
    for word in rest:
        if word.startswith("-") or not takes_recipe:
            hint = "Recipe keys take no dashes: write optimizer.lr=1e-4. " if takes_recipe else ""
            command = f"surefoot {options.command}"
            raise UserError(f"{command}: {word} is not one of its arguments. {hint}See `{command} --help`.")
    if takes_recipe:
        # argparse fills a positional from one stretch of words, and leaves the overrides beyond a flag in `rest`.
        options.overrides = [*options.overrides, *rest]
        options.recipe = None if options.config is None else load_config(options.config, options.overrides)
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}\n{self.format_usage().rstrip()}")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="surefoot", description="Train and fine-tune models from a YAML recipe.")
    parser.add_argument("--version", action="version", version=f"surefoot {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_recipe(command("train", "Train, or go on from the run's newest checkpoint."))
    _add_recipe(command("prepare", "Tokenise the data into the cache ahead of a run."))

    preview = command("preview", "Show examples as the model sees them, and figures about the data.")
    _add_recipe(preview)
    preview.add_argument("--step", type=int, metavar="N", help="list the source rows of this step")
    preview.add_argument("--examples", type=_at_least(0), default=3, metavar="N", help="how many to show (default: 3)")
    preview.add_argument("--eval", action="store_true", help="show data.eval instead of data.train")

    plan = command("plan", "Size a run without loading weights: parameters, memory, steps and checkpoints.")
    _add_recipe(plan)
    plan.add_argument("--world-size", type=_at_least(1), default=1, metavar="N", help="how many ranks (default: 1)")
    plan.add_argument("--device", default="cpu", metavar="NAME", help="such as h100, or a GPU's memory such as 48GiB")
    plan.add_argument("--json", action="store_true", help="print one line of JSON")

    check = command("check", "Try whether the recipe and its code resume exactly, and divide and export rightly.")
    _add_recipe(check)
    check.add_argument("--steps", type=_at_least(2), default=6, metavar="N", help="steps in each trial (default: 6)")
    check.add_argument("--world-size", type=_at_least(2), default=2, metavar="N", help="ranks to try (default: 2)")

    replay = command("replay", "Take a run's steps again, compare them with its record, and list a step's examples.")
    _add_recipe(replay)
    replay.add_argument("--step", type=_at_least(1), required=True, metavar="N", help="the last step to take")

    verify = command("verify", "Check every file of a checkpoint or an export against its checksum.")
    verify.add_argument("checkpoint", metavar="CHECKPOINT", help="such as RUN/checkpoints/step_100 or RUN/hf/latest")

    export = command("export", "Turn a checkpoint into a folder that transformers loads.")
    export.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder such as RUN/checkpoints/step_100")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="type of the weights (default: the recipe's)")
    export.add_argument("--merge", action="store_true", help="merge LoRA's adapters into the model")
    moved = "for a base model that has moved: model.name_or_path=FOLDER"
    export.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=moved)
    export.set_defaults(config=None)
    _add_trainer(export)

    evaluate = command("eval", "Score a checkpoint or an export.")
    evaluate.add_argument("path", metavar="PATH", help="a checkpoint or an export")
    _add_recipe(evaluate, required=False)
    evaluate.add_argument("--samples", type=_new_file, metavar="FILE", help="write every answer and its scores there")
    _add_trainer(evaluate)

    report = command("report", "Draw one or several runs on an offline HTML page.")
    report.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    report.add_argument("--out", metavar="FILE", help="default: RUN/report.html for one run, else report.html")
    return parser


def _add_recipe(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    meaning = "the YAML recipe" if required else "the YAML recipe (default: the one stored in PATH)"
    parser.add_argument("--config", required=required, metavar="RECIPE", help=meaning)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as optimizer.lr=1e-4")


def _add_trainer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trainer", metavar="TARGET", help="your own class: pkg.module:Class or path/file.py:Class")


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more, not {text!r}")
        return int(text)

    return count


def _new_file(text: str) -> Path:
    path = Path(text).expanduser()
    if os.path.lexists(path) or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a new file in a folder that exists, not {text!r}")
    return path


def _version() -> str:
    try:
        return importlib.metadata.version("surefoot")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _tell_once(message: str, code: int) -> None:
    """Each machine's first rank prints. The others speak only if it turns out not to have met the mistake."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        # torchrun ends every rank as soon as one exits, which could be before the first has printed.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(code))
        time.sleep(WAIT_FOR_FIRST_RANK_SECONDS)
    print(for_terminal(f"error: {message}"), file=sys.stderr, flush=True)
