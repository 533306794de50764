"""Metric and reward functions in TRL's form: `f(prompts, completions, **columns)` gives a number for each."""

import asyncio
import inspect
import itertools
import math
import numbers
import reprlib
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import cast

from trainer.aliases import Json
from trainer.config import Recipe, import_target
from trainer.data import Dataset, Example
from trainer.data.datasets import is_iterable
from trainer.data.prompts import Question
from trainer.data.row import column_name
from trainer.data.streaming import Stream
from trainer.errors import UserError
from trainer.generation.engine import Completion
from trainer.generation.exact_match import exact_match
from trainer.generation.text import Answers
from trainer.parallel.distributed import CpuGroup
from trainer.progress import note_progress
from trainer.rng import seeded
from trainer.state import TrainerState

Scores = dict[str, list[float | None]]
"""By each function's name, a score for each completion of one prompt. None where the function does not apply."""
BUILT_IN = {"exact_match": exact_match}
GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")
ROWS_TO_CHECK = 256
FAILURES = (Exception, SystemExit)
"""A function that runs the model's code may meet `exit()`, which must not pass for the end of the run."""


class Scorers:
    """The functions that the recipe names at `key`. Each is called for one prompt at a time, with all its completions.

    So a score cannot depend on which other prompts a rank has, and a fault is that of one row.
    """

    def __init__(self, entries: Mapping[str, object], key: str, args: Recipe, state: TrainerState, world: CpuGroup):
        self.functions = [
            _Function(name, entry, f"{key}.{name}", args) for name, entry in entries.items() if entry is not None
        ]
        self.state = state
        self.world = world
        self._loop = asyncio.Runner()  # one for all calls, since a client's connections belong to a loop

    def check(self, dataset: Dataset) -> None:
        """Before the model is loaded: that some rows have what the functions ask for. Others may then lack it."""
        if not (rows := _some_rows(dataset)):
            return
        columns = {name for row in rows for name in Question.of(row).columns}
        for function in self.functions:
            function.check_columns(columns, rows[0].origin)
            function.known_columns |= columns
            for row in rows if function.is_built_in else ():
                function.call(Answers(row, [Completion([], False)], [""]), self.state)

    def __call__(self, answers: Sequence[Answers]) -> list[Scores]:
        """All ranks call this together, so that all end on one's fault."""
        scores: list[Scores] = []
        if self.functions:
            self.world.run_on_all_ranks(lambda: scores.extend(self._score(answers)))
        return scores or [{} for _ in answers]

    def _score(self, answers: Sequence[Answers]) -> list[Scores]:
        scores: list[Scores] = [{} for _ in answers]
        for function in self.functions:
            results = [function.call(each, self.state) for each in answers]
            if any(map(inspect.isawaitable, results)):
                with seeded("score", function.name, self.state.global_step):
                    results = self._loop.run(function.wait_for_all(results, answers))
            for own, each, result in zip(scores, answers, results, strict=True):
                own[function.name] = function.as_scores(result, each)
        return scores


