"""The built-in model families, and the recipe's `trainer` key."""

from collections.abc import Iterable
from importlib import import_module

from trainer.base import BaseTrainer
from trainer.build_options import BuildOptions
from trainer.config import Recipe, import_target
from trainer.run.hooks import CallbackSpec

BUILT_IN = {
    "causal_lm": "trainer.base:BaseTrainer",
    "sequence_classification": "trainer.tasks.sequence_classification:SequenceClassificationTrainer",
    "distillation": "trainer.tasks.distillation:DistillationTrainer",
    "vision_language": "trainer.tasks.vision_language:VisionLanguageTrainer",
    "dpo": "trainer.tasks.dpo:DpoTrainer",
    "reward_model": "trainer.tasks.reward_model:RewardModelTrainer",
    "seq2seq": "trainer.tasks.seq2seq:Seq2SeqTrainer",
    "masked_lm": "trainer.tasks.masked_lm:MaskedLmTrainer",
    "image_classification": "trainer.tasks.image_classification:ImageClassificationTrainer",
    "embedding": "trainer.tasks.embedding:EmbeddingTrainer",
    "grpo": "trainer.tasks.grpo:GrpoTrainer",
}


def build_trainer(args: Recipe, callbacks: Iterable[CallbackSpec] | None = None) -> BaseTrainer:
    """The trainer that the recipe names."""
    kind = find_trainer(args)
    return kind(args) if callbacks is None else kind(args, callbacks=callbacks)


def build_partly(args: Recipe, options: BuildOptions) -> BaseTrainer:
    """For a command, which may need less than a run."""
    kind = find_trainer(args)
    trainer = new_trainer(kind, options)
    kind.__init__(trainer, args)
    return trainer


def new_trainer(kind: type[BaseTrainer], options: BuildOptions) -> BaseTrainer:
    """Before its `__init__`, which cannot be given the options: a user's subclass may take only the recipe."""
    trainer = kind.__new__(kind)
    trainer.build_options = options
    return trainer


def find_trainer(args: Recipe) -> type[BaseTrainer]:
    target = BUILT_IN.get(args.trainer, args.trainer)
    if ":" not in target:
        choices = f"{', '.join(BUILT_IN)}, pkg.module:Class or path/file.py:Class"
        raise args.error("trainer", f"is {args.trainer!r}. Write {choices}.")
    module, _, name = target.partition(":")
    # Not `import_target` for our own, which would prefer a trainer/ folder of the user's.
    kind = getattr(import_module(module), name) if args.trainer in BUILT_IN else import_target(target, "trainer", args)
    if not (isinstance(kind, type) and issubclass(kind, BaseTrainer)):
        raise args.error("trainer", f"is {args.trainer}, which is not a subclass of trainer.BaseTrainer.")
    return kind
