"""What a recipe can switch on, and the kinds of model that take other paths, on one GPU."""

import functools
import importlib.util
import json
import os
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from transformers import BatchEncoding

from callbacks import Callback
from tests.gpu.launch import each_apart, is_simulated, on_cpu, on_gpu
from tests.gpu.runs import (
    assert_close_in_bf16,
    assert_resumed_exactly,
    assert_same_in_fp32,
    finish,
    own_waits,
    plain_runs,
    unbroken_and_resumed,
)
from tests.parallel.cases import assert_same_run, furnish, make_recipe, reference
from tests.runs import assert_identical
from trainer import BaseTrainer
from trainer.forward import cross_entropy, fused_ops

pytestmark = pytest.mark.gpu

MONITORS = dict(
    logging__report_throughput=True, memory_monitor__enabled=True, telemetry__enabled=True, moe_monitor__enabled=True
)
EVEN = dict(train__global_batch_size=4, train__max_steps=3)
"""Or a last step with one target, and five times the others' gradient, would decide the comparison in bf16."""
CASES = {
    "dense": ("qwen3", EVEN),
    "small_passes": ("tied", dict(train__micro_batch_size=1, train__activation_checkpointing=True)),
    "windows_and_capped_logits": ("capped", {}),
    "packing": ("tied", dict(data__packing=True, train__global_batch_size=1)),
    "workers": ("tied", dict(data__num_workers=2)),
    "experts": ("all_experts", {}),
    "monitors": ("all_experts", MONITORS),
    "padded": ("padded", {}),
}
COMPILED = {
    "compile": ("qwen3", dict(EVEN, train__compile=True)),
    # Compiled blocks run transformers' own norms and rotary, which round more often in bf16 than the fused ones.
    "unfused": ("qwen3", dict(EVEN, model__fast_path=False)),
}
UNEVEN = {"uneven": ("qwen3", {})}


def builder(home, case):
    model, settings = (CASES | COMPILED | UNEVEN)[case]

    def build(run, callbacks, **changes):
        args = make_recipe(home, run, model, "", data__eval=home / "rows.jsonl", **settings | changes)
        return BaseTrainer(args, callbacks)

    return build


def run_case(home, case):
    build = builder(home, case)
    return plain_runs(build, case) | unbroken_and_resumed(build, case, model__config__attention_dropout=0.2)


def run_cases(home):
    return each_apart({case: functools.partial(run_case, home, case) for case in CASES | UNEVEN})


def run_on_cpu(home):
    return {case: plain_runs(builder(home, case), f"{case}-cpu") for case in CASES | UNEVEN}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("features"), *{model for model, _ in CASES.values()})


@pytest.fixture(scope="module")
def cpu(home):
    return on_cpu(run_on_cpu, home)


@pytest.fixture(scope="module")
def gpu(home):
    return on_gpu(1, run_cases, home)[0]


def test_uneven_steps_match_a_plain_loop_in_fp32_and_resume_exactly(gpu, cpu, home):
    expected = reference(home / "qwen3")
    figures = [{name: record[name] for name in ("loss", "grad_norm")} for record in expected["records"]]
    assert_same_run(gpu["uneven"]["fp32"], expected | {"records": figures})
    assert_same_in_fp32(gpu["uneven"], cpu["uneven"])
    assert_resumed_exactly(gpu["uneven"])


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_cpus_results_and_resumes_exactly(gpu, cpu, case):
    assert_same_in_fp32(gpu[case], cpu[case])
    assert_close_in_bf16(gpu[case], cpu[case])
    assert_resumed_exactly(gpu[case])


@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_for_the_device_once(gpu, case):
    waits = gpu[case]["bf16"]["waits"]
    # One for the record, and one because the callbacks' state is tried out after the first step.
    monitor = {"moe_monitor.py": 2} if case == "monitors" else {}
    assert own_waits(waits) == {"sums.py": 1, **monitor}
    assert sum(waits.values()) == 1 + sum(monitor.values()) or case == "padded", waits


def run_monitored(home):
    monitors = {f"{name}__enabled": True for name in ("telemetry", "memory_monitor", "profiler")}
    trainer = BaseTrainer(make_recipe(home, "sensors", "qwen3", "", train__max_steps=6, **monitors))
    trainer.train()
    return trainer.state.log_history[-1]


