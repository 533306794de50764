"""The recipe's `data` section."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from trainer.config.setting import setting

if TYPE_CHECKING:
    from trainer.config.schema import Recipe

SOURCE_KEYS = ("path", "weight", "columns", "format", "encoding", "dtype", "subset", "split")
SOURCE_CHOICES = {
    "format": ("json", "csv", "tsv", "text", "parquet", "arrow", "npy", "bin", "images"),
    "dtype": ("uint8", "uint16", "uint32", "int32", "int64"),
}
# Arguments of transformers' `apply_chat_template` that decide what it returns, and are not the template's variables.
NOT_TEMPLATE_KWARGS = {"conversation", "messages", "tools", "chat_template", "tokenize", "add_generation_prompt"}
NOT_TEMPLATE_KWARGS |= {"continue_final_message", "return_dict", "return_tensors", "return_assistant_tokens_mask"}

DataSource = str | dict[str, Any] | list[str | dict[str, Any]] | None
"""`data.train` or one evaluation set: a path or hub name, a mapping of `SOURCE_KEYS`, or a list of those."""


@dataclass
class DataConfig:
    # Those that shape the tokens are free because the loader's fingerprint judges their result.
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = (
        "train",
        "eval",
        "columns",
        "chat_template",
        "chat_template_kwargs",
        "split_turns",
        "changed_at_step",
        "skip_bad_rows",
        "num_workers",
        "cache_dir",
        "cache_workers",
    )

    train: Any = setting(None, "A file, glob, folder or hub name; or a list of them, or of {path, weight}.")
    eval: Any = setting(None, "Held-out data, given like `train`; or a mapping of names to several sets.")
    columns: dict[str, str] = setting({}, "Role to column, such as {prompt: question, completion: answer}.")
    max_seq_len: int | None = setting(None, "Longest sequence. Default: the model's limit, at most 2048.", least=2)
    packing: bool = setting(False, "Fill each sequence with as many examples as fit.")
    shuffle: bool = setting(True, "Shuffle each epoch, from `train.seed`.")
    chat_template: str | None = setting(None, "A Jinja template, or a file with one, in place of the tokenizer's.")
    chat_template_kwargs: dict[str, Any] = setting({}, "The template's variables, such as {enable_thinking: false}.")
    split_turns: bool = setting(False, "Make an example of each assistant turn, so that its reasoning is learnt.")
    changed_at_step: int | None = setting(
        None, "Resume from a checkpoint up to this step although the examples have changed since.", least=0
    )
    skip_bad_rows: bool = setting(False, "Leave out rows that cannot be read, and report how many.")
    streaming: bool = setting(False, "Tokenise training data as it is read, with no cache. Needs `train.max_steps`.")
    lanes: int = setting(8, "When streaming: the number of independent readers.", least=1)
    window: int = setting(1024, "When streaming: examples that a lane shuffles and packs together.", least=1)
    num_workers: int = setting(
        0, "Loader processes for each rank. If it is not set, the image families take up to 4 on a GPU.", least=0
    )
    cache_dir: str | None = setting(None, "The token cache. Default: $SUREFOOT_CACHE, else ~/.cache/surefoot.")
    cache_workers: int | None = setting(None, "Processes that build the cache. Default: one a core, up to 32.", least=1)
    eval_fraction: float = setting(0.0, "Hold out this share of `train`'s rows, in place of `eval`.", least=0, most=1)
    drop_last: bool = setting(False, "Leave out an epoch's last training step if it is short.")
    shard_files: bool = setting(False, "When streaming: each lane reads only its share of the files. Another order.")

    def chat_settings(self) -> dict[str, Any]:
        """The keyword arguments of `encode_text`."""
        return {"template_kwargs": self.chat_template_kwargs, "split_turns": self.split_turns}

    def named_eval_sets(self) -> dict[str, DataSource]:
        """Each held-out set's spec by name. A single set has the name "".

        With `eval_fraction` that is all of `train`, of which the loader takes the held-out rows.
        """
        if self.eval_fraction:
            return {"": self.train}
        if not self.eval:
            return {}
        if isinstance(self.eval, dict) and "path" not in self.eval:
            return {str(name): spec for name, spec in self.eval.items()}
        return {"": self.eval}

    def check(self, recipe: "Recipe") -> None:
        if self.streaming and recipe.train.max_steps is None:
            raise recipe.error("data.streaming", "reads the data in one endless epoch, so set train.max_steps.")
        for section in ("eval", "checkpoint"):
            if self.streaming and getattr(recipe, section).each_epoch:
                instead = "eval.eval_steps" if section == "eval" else "checkpoint.save_steps"
                cause = "is true, but data.streaming reads one endless epoch."
                raise recipe.error(f"{section}.each_epoch", f"{cause} Set {instead} instead.")
        if self.eval_fraction and (problem := self._why_no_split()):
            raise recipe.error("data.eval_fraction", problem)
        if problem := template_kwargs_problem(self.chat_template_kwargs):
            raise recipe.error("data.chat_template_kwargs", problem)
        sets = {} if self.eval_fraction else self.named_eval_sets()
        specs = {f"data.eval.{name}".rstrip("."): spec for name, spec in sets.items()}
        if self.train is not None:
            specs["data.train"] = self.train
        for key, spec in specs.items():
            for source in spec if spec and isinstance(spec, list) else [spec]:
                if problem := _source_problem(source):
                    raise recipe.error(key, problem)

    def _why_no_split(self) -> str | None:
        if self.eval:
            return "and data.eval both give the held-out data. Set data.eval_fraction=0 or data.eval=null."
        if self.streaming:
            return "needs to count the rows, which data.streaming does not. Name held-out files in data.eval instead."
        if self.eval_fraction == 1:
            return "is 1, which leaves nothing to train on. It is a share of the rows, such as 0.05."
        return None


def template_kwargs_problem(kwargs: Mapping[str, object]) -> str | None:
    name = next((name for name in kwargs if name in NOT_TEMPLATE_KWARGS or not isinstance(name, str)), None)
    return None if name is None else f"has {name!r}, which is not a variable of the chat template. Remove it."


def _source_problem(source: object) -> str | None:
    if not isinstance(source, dict):
        source = {"path": source}
    for key, value in source.items():
        if key not in SOURCE_KEYS:
            return f"has a source with the key {key!r}. A source takes {', '.join(SOURCE_KEYS)}."
        if key in SOURCE_CHOICES and value not in SOURCE_CHOICES[key]:
            return f"has a source with {key} {value!r}. Choose from {', '.join(SOURCE_CHOICES[key])}."
        if key == "weight" and not _is_weight(value):
            return f"has a source with weight {value!r}. A weight is a number above 0."
        if key == "columns" and not isinstance(value, dict):
            return "has a source whose columns are not a mapping, such as {prompt: question, completion: answer}."
    if not isinstance(path := source.get("path"), str) or not path.strip():
        return f"needs a file, glob, folder or hub name as each source's path, not {path!r}."
    return None


def _is_weight(value: object) -> bool:
    try:
        return isinstance(value, (int, float, str)) and not isinstance(value, bool) and 0 < float(value) < math.inf
    except (ValueError, OverflowError):
        return False
