"""The profiler, memory, telemetry and garbage collection in one process. test_on_ranks.py has more."""

import gc
import json
import mmap
import os
import re
import weakref
from unittest.mock import Mock

import psutil
import pynvml
import pytest
import torch

from callbacks import Callback, telemetry
from callbacks.memory_advice import MemoryAdvice
from tests.callbacks.readers import crash_in
from tests.runs import At, lines, recipe, save_model, train
from trainer import load_config
from trainer.config import to_yaml
from trainer.parallel.gathering import KeepUnsharded


def products_in(trace):
    return sum(event.get("name") == "aten::addmm" for event in json.loads(trace.read_text())["traceEvents"])


def test_the_profiler_writes_a_trace_within_ten_steps_and_follows_its_schedule(tmp_path, data):
    train(recipe(tmp_path / "default", data, train__max_steps=10, profiler__enabled=True))
    (trace,) = (tmp_path / "default/profiler").iterdir()
    assert trace.name == "steps_4-5_rank_0.json"

    settings = dict(profiler__enabled=True, profiler__wait=0, profiler__repeat=0, train__max_steps=10)
    crash_in(6, recipe(tmp_path / "again", data, **settings))  # step 6 has begun, but computes nothing
    whole, cut_short = sorted((tmp_path / "again/profiler").iterdir())
    assert (whole.name, cut_short.name) == ("steps_2-3_rank_0.json", "steps_5-6_rank_0.json")
    assert products_in(trace) == products_in(whole) == 2 * products_in(cut_short) > 0
    assert not torch.autograd._profiler_enabled()


def test_host_memory_follows_an_allocation(tmp_path, data):
    held = mmap.mmap(-1, 2**28)  # not from the allocator, which may reuse memory that is resident already
    grow = At("on_step_end", 3, lambda trainer: torch.frombuffer(held, dtype=torch.uint8).fill_(1))
    train(recipe(tmp_path, data, train__max_steps=3, memory_monitor__enabled=True), [grow])
    _, before, after = lines(tmp_path / "metrics.jsonl")
    assert after["memory/host_gb"] - before["memory/host_gb"] == pytest.approx(0.25, abs=0.05)
    assert after["memory/host_gb"] <= after["memory/host_peak_gb"] < psutil.virtual_memory().total / 2**30


def advice_for(args, action, error):
    with pytest.raises(error) as caught:
        train(args, [At("on_substep_end", 1, action)])
    return "".join(getattr(caught.value, "__notes__", []))


