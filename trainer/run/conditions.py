"""What a start's steps are computed with. Its event holds that, so that `surefoot replay` can take them again."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields

import torch
import transformers

from trainer.aliases import Json
from trainer.config import Recipe, to_dict
from trainer.device import device_model
from trainer.forward.cpu.openblas import prefers_openblas
from trainer.model.parallel_model import ParallelModel
from trainer.parallel.dims import Degrees, describe
from trainer.run.folder import Event

logger = logging.getLogger("surefoot")

MEMORY_SETTINGS = (
    "train.micro_batch_size",
    "train.activation_checkpointing",
    "train.offload",
    "train.keep_gathered",
    "train.compile",
    "model.fast_path",
    "generation.batch_size",
    "generation.keep_gathered",
)
"""They change a step's memory and speed, and its result only by rounding."""
STEP_SETTINGS = (
    "train.max_steps",
    "train.num_epochs",
    "train.exact",
    "debug.deterministic",
    "eval.eval_steps",  # A callback may act on an evaluation or a record.
    "eval.at_start",
    "eval.each_epoch",
    "logging.log_steps",
    "generation.max_new_tokens",
    "generation.min_new_tokens",
    "generation.temperature",
    "generation.top_p",
    *MEMORY_SETTINGS,
)
"""With the optimizer's and the scheduler's: the keys that a resume may change and that can shape a step."""
LABELS = {"device": "device model", "torch": "torch version", "transformers": "transformers version"}
LABELS |= {"threads": "host threads", "micro_batch": "micro-batch size", "deterministic": "deterministic kernels"}


@dataclass(frozen=True)
class Arithmetic:
    """All that decides how a step's numbers are rounded, as the recipe and the machine have settled it."""

    exact: bool
    layout: Degrees
    micro_batch: str
    keep_gathered: bool
    precision: str
    compile: bool
    fast_path: bool
    device_type: str
    device: str
    threads: int
    openblas: bool
    deterministic: bool
    torch: str
    transformers: str

    @classmethod
    def measure(cls, model: ParallelModel, micro_batch_size: int | None, micro_batch_tokens: int) -> "Arithmetic":
        """All ranks call this together, and get the same."""
        args, world = model.args, model.dims.world
        by_rank = world.all_gather_object((device_model(world.device), torch.get_num_threads()))
        return cls(
            exact=args.train.exact,
            layout=model.dims.degrees,
            micro_batch=str(micro_batch_size or f"{micro_batch_tokens} tokens"),
            keep_gathered=model.keeps_gathered,
            precision="float8" if args.train.precision == "fp8" else str(model.dtype).removeprefix("torch."),
            compile=args.train.compile,
            fast_path=args.model.fast_path,
            device_type=world.device.type,
            device=" and ".join(sorted({device for device, _ in by_rank})),
            threads=by_rank[0][1],
            openblas=world.device.type == "cpu" and prefers_openblas(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            torch=str(torch.__version__),
            transformers=transformers.__version__,
        )

    @classmethod
    def from_event(cls, event: Event) -> "Arithmetic":
        return cls(**{each.name: event["arithmetic"][each.name] for each in fields(cls)})

    def differences(self, now: "Arithmetic") -> dict[str, str]:
        """By field, in words: what gives other bits `now` than it did here."""
        old, new = asdict(self), asdict(now)
        ignored = {"device_type"} | (set() if self.device_type == now.device_type == "cpu" else {"threads"})
        if self.exact and now.exact:
            ignored |= {"keep_gathered"}
            if _without_data_parallel(self.layout) == _without_data_parallel(now.layout):
                ignored |= {"layout"}
        old["layout"], new["layout"] = describe(self.layout), describe(now.layout)
        changed = [name for name in old if name not in ignored and old[name] != new[name]]
        return {name: f"{LABELS.get(name, name)} {old[name]} then, {new[name]} now" for name in changed}


def step_settings(args: Recipe) -> Json:
    recipe = to_dict(args)
    rates = [f"{section}.{key}" for section in ("optimizer", "scheduler") for key in recipe[section]]
    keys = [key for key in (*rates, *STEP_SETTINGS) if key != "optimizer.name"]
    return {key: functools.reduce(dict.__getitem__, key.split("."), recipe) for key in keys}


def digest_callbacks(args: Recipe, names: Iterable[str]) -> dict[str, str]:
    """Of each one's entry in the recipe. One that a program has passed to the trainer has none."""
    entries = {name: json.dumps(args.callbacks.get(name), sort_keys=True, default=str) for name in names}
    return {name: hashlib.sha256(entry.encode()).hexdigest()[:8] for name, entry in entries.items()}


def warn_if_bits_change(history: list[Event], now: Arithmetic) -> None:
    """At the resume of an exact run."""
    last = next((Arithmetic.from_event(each) for each in reversed(history) if "arithmetic" in each), None)
    if last and last.exact and now.exact and (differences := last.differences(now)):
        logger.warning(
            f"train.exact is true, but this start computes differently from the last: {'; '.join(differences.values())}"
            ". From here on the bits may differ from those of an unbroken run."
        )


def _without_data_parallel(layout: Degrees) -> Degrees:
    return {name: size for name, size in layout.items() if name not in ("replicate", "shard")}
