"""`surefoot preview`: examples as the model sees them, and figures about the data."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TypeGuard, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from trainer.base import BaseTrainer
from trainer.build_options import BuildOptions, Stage
from trainer.cli.loaded_example import load_example
from trainer.data import IGNORE, Example, StepLoader
from trainer.data.datasets import IndexedDataset
from trainer.data.iterable.steps import IterableSteps
from trainer.data.local_sequences import LocalSequences
from trainer.data.notes import EQUAL_PAIR
from trainer.data.prompts import QUESTION, Question
from trainer.data.row import printable
from trainer.data.steps import IndexedSteps
from trainer.data.tokenizer import Tokenizer, text_tokenizer
from trainer.errors import UserError
from trainer.tasks import build_partly
from trainer.tasks.labels import own_labels
from trainer.tasks.masked_lm import MaskedLmTrainer

SAMPLED_STEPS = 20


def run(options: argparse.Namespace) -> int:
    recipe, train = options.recipe, not options.eval
    specs = {"": recipe.data.train} if train else recipe.data.named_eval_sets()
    if not specs:
        raise recipe.error("data.eval", "is not set, so --eval has nothing to show.")
    if options.step is not None and options.step < 1:
        raise UserError(f"--step is {options.step}, but steps are counted from 1.")
    trainer = build_partly(recipe, BuildOptions(Stage.TOKENIZER))
    has_text = _decoder(trainer) is not None
    for name, spec in specs.items():
        loader = trainer.build_dataloader(spec, train=train)
        print(printable(f"data.{'train' if train else 'eval'} {name}".strip()))
        if loader.readers:
            print("As one process reads it. If the dataset shards itself, several ranks have other steps.")
        local_sequences = _steps_from(loader, options.step or 1)
        if options.step:
            local = next(local_sequences)
            _print_step(options.step, local, has_text)
            local_sequences = iter([local])
        examples = (example for local in local_sequences for sequence in local.sequences for example in sequence)
        for example in itertools.islice(examples, options.examples):
            _print_example(example, trainer)
        if not options.step:
            _print_figures(loader, packing=train and recipe.data.packing, has_text=has_text)
    return 0


def _decoder(trainer: BaseTrainer) -> PreTrainedTokenizerBase | None:
    """None for a family with no text, whose `tokenizer` may be an image processor."""
    tokenizer = None if trainer.tokenizer is None else text_tokenizer(trainer.tokenizer)
    return tokenizer if hasattr(tokenizer, "decode") else None


def _counts_tokens(has_text: bool, lengths: Iterable[int]) -> bool:
    """As `BaseTrainer.speed_unit` decides it."""
    return has_text or any(length != 1 for length in lengths)


def _steps_from(loader: StepLoader, step: int) -> Iterator[LocalSequences]:
    """The steps from this one to the end of its epoch, before the trainer groups and collates them."""
    steps, epoch, before = loader.steps, 0, step - 1
    if isinstance(steps, IterableSteps):
        return _iterated_steps_from(steps, step)
    if not isinstance(steps, IndexedSteps):
        return itertools.islice(steps.local_sequences({"epoch": 0, "position": 0}, 0, 1), before, None)
    while before >= (count := -(-steps.count_sequences(epoch) // steps.batch_size)):
        if not loader.train:
            raise UserError(f"--step is {step}, but the evaluation has only {count} steps.")
        epoch, before = epoch + 1, before - count
    return steps.local_sequences({"epoch": epoch, "position": before * steps.batch_size}, 0, 1)


def _iterated_steps_from(steps: IterableSteps, step: int) -> Iterator[LocalSequences]:
    """An epoch's length is known only once it has been read."""
    position, done = {"epoch": 0, "position": 0}, 0
    while done < step:
        if done and not steps.train:
            raise UserError(f"--step is {step}, but the evaluation has only {done} steps.")
        for local in steps.local_sequences(position, 0, 1):
            if (done := done + 1) >= step:
                yield local
        position = steps.epoch_start(local.state["epoch"] + 1, local.state)


def _print_step(step: int, local: LocalSequences, has_text: bool) -> None:
    tokens = _counts_tokens(has_text, (example.length for sequence in local.sequences for example in sequence))
    print(f"\nStep {step}, in epoch {local.state['epoch'] + 1}:\n  {'sequence  tokens' if tokens else ' example'}  row")
    for number, sequence in enumerate(local.sequences, 1):
        for example in sequence:
            print(f"  {number:8}  {f'{example.length:6}  ' * tokens}{printable(example.origin)}")


def _print_example(stored: Example, trainer: BaseTrainer) -> None:
    example, caveat = load_example(trainer, stored)
    tokenizer = _decoder(trainer)
    fields, lines = dict(example.fields), []
    if QUESTION in fields:
        del fields[QUESTION]
        fields |= {f"column {name}": value for name, value in Question.of(example).columns.items()}
    for name in [name for name in fields if name.endswith("input_ids") and _are_ids(fields[name]) and tokenizer]:
        ids, labels_name = fields.pop(name), name.removesuffix("input_ids") + "labels"
        labels = fields.pop(labels_name) if np.shape(fields.get(labels_name, 0)) == ids.shape else None
        if name != "input_ids":
            lines.append(f"{printable(name)}:")
        lengths_name = name.removesuffix("input_ids") + "lengths"
        if labels is None and _are_ids(lengths := fields.get(lengths_name)) and lengths.sum() == len(ids):
            texts = np.split(ids, np.cumsum(fields.pop(lengths_name))[:-1])  # several, end to end
            lines += [line for text in texts for line in _token_lines(text, None, trainer)]
        else:
            lines += _token_lines(ids, labels, trainer)
    if tokenizer and _are_ids(target := fields.get("decoder_labels")):
        target = target[target != IGNORE]
        del fields["decoder_labels"]
        lines += ["decoder_labels:", *_quoted(_marked_text(target, np.ones(len(target), bool), tokenizer))]
    is_marked = any(name.endswith("labels") and _are_ids(value) for name, value in example.fields.items())
    notes = [f"{example.length} tokens"] * _counts_tokens(tokenizer is not None, [example.length])
    notes += ["truncated"] * example.truncated + ["learnt between ⟦ and ⟧"] * (is_marked and bool(lines))
    print(f"\n{printable(example.origin)}" + f" ({', '.join(notes)})" * bool(notes))
    lines += [printable(f"{name}: {_describe(name, value, trainer)}") for name, value in fields.items()]
    for line in [*lines, *[printable(f"({caveat})")] * bool(caveat)]:
        print(f"  {line}")


