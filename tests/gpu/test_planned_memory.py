"""`surefoot plan` against the device's own count, with each way of saving memory. With -s it prints the figures.

The simulated accelerator takes them several at a time, and each alone only with SUREFOOT_ALL_SAVINGS=1.
"""

import functools
import gc
import json
import os
import random

import pytest
import torch

from callbacks import Callback
from tests.gpu.launch import each_apart, is_simulated, on_cpu, on_gpu
from tests.gpu.test_float8 import has_fp8
from tests.runs import recipe, save_model
from trainer import BaseTrainer
from trainer.config.extras import missing_extra
from trainer.device import claim_device, pinned_size
from trainer.forward import tiles
from trainer.optim import offload as optimizer_offload
from trainer.parallel import offload as activation_offload
from trainer.plan.devices import find_device
from trainer.plan.estimate import estimate

pytestmark = pytest.mark.gpu

SCALE = 1 if is_simulated() else 16
"""Of widths and lengths. On a real card, a run must be large beside the workspace of cuBLAS."""
WIDE = dict(hidden_size=64 * SCALE, intermediate_size=256 * SCALE, num_attention_heads=2 * SCALE, head_dim=32)
WIDE |= dict(num_key_value_heads=SCALE, max_position_embeddings=256 * SCALE)
MODELS = {
    "llama": dict(WIDE, num_hidden_layers=4),
    "mixtral": dict(WIDE, num_hidden_layers=2),
    "convolution": WIDE,
    "qwen3_5": dict(WIDE, linear_key_head_dim=32, linear_value_head_dim=32),
}
SHORT, LONG = dict(data__max_seq_len=16), dict(data__max_seq_len=256 * SCALE)
FULL, SELECTIVE = (dict(LONG, train__activation_checkpointing=each) for each in (True, "selective"))
LORA = dict(model__lora={"r": 8})
DORA, EXPERTS = {"r": 8, "dora": True}, {"r": 8, "target_modules": ["q_proj", "experts"]}
ALONE = {
    # Its model, its settings, and the case that must need more.
    "adamw": ("llama", SHORT, None),
    "adamw_8bit": ("llama", dict(SHORT, optimizer__name="adamw_8bit"), "adamw"),
    "offloaded optimizer": ("llama", dict(SHORT, train__offload=["optimizer"]), "adamw"),
    "fp8": ("llama", dict(LONG, train__precision="fp8"), None),
    "lora": ("llama", dict(LONG, **LORA), None),
    "nf4": ("llama", dict(LONG, **LORA, model__quantize="nf4"), "lora"),
    "dora": ("llama", dict(LONG, model__lora=DORA), None),
    "selective": ("llama", dict(SELECTIVE, **LORA), "lora"),
    "checkpointed": ("llama", dict(FULL, **LORA), "selective"),
    "selective, offloaded": ("llama", dict(SELECTIVE, **LORA, train__offload=["activations"]), "selective"),
    "tiles": ("llama", dict(FULL, **LORA), "checkpointed"),
    "tiles, offloaded": ("llama", dict(FULL, **LORA, train__offload=["activations"]), "tiles"),
    "expert lora": ("mixtral", dict(LONG, model__lora=EXPERTS), None),
    "lfm2": ("convolution", LONG, None),
    "qwen3.5": ("qwen3_5", LONG, None),
}
TOGETHER = {
    "lfm2, fp8, offloaded adamw_8bit": (
        "convolution",
        dict(SHORT, train__precision="fp8", optimizer__name="adamw_8bit", train__offload=["optimizer"]),
        None,
    ),
    "expert lora, nf4, selective, tiles, offloaded": (
        "mixtral",
        dict(SELECTIVE, model__lora=EXPERTS, model__quantize="nf4", train__offload=["activations"]),
        None,
    ),
}
CASES = TOGETHER if is_simulated() and not os.environ.get("SUREFOOT_ALL_SAVINGS") else ALONE | TOGETHER


def can_run(name):
    lacks_nf4 = missing_extra("bitsandbytes", "bitsandbytes")
    return not ("nf4" in name and lacks_nf4) and not ("fp8" in name and not has_fp8)


def prepare(home, name):
    model, changes, _ = CASES[name]
    tiles.LONG_SEQUENCE["cuda"], tiles.TILE["cuda"] = (128 if "tiles" in name else 256) * SCALE, 64 * SCALE
    common = dict(train__precision="bf16", train__global_batch_size=1, train__max_steps=2)
    quiet = dict(logging__report_throughput=False, checkpoint__save_hf_weights=False)
    data = home / f"{changes['data__max_seq_len']}.jsonl"
    return recipe(home / "runs" / name, data, home / model, **common | quiet | changes)


class SecondStep(Callback):
    """The first has no optimizer state yet, and tries kernels out."""

    def on_step_end(self, state, **kwargs):
        module = torch.get_device_module(self.trainer.device)
        self.peak = module.max_memory_allocated()
        module.reset_peak_memory_stats()


def measure(home, name):
    gc.collect()
    before, pinned = torch.get_device_module(claim_device()).memory_allocated(), []
    with pytest.MonkeyPatch.context() as patch:
        for module in (activation_offload, optimizer_offload):
            pin = module.pinned_like
            patch.setattr(module, "pinned_like", lambda like, pin=pin: pinned.append(like.nbytes) or pin(like))
        trainer = BaseTrainer(prepare(home, name), [step := SecondStep()])
        trainer.run.saves.save = lambda background: None
        trainer.train()
    return {"peak": step.peak - before, "host": sum(map(pinned_size, pinned))}


def plan(home, name):
    found = estimate(prepare(home, name), 1, find_device("h100"))
    return {"peak": found.peak_bytes_per_rank, "host": found.host_bytes_per_rank}


def for_each(function, home, names):
    import peft  # noqa: F401 (once, and not in each plan's own process)

    return each_apart({name: functools.partial(function, home, name) for name in names})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("planned"), random.Random(0)
    for name, sizes in MODELS.items():
        save_model(folder / name, name, **sizes)
    for length in (16, 256 * SCALE):
        rows = ({"input_ids": draw.choices(range(3, 64), k=length)} for _ in range(2))
        (folder / f"{length}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture(scope="module")
def results(home):
    names = list(filter(can_run, CASES))
    return on_cpu(for_each, plan, home, names), on_gpu(1, for_each, measure, home, names)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_plan_is_within_15_percent_and_the_setting_saves_memory(results, name):
    if not can_run(name):
        pytest.skip("this machine lacks bitsandbytes or fp8")
    plans, measured = results
    planned, real = plans[name], measured[name]
    figures = planned["peak"], real["peak"], planned["host"], real["host"]
    print(f"\n| {name} | {' | '.join(f'{each / 1e6:.2f}' for each in figures)} |")
    assert planned["peak"] == pytest.approx(real["peak"], rel=0.15)
    assert planned["host"] == pytest.approx(real["host"], rel=0.01)
    assert bool(real["host"]) == ("offloaded" in name)
    if larger := CASES[name][2]:
        assert real["peak"] < measured[larger]["peak"]
