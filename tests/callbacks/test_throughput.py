import time
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from callbacks import peak, throughput
from tests.runs import At, lines, recipe, train
from tests.step.families import Regression, plain_recipe
from trainer import BaseTrainer, build_trainer

KEYS = {"step_time", "data_wait", "tokens_per_sec", "tflops", "mfu", "tflops_6n", "mfu_6n"}


@pytest.fixture
def clocked(monkeypatch):
    """A trainer on a clock that only it moves: 2 s a pass, 50 s more for its first, 1,000 s for all else."""
    clock = SimpleNamespace(now=0.0)
    fake = SimpleNamespace(perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", fake)
    monkeypatch.setattr("trainer.data.loader.time", fake)

    class Clocked(BaseTrainer):
        cold = 50

        def prepare(self, sequences):
            clock.now += 0.5
            return super().prepare(sequences)

        def compute_loss(self, batch):
            clock.now, self.cold = clock.now + 2 + self.cold, 0
            return super().compute_loss(batch)

        def export_weights(self, weights):
            clock.now += 1000
            return weights

    Clocked.slow_save = At("on_save", 3, lambda trainer: setattr(clock, "now", clock.now + 1000))
    return Clocked


def test_warm_up_saves_exports_and_evaluations_are_kept_out(tmp_path, data, rows, clocked):
    settings = dict(logging__log_steps=4, data__shuffle=False, train__max_steps=9, data__eval=data)
    settings |= dict(checkpoint__save_steps=3, checkpoint__hf_steps=3, eval__eval_steps=4)
    for stop in (7, None):
        train(recipe(tmp_path, data, train__stop_after_steps=stop, **settings), [clocked.slow_save], clocked)
    first, alone, last = lines(tmp_path / "metrics.jsonl")
    assert all(record.keys() >= KEYS for record in (first, alone, last))
    assert [record["step_time"] for record in (first, alone, last)] == [2.5, 52.5, 2.5]
    assert first["data_wait"] == 0.5
    assert first["tokens_per_sec"] == sum(len(row["input_ids"]) for row in rows) / 7.5


def test_tflops_are_torchs_own_count_over_the_time(tmp_path, home, clocked):
    ids = [[3 + (7 * row + at) % 60 for at in range(40)] for row in range(4)]
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"input_ids": {row}}}\n' for row in ids))
    settings = dict(train__max_steps=2, logging__peak_tflops=1e-5)
    train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", home / "llama", **settings), kind=clocked)
    model = AutoModelForCausalLM.from_pretrained(home / "llama", attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(ids), labels=torch.tensor(ids)).loss.backward()
    six_n = 6 * model.num_parameters(exclude_embeddings=True) * 160
    record = lines(tmp_path / "run/metrics.jsonl")[1]
    assert record["tflops"] == pytest.approx(counter.get_total_flops() / 2.5e12, rel=0.02)
    assert (record["tflops_6n"], record["mfu_6n"]) == pytest.approx((six_n / 2.5e12, six_n / 2.5e7))
    assert record["mfu"] == pytest.approx(record["tflops"] / 1e-5)


def test_flops_per_token_can_be_given_and_an_unknown_peak_gives_no_mfu(tmp_path, data, monkeypatch):
    monkeypatch.setattr(throughput, "peak_tflops", lambda *_: None)
    train(recipe(tmp_path, data, train__max_steps=1, logging__model_flops_per_token=1e9))
    (record,) = lines(tmp_path / "metrics.jsonl")
    assert record["tflops"] == pytest.approx(record["tokens_per_sec"] / 1000)
    assert KEYS - record.keys() == {"mfu", "mfu_6n"}


@pytest.mark.parametrize(
    ("name", "bf16"),
    {
        "NVIDIA H100 80GB HBM3": 989.4,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H200 NVL": 835,
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA A10G": 70,
        "NVIDIA L4": 121,
        "NVIDIA L40S": 362,
        "NVIDIA GB200": 2500,
        "NVIDIA RTX A4000": None,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
        "Tesla T4": None,
    }.items(),
)
def test_a_gpu_is_not_taken_for_one_with_a_like_name(name, bf16):
    assert peak.look_up(name, torch.bfloat16) == bf16


def test_the_fp32_peak_follows_whether_tf32_is_allowed():
    assert peak.look_up("NVIDIA A100", torch.float32) == 19.5
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert peak.look_up("NVIDIA A100", torch.float32) == 156
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_measuring_the_cpu_is_quick_and_draws_nothing(dtype):
    before, began = torch.get_rng_state(), time.thread_time()
    assert 1e-5 < peak.measure_cpu.__wrapped__(dtype, 1) < 100
    assert time.thread_time() - began < 0.5 and torch.equal(before, torch.get_rng_state())


class Steps(Regression):
    def build_dataset(self, source, train):
        return [example.fields for example in super().build_dataset(source, train)]


def test_a_family_with_no_text_needs_no_tokenizer_and_its_speed_is_in_examples(tmp_path, capsys):
    trainer = build_trainer(plain_recipe(tmp_path, Steps, train__max_steps=1, logging__report_throughput=True))
    trainer.train()
    record, printed = trainer.state.log_history[0], capsys.readouterr().out.replace(str(tmp_path), "")
    assert trainer.tokenizer is None and record["examples"] == 8
    assert record["examples_per_sec"] == pytest.approx(8 / record["step_time"])
    assert "examples_per_sec" in printed and "token" not in printed + " ".join(record)
