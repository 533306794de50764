"""From prompts to the text of their answers."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from trainer.aliases import Json
from trainer.config import Recipe
from trainer.config.schema import GenerationConfig
from trainer.data import Example, Message, Row, RowError
from trainer.data.prompts import QUESTION, Question
from trainer.data.tokenizer import Tokenizer, text_tokenizer
from trainer.errors import UserError
from trainer.generation.engine import Completion, Engine, Request
from trainer.parallel.distributed import CpuGroup
from trainer.rng import hash_seed
from trainer.state import TrainerState

Prompt = str | list[Message] | Mapping[str, object]
"""Text, a conversation, or a row such as the data has."""
MOST_POSITIONS = 2**24


@dataclass
class Answers:
    """To one prompt of the data."""

    prompt: Example
    completions: list[Completion]
    texts: list[str]
    """Without special tokens."""

    @property
    def question(self) -> Question:
        """A new copy of the prompt as it was written, and of its row's columns."""
        return Question.of(self.prompt)

    def as_sample(self, number: int) -> Json:
        """For `log_samples`."""
        prompt, columns = self.question
        reference = {"reference": columns["completion"]} if isinstance(columns.get("completion"), str) else {}
        return {"origin": self.prompt.origin, "prompt": prompt, "completion": self.texts[number], **reference}


def count_positions(config: PreTrainedConfig | None, max_seq_len: int) -> int:
    """How many tokens a prompt and its answer may have."""
    positions = getattr(config and config.get_text_config(), "max_position_embeddings", None)
    return max(positions, max_seq_len) if isinstance(positions, int) and positions > 0 else MOST_POSITIONS


@dataclass
class TextGenerator:
    """All ranks call each method together, each with any number of prompts."""

    engine: Engine
    tokenizer: Tokenizer
    encode_prompt: Callable[[Row], Example]
    config: PreTrainedConfig | None
    max_seq_len: int
    args: Recipe
    state: TrainerState
    world: CpuGroup

    def generate(self, prompts: Sequence[Prompt], **settings: float) -> list[str]:
        """The nth time that a prompt is in the list, it gets its nth sample."""
        chosen = self._with(settings)
        examples: list[Example] = []
        self.world.run_on_all_ranks(lambda: examples.extend(self._encode(prompts)))
        keys = [repr({**each.fields, "input_ids": each["input_ids"].tolist()}) for each in examples]
        counts = Counter(keys)
        requests = {
            key: self._request(each, hash_seed(self.args.train.seed, *each["input_ids"].tolist()), counts[key], chosen)
            for key, each in dict(zip(keys, examples, strict=True)).items()
        }
        samples = dict(zip(requests, map(iter, self.engine.generate(list(requests.values()))), strict=True))
        return [self._text(next(samples[key])) for key in keys]

    def answer(self, prompts: Sequence[Example], samples: int = 1, **settings: float) -> list[Answers]:
        """For examples from the loader, whose seeds tell two rows with the same prompt apart."""
        chosen = self._with(settings)
        done = self.engine.generate([self._request(each, each.seed, samples, chosen) for each in prompts])
        return [Answers(each, own, list(map(self._text, own))) for each, own in zip(prompts, done, strict=True)]

    def _with(self, settings: Mapping[str, float]) -> GenerationConfig:
        known = ("max_new_tokens", "min_new_tokens", "temperature", "top_p")
        if unknown := settings.keys() - known:
            raise TypeError(f"Generation has no setting {min(unknown)!r}. It takes {', '.join(known)}.")
        chosen = replace(self.args.generation, **settings)  # type: ignore[arg-type]
        if not (chosen.max_new_tokens >= 1 and chosen.temperature >= 0 and 0 < chosen.top_p <= 1):
            raise ValueError("max_new_tokens and top_p must be above 0, top_p at most 1, and temperature 0 or more.")
        return chosen

    def _encode(self, prompts: Sequence[Prompt]) -> list[Example]:
        if isinstance(prompts, (str, Mapping)) or any(isinstance(each, Mapping) and "role" in each for each in prompts):
            raise UserError("`generate` takes a list of prompts. Put a single text or conversation in a list.")
        examples = []
        for number, prompt in enumerate(prompts):
            try:
                examples.append(self.encode_prompt(Row(prompt if isinstance(prompt, Mapping) else {"prompt": prompt})))
            except RowError as error:
                problem = str(error).partition(" Columns found")[0]
                raise UserError(f"`generate` cannot answer prompts[{number}]: {problem}") from None
        return examples

    def _request(self, prompt: Example, seed: int, samples: int, settings: GenerationConfig) -> Request:
        fields = {name: value for name, value in prompt.fields.items() if name != QUESTION}
        used = 1 if getattr(self.config, "is_encoder_decoder", False) else len(prompt["input_ids"])
        most = max(1, min(settings.max_new_tokens, count_positions(self.config, self.max_seq_len) - used))
        return Request(
            Example(fields, prompt.length, origin=prompt.origin),
            samples,
            hash_seed(seed, self.state.global_step),
            most,
            min(most, settings.min_new_tokens),
            settings.temperature,
            settings.top_p,
        )

    def _text(self, completion: Completion) -> str:
        return str(text_tokenizer(self.tokenizer).decode(completion.ids, skip_special_tokens=True))
