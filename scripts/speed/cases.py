"""The work that every contender of a case does: one model, and the same rows in the same order."""

import csv
import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "alpha": 32}
HELD_OUT_ROWS = 24

Rows = list[dict[str, Any]]


@dataclass
class Case:
    title: str
    kind: str
    model: str
    batch: int
    steps: int
    lr: float
    peer: str
    peer_settings: dict[str, dict[str, Any]]
    """By the name that the table gives them."""
    precision: str | None = None
    """None: bf16 where the device multiplies matrices faster in it, else fp32."""
    ranks: int = 1
    lora: dict[str, Any] | None = None
    train: Rows = field(default_factory=list)
    held_out: Rows = field(default_factory=list)


def _trl(micro_batch: int, **more: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": micro_batch, "gradient_checkpointing": False, **more}


TRL = {
    "defaults": {},
    "micro-batch 1, no checkpointing": _trl(1),
    "micro-batch 1, no checkpointing, eager attention": _trl(1, attention="eager"),
    "micro-batch 2, no checkpointing, eager attention": _trl(2, attention="eager"),
}
BARE = {"defaults": {}, "eager attention": {"attention": "eager"}}
TRAINER: dict[str, dict[str, Any]] = {
    "defaults": {},
    "eager attention, batches grouped by length": {"attention": "eager", "train_sampling_strategy": "group_by_length"},
    "eager attention, two rebalanced micro-batches": {
        "attention": "eager",
        "train_sampling_strategy": "batch_rebalance",
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": 2,
    },
}
CASES = {
    "a": Case("GSM8K, full fine-tune", "chat", INSTRUCT, 16, 3, 5e-5, "TRL", TRL),
    "b": Case("GSM8K, LoRA", "chat", INSTRUCT, 16, 3, 5e-4, "TRL", TRL, lora=LORA),
    "c": Case("GSM8K, two ranks", "chat", INSTRUCT, 16, 3, 5e-5, "TRL", TRL, ranks=2),
    "d1": Case("2,048-token sequences", "long", "HuggingFaceTB/SmolLM2-135M", 1, 3, 5e-5, "bare loop", BARE),
    "d2": Case("Shakespeare, tiny GPT-2", "tiny", "", 12, 300, 1e-3, "bare loop", BARE, precision="fp32"),
    "e": Case("Banking77", "classes", "distilbert/distilbert-base-uncased", 32, 200, 1e-4, "Trainer", TRAINER),
}


def fill(case: Case, data: Path, scratch: Path) -> None:
    """Give the case its rows. Each has `input_ids` and `labels`, and whatever a contender reads instead of them."""
    count = case.batch * case.steps
    if case.kind == "tiny":
        case.model = str(scratch / "tiny")
        torch.manual_seed(0)
        sizes: Any = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 64, "vocab_size": 259}
        rates: Any = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        config = transformers.GPT2Config(**sizes, **rates, bos_token_id=256, eos_token_id=256)
        transformers.GPT2LMHeadModel(config).save_pretrained(case.model)
        rows = _pieces(list((data / "shakespeare" / "input.txt").read_bytes()), 64)
        case.train, case.held_out = random.Random(0).sample(rows[:-200], count), rows[-200:]
        return
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(case.model)
    if case.kind == "long":
        rows = _pieces(tokenizer((data / "shakespeare" / "input.txt").read_text(), verbose=False)["input_ids"], 2048)
        case.train, case.held_out = rows[:count], rows[-1:]
    elif case.kind == "chat":
        case.train = _conversations(data / "gsm8k" / "train.jsonl", count, tokenizer)
        case.held_out = _conversations(data / "gsm8k" / "test.jsonl", HELD_OUT_ROWS, tokenizer)
    else:
        case.train = _queries(data / "banking77" / "train.csv", count, tokenizer)
        case.held_out = _queries(data / "banking77" / "test.csv", 8 * HELD_OUT_ROWS, tokenizer)


def _pieces(ids: list[int], length: int) -> Rows:
    pieces = (ids[start : start + length] for start in range(0, len(ids) - length, length))
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def _conversations(path: Path, count: int, tokenizer: Any) -> Rows:
    rows = []
    for row in map(json.loads, path.read_text().splitlines()[:count]):
        turns = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        ids = tokenizer.apply_chat_template(turns)["input_ids"]
        asked = len(tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True)["input_ids"])
        labels = [-100] * asked + ids[asked:-1] + [-100]  # the last token is the newline after the end of the turn
        rows.append({"messages": turns, "input_ids": ids, "labels": labels})
    return rows


def _queries(path: Path, count: int, tokenizer: Any) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    return [
        {
            "text": row["text"],
            "input_ids": tokenizer(row["text"])["input_ids"],
            "labels": classes.index(row["category"]),
        }
        for row in random.Random(0).choices(rows, k=count)
    ]
