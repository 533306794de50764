"""What the start-up checks share: a tiny copy of the model, test rows, a measure of agreement, and isolation."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from transformers import PreTrainedModel

from trainer.forward.agreement import agree, first_line
from trainer.forward.packing import ATTENTION_LAYERS, ordinary_attention, packing_unsupported_reason
from trainer.forward.rotary import depends_on_length
from trainer.forward.tiny_model import build_tiny_model
from trainer.rng import preserved_rng

ChosenPath = TypeVar("ChosenPath")

# Each fits the tiny model's positions and together they do not. Some pass its window, and two are run as one batch.
LENGTHS = (7, 13, 13, 3)
LENGTH_DEPENDENT = "its rotary scaling depends on the longest example in a batch"
TURNED_OFF = "the fast path is turned off"
PADDING_MATTERS = "padding changes its results"


class Probe:
    """Tries shortcuts on a tiny random model of the same class and config. Build and use it inside `isolated()`.

    The reference is each row alone, through the tiny model's own forward pass with eager attention.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.ordinary = ordinary_attention(model)
        self.tiny_model = build_tiny_model(model, "eager")
        # Tokens repeat, as they do in text: sparse attention may break its ties differently under padding.
        self.rows = [torch.randint(2, min(7, self.config.vocab_size), (length,)) for length in LENGTHS]

    def packing_unsupported_reason(self, known: Set[str] = ATTENTION_LAYERS) -> str | None:
        return packing_unsupported_reason(self.config, self.tiny_model, known)

    def difference(self, shortcut: Callable[[], Tensor], reference: Tensor) -> str | None:
        """What goes wrong, if anything."""
        try:
            result = shortcut()
        except Exception as error:
            return f"it cannot run: {first_line(error)}"
        return None if agree(result, reference) else "its results change"


def choose_path(
    model: nn.Module,
    max_seq_len: int,
    fast: bool,
    plain: Callable[..., ChosenPath],
    judge: Callable[[PreTrainedModel], ChosenPath],
) -> ChosenPath:
    """For a model that takes padded batches. Where no probe can `judge` it, `plain` makes a path with no shortcut."""
    if not isinstance(model, PreTrainedModel):
        return plain(reason="it is not a transformers model")
    if depends_on_length(model.config.get_text_config(), max_seq_len):
        return plain(one_at_a_time=True, reason=LENGTH_DEPENDENT)
    if not fast:
        return plain(reason=TURNED_OFF)
    try:
        with isolated():
            return judge(model)
    except Exception as error:
        reason = f"padding, which model.fast_path: false allows, could not be checked: {first_line(error)}"
        return plain(one_at_a_time=True, reason=reason)


def announce(packed: bool, one_at_a_time: bool, reasons: Sequence[str], head: str = "") -> None:
    """Say which path the run takes, and why not a faster one."""
    layout = "one example at a time" if one_at_a_time else "no padding" if packed else "padded"
    why = f" ({'; '.join(reasons)})" if reasons else ""
    logging.getLogger("surefoot").info(f"Forward pass: {layout}{head and f', {head}'}{why}.")


@contextmanager
def isolated() -> Iterator[None]:
    """Real tensors, the same random numbers in every process and none of the run's, and no warnings."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with (
            unset_fake_temporarily(),
            torch.device("cpu"),
            preserved_rng(gpu=False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