def test_a_gpus_memory_sensors_and_trace_are_real(home):
    if is_simulated():
        pytest.skip("the simulated accelerator has no allocator, sensors or trace")
    (record,) = on_gpu(1, run_monitored, home)
    assert 0 < record["memory/device_gb"] <= record["memory/device_peak_gb"] <= record["memory/device_reserved_gb"]
    assert 0 < record["telemetry/micro_batch_time"] < record["step_time"]
    (trace,) = (home / "sensors" / "profiler").iterdir()
    assert any(event.get("cat") == "kernel" for event in json.loads(trace.read_text())["traceEvents"])
    if importlib.util.find_spec("pynvml"):
        assert 5 < record["telemetry/gpu_celsius"] < 110 and 1 < record["telemetry/gpu_watts"] < 2000


def run_compiled_blocks(home):
    if is_simulated():  # inductor has no code for the simulated device: trace the graphs, and run them as they are
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
    build = builder(home, "compile")
    return plain_runs(build, "compile") | unbroken_and_resumed(build, "compile")


def run_unfused(home):
    return plain_runs(builder(home, "unfused"), "unfused")


def test_compiled_blocks_give_the_cpus_results(home):
    (ours,), expected = on_gpu(1, run_compiled_blocks, home), on_cpu(run_unfused, home)
    assert_same_in_fp32(ours, expected)
    assert_close_in_bf16(ours, expected)
    assert_resumed_exactly(ours)


def run_with_fresh_kernels(home, run, changes):
    # As on another machine: each kernel is generated, and on CUDA tuned, anew.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.autotune_local_cache = False
    exact = dict(train__precision="bf16", debug__deterministic=True, model__config__attention_dropout=0.2)
    result = finish(builder(home, "windows_and_capped_logits")(run, [], **exact, **changes))
    kernels = fused_ops.gate_kernel, fused_ops.rotate_kernel, cross_entropy.log_sum_exp, cross_entropy.write_gradient
    return result | {"compiled": [all(kernel.compiled.values()) and bool(kernel.compiled) for kernel in kernels]}


def test_compiled_kernels_resume_exactly_in_a_new_process(home):
    (unbroken,) = on_gpu(1, run_with_fresh_kernels, home, "fresh", dict(checkpoint__save_steps=1), compiles=True)
    first = home / "fresh" / "checkpoints" / "step_1"
    (resumed,) = on_gpu(1, run_with_fresh_kernels, home, "again", dict(checkpoint__load_path=first), compiles=True)
    assert unbroken["compiled"] == resumed["compiled"] == [True] * 4
    assert_identical(resumed["weights"], unbroken["weights"])


@dataclass(frozen=True)
class Extra:
    ids: torch.Tensor
    name: str


class OddBatches(BaseTrainer):
    def collate(self, examples):
        batch = super().collate(examples)
        ids = batch["input_ids"]
        odd = {"extra": Extra(ids, "kept"), "fixed": MappingProxyType({"ids": ids[:1].expand(5, -1)})}
        return BatchEncoding({**batch, "odd": odd})

    def compute_loss(self, batch):
        odd = batch["odd"]
        assert type(batch) is BatchEncoding and odd["extra"].name == "kept"
        assert all(each.device.type != "cpu" for each in (batch.input_ids, odd["extra"].ids, odd["fixed"]["ids"]))
        return super().compute_loss(batch)


class SeesPinned(Callback):
    def on_step_begin(self, state, **kwargs):
        batch = self.trainer.step.micro_batches[0].batch
        assert batch["packed"]["input_ids"].is_pinned() and batch["odd"]["extra"].ids.is_pinned()


def run_odd_batches(home):
    return finish(OddBatches(make_recipe(home, f"odd-{os.getpid()}", "qwen3", ""), [SeesPinned()]))


def test_mappings_and_dataclasses_are_pinned_and_reach_the_device(home):
    torch.testing.assert_close(
        on_gpu(1, run_odd_batches, home)[0]["weights"], reference(home / "qwen3")["weights"], atol=1e-4, rtol=0
    )
