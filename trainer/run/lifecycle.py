"""How a run begins and ends, and what it says about each."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

from callbacks.results import ResultWriter
from trainer.checkpoint.changes import Changes
from trainer.checkpoint.lineage import new_lineage
from trainer.checkpoint.manager import CheckpointManager
from trainer.checkpoint.provenance import read_about
from trainer.checkpoint.sources import source_folders
from trainer.data import StepLoader
from trainer.errors import UserError
from trainer.rng import preserved_rng
from trainer.run.bad_steps import BadSteps
from trainer.run.conditions import Arithmetic, digest_callbacks, step_settings, warn_if_bits_change
from trainer.run.folder import RECIPE, Event, RunFolder
from trainer.run.hooks import Hooks
from trainer.run.host_memory import keep_freed_memory
from trainer.run.recipe_changes import as_trained, changes_since, may_change_results, warn_if_too_late
from trainer.run.requests import Requests
from trainer.run.results import Results, furthest_step
from trainer.run.saves import Saves
from trainer.run.signals import stopping_on_signals
from trainer.run.step_log import StepLog
from trainer.run.summary import describe_model, describe_steps
from trainer.run.watchdog import Watchdog

logger = logging.getLogger("surefoot")

EXIT_ON_SIGTERM = 143


class Run:
    """All ranks call each method together."""

    def __init__(
        self,
        folder: RunFolder,
        checkpoints: CheckpointManager,
        loader: StepLoader,
        eval_loaders: Mapping[str, StepLoader],
        hooks: Hooks,
        requests: Requests,
        watchdog: Watchdog,
    ) -> None:
        self.folder = folder
        self.checkpoints = checkpoints
        self.loader = loader
        self.eval_loaders = eval_loaders
        self.hooks = hooks
        self.requests = requests
        self.watchdog = watchdog
        self.provenance = checkpoints.provenance
        self.args = folder.args
        self.world = folder.world
        self.state = self.provenance.state
        self.step_log = StepLog(folder)
        self.saves = Saves(checkpoints, folder, hooks, self.step_log)
        self.results = Results(folder, self.provenance)
        self.bad_steps = BadSteps(requests, self.saves)
        self.first_step = 0
        self.loaded: Path | None = None
        self.changes: Changes = {}
        """How the recipe differs from that of the `loaded` checkpoint."""

    def load(self, path: Path, rollback: bool) -> None:
        self.saves.finish(block=True)
        self.changes = self.checkpoints.load(path)
        self.loaded = path
        if rollback:
            self._begin_attempt(self.provenance.lineage.run)

    def save_if_due(self, replace: bool = False) -> None:
        """At a step's end. With `replace`, the step has a checkpoint from before its evaluation."""
        ending = self.reason_to_end() is not None
        if not self.state.global_step:  # After `eval.at_start`. A new start is as good as a checkpoint from here.
            if ending and self.requests.ending() != "terminate":
                self.saves.save(background=False)
        elif ending or replace:
            self.requests.take("save")
            self.saves.save(background=False)
        elif "save" in self.requests.agreed:
            if self.saves.save_unless_held_up(background=self.args.checkpoint.save_async):
                self.requests.take("save")
        elif self.state.global_step == self.first_step:
            for name in ("callbacks", "data"):  # What cannot be saved should fail now, not in hours.
                self.checkpoints.states[name].state_dict()
        self.saves.finish(block=False)
        self.folder.publish_if_due()

    def reason_to_end(self) -> tuple[str, str] | None:
        """The event and its reason, if no more steps are to be taken."""
        state, requests, limit = self.state, self.requests, self.args.train.stop_after_steps
        if state.evaluation_deferred:
            return ("stop", requests.agreed["terminate"]) if "terminate" in requests.agreed else None
        if state.global_step >= state.max_steps:
            return "finish", "the last step is done"
        if state.finished_early:
            return "finish", requests.agreed.get("finish", "it ended early")
        if kind := requests.ending():
            return "stop", requests.agreed[kind]
        if limit is not None and state.global_step >= limit:
            return "stop", f"train.stop_after_steps is {limit}"
        return None

    def begin(self, micro_batch_size: int | None, micro_batch_tokens: int, unit: str, has_rollout: bool) -> bool:
        """Once any checkpoint is loaded. False if the run has already ended there."""
        state, model = self.state, self.provenance.model
        if self.args.origin.checkpoint and self.loaded is None and not state.global_step:
            raise self.args.error("model.name_or_path", "has no weights any more, and no checkpoint was loaded.")
        history, resumed = self.folder.history(), bool(self.loaded or state.global_step)
        if resumed and (end := self.reason_to_end()) and _ended_at(history) == state.global_step:
            self._repair(history, *end)
            self.world.run_on_rank0(lambda: self.folder.publish(block=True))
            return False

        self.world.run_on_rank0(lambda: self.results.check_sources(self.args, source_folders(self.provenance)))
        self.world.run_on_rank0(self.provenance.try_assets)
        inputs = self.digest_inputs()  # reads the frozen models' configs now, while they are there
        changes = self.world.run_on_rank0(lambda: changes_since(self.folder.path / RECIPE, self.args)) | self.changes
        self._go_back(history, resumed, self._repeats_last_start(history, changes, inputs))
        self.folder.write_recipe()
        arithmetic = Arithmetic.measure(model, micro_batch_size, micro_batch_tokens)
        layout = {"ranks": self.world.size, "precision": arithmetic.precision}
        details = {**layout, "run": self.provenance.lineage.run, "config_sha256": self.folder.recipe_checksum()}
        details["data_fingerprint"] = self.provenance.data_fingerprint
        if readers := getattr(self.loader, "readers", None):
            details["readers"] = readers
        details["inputs"] = inputs
        details["arithmetic"] = asdict(arithmetic)
        details["settings"] = step_settings(self.args)
        details["callbacks"] = digest_callbacks(self.args, self.hooks.users())
        details["startup_seconds"] = round(time.monotonic() - self.folder.locked_at, 1)
        if resumed:
            warn_if_bits_change(history, arithmetic)
            logger.info(f"Resuming from {self.loaded or 'memory'} at step {state.global_step}.")
            self.folder.event("resume", state.global_step, checkpoint=self.loaded, **details)
        else:
            self.folder.event("start", 0, **details)
        self._tell_changes(changes, told=set())
        logger.info(describe_model(model.module))
        steps = self.loader.examples, state.max_steps, model.dims.data_ranks
        logger.info(describe_steps(self.args, *steps, micro_batch_size, micro_batch_tokens, unit, has_rollout))
        where = f"{self.world.size} x {self.world.device.type}, {layout['precision']}"
        logger.info(f"Training to step {state.max_steps} on {where}, into {self.folder.path}.")
        with preserved_rng() if self.loaded else nullcontext():
            self.hooks.call("on_train_begin")
        self.world.run_on_rank0(lambda: self.folder.publish(block=True))
        self.first_step = state.global_step + 1
        # Gathering and freeing one block after another would fragment the heap, and undo what sharding saves.
        if self.world.device.type == "cpu" and (self.world.size == 1 or model.keeps_gathered):
            keep_freed_memory()
        return True

    def digest_inputs(self) -> dict[str, str]:
        """What shapes the results besides the training data, and can change while the recipe stays the same."""
        sources = self.checkpoints.sources.describe()
        inputs = {
            "base model": [sources["source_fingerprint"], sources["source_config"], self.provenance.model.digest],
            "frozen models": [sources["frozen_models"], sources["frozen_configs"]],
            "code": sources["code"],
            "evaluation data": {name: getattr(each, "fingerprint", None) for name, each in self.eval_loaders.items()},
        }
        texts = {name: json.dumps(value, sort_keys=True, default=str) for name, value in inputs.items()}
        digests = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
        return self.world.run_on_rank0(lambda: digests)

    def _go_back(self, history: list[Event], resumed: bool, comes_again: bool) -> None:
        """Clear the way for the steps after the current one."""
        step = self.state.global_step
        rollbacks = [each for each in history if each["event"] == "rollback"] if resumed else []
        self.bad_steps.known = {each["step"]: each["reason"] for each in rollbacks}
        self.checkpoints.quarantine_after(step)
        if not comes_again:
            self.world.run_on_rank0(lambda: self.results.quarantine_after(step, self.step_log.name))
        self.step_log.rewind(step)  # Before this start's event, after which later lines count as this start's.
        if not resumed:
            run = history[0].get("run") if comes_again else None
            self._begin_attempt(run)
        elif self.reason_to_end() is None:
            self._begin_attempt(self.provenance.lineage.run)

    def _repeats_last_start(self, history: list[Event], changes: Changes, inputs: dict[str, str]) -> bool:
        """What a killed run wrote after its last checkpoint comes again. Anything else may be the only copy."""
        last_inputs = next((each["inputs"] for each in reversed(history) if "inputs" in each), inputs)
        if replaced := [name for name in inputs if last_inputs.get(name) != inputs[name]]:
            logger.info(f"Changed since the last start: the {', the '.join(replaced)}.")
            return False
        if furthest_step(history) not in range(self.state.global_step + 1) or may_change_results(changes):
            return False
        fingerprints = [each["data_fingerprint"] for each in history if "data_fingerprint" in each]
        if fingerprints and fingerprints[-1] != self.provenance.data_fingerprint:
            return False
        # `changes` are against `config.yaml`, so they say nothing if that is gone, or was edited to be the recipe.
        return self.world.run_on_rank0(self.folder.has_own_recipe)

    def _repair(self, history: list[Event], event: str, reason: str) -> None:
        """For a run that has ended: name what has changed in the recipe, and redo what is missing or stale."""
        step, changes = self.state.global_step, self.changes
        since_end = history[max(at for at, each in enumerate(history) if each["event"] in ("finish", "stop")) :]
        stored = read_about(self.loaded)["recipe"] if self.loaded else None
        with as_trained(self.args, stored) if stored else nullcontext(), preserved_rng():
            stale = not (self.folder.path / RECIPE).exists() or changes or len(since_end) > 1
            if self.folder.world.rank == 0 and stale and self.folder.may_replace_recipe():
                self.folder.write_recipe()
            self._tell_changes(changes, told={each.get("reason") for each in since_end})
            warn_if_too_late(changes, step)
            redone = [each.repair() for each in self.hooks.callbacks if isinstance(each, ResultWriter)]
        done = "already finished" if event == "finish" else "already stopped"
        logger.info(f"Nothing {'more ' * any(redone)}to do: the run has {done} at step {step} ({reason}).")

    def _tell_changes(self, changes: Changes, told: set[str | None]) -> None:
        checksum = self.folder.recipe_checksum() if changes else None
        for key, (old, new) in changes.items():
            logger.info(f"{key} has changed from {old} to {new}.")
            if (reason := f"{key}: {old} -> {new}") not in told:
                self.folder.event(
                    "recipe_changed", self.state.global_step, reason=reason, key=key, config_sha256=checksum
                )

    def _begin_attempt(self, run: str | None) -> None:
        self.provenance.lineage = self.world.run_on_rank0(lambda: new_lineage(run))

    def end(self) -> None:
        self.saves.finish(block=True)
        event, reason = self.reason_to_end() or ("stop", "")
        terminated = event == "stop" and self.requests.ending() == "terminate"
        self.hooks.call("on_train_end", terminated=terminated)
        self.folder.event(event, self.state.global_step, reason=reason, **({"signal": True} if terminated else {}))
        self.world.run_on_rank0(lambda: self.folder.publish(block=True))
        verb = "Finished" if event == "finish" else "Stopped"
        logger.info(f"{verb} at step {self.state.global_step}: {reason}.")
        if event == "finish" and "rollback" in self.requests.asked | self.requests.agreed:
            logger.warning("A rollback was asked for after the last step had ended, which is too late.")
        self.requests.agreed.clear()
        self.loaded, self.changes = None, {}
        if terminated:
            raise SystemExit(EXIT_ON_SIGTERM)

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Hold the run folder, turn signals into requests, and see that a failure anywhere ends every rank."""
        self.folder.lock()
        with stopping_on_signals(self.requests), self.watchdog.watching(self.folder, self.args.debug.hang_seconds):
            try:
                yield
            except BaseException as error:
                if not (isinstance(error, SystemExit) and error.code == EXIT_ON_SIGTERM):
                    self._fail(error)
                raise
            finally:
                self.loader.close()
                self.folder.unlock()

    def _fail(self, error: BaseException) -> None:
        first = self.watchdog.failed(error)
        with suppress(OSError, UserError):  # the disk or the store may be the cause
            self.folder.event("error", self.state.global_step, reason=first)
        self.hooks.call_to_the_end("on_exception", exception=error)
        self.checkpoints.let_finish(seconds=15)


def _ended_at(history: list[Event]) -> int | None:
    """The step at which the run ended with all its exports, unless it has been started since."""
    marks = [each for each in history if each["event"] in ("start", "resume", "finish", "stop")]
    has_ended = marks and marks[-1]["event"] in ("finish", "stop") and not marks[-1].get("signal")
    return marks[-1]["step"] if has_ended else None
