"""The run that is killed: its data and its recipe."""

import json
import random
from pathlib import Path

SAVE_STEPS = 3


def write_recipe(folder: Path, steps: int, seed: int, exact: bool) -> Path:
    draw = random.Random(seed)
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(2, 6))) for _ in range(40)]
    for name, count in (("train", 150), ("eval", 7)):
        rows = (json.dumps({"text": " ".join(draw.choices(words, k=draw.randint(2, 9)))}) for _ in range(count))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    model = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 96, "resid_pdrop": 0.1}
    # Five micro-batches do not divide evenly among two, three or four ranks. An epoch's last step leaves ranks idle.
    batches = {"exact": True, "global_batch_size": 9, "micro_batch_size": 2} if exact else {"global_batch_size": 3}
    recipe = {
        "model": {"tokenizer": "bytes", "config": model},
        "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "eval.jsonl"), "packing": True},
        "train": {"max_steps": steps, **batches},
        "optimizer": {"lr": 3e-3, "max_grad_norm": 0.3 if exact else 1.0},
        "checkpoint": {"save_steps": SAVE_STEPS, "save_async": True, "keep_last": 2, "hf_steps": 25},
        "eval": {"eval_steps": 20},
        "logging": {"log_steps": 2},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"
