"""All deleting, renaming and overwriting of stored work, under one rule.

Only what `ownership.py` proves to be ours is deleted. A file that someone added stays where it is, and one that is in
the way is set aside under another name. Whenever the process or the machine dies, `tidy` leaves the old or the new.
"""

import errno
import filecmp
import itertools
import logging
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.errors import writing
from trainer.storage.manifest import MANIFEST, describe, write_sealed
from trainer.storage.ownership import ABOUT, EXPORT_MANIFEST, WEIGHTS, take_inventory

if TYPE_CHECKING:  # `surefoot report` writes through this module, and must not wait for torch
    from trainer.parallel.distributed import CpuGroup

logger = logging.getLogger("surefoot")

PARTIAL = ".surefoot.partial"
"""Ends the hidden name of what is being written or deleted."""
READY = ".surefoot.ready"
"""Ends the hidden name of a folder that is complete, and is about to replace another."""
RELEASE_1_LEFTOVER = re.compile(
    r"\.(step_\d+|best|earlier_best|latest|config\.yaml|metrics\.jsonl)\.(partial|replaced)"
)
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EBADF)
"""How file systems say that they cannot do a thing at all."""
LINK_ABOVE_BYTES = 1 << 20
"""Smaller files are copied: people edit those, and an edit would show through a hard link."""

removal_logs: dict[Path, set[Path]] = {}
"""For each folder that is mirrored in a bucket, what `remove` has been asked to delete there."""


@contextmanager
def staged(target: Path, ranks: "CpuGroup") -> Iterator[Path]:
    """A hidden folder for all ranks to fill, with a manifest. It then replaces our files in `target`."""
    folder = ranks.run_on_rank0(lambda: _begin(target))
    try:
        yield folder
        ranks.run_on_rank0(lambda: _publish(folder, target))
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)


def copy(source: Path, target: Path) -> None:
    """Replace our files in `target` with those of the export `source`, by hard links where that is possible."""
    inventory, folder = take_inventory(source), _begin(target)
    with writing(target):
        for name in (*inventory.edited, *inventory.ours):
            if (source / name).is_file():
                link_or_copy(source / name, folder / name)
        if EXPORT_MANIFEST not in inventory.ours:  # an export of release 1
            write_sealed(
                folder / EXPORT_MANIFEST, {"files": {name: describe(folder / name) for name in inventory.ours}}
            )
        _publish(folder, target)


def remove(folder: Path) -> None:
    """Delete our files in a checkpoint or an export, and the folder unless anyone else's remain."""
    for root, removed in removal_logs.items():
        if folder.is_relative_to(root):
            removed.add(folder)
    inventory = take_inventory(folder)
    if inventory.ours and not inventory.added and not inventory.edited and _can_move(folder):
        _discard(_hidden(folder, PARTIAL))
        shutil.rmtree(folder.rename(_hidden(folder, PARTIAL)))  # so that a kill leaves no half of it under its name
        return
    for name in inventory.edited:
        _move_out_of_the_way(folder / name, "has been edited")
    _delete(folder, inventory.ours)


def quarantine(path: Path, why: str) -> Path:
    """Rename a file or a whole folder to `NAME.why`, which nothing deletes."""
    return path.rename(_free_name(path, why))


def quarantine_export(folder: Path, why: str = "superseded") -> Path:
    """As `quarantine`, but what others have added stays in `folder`."""
    inventory = take_inventory(folder)
    if not inventory.added and _can_move(folder):
        return quarantine(folder, why)
    kept = _free_name(_workplace(folder) / folder.resolve().name, why)
    copy(folder, kept)
    _delete(folder, [name for name in (*inventory.edited, *inventory.ours) if (kept / name).exists()])
    return kept


def quarantine_copy(path: Path, why: str) -> Path:
    """Keep a file as it is now, before it is cut short."""
    kept = _free_name(path, why)
    with writing(kept):
        shutil.copyfile(path, kept)
        sync(kept)
    return kept


