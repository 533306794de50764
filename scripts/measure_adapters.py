"""CPU time of a forward and a backward pass with LoRA on experts, and with DoRA, beside peft's own layers.

The models have one block of a published model's width and random weights, in fp32. The contenders take turns.
"""

import copy
import time

import peft
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from trainer import load_config
from trainer.aliases import Json
from trainer.model.lora import Lora

TOKENS, ROUNDS, RANK = 256, 5, 8
SMALL: Json = {"num_hidden_layers": 1, "vocab_size": 256, "hidden_size": 2048, "num_attention_heads": 16}
CASES: dict[str, tuple[Json, Json, Json]] = {
    "experts (32 of Qwen3-30B-A3B's, 2 for a token)": (
        {"model_type": "qwen3_moe", "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 768},
        {"target_modules": ["experts"]},
        {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]},
    ),
    "DoRA (Llama 3.2 1B's widths)": (
        {"model_type": "llama", "intermediate_size": 8192, "num_key_value_heads": 4},
        {"dora": True},
        {"target_modules": "all-linear", "use_dora": True},
    ),
}


def seconds(model: nn.Module) -> float:
    ids = torch.randint(SMALL["vocab_size"], (1, TOKENS), generator=torch.Generator().manual_seed(0))
    start = time.process_time()
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return time.process_time() - start


def main() -> None:
    for name, (config, lora, peft_settings) in CASES.items():
        ours = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMALL, **config))
        theirs = peft.get_peft_model(copy.deepcopy(ours), peft.LoraConfig(r=RANK, **peft_settings))
        args = load_config(
            {
                "model": {"config": config, "tokenizer": "bytes", "lora": {"r": RANK, **lora}},
                "data": {"train": "unused"},
            }
        )
        Lora(ours, [], args).start_magnitudes()
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
        own, other = (min(times) for times in zip(*rounds, strict=True))
        print(f"{name}: {own:.2f} s, and {other:.2f} s with peft")


if __name__ == "__main__":
    main()
