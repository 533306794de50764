"""How a run begins and ends, and what it says about each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from trainer.checkpoint.capture import capture_callbacks
from trainer.checkpoint.companions import try_companions
from trainer.checkpoint.sources import read_source_config
from trainer.checkpoint.store import Checkpoints
from trainer.rng import preserved_rng
from trainer.run.bad_steps import BadSteps
from trainer.run.folder import RunFolder
from trainer.run.host_memory import keep_freed_memory
from trainer.run.saves import Saves
from trainer.run.signals import stopping_on_signals

if TYPE_CHECKING:
    from trainer.base import BaseTrainer

logger = logging.getLogger("surefoot")

EXIT_ON_SIGTERM = 143


class Run:
    """All ranks call each method together."""

    def __init__(self, trainer: "BaseTrainer") -> None:
        self.trainer, self.args, self.state = trainer, trainer.args, trainer.state
        self.folder = RunFolder(trainer.args, trainer.world)
        self.checkpoints = Checkpoints(self.folder, trainer.world)
        self.saves = Saves(trainer, self.folder, self.checkpoints)
        self.bad_steps = BadSteps(trainer, self.saves)
        self.source_config = read_source_config(trainer)
        self.first_step = 0

    def save_if_due(self) -> None:
        """At a step's end."""
        ending = self.reason_to_end() is not None
        if self.trainer.requests.take("save") or ending:
            self.saves.save(background=self.args.checkpoint.save_async and not ending)
        elif self.state.global_step == self.first_step:
            capture_callbacks(self.trainer, {})  # state that cannot be saved should fail now, not hours later
        self.saves.finish_save(block=False)

    def reason_to_end(self) -> tuple[str, str] | None:
        """The event and its reason, if no more steps are to be taken."""
        state, requests, limit = self.state, self.trainer.requests, self.args.train.stop_after_steps
        if state.global_step >= state.max_steps:
            return "finish", "the last step is done"
        if state.finished_early:
            return "finish", requests.agreed.get("finish", "it ended early")
        if kind := requests.ending():
            return "stop", requests.agreed[kind]
        if limit is not None and state.global_step >= limit:
            return "stop", f"train.stop_after_steps is {limit}"
        return None

    def begin(self) -> bool:
        """Resume if there is a checkpoint. False if the run has already ended there."""
        trainer, state = self.trainer, self.state
        self.saves.resume()
        history = self.folder.history() if self.saves.loaded or state.global_step else []
        ends = [each["step"] for each in history if each["event"] in ("finish", "stop") and not each.get("signal")]
        if (end := self.reason_to_end()) and ends and ends[-1] == state.global_step:
            done = "already finished" if end[0] == "finish" else "already stopped"
            logger.info(f"Nothing to do: the run has {done} at step {state.global_step} ({end[1]}).")
            return False

        trainer.world.first(lambda: try_companions(trainer))
        self.bad_steps.known = {each["step"]: each["reason"] for each in history if each["event"] == "rollback"}
        self.checkpoints.set_aside_after(state.global_step)
        self.folder.write_recipe()
        layout = {"ranks": trainer.world_size, "precision": str(trainer.dtype).removeprefix("torch.")}
        if self.saves.loaded is None and not state.global_step:
            self.folder.event("start", 0, **layout)
        else:
            logger.info(f"Resuming from {self.saves.loaded or 'memory'} at step {state.global_step}.")
            self.folder.event("resume", state.global_step, checkpoint=self.saves.loaded, **layout)
        for key, (old, new) in self.saves.changes.items():
            logger.info(f"{key} has changed from {old} to {new}.")
            self.folder.event("recipe_changed", state.global_step, reason=f"{key}: {old} -> {new}", key=key)
        where = f"{trainer.world_size} x {trainer.device.type}, {layout['precision']}"
        logger.info(f"Training to step {state.max_steps} on {where}, into {self.folder.path}.")
        with preserved_rng() if self.saves.loaded else nullcontext():
            trainer.hooks.call("on_train_begin")
        self.first_step = state.global_step + 1
        # Gathering and freeing one block after another would fragment the heap, and undo what sharding saves.
        if trainer.device.type == "cpu" and (trainer.world_size == 1 or trainer.layout.keeps_gathered):
            keep_freed_memory()
        return True

    def end(self) -> None:
        trainer = self.trainer
        self.saves.finish_save(block=True)
        event, reason = self.reason_to_end() or ("stop", "")
        terminated = event == "stop" and trainer.requests.ending() == "terminate"
        trainer.hooks.call("on_train_end", terminated=terminated)
        self.folder.event(event, self.state.global_step, reason=reason, **({"signal": True} if terminated else {}))
        verb = "Finished" if event == "finish" else "Stopped"
        logger.info(f"{verb} at step {self.state.global_step}: {reason}.")
        if event == "finish" and "rollback" in trainer.requests.asked | trainer.requests.agreed:
            logger.warning("A rollback was asked for after the last step had ended, which is too late.")
        trainer.requests.agreed.clear()
        self.saves.loaded, self.saves.changes = None, {}
        if terminated:
            raise SystemExit(EXIT_ON_SIGTERM)

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Hold the run folder, turn signals into requests, and see that a failure anywhere ends every rank."""
        trainer, watchdog = self.trainer, self.trainer.watchdog
        self.folder.lock()
        with stopping_on_signals(trainer.requests), watchdog.watching(self.folder, self.args.debug.hang_seconds):
            try:
                yield
            except BaseException as error:
                if not (isinstance(error, SystemExit) and error.code == EXIT_ON_SIGTERM):
                    self._fail(error)
                raise
            finally:
                trainer.train_dataloader.close()
                self.folder.unlock()

    def _fail(self, error: BaseException) -> None:
        first = self.trainer.watchdog.failed(error)
        with suppress(OSError):  # the disk may be the cause
            self.folder.event("error", self.state.global_step, reason=first)
        self.trainer.hooks.call_to_the_end("on_exception", exception=error)
        self.checkpoints.let_finish(seconds=15)
