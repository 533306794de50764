"""Which files a recipe's `data.train` or `data.eval` names."""

import glob
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from trainer.aliases import Json
from trainer.config.data import DataSource
from trainer.config.schema import Recipe
from trainer.data.hub import HubSplit
from trainer.data.image_folders import describe_class, find_classes
from trainer.data.row import IGNORED

logger = logging.getLogger("surefoot")

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    ".csv": "csv",
    ".npy": "npy",
    ".bin": "bin",
}
NOT_DATA = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e)(\.(md|txt))?|(state|dataset_infos?|dataset_dict)\.json", re.IGNORECASE
)
RUN_OUTPUT = re.compile(
    r"((events|metrics|trackers|expert_load|(steps|samples)\.surefoot)\.jsonl|config\.yaml|hang_report\.txt"
    r"|report\.html|checkpoints|hf|best|telemetry|profiler|tensorboard|wandb|mlflow\.db|mlflow_artifacts)"
    r"(\.(damaged|superseded|kept).*)?"
)
STEP_LOG = re.compile(r"steps\.jsonl(\.superseded.*)?")
FIRST_STEP = re.compile(rb'\{"step": \d+, "loss": [^,]+, "grad_norm": [^,]+, "grad_digest": |\Z')
"""How a run's own `steps.jsonl` starts, unless it is empty. A run leaves that name to a file of the user's."""
SAMPLE_LOG = re.compile(r"samples\.jsonl(\.superseded.*)?")
FIRST_SAMPLE = re.compile(rb'\{"step": \d+, "logged_by": "surefoot", ')
FIRST_EVENT = re.compile(rb'\{"time": "[^"]+", "event": "\w+", "step": \d+, .*"ranks": ')


@dataclass
class File:
    """A file, one split of a hub data set or one class's folder of images, and how to read it."""

    name: str
    """As the user would write it: the first half of an origin."""
    format: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    dtype: str | None = None
    hub: HubSplit | None = None

    def __post_init__(self) -> None:
        given = Path(self.name)
        # After a link, `..` leads to the target's parent, which `abspath` does not know.
        self.path = given.parent.resolve() / given.name if ".." in given.parts else given.absolute()
        self.folder = Path.cwd() if self.hub else self.path.parent

    def stored_in(self) -> list[Path]:
        """The files on disk whose bytes decide this one's rows."""
        if self.hub:
            return self.hub.stored_in()
        if self.format == "images":
            return []
        index = self.path.with_suffix(".idx")
        return [self.path, index] if (self.format or format_of(self.name)) == "bin" and index.exists() else [self.path]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.stored_in())

    def listing(self) -> str | None:
        """What decides the rows of a folder of images."""
        return describe_class(self.path) if self.format == "images" else None


@dataclass
class Source:
    name: str
    files: list[File]
    weight: float | None = None


def find_sources(args: Recipe, spec: DataSource, *, train: bool) -> list[Source]:
    """The sources of `spec`. Either all have weights or none has; held-out data has none."""
    entries = [e if isinstance(e, dict) else {"path": str(e)} for e in (spec if isinstance(spec, list) else [spec])]
    weighted = train and len(entries) > 1 and any("weight" in entry for entry in entries)
    named = [os.path.expanduser(entry["path"]) for entry in entries]
    weights = [float(entry.get("weight", 1)) if weighted else None for entry in entries]
    return [
        Source(entry["path"], _find_files(args, entry, train, named), weight)
        for entry, weight in zip(entries, weights, strict=True)
    ]


def format_of(name: str) -> str | None:
    stem = re.sub(r"\.(gz|gzip|zst|zstd)$", "", name.strip().lower())
    return FORMATS.get(os.path.splitext(stem)[1].strip())


