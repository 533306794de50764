"""QLoRA runs, and what they are held against: bitsandbytes' own weights under peft, in a plain loop."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from tests.parallel.cases import load, make_recipe, plain_loop
from tests.runs import weights_of
from trainer import BaseTrainer
from trainer.config.extras import missing_extra
from trainer.model import nf4

if problem := missing_extra("bitsandbytes", "bitsandbytes"):
    pytest.skip(problem, allow_module_level=True)
nf4.levels()  # A plain import would ask the hub for a kernel.
bitsandbytes = sys.modules["bitsandbytes"]
peft = pytest.importorskip("peft")

QLORA = dict(model__quantize="nf4", model__lora={"r": 4})


def round_trip(matrix):
    functional = bitsandbytes.functional
    # With an odd width, bitsandbytes would compile a kernel. Its blocks take no notice of the rows.
    flat = torch.nn.functional.pad(matrix.flatten().float(), (0, -matrix.numel() % 64)).view(-1, 64)
    values = functional.dequantize_4bit(*functional.quantize_4bit(flat, quant_type="nf4"))
    return values.flatten()[: matrix.numel()].view(matrix.shape)


@torch.no_grad()
def rounded_to_nf4(model):
    """Dense, with the values that bitsandbytes gives the blocks' linear layers and each expert."""
    for name, module in model.named_modules():
        if not any(part.isdigit() for part in name.split(".")):
            continue
        if isinstance(module, Conv1D):
            module.weight.copy_(round_trip(module.weight.T).T)
        elif isinstance(module, torch.nn.Linear):
            module.weight.copy_(round_trip(module.weight))
        for stack in module.parameters() if name.endswith(".experts") else ():
            if stack.ndim == 3:
                stack.copy_(torch.stack([round_trip(matrix) for matrix in stack]))
    return model


def load_in_4_bits(folder, kind=AutoModelForCausalLM, **settings):
    """As transformers does it, with bitsandbytes' own layers."""
    settings = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32) | settings
    config = BitsAndBytesConfig(**settings)
    return kind.from_pretrained(folder, dtype=torch.float32, quantization_config=config, device_map="cpu").train()


def adapters_of(weights):
    return {name.removeprefix("base_model.model."): value for name, value in weights.items() if ".lora_" in name}


def run(home, model, layout="", name=None, **changes):
    trainer = BaseTrainer(make_recipe(home, name or f"{model}-{layout}", model, layout, **QLORA | changes))
    start = weights_of(trainer)
    trainer.train()
    weights = weights_of(trainer)
    packed = {name: value for name, value in weights.items() if value.dtype == torch.uint8}
    records = list(trainer.state.log_history)
    return {"start": adapters_of(start), "weights": adapters_of(weights), "packed": packed, "records": records}


def with_peft(base, start):
    """The plain loop's results, from the adapters' values in `start`."""
    targets = sorted({name.partition(".lora_")[0] for name in start})
    is_conv = isinstance(base.get_submodule(targets[0]), Conv1D)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, fan_in_fan_out=is_conv)
    )
    assert not model.base_model.model.load_state_dict(start, strict=False).unexpected_keys
    result = plain_loop(model.base_model.model)
    return result | {"weights": adapters_of(result["weights"])}


def reference(folder, start):
    return with_peft(rounded_to_nf4(load(folder)), start)
