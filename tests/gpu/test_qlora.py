"""`model.quantize` on a GPU, where bitsandbytes' CUDA kernel unpacks the weights, against the CPU."""

import functools

import pytest
import torch

from tests import simulated_device
from tests.gpu.launch import each_apart, is_simulated, on_cpu, on_gpu
from tests.gpu.runs import (
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.parallel.cases import furnish, make_recipe
from tests.runs import assert_identical
from trainer import BaseTrainer
from trainer.config.extras import missing_extra
from trainer.device import claim_device
from trainer.model import nf4

MISSING = missing_extra("bitsandbytes", "bitsandbytes")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(MISSING), reason=f"It {MISSING}.")]

SETTINGS = dict(model__quantize="nf4", model__lora={"r": 4, "merge": True}, train__activation_checkpointing=True)
SETTINGS |= dict(train__global_batch_size=4, train__max_steps=3, train__keep_gathered=False)
MODEL = "all_experts"
"""It has linear layers and stacked experts."""
LAYOUTS = [(1, "")] if is_simulated() else [(1, ""), (2, "shard2")]
"""The second is for NCCL. tests/model/test_quantize.py has it on gloo."""


def builder(home, layout):
    def build(run, callbacks, **changes):
        args = make_recipe(home, run, MODEL, layout, data__eval=home / "rows.jsonl", **SETTINGS | changes)
        return BaseTrainer(args, callbacks)

    return build


def convert(device):
    """An odd size, and one that takes several slices."""
    draw, results = torch.Generator().manual_seed(0), {}
    for shape in ((3, 33, 7), (1536, 1024)):
        packed = results[f"{shape}"] = nf4.pack(torch.randn(shape, generator=draw).bfloat16(), device)
        for dtype in (torch.float32, torch.bfloat16):
            results[f"{shape} {dtype}"] = nf4.unpack(packed, shape[-2:], dtype)
    return results


def simulate_the_kernel():
    """One launch, as on CUDA."""
    nf4.levels()
    unpack = functools.partial(
        simulated_device.launch, "dequantize_4bit", torch.ops.bitsandbytes.dequantize_4bit.default
    )
    torch.library.impl("bitsandbytes::dequantize_4bit", "PrivateUse1", unpack)


def run_on_gpu(home, layout):
    if is_simulated():
        simulate_the_kernel()
    build = builder(home, layout)
    cases = {"plain": plain_runs, "resumed": unbroken_and_resumed}
    results = each_apart({name: functools.partial(case, build, f"gpu-{layout}") for name, case in cases.items()})
    return results | {"converted": convert(claim_device())}


def run_on_cpu(home):
    return {"plain": plain_runs(builder(home, ""), "cpu"), "converted": convert(torch.device("cpu"))}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("qlora"), MODEL)


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_on_cpu, home)


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_it_gives_the_cpus_bytes_and_results_and_resumes_exactly(home, cpu, ranks, layout):
    gpu = on_gpu(ranks, run_on_gpu, home, layout)[0]
    assert_identical(gpu["converted"], cpu["converted"])
    assert_same_in_fp32(gpu["plain"], cpu["plain"])
    assert_close_in_bf16(gpu["plain"], cpu["plain"])
    assert_resumed_exactly(gpu["resumed"])
    if ranks == 1:
        assert own_waits(gpu["plain"]["bf16"]["waits"]) == {"sums.py": 1}
