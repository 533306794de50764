"""Saving, with the event and the hook that tell of it."""

import logging

from trainer.checkpoint.manager import CheckpointManager
from trainer.progress import note_progress
from trainer.rng import preserved_rng
from trainer.run.folder import RunFolder
from trainer.run.hooks import Hooks
from trainer.run.step_log import StepLog

logger = logging.getLogger("surefoot")


class Saves:
    """All ranks call each method together."""

    def __init__(self, checkpoints: CheckpointManager, folder: RunFolder, hooks: Hooks, step_log: StepLog) -> None:
        self.checkpoints = checkpoints
        self.folder = folder
        self.hooks = hooks
        self.step_log = step_log
        self._has_warned = False

    def save_unless_held_up(self, background: bool) -> bool:
        """A bucket is always written in the background, so that its outage does not stop training."""
        if is_held_up := self.checkpoints.is_held_up():
            if not self._has_warned:
                logger.warning("The last save is waiting for the store. Training goes on, and the next one waits too.")
        else:
            self.save(background or self.checkpoints.storage.remote is not None)
        self._has_warned = is_held_up
        return not is_held_up

    def save(self, background: bool) -> None:
        self.finish(block=True)
        note_progress("saving")
        self.step_log.sync()  # First: no resume takes the steps before a checkpoint again.
        self.folder.samples.sync()
        checkpoints = self.checkpoints
        snapshot = checkpoints.snapshot()
        self.folder.publish()
        checkpoints.begin_save(snapshot, checkpoints.provenance.state.global_step, background)
        self.finish(block=not background)

    def finish(self, block: bool) -> None:
        """Tell of a save that has been committed since the last call."""
        note_progress("waiting for a save")
        if (path := self.checkpoints.finish_save(block)) is not None:
            logger.info(f"Saved {path}.")
            self.folder.event("save", int(path.name.removeprefix("step_")), checkpoint=path.name)
            with preserved_rng():  # When a save ends is a matter of chance, and must not steer the run.
                self.hooks.call("on_save", checkpoint_dir=path)
            self.folder.publish()
