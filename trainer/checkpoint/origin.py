"""What a run's newest checkpoint says about how to build its model. It is read before the model is."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainer.config.origin import Origin
from trainer.config.schema import Recipe
from trainer.errors import UserError
from trainer.hub.files import WEIGHT_FILES
from trainer.hub.source import recipe_source
from trainer.parallel.distributed import CpuGroup
from trainer.storage.bucket.client import Bucket
from trainer.storage.bucket.fetch import local_copy
from trainer.storage.manifest import MANIFEST, list_inner
from trainer.storage.ownership import ABOUT
from trainer.urls import as_url, clean_url, is_bucket_url


def agree_on_origin(args: Recipe, ranks: CpuGroup) -> Origin:
    """Rank 0 finds it, so that every rank gets the same commit of the model. All ranks call this together."""
    origin = ranks.run_on_rank0(lambda: find_origin(args))
    if origin.checkpoint is not None:  # In a bucket, each rank needs a copy of its own.
        place = ranks.run_on_rank0(lambda: as_url(str(origin.checkpoint)))
        ranks.run_on_all_ranks(lambda: setattr(origin, "checkpoint", local_copy(place, "The checkpoint")))
    return origin


def find_origin(args: Recipe) -> Origin:
    origin, folder, is_whole, local_name = Origin(), None, False, None
    for folder in _newest_first(args):
        with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged checkpoint is named when it is verified
            about = json.loads((folder / ABOUT).read_bytes())
            origin, is_whole = Origin.from_about(about), not about["frozen"] and (folder / "config.json").exists()
            if "model.name_or_path" in about.get("places", ()):
                local_name = about["recipe"]["model"]["name_or_path"]
            break
    name = args.model.name_or_path
    if is_whole and name and name == local_name and not Path(name).expanduser().exists():
        origin.checkpoint = folder  # without asking the hub, where another model may have the folder's name
    elif name:
        args.origin = origin
        try:
            base = recipe_source(args).base
            is_there = base.commit is not None or base.has_any(WEIGHT_FILES)
        except UserError:  # said when the model is built, unless a checkpoint stands in
            is_there = False
        origin.checkpoint = folder if is_whole and not is_there else None
    return origin


def _newest_first(args: Recipe) -> Iterator[Path]:
    if is_bucket_url(args.output_dir):
        bucket = Bucket(f"{clean_url(args.output_dir, 'output_dir')}/checkpoints")
        found = (re.fullmatch(rf"step_(\d+)/{MANIFEST}", name) for name in bucket.list())
        for step in sorted((int(match[1]) for match in found if match), reverse=True):
            yield local_copy(f"{bucket.url}/step_{step}", "output_dir")
    else:
        yield from reversed(list_inner(Path(args.output_dir).expanduser() / "checkpoints"))
    if args.checkpoint.load_path:
        yield local_copy(args.checkpoint.load_path, "checkpoint.load_path")