def write_file(path: Path, data: bytes, is_ours: Callable[[Path], bool]) -> None:
    """Write a whole file. One that is there already is set aside, unless `is_ours` holds for it."""
    with writing(path):
        if path.exists() and not stat.S_ISREG(mode := path.stat().st_mode) and not stat.S_ISDIR(mode):
            path.write_bytes(data)  # a pipe or a terminal, which holds nothing to lose
            return
        if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
            return
        replaceable = path.is_file() and is_ours(path)
        path = path.resolve() if replaceable else path
        partial = _hidden(path, PARTIAL)
        try:
            partial.write_bytes(data)
            sync(partial)
            if os.path.lexists(path) and not replaceable:
                _move_out_of_the_way(path, "is not as Surefoot wrote it")
            partial.replace(path)
        finally:
            _discard(partial)


def cut_short(path: Path, length: int) -> None:
    """Drop our own lines at the end of a file, and the file if they are all. Another hard link to it keeps them."""
    if not length:
        path.unlink()
    elif path.stat().st_nlink == 1:
        os.truncate(path, length)
    else:
        with path.open("rb") as file:
            write_file(path, file.read(length), is_ours=lambda _: True)


def point(link: Path, name: str) -> None:
    """Make `link` a symbolic link to its sibling `name`, or a copy of it where there can be no link."""
    if link.is_symlink() and not re.fullmatch(r"step_\d+", os.readlink(link)):
        _move_out_of_the_way(link, "is a link that Surefoot did not make")
    elif link.is_file():
        _move_out_of_the_way(link, "is not Surefoot's")
    is_folder = link.is_dir() and not link.is_symlink()  # from this fallback, or a copy of the run that followed links
    if not (is_folder and take_inventory(link).added) and (partial := _try_symlink(link, name)):
        if is_folder:
            remove(link)
        with suppress(IsADirectoryError):  # edited files have stayed in it
            partial.replace(link)
            return
        partial.unlink()
    unpoint(link)
    copy(link.with_name(name), link)


def unpoint(link: Path) -> None:
    """Remove a link that `point` made."""
    if link.is_symlink() and re.fullmatch(r"step_\d+", os.readlink(link)):
        link.unlink()


def tidy(parent: Path) -> None:
    """Finish or undo what a killed process was doing in `parent`."""
    for path in sorted(parent.glob(".*")):
        if path.name.endswith(READY):
            _recover(path, parent / path.name[1:].removesuffix(READY))
        elif path.name.endswith(PARTIAL):
            _discard(path)


def tidy_release_1(parent: Path) -> None:
    """As `tidy`. Anyone might choose release 1's hidden names, so this is only for where they can be no one else's."""
    for path in sorted(parent.glob(".*")):
        if not (old := RELEASE_1_LEFTOVER.fullmatch(path.name)):
            continue
        if old[2] == "partial":
            _discard(path)
        elif (parent / old[1]).exists():
            remove(path)
        else:
            path.rename(parent / old[1])


@contextmanager
def scratch(parent: Path, name: str) -> Iterator[Path]:
    """A hidden folder that is deleted afterwards, by `tidy` if need be."""
    folder = _hidden(parent / name, PARTIAL)
    try:
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> bool:
    """Flush a file or a folder to the disk. False for a folder, where the file system cannot flush those."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in UNSUPPORTED and path.is_dir():
            return False
        raise
    return True


def finish_replacing(target: Path) -> None:
    """What `tidy` does, for one folder in a place that is not ours to tidy."""
    target = target.resolve()
    if (ready := _hidden(_workplace(target) / target.name, READY)).exists():
        _recover(ready, target)


def hold_back(folder: Path) -> None:
    """Free the name of a folder that is about to be replaced. If nothing takes its place, `tidy` puts it back."""
    folder.rename(_hidden(folder, READY))


def drop_held_back(folder: Path) -> None:
    """Once `folder` has been replaced. What others had added to the old one moves into the new."""
    if (held := _hidden(folder, READY)).exists():
        remove(held)
        finish_replacing(folder)


def replace_copy(copy: Path, new: Path | None) -> None:
    """Only for a temporary copy of what a bucket holds, which is nobody's stored work."""
    _discard(copy)
    if new is not None:
        new.rename(copy)


