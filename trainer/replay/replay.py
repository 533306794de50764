"""A replay from start to verdict, and what it says on the way."""

import functools
import gc
import itertools
import json
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.base import BaseTrainer
from trainer.config import Recipe
from trainer.data.row import printable
from trainer.errors import UserError, one_line
from trainer.parallel.distributed import DistContext
from trainer.replay.compare import CHANCE_FACTOR, NAMES, Difference, Standard, other_bits
from trainer.replay.examples import score_examples
from trainer.replay.history import read_history
from trainer.replay.recipes import recorded_settings
from trainer.replay.redraw import Redraw
from trainer.replay.scratch import scratch_for
from trainer.replay.steps import take_steps
from trainer.run.conditions import Arithmetic, digest_callbacks, step_settings
from trainer.run.step_log import StepRecord
from trainer.step.global_loss import GlobalLossModule

FEWEST_DRAWS, FEWEST_SAMPLES = 3, 6
"""For measuring chance: the steps are taken this many more times, and until there are this many figures."""


@contextmanager
def _failing_without_verdict() -> Iterator[None]:
    """Python would exit with 1, which says that a step differs. A callback's `sys.exit()` would say that none does."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        cause = told[0] if (told := one_line(error)) else traceback.format_exc().rstrip()
        raise UserError(f"The replay failed, so it says nothing about the run.\n{cause}") from None


class Replay:
    """All ranks call each method together, and `say` the same."""

    @_failing_without_verdict()
    def __init__(self, args: Recipe, step: int, world: DistContext, say: Callable[[str], None]) -> None:
        self.args = args
        self.step = step
        self.world = world
        self.say = say
        self.history = read_history(args, step, world)
        self.standard = Standard()
        self.replayed: dict[int, StepRecord] = {}

    @_failing_without_verdict()
    def run(self) -> Difference | None:
        """The first step that differs from the record, if one does."""
        history, standard = self.history, self.standard
        where = f"{self.world.size} x {self.world.device.type}"
        self.say(f"Replaying {self._steps} from {history.checkpoint or 'the initial weights'}, on {where}.")
        self._tell_settings()
        with scratch_for(history.folder, self.world) as scratch:
            trainer = take_steps(self.args, history, scratch, self.world, self._receive)
            suspects = list(self._changed_code(trainer))
            self._list_examples(trainer)
        del trainer
        difference = standard.first_difference(history.records, self.replayed)
        if difference and not standard.is_bitwise(difference.step) and standard.may_draw_other_numbers:
            self._measure_chance(difference.step)
            difference = standard.first_difference(history.records, self.replayed)
        self.say("")
        for line in self._explain(difference, suspects) if difference else self._confirm():
            self.say(line)
        return difference

    @property
    def _steps(self) -> str:
        first = next(iter(self.history.records))
        return f"step {first}" if first == self.step else f"steps {first} to {self.step}"

    def _tell_settings(self) -> None:
        last = step_settings(self.args)
        for start, steps in itertools.groupby(self.history.records, self.history.starts.__getitem__):
            first = next(steps)
            for key, value in recorded_settings(self.args, start).items():
                if key in last and value != last[key]:
                    self.say(f"From step {first} the run had {key}={json.dumps(value)}, so the replay has too.")
                    last[key] = value

    def _receive(self, ours: StepRecord, now: Arithmetic) -> None:
        theirs, standard = self.history.records[ours.step], self.standard
        known = set(standard.causes)
        standard.note(ours.step, Arithmetic.from_event(self.history.starts[ours.step]), now)
        if causes := [words for cause, words in standard.causes.items() if cause not in known]:
            self.say(f"From step {ours.step} the same bits cannot be expected: {'; '.join(causes)}.")
        self.replayed[ours.step] = ours
        outcome = "same bits"
        if other_bits(theirs, ours):
            outcome = f"other bits, recorded {theirs.loss:.6f} and {theirs.grad_norm:.6g}"
        mark = " (skipped)" if theirs.skipped else " (the run failed here)" if theirs.failed else ""
        self.say(f"  step {ours.step}  loss {ours.loss:.6f}  grad_norm {ours.grad_norm:.6g}  {outcome}{mark}")

    def _list_examples(self, trainer: BaseTrainer) -> None:
        try:
            scores = score_examples(trainer)
        except Exception as error:
            if self.world.size > 1:  # The other ranks may be waiting in a collective.
                raise
            self.say(f"\nThe examples of step {self.step} cannot be scored one at a time: {error!r}")
            return
        is_joint = isinstance(trainer.train_module, GlobalLossModule)
        how = "together" if is_joint else "each alone"
        self.say(f"\nThe examples of step {self.step}, {how}, without dropout and before the step's update:")
        if is_joint and all(math.isnan(score.loss) for score in scores):
            self.say('  A loss over the whole batch can give each example its own as predictions={"loss": losses}.')
        self.say(f"  {'loss':>10}  {'targets':>7}  row")
        for score in scores:
            self.say(f"  {score.loss:10.4f}  {score.targets:7}  {printable(score.origin)}")

    def _measure_chance(self, step: int) -> None:
        """Take the steps again with other random numbers. Steps that draw none come out the same the first time."""
        self.say(f"\nStep {step} differs by more than rounding. Trying how far other random numbers move the steps.")
        examples_too = "device" in self.standard.causes or Arithmetic.from_event(self.history.starts[step]).exact
        redrawn: list[dict[int, StepRecord]] = []
        for draw in range(1, 1 + max(FEWEST_DRAWS, math.ceil(FEWEST_SAMPLES / len(self.replayed)))):
            gc.collect()  # Two models may not fit.
            redrawn.append({})
            keep = functools.partial(_keep, redrawn[-1])
            with scratch_for(self.history.folder, self.world) as scratch:
                take_steps(self.args, self.history, scratch, self.world, keep, Redraw(draw, examples_too))
            if draw == 1 and not any(other_bits(ours, redrawn[0][number]) for number, ours in self.replayed.items()):
                self.say("They do not move them.")
                return
        self.standard.measure_chance(self.replayed, redrawn)
        loss, norm = (self.standard.chance[name] for name in NAMES)
        self.say(
            "Here the steps' random numbers, such as dropout masks, are not the run's. In "
            f"{len(redrawn)} more draws they moved the loss by up to {loss:.2%} and the gradient norm by up to "
            f"{norm:.2%}. {CHANCE_FACTOR} times that is added to the tolerance."
        )

    def _confirm(self) -> Iterator[str]:
        standard, records = self.standard, self.history.records
        if not any(other_bits(records[step], ours) for step, ours in self.replayed.items()):
            yield f"Confirmed: {self._steps}, bit for bit."
            return
        loss, norm = (standard.tolerance(self.step, name) for name in NAMES)
        tolerance = f"at step {self.step}, {loss:.2%} of the loss and {norm:.2%} of the gradient norm"
        yield f"Confirmed: {self._steps}, within the tolerance ({tolerance})."
        yield f"From step {standard.first_inexact} the gradients' digests were not compared, so a small fault may hide."

    def _explain(self, difference: Difference, suspects: list[str]) -> Iterator[str]:
        yield f"Step {difference.step} differs: {difference.what}."
        if difference.step < self.step:
            yield f"So the weights that scored the examples of step {self.step} may not be the run's."
        if not self.standard.is_bitwise(difference.step):
            causes = "; ".join(self.standard.causes.values())
            drift = "Rounding and other random numbers" if self.standard.chance else "Rounding"
            yield f"{drift} can part a healthy run from its replay over time. To be sure, replay as it ran ({causes})."
        yield from suspects

    def _changed_code(self, trainer: BaseTrainer) -> Iterator[str]:
        """What the user has changed that could make a step differ."""
        starts = self.history.starts.values()
        names = [
            name for name, each in trainer.hooks.users().items() if not type(each).__module__.startswith("trainer.")
        ]
        now = digest_callbacks(self.args, names)
        differing = {name for start in starts for name, _ in start["callbacks"].items() ^ now.items()}
        if differing:
            yield f"These callbacks are missing, new or set otherwise than in the run: {', '.join(sorted(differing))}."
        code = trainer.run.digest_inputs()["code"]
        if any(start["inputs"]["code"] != code for start in starts):
            yield "The file of the trainer's or the optimizer's class has been edited since the run took these steps."


def _keep(steps: dict[int, StepRecord], step: StepRecord, _: Arithmetic) -> None:
    steps[step.step] = step