def test_out_of_memory_advice_fits_the_recipe_without_the_monitor(tmp_path, data):
    args = recipe(tmp_path, data, train__micro_batch_size=4, checkpoint__save_async=True)
    advice = advice_for(args, lambda trainer: torch.empty(2**60, dtype=torch.uint8), RuntimeError)
    assert all(part in advice for part in ("host", "micro_batch_size=2", "checkpointing=true", "save_async=false"))

    args = recipe(tmp_path, data, train__micro_batch_size=1, train__activation_checkpointing=True)
    advice = advice_for(args, Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")), torch.OutOfMemoryError)
    assert "device memory" in advice and "max_seq_len below 64" in advice
    assert "micro_batch_size" not in advice and "checkpointing" not in advice
    assert advice_for(args, lambda trainer: 1 / 0, ZeroDivisionError) == ""


def test_out_of_memory_advice_knows_the_savings_and_a_run_under_way_takes_all_that_need_no_new_one(tmp_path, data):
    def fail(trainer):
        with pytest.MonkeyPatch.context() as patch:  # The advice is for a GPU.
            patch.setattr(trainer, "device", torch.device("cuda"))
            (callback,) = (each for each in trainer.callbacks if type(each) is MemoryAdvice)
            callback.on_exception(trainer.state, exception=error)
        trainer.request_stop("advised")

    error, model = torch.OutOfMemoryError(), save_model(tmp_path / "model")
    lora = {"r": 2, "dora": True}
    args = recipe(tmp_path / "run", data, model, train__activation_checkpointing="selective", model__lora=lora)
    train(args, [At("on_step_end", 1, fail)])
    (advice,) = error.__notes__
    settings = re.findall(r"- set (train\.[^:]+):", advice)
    assert settings[1:4] == [
        "train.activation_checkpointing=true",
        "train.offload=[activations]",
        "train.offload=[optimizer]",
    ]
    assert "a new run, whose result differs, with model.quantize=nf4" in advice and "dora=false" in advice
    (tmp_path / "recipe.yaml").write_text(to_yaml(args))
    train(load_config(tmp_path / "recipe.yaml", settings[:3]))
    assert [each["step"] for each in lines(tmp_path / "run/metrics.jsonl")][-2:] == [2, 3]


def test_out_of_memory_advice_names_weights_that_are_kept_gathered(tmp_path, data):
    def fail(trainer, schedules):
        trainer.parallel_model.grad_syncs = schedules
        raise torch.OutOfMemoryError

    args, kept = recipe(tmp_path, data), KeepUnsharded(Mock(), [])
    assert "keep_gathered=false" in advice_for(args, lambda trainer: fail(trainer, [kept]), torch.OutOfMemoryError)
    assert "keep_gathered" not in advice_for(args, lambda trainer: fail(trainer, []), torch.OutOfMemoryError)


def test_the_moe_monitor_says_when_there_are_no_experts(tmp_path, data, caplog):
    train(recipe(tmp_path, data, train__max_steps=1, moe_monitor__enabled=True))
    assert "no experts to watch" in caplog.text and not (tmp_path / "expert_load.jsonl").exists()


def test_an_epochs_time_spans_a_resume_and_each_line_is_there_once(tmp_path, data):
    args = recipe(tmp_path, data, train__max_steps=7, checkpoint__save_steps=2, telemetry__enabled=True)
    crash_in(4, args)
    train(args)
    steps, epochs = lines(tmp_path / "telemetry/steps.jsonl"), lines(tmp_path / "telemetry/epochs.jsonl")
    times = [line["ranks"][0]["step_time"] for line in steps]
    assert [line["step"] for line in steps] == list(range(1, 8))
    assert [(line["epoch"], line["whole"]) for line in epochs] == [(0, True), (1, True), (2, False)]
    assert [line["seconds"][0] for line in epochs] == pytest.approx([sum(times[:3]), sum(times[3:6]), times[6]])
    assert all(0 < line["ranks"][0]["micro_batch_time"] < time for line, time in zip(steps, times, strict=True))


@pytest.mark.parametrize(
    ("broken", "expected"),
    [(None, [61, 250.5]), ("nvmlDeviceGetPowerUsage", [61, None]), ("nvmlInit", [None, None])],
)
def test_telemetry_reports_the_sensors_that_nvml_has(tmp_path, data, monkeypatch, broken, expected):
    monkeypatch.setattr(telemetry, "nvidia_uuid", lambda device: "GPU-1")
    answers = {"Init": None, "Shutdown": None, "DeviceGetHandleByUUID": 7}
    for name, answer in {**answers, "DeviceGetTemperature": 61, "DeviceGetPowerUsage": 250_500}.items():
        error = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED) if f"nvml{name}" == broken else None
        monkeypatch.setattr(pynvml, f"nvml{name}", Mock(return_value=answer, side_effect=error))
    train(recipe(tmp_path, data, train__max_steps=1, telemetry__enabled=True))
    (record,) = lines(tmp_path / "metrics.jsonl")
    assert [record.get("telemetry/gpu_celsius"), record.get("telemetry/gpu_watts")] == expected
    assert pynvml.nvmlShutdown.call_count == (broken != "nvmlInit")


def test_garbage_goes_only_at_the_set_steps_and_python_takes_over_again(tmp_path, data):
    alive, in_child = [], []

    class Litter(Callback):
        def on_step_begin(self, state, **kwargs):
            cycle = Callback()
            cycle.itself, self.latest = cycle, weakref.ref(cycle)

        def on_step_end(self, state, **kwargs):
            alive.append(self.latest() is not None and not gc.isenabled())

    def fork(trainer):
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        in_child.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    frozen = gc.get_freeze_count()
    crash_in(5, recipe(tmp_path, data, train__max_steps=6, debug__gc_steps=2), [Litter(), At("on_log", 1, fork)])
    assert (alive, in_child) == ([True, False, True, False], [True])
    assert gc.isenabled() and gc.get_freeze_count() <= frozen