def _find_files(args: Recipe, entry: Json, train: bool, named: list[str]) -> list[File]:
    """`named` has the paths of all the sources that `entry` is listed with."""
    key = "data.train" if train else "data.eval"
    path = os.path.expanduser(entry["path"])
    ignored = {role: column for role, column in args.data.columns.items() if column == IGNORED}
    columns = ignored | entry.get("columns", args.data.columns)
    if classes := _class_folders(args, entry, key):
        found, entry, columns = classes, entry | {"format": "images"}, {}
    elif os.path.isdir(path):
        found, links = _list_folder(args, path, any_extension="format" in entry)
        for link in links:
            if not any(_is_within(link, other) for other in named):
                advice = f"To include it, name it too, as in {key}: [{path}, {link}]"
                logger.warning(f"{link} is a link to a folder, so {path} is read without it. {advice}")
        if not found:
            problem = f"has no file ending in {', '.join(FORMATS)}, and no folder of images for each class"
            raise args.error(key, f"names the folder {path}, which {problem}.")
    elif os.path.isfile(path):
        found = [path]
    elif os.path.isfile(f"{path}.idx"):  # Megatron names a pair of files by their common prefix
        found = [f"{path}.idx"]
    elif re.search(r"[*?[]", path):
        found = _without_run_output([name for name in glob.glob(path, recursive=True) if os.path.isfile(name)])
        if not found:
            raise args.error(key, f"names {path}, which matches no file. Paths start at {os.getcwd()}.")
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not format_of(path) and not os.path.isdir(path.split("/")[0]):
        hub = HubSplit(path, entry.get("subset"), entry.get("split"), train=train, stream=train and args.data.streaming)
        return [File(f"{path}[{hub.split}]", "hub", columns, hub=hub)]
    else:
        hint = f" A hub data set needs its owner, as in OWNER/{path}." if re.fullmatch(r"[\w-]+", path) else ""
        raise args.error(key, f"names {path}, which is not a file or a folder. Paths start at {os.getcwd()}.{hint}")
    if "split" in entry or "subset" in entry:
        raise args.error(key, f"gives a split or subset for {path}, but only hub data sets have those. Name the files.")
    names = sorted({re.sub(r"\.idx$", ".bin", name) for name in found})
    for name in names:
        if not os.access(name, os.R_OK):
            raise args.error(key, f"needs {name}, which is missing or may not be read.")
    return [File(name, entry.get("format"), columns, entry.get("encoding"), entry.get("dtype")) for name in names]


def _class_folders(args: Recipe, entry: Json, key: str) -> list[str]:
    """Unless its format says so, a folder is one of images only if it has no file that could hold rows."""
    path = os.path.expanduser(entry["path"])
    if entry.get("format") == "images":
        if not (os.path.isdir(path) and (classes := find_classes(path))):
            raise args.error(key, f"gives {path} the format images, but it has no folder of images for each class.")
        return classes
    if "format" in entry or not os.path.isdir(path):
        return []
    harmless = (None, "text") if args.trainer == "image_classification" else (None,)
    for _, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        if any(format_of(name) not in harmless and not NOT_DATA.fullmatch(name) for name in names):
            return []
    return find_classes(path)


def _list_folder(args: Recipe, folder: str, any_extension: bool) -> tuple[list[str], list[str]]:
    """The data files below it, and the links to folders. To follow those would change the data of a stopped run."""
    found, links = [], []
    output_dir = os.path.realpath(os.path.expanduser(args.output_dir))  # At its first start it has no events yet.
    for parent, folders, names in os.walk(folder):
        inner = [os.path.join(parent, name) for name in sorted(folders) if not name.startswith((".", "__"))]
        runs = [path for path in inner if os.path.realpath(path) == output_dir or _is_run_folder(path)]
        for run in runs:
            logger.info(f"{folder} is read without {run}, which is a run folder.")
        folders[:] = [os.path.basename(path) for path in inner if path not in runs]
        links += [path for path in inner if path not in runs and os.path.islink(path)]
        names = [name for name in names if not NOT_DATA.fullmatch(name) and (any_extension or format_of(name))]
        found += [os.path.join(parent, name) for name in names]
    return _without_run_output(found), _without_run_output(links)


def _without_run_output(names: list[str]) -> list[str]:
    """A run folder may hold data too, so where it is named or matched, only what the run writes is left out."""

    def is_output(path: Path) -> bool:
        for log, first_line in ((STEP_LOG, FIRST_STEP), (SAMPLE_LOG, FIRST_SAMPLE)):
            if log.fullmatch(path.name) and _starts_like(path, first_line) and _is_run_folder(path.parent):
                return True
        return any(RUN_OUTPUT.fullmatch(each.name) and _is_run_folder(each.parent) for each in (path, *path.parents))

    return [name for name in names if not is_output(Path(name))]


def _is_run_folder(folder: str | Path) -> bool:
    return _starts_like(Path(folder, "events.jsonl"), FIRST_EVENT)


def _starts_like(path: Path, first_line: re.Pattern[bytes]) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return bool(first_line.match(file.readline(1 << 16)))


def _is_within(path: str, folder: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
