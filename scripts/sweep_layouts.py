"""Train a tiny checkpoint of each of transformers' model types in each layout on two ranks, and in one process.

    python scripts/sweep_layouts.py [TYPE ...]

It prints the layouts that each type matches in, and then their counts. It exits with 1 if any differs or crashes.
Run it after a new release of transformers, whose plans for dividing a model can be wrong without an error.
"""

import argparse
import importlib
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch.distributed as dist
import transformers

from trainer import BaseTrainer, UserError

sys.path.insert(0, str(Path(__file__).parent.parent))
published, ranks, runs = (importlib.import_module(f"tests.{name}") for name in ("model.published", "ranks", "runs"))

LAYOUTS = ("shard", "tensor", "context", "expert")
TYPES_IN_A_LAUNCH = 15
TOLERANCE = 1e-4


def train(folder: Path, layout: str | None) -> list[float]:
    """The losses and the gradient norms of two steps."""
    changes = dict(runs.PLAIN_SGD, optimizer__max_grad_norm=1.0, checkpoint__save_hf_weights=False)
    changes |= dict(train__global_batch_size=2, train__keep_gathered=False, data__max_seq_len=24)
    changes |= {f"parallel__{layout}": 2} if layout else {}
    BaseTrainer(runs.recipe(folder / str(layout), folder / "rows.jsonl", folder / "source", **changes)).train()
    if layout:
        dist.barrier()
    return [record[name] for record in runs.records(folder / str(layout)) for name in ("loss", "grad_norm")]


def judge(folder: Path, layout: str, alone: list[float]) -> str:
    try:
        figures = train(folder, layout)
    except UserError:
        return "refused"
    except Exception as error:
        print(f"{folder.name}, {layout}: {error!r:.300}", file=sys.stderr)
        return "crashes"
    is_close = all(abs(ours - wanted) <= TOLERANCE * wanted for ours, wanted in zip(figures, alone, strict=True))
    return "matches" if is_close else "differs"


def judge_all(alone: dict[Path, list[float]]) -> dict[str, dict[str, str]]:
    keep_quiet()
    return {folder.name: {layout: judge(folder, layout, alone[folder]) for layout in LAYOUTS} for folder in alone}


def launch(model_types: list[str], home: Path) -> dict[str, dict[str, str]]:
    """Types that do not train in one process are left to `sweep_models.py`."""
    os.environ["SUREFOOT_CACHE"] = str(home)
    alone = {}
    for folder in (home / name for name in model_types):
        try:
            published.save_published(folder.name, folder / "source", key_heads=2)
            runs.write_rows(folder / "rows.jsonl", count=4, longest=24)
            alone[folder] = train(folder, None)
        except Exception:
            print(folder.name, "left out", sep="\t", flush=True)
    return dict(ranks.run_on_ranks(2, judge_all, alone)[0])


def keep_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", help="default: every causal and image-text type")
    model_types = parser.parse_args().types or sorted({*published.CAUSAL, *published.IMAGE_TEXT})
    keep_quiet()
    counts: dict[str, Counter[str]] = {layout: Counter() for layout in LAYOUTS}
    for first in range(0, len(model_types), TYPES_IN_A_LAUNCH):
        with tempfile.TemporaryDirectory() as home:
            for name, verdicts in launch(model_types[first : first + TYPES_IN_A_LAUNCH], Path(home)).items():
                print(name, *(f"{layout} {verdict}" for layout, verdict in verdicts.items()), sep="\t", flush=True)
                for layout, verdict in verdicts.items():
                    counts[layout][verdict] += 1
    for layout in LAYOUTS:
        print(f"{layout}:", ", ".join(f"{count} {verdict}" for verdict, count in counts[layout].most_common()))
    return int(any(each["differs"] or each["crashes"] for each in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
