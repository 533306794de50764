"""fp8 on a GPU against the CPU's emulation. A GPU without fp8 must refuse it."""

from unittest.mock import patch

import pytest
import torch

from tests.gpu.launch import is_simulated, on_cpu, on_gpu
from tests.gpu.runs import WaitCounter, own_waits
from tests.precision.test_float8 import FP8, distance, operands, with_gradients
from tests.runs import assert_identical, recipe, save_model, train, write_rows
from trainer import UserError
from trainer.device import claim_device
from trainer.model import float8

pytestmark = pytest.mark.gpu
has_fp8 = is_simulated() or (not torch.version.hip and torch.cuda.get_device_capability() >= (8, 9))
needs_fp8 = pytest.mark.skipif(not has_fp8, reason="this GPU has no fp8")


def run(home, name, callbacks=(), **changes):
    settings = FP8 | dict(train__max_steps=2, optimizer__lr=0.01, debug__deterministic=True)
    return train(recipe(home / name, home / "rows.jsonl", home / "model", **settings | changes), callbacks)


def on_the_cpu(home):
    return run(home, "cpu"), run(home, "cpu-bf16", train__precision="bf16"), run(home, "start", optimizer__lr=0)


def unbroken_and_resumed(home, ranks):
    counter = WaitCounter()
    with patch.object(torch, "_scaled_mm", wraps=torch._scaled_mm) as kernel:
        unbroken = run(home, f"unbroken-{ranks}", [counter])
    run(home, f"resumed-{ranks}", train__stop_after_steps=1)
    return unbroken, run(home, f"resumed-{ranks}"), kernel.call_count, own_waits(counter.waits)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float8")
    write_rows(folder / "rows.jsonl")
    save_model(folder / "model", initializer_range=0.05)
    return folder


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(on_the_cpu, home)


@needs_fp8
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_trains_with_the_gpus_kernel_resumes_exactly_and_waits_once_a_step(home, cpu, ranks):
    unbroken, resumed, calls, waits = on_gpu(ranks, unbroken_and_resumed, home, ranks)[0]
    emulated, in_bf16, start = cpu
    assert distance(unbroken, emulated) < 1.5 * distance(in_bf16, emulated) < 0.3 * distance(start, emulated)
    assert_identical(resumed, unbroken)
    assert calls == 2 + 2 * 2 * 14  # the start-up check, then two products in each of two steps and 14 layers
    assert waits == {"sums.py": 1}


def products():
    device = claim_device()
    results = with_gradients(float8.Float8Product.apply, *(each.to(device) for each in operands(37, 48, 48)))
    return results, list(map(bool, float8._TO_FLOAT8.compiled.values()))


@needs_fp8
def test_the_products_are_the_emulated_ones_with_compiled_casts():
    (ours, compiled), (expected, _) = on_gpu(1, products, compiles=True)[0], on_cpu(products)
    assert compiled == [True]
    for actual, emulated in zip(ours, expected, strict=True):
        assert ((actual - emulated).float().norm(dim=1) < 2**-7 * emulated.float().norm(dim=1)).all()


def refusal(home):
    old_gpu = RuntimeError("torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9")
    with patch.object(torch, "_scaled_mm", side_effect=old_gpu if has_fp8 else torch._scaled_mm):
        with pytest.raises(UserError) as raised:
            run(home, "refused")
        return str(raised.value), len(run(home, "refused", train__precision="bf16"))


def test_a_gpu_without_fp8_is_refused_with_advice_that_works(home):
    message, weights = on_gpu(1, refusal, home)[0]
    assert "train.precision is fp8, but" in message and message.endswith("Set train.precision=bf16.")
    assert weights == 21
