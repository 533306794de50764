"""Tiny models, prompts and reward functions, and transformers' own answers to hold ours against."""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runs import recipe
from tests.tasks.inputs import save_decoder, write_jsonl
from trainer import build_trainer

HERE = "tests.generation.inputs"
END = 256


def save_policy(folder, architecture="tied", **overrides):
    """A twentieth of its vocabulary ends an answer, so that answers have all lengths."""
    save_decoder(folder, architecture, **overrides)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.eos_token_id = [END, *range(0, 256, 20)]
    model.generation_config.save_pretrained(folder)
    return folder


def write_prompts(path, count=7, seed=0):
    draw = random.Random(seed)
    words = [" ".join(draw.choices("abcdefgh", k=draw.randint(1, 9))) for _ in range(2 * count)]
    rows = [{"prompt": words[at], "completion": words[count + at], "Lucky Number": at} for at in range(count)]
    write_jsonl(path, rows)
    return rows


def byte_sum(completion_ids, lucky_number, **columns):
    """Any other token gives another value."""
    return [
        sum(token * (at + 1) for at, token in enumerate(ids)) % 101 / 100 + n
        for ids, n in zip(completion_ids, lucky_number, strict=True)
    ]


def length(completions, **columns):
    return [len(text) for text in completions]


def trainer_for(run, home, model="policy", callbacks=None, **changes):
    settings = {"model__tokenizer": None, "generation__max_new_tokens": 6, **changes}
    return build_trainer(recipe(run, home / "prompts.jsonl", home / model, **settings), callbacks)


GRPO = dict(
    trainer="grpo",
    task__rewards={"sum": f"{HERE}:byte_sum", "length": f"{HERE}:length"},
    task__reward_weights={"length": 0.1},
    task__group_size=4,
    train__global_batch_size=3,
    checkpoint__save_hf_weights=False,
)


def greedy_ids(folder, prompts, new_tokens=6, model=None):
    """Each prompt alone, through transformers alone."""
    model = model or AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)
        answers.append(tokens[0, inputs["input_ids"].shape[1] :].tolist())
    return answers


def greedy_texts(folder, prompts, **options):
    return AutoTokenizer.from_pretrained(folder).batch_decode(
        greedy_ids(folder, prompts, **options), skip_special_tokens=True
    )