def _are_ids(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def _token_lines(ids: np.ndarray, labels: np.ndarray | None, trainer: BaseTrainer) -> list[str]:
    tokenizer = text_tokenizer(cast(Tokenizer, trainer.tokenizer))
    learnt = np.zeros(len(ids), bool) if labels is None else labels != IGNORE
    is_masked = (
        isinstance(trainer, MaskedLmTrainer) or getattr(tokenizer, "mask_token_id", None) in ids[learnt].tolist()
    )
    if labels is None or not is_masked:
        learnt[:1] = False  # Nothing predicts a first token.
        return _quoted(_marked_text(ids, learnt, tokenizer))
    restored = _marked_text(np.where(learnt, labels, ids), learnt, tokenizer)
    return [*_quoted(_marked_text(ids, learnt, tokenizer)), "labels:", *_quoted(restored)]


def _quoted(text: str) -> list[str]:
    return [f"| {line}" for line in text.split("\n")]


def _describe(name: str, value: object, trainer: BaseTrainer) -> str:
    config = trainer.model_config
    if not isinstance(value, np.ndarray):
        return str(value)
    is_multi_label = name == "targets" and getattr(config, "problem_type", None) == "multi_label_classification"
    if config and is_multi_label and value.shape == (config.num_labels,):
        classes = zip(own_labels(config), value, strict=True)
        return ", ".join(label if x == 1 else f"{label} ({x:g})" for label, x in classes if x) or "none"
    return f"{value.dtype} array of shape {value.shape}" if value.size > 16 else str(value).replace("\n", "")


def _marked_text(ids: np.ndarray, learnt: np.ndarray, tokenizer: PreTrainedTokenizerBase) -> str:
    text, shown = "", ""
    for end in [*np.flatnonzero(np.diff(learnt)) + 1, len(ids)] if len(ids) else []:
        # Decoding each run alone would lose its leading space.
        whole = str(tokenizer.decode(ids[:end].tolist(), clean_up_tokenization_spaces=False))
        whole = whole if end == len(ids) else whole.rstrip("\ufffd")
        piece, shown = whole[len(shown) :].replace("⟦", "\\u27e6").replace("⟧", "\\u27e7"), whole
        piece = "\n".join(map(printable, piece.split("\n")))
        text += _highlight(f"⟦{piece}⟧") if learnt[end - 1] else piece
    return text


def _highlight(text: str) -> str:
    return "\n".join(f"\x1b[32m{line}\x1b[0m" for line in text.split("\n")) if sys.stdout.isatty() else text


def _print_figures(loader: StepLoader, packing: bool, has_text: bool) -> None:
    dataset, steps = loader.examples, loader.steps
    if isinstance(dataset, IndexedDataset) and isinstance(steps, IndexedSteps):
        title, tally, lengths = "Figures", dataset.tally, dataset.lengths
        truncated, targets = tally.truncated, tally.targets
        fill = steps.count_tokens(0, steps.count_sequences(0)) / steps.count_sequences(0)
        left_out = f"{tally.cut_to_nothing:,} cut to nothing, {tally.empty:,} empty, {tally.skipped:,} bad"
        if EQUAL_PAIR in tally.noted:
            left_out += f", {tally.noted[EQUAL_PAIR]:,} equal pairs"
    else:  # nothing has been counted, and it may be too big to count
        local_sequences = list(itertools.islice(_steps_from(loader, 1), SAMPLED_STEPS))
        sequences = [sequence for local in local_sequences for sequence in local.sequences]
        examples = list(itertools.chain(*sequences))
        title, lengths = f"Figures from the first {len(local_sequences)} steps", np.array([e.length for e in examples])
        truncated, targets = sum(e.truncated for e in examples), sum(e.count_targets() or 0 for e in examples)
        fill, left_out = lengths.sum() / len(sequences), None
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    uncounted = "not known (an iterable with no length)" if loader.readers else "endless (streaming)"
    figures = {
        "examples": f"{len(lengths):,}",
        "tokens": f"{lengths.sum():,}",
        "lengths": f"least {least}, median {median}, 95th percentile {high}, most {most}",
        "truncated": f"{truncated:,} at {loader.max_seq_len} tokens",
        "left out": left_out,
        "labelled tokens": f"{targets / lengths.sum():.1%}" if targets else None,
        "packing efficiency": f"{fill / loader.max_seq_len:.1%}" if packing else "packing is off",
        "steps in an epoch": f"{count:,}" if (count := loader.count_steps(1)) else uncounted,
    }
    if not _counts_tokens(has_text, np.unique(lengths)):
        figures = {name: figures[name] for name in ("examples", "left out", "steps in an epoch")}
    print(f"\n{title}:")
    for name, value in figures.items():
        if value is not None:
            print(f"  {name:20}{value}")
