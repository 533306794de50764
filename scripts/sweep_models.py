"""Train a tiny checkpoint of each causal and image-text type that transformers has, and compare with a plain loop.

    python scripts/sweep_models.py [TYPE ...] [--results FILE]

Each is tried in fp32, in bf16 and with LoRA.

It prints a line for each type and then the manual's table, and exits with 1 if any type differs or crashes.
"""

import argparse
import importlib
import json
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import transformers

from trainer import UserError

sys.path.insert(0, str(Path(__file__).parent.parent))
published = importlib.import_module("tests.model.published")

VERDICTS = ("passes", "warned", "needs merging", "refused", "differs", "crashes", "not built")


def judge(model_type: str) -> tuple[str, str]:
    """A verdict, and what was said."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SUREFOOT_CACHE"] = folder
        try:
            source = published.save_published(model_type, Path(folder, "source"))
            _, found = published.auto_class(model_type).from_pretrained(source, output_loading_info=True)
            if found["missing_keys"]:
                return "not built", "transformers does not load the weights that it has saved"
        except Exception as error:
            return "not built", one_line(error)
        try:
            with mock.patch.object(logging.getLogger("surefoot"), "warning") as warning:
                published.try_type(model_type, source, Path(folder))
            published.try_type_in_bf16(model_type, source, Path(folder))
            published.try_type_with_lora(model_type, source, Path(folder))
        except UserError as error:
            return "refused", one_line(error)
        except AssertionError as error:
            if str(error) == published.NOT_FOR_PEFT:
                return "needs merging", one_line(error)
            is_told = str(error) == published.NOT_CAUSAL and published.NOT_CAUSAL in str(warning.call_args_list)
            return "warned" if is_told else "differs", one_line(error)
        except Exception as error:
            return "crashes", f"{type(error).__name__}: {one_line(error)}"
    return "passes", ""


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="default: all that --results does not have yet")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the verdicts, so that a sweep can go on")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    every = dict.fromkeys([*published.MOST_USED, *sorted({*published.CAUSAL, *published.IMAGE_TEXT})])
    for model_type in options.types or [name for name in every if name not in results]:
        results[model_type] = judge(model_type)
        print(model_type, *results[model_type], sep="\t", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1))
    print("\n| result | count | types |\n|---|---|---|")
    for verdict in VERDICTS:
        names = sorted(name for name in results if results[name][0] == verdict)
        print(f"| {verdict} | {len(names)} | {', '.join(names)} |")
    return int(any(verdict in ("differs", "crashes") for verdict, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
