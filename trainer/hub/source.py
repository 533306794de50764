"""What a recipe's `name_or_path` names: a model, or an adapter and the model under it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.config.schema import Recipe
from trainer.hub.files import ADAPTER_FILES, WEIGHT_FILES, ModelFiles, NotOpened, open_files

PROCESSOR_FILES = ("*processor*.json", "*_tokenizer/*", "*_processor/*", "audio_tokenizer_config.json")
VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "sentencepiece*.model", "vocab.json", "vocab.txt", "merges.txt")
LICENSE_FILES = ("LICENSE*", "NOTICE*", "USE_POLICY*")


@dataclass(frozen=True)
class Source:
    base: ModelFiles
    adapter: ModelFiles | None = None

    @property
    def named(self) -> ModelFiles:
        """The files that the recipe names."""
        return self.adapter or self.base

    @property
    def tokenizer_files(self) -> ModelFiles:
        return self.adapter if self.adapter and self.adapter.find("tokenizer_config.json") else self.base

    def find(self, filename: str) -> Path | None:
        """The base's file, as our adapters keep it in `base/` with the run's changes, or else as the base has it."""
        return (self.adapter and self.adapter.find(f"base/{filename}")) or self.base.find(filename)


def open_source(name: str, revision: str | None, commits: dict[str, str]) -> Source:
    files = open_files(name, revision, commits)
    settings = files.read_json("adapter_config.json")
    if settings is None:
        return Source(files)
    if files.has_any(WEIGHT_FILES):  # merged models are often published with their adapter's files left in
        if files.commit is None and files.has_any(ADAPTER_FILES):
            raise NotOpened("it holds both a model and an adapter. Move the files of the one that you do not mean.")
        return Source(files)
    base = settings.get("base_model_name_or_path")
    advice = "Correct base_model_name_or_path in its adapter_config.json."
    if not base:
        raise NotOpened(f"it is an adapter that names no base model. {advice}")
    try:
        return Source(open_files(base, settings.get("revision"), commits), files)
    except NotOpened as error:
        raise NotOpened(f"it is an adapter for {base}, but {error} {advice}") from None


def recipe_source(args: Recipe, key: str = "model.name_or_path") -> Source:
    """The source of `args.model`, which the recipe names at `key`."""
    name, revision = args.model.name_or_path, args.model.revision
    assert name is not None
    with opening(args, key, name):
        source = open_source(name, revision, args.origin.commits)
    if revision and source.named.commit is None:
        raise args.error("model.revision", f"is set, but {name} is a folder, not a name on the hub. Remove it.")
    return source


def read_model_file(args: Recipe, filename: str) -> bytes | None:
    """A file of `model.name_or_path`, in its folder or at the run's commit on the hub. None if it has no such file."""
    if not args.model.name_or_path:
        return None
    source = recipe_source(args)
    with opening(args, "model.name_or_path", source.named.name):
        path = source.named.find(filename) or source.base.find(filename)
    return path.read_bytes() if path else None


def files_to_carry(args: Recipe, source: Source, has_processor: bool) -> dict[str, bytes]:
    """The source's files that an export does not write anew, and that the recipe has not made stale."""
    model, patterns = args.model, list(LICENSE_FILES)
    if not has_processor:  # else the processor saves itself
        patterns += PROCESSOR_FILES
    tokenizer_patterns = list(VOCABULARY_FILES)
    tokenizer_patterns += [] if model.add_tokens else ["tekken.json"]
    tokenizer_patterns += [] if args.data.chat_template or has_processor else ["chat_template.json"]
    with opening(args, "model.name_or_path", source.named.name):
        if "auto_map" in (source.base.read_json("config.json") or {}):
            patterns.append("*.py")
        paths = source.base.matching(patterns)
        if not model.tokenizer:
            paths |= source.tokenizer_files.matching(tokenizer_patterns)
        elif (folder := Path(model.tokenizer).expanduser()).is_dir():  # as when a checkpoint or an adapter is exported
            paths |= ModelFiles(str(folder)).matching(tokenizer_patterns)
        return {name: path.read_bytes() for name, path in paths.items()}


@contextmanager
def opening(args: Recipe, key: str, name: str) -> Iterator[None]:
    """Say which key of the recipe names the files that cannot be read."""
    try:
        yield
    except NotOpened as error:
        raise args.error(key, f"is {name!r}, which could not be opened: {error}") from None