def _some_rows(dataset: Dataset) -> Sequence[Example]:
    """From all over, and from each source of a mixture, however small. Of a stream, each source's first."""
    if isinstance(dataset, Stream):
        return dataset.first_examples
    if is_iterable(dataset):
        return []
    rows = cast(Sequence[Example], dataset)
    starts = itertools.accumulate(getattr(dataset, "sizes", ()))
    numbers = {*range(0, len(rows), len(rows) // ROWS_TO_CHECK + 1), *starts}
    return [rows[number] for number in sorted(numbers) if number < len(rows)]


class _Function:
    def __init__(self, name: str, entry: object, key: str, args: Recipe) -> None:
        self.name, self.key, self.args = name, key, args
        self.options: Json = dict(entry) if isinstance(entry, Mapping) else {"_target_": entry}
        target = self.options.pop("_target_", None)
        if not isinstance(target, str) or (target not in BUILT_IN and ":" not in target):
            with_options = "{_target_: exact_match, pattern: ...}"
            raise args.error(key, f"must be exact_match, path/file.py:function or, with arguments, {with_options}.")
        self.is_built_in = target in BUILT_IN
        self.known_columns: set[str] = set()
        """Those that the data has been seen to have. A row that lacks one gives None, as a table's empty cell."""
        self.function: Callable[..., object] = BUILT_IN.get(target) or import_target(target, key, args)
        if not callable(self.function) or isinstance(self.function, type):
            raise args.error(key, f"is {target}, which is not a function.")
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.takes = [each.name for each in named]
        self.needs = [each.name for each in named if each.default is each.empty and each.name not in self.options]
        if self.is_built_in or not self.takes_all:
            arguments = [name for name in self.takes if name not in GIVEN]
            for unknown in sorted(self.options.keys() - set(arguments)):
                raise args.error(f"{key}.{unknown}", f"is no argument of {target}. It has: {', '.join(arguments)}.")

    def check_columns(self, columns: set[str], origin: str) -> None:
        for name in self.needs:
            if name not in GIVEN and column_name(name) not in columns:
                found = ", ".join(sorted(columns)) or "none"
                problem = f"takes `{name}`, but rows such as {origin} have no such column. Beside the prompt: {found}."
                raise self.args.error(self.key, f"{problem} A function is also given {', '.join(GIVEN)}.")

    def call(self, answers: Answers, state: TrainerState) -> object:
        note_progress(self.key)
        arguments = self._arguments(answers) | {"trainer_state": state}
        wanted = {name: value for name, value in arguments.items() if self.takes_all or name in self.takes}
        try:
            with seeded("score", self.name, answers.prompt.seed, state.global_step):
                return self.function(**(wanted | self.options))
        except FAILURES as error:
            raise self._failure(error, answers) from error

    def _arguments(self, answers: Answers) -> dict[str, object]:
        questions = [answers.question for _ in answers.texts]  # a copy for each, since a function may change them
        present = self.known_columns | questions[0].columns.keys()
        self.check_columns(present, answers.prompt.origin)
        if self.is_built_in:  # A column must not pass for one of its settings.
            names = sorted(questions[0].columns.keys() - self.takes)
        else:
            names = sorted(present) + [name for name in self.takes if column_name(name) in present]
        is_chat = not isinstance(questions[0].prompt, str)
        return {
            **{name: [each.columns.get(column_name(name)) for each in questions] for name in names},
            "prompts": [each.prompt for each in questions],
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in answers.texts],
            "completion_ids": [list(each.ids) for each in answers.completions],
        }

    async def wait_for_all(self, results: list[object], answers: Sequence[Answers]) -> list[object]:
        async def wait(result: object, own: Answers) -> object:
            try:
                return await result if isinstance(result, Awaitable) else result
            except FAILURES as error:
                raise self._failure(error, own) from error
            finally:
                note_progress(self.key)

        return await asyncio.gather(*map(wait, results, answers))

    def as_scores(self, result: object, answers: Answers) -> list[float | None]:
        origin, count = answers.prompt.origin, len(answers.texts)
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, (list, tuple)) or len(values) != count:
            found = f"{len(values)} value(s)" if isinstance(values, (list, tuple)) else reprlib.repr(values)
            problem = f"returned {found} for the {count} completion(s) of {origin}."
            raise self.args.error(self.key, f"{problem} It must return a list with a number for each.")
        scores: list[float | None] = []
        for value, text in zip(values, answers.texts, strict=True):
            value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
            if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
                problem = f"returned {reprlib.repr(value)} for the completion {text!r:.200} of {origin}."
                raise self.args.error(self.key, f"{problem} Return a finite number, or None where it does not apply.")
            scores.append(None if value is None else float(value))
        return scores

    def _failure(self, error: BaseException, answers: Answers) -> UserError:
        if self.is_built_in:
            return self.args.error(self.key, f"cannot score {answers.prompt.origin}: {error}.")
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        return self.args.error(self.key, f"raised {error!r:.300}{place}, on the row {answers.prompt.origin}.")
