"""`surefoot verify`."""

import argparse

from trainer.console import for_terminal
from trainer.errors import UserError
from trainer.model.checksums import find_changes
from trainer.storage.bucket.fetch import local_copy
from trainer.storage.manifest import find_damage, list_inner
from trainer.storage.ownership import EXPORT_MANIFEST, is_export


def run(options: argparse.Namespace) -> int:
    folder = local_copy(options.checkpoint, "CHECKPOINT", for_loading=False)
    if not folder.is_dir():
        raise UserError(f"{folder}: there is no such folder.")
    if inner := list_inner(folder):
        raise UserError(f"{folder} holds checkpoints. Name one of them, such as {inner[-1]}.")
    if (folder / EXPORT_MANIFEST).exists():
        damage = find_changes(folder)
    elif is_export(folder):
        cause = f"it has no {EXPORT_MANIFEST}, as when Surefoot 0.1 wrote it or a copy left hidden files out"
        raise UserError(f"{folder} is an export without checksums: {cause}. Verify its checkpoint instead.")
    else:
        damage = find_damage(folder)
    print(for_terminal("\n  ".join([f"{folder} is damaged:", *damage]) if damage else f"{folder} is sound."))
    return 1 if damage else 0