def discard_copy(copy: Path) -> None:
    """As `replace_copy`, where a failure does no harm."""
    shutil.rmtree(copy, ignore_errors=True)


def _begin(target: Path) -> Path:
    with writing(target):
        finish_replacing(target)
        target = target.resolve()
        folder = _hidden(_workplace(target) / target.name, PARTIAL)
        _discard(folder)
        folder.mkdir(parents=True)
    return folder


def _publish(folder: Path, target: Path) -> None:
    target = target.resolve()
    for path in (*folder.rglob("*"), folder):
        sync(path)
    if os.path.lexists(target):
        folder = folder.rename(folder.with_name(folder.name.removesuffix(PARTIAL) + READY))
        sync(folder.parent)
    _install(folder, target)


def _recover(ready: Path, target: Path) -> None:
    """A folder that is still whole stays: since the kill it may have become the last copy of its weights."""
    inventory = take_inventory(target)
    if inventory.ours and not inventory.missing and _manifests(ready):
        _discard(partial := ready.with_name(ready.name.removesuffix(READY) + PARTIAL))
        _discard(ready.rename(partial))
    else:
        _install(ready, target)


def _manifests(folder: Path) -> list[str]:
    return [name for name in (MANIFEST, EXPORT_MANIFEST) if (folder / name).exists()]


def _install(new: Path, target: Path) -> None:
    """Safe to repeat after a kill: the old files go first, and the manifest's move marks that they are gone."""
    manifests = _manifests(new)
    if manifests and target.is_dir():
        remove(target)
    elif os.path.lexists(target) and not target.is_dir():
        _move_out_of_the_way(target, "is not a folder")
    if not target.exists():
        new.rename(target)
        sync(target.parent)
        return
    names = [path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()]
    for path in target.iterdir() if manifests else ():
        if WEIGHTS.fullmatch(path.name) and path.name not in names:
            _move_out_of_the_way(path, "would be loaded in place of the new weights")
    # Without its config, a folder that is half filled does not load.
    last = ("config.json", "adapter_config.json", ABOUT)
    for name in sorted(names, key=lambda name: (name not in manifests, name in last)):
        _move_in(new / name, target, name)
    sync(target)
    shutil.rmtree(new)


def _move_in(source: Path, folder: Path, name: str) -> None:
    for parent in reversed(Path(name).parents[:-1]):
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            _move_out_of_the_way(folder / parent, "is in the way")
        (folder / parent).mkdir(exist_ok=True)
    path = folder / name
    if os.path.lexists(path) and not (path.is_file() and filecmp.cmp(source, path, shallow=False)):
        _move_out_of_the_way(path, "is in the way")
    source.replace(path)


def _move_out_of_the_way(path: Path, reason: str) -> None:
    logger.warning(f"{path} {reason}, so it is kept as {quarantine(path, 'kept').name}.")


def _delete(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink()
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()
    if _can_move(folder):
        with suppress(OSError):
            folder.rmdir()


def _discard(path: Path) -> None:
    """Only for hidden names of our own."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _can_move(folder: Path) -> bool:
    """A link must keep its target, and a shell its working directory."""
    return not folder.is_symlink() and _workplace(folder) != folder and not Path.cwd().is_relative_to(folder.resolve())


def _workplace(target: Path) -> Path:
    """Where what replaces `target` is written: beside it, or inside it if it is a mount or its parent is read-only."""
    inside = target.is_dir() and (os.path.ismount(target) or not os.access(target.parent, os.W_OK))
    return target if inside else target.parent


def _hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def _free_name(path: Path, why: str) -> Path:
    names = (f"{path.name}.{why}{f'.{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(path.with_name(name) for name in names if not os.path.lexists(path.with_name(name)))


def _try_symlink(link: Path, name: str) -> Path | None:
    partial = _hidden(link, f".link{PARTIAL}")
    _discard(partial)
    try:
        partial.symlink_to(name)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return None
    return partial


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_size > LINK_ABOVE_BYTES:
        with suppress(OSError):  # another file system, or one without hard links
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)
    with suppress(OSError):  # some file systems cannot set times
        shutil.copystat(source, target)
