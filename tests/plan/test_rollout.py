"""Plans of GRPO, against real runs and arithmetic."""

import json
import random

import pytest
import torch

from tests.generation.inputs import HERE
from tests.plan.test_plan import CPU, H100, SMALL, command, measure_peak
from tests.runs import lines, recipe
from trainer import build_trainer
from trainer.generation import transformers_engine
from trainer.plan.estimate import estimate

MODEL = dict(SMALL, vocab_size=512, max_position_embeddings=4096)
CACHE_PER_TOKEN = 2 * 2 * 64 * 2
"""Bytes: keys and values of two layers, 64 wide, in bf16."""


def grpo(folder, prompt_length=None, new_tokens=4, **changes):
    draw = random.Random(0)
    if prompt_length:
        rows = ({"prompt": first + "".join(draw.choices("abcdefgh", k=prompt_length))} for first in "abcdefgh")
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = dict(trainer="grpo", task__rewards={"length": f"{HERE}:length"}, task__group_size=8)
    settings |= dict(generation__max_new_tokens=new_tokens, generation__min_new_tokens=new_tokens)
    settings |= dict(model__config=MODEL, data__max_seq_len=(prompt_length or 32) + new_tokens + 32)
    settings |= dict(train__max_steps=2, logging__report_throughput=False, checkpoint__save_hf_weights=False)
    return recipe(folder / "run", folder / "prompts.jsonl", **settings | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "changes"),
    [
        ("backward", dict(prompt_length=200, train__global_batch_size=2, task__beta=0.1)),
        ("generating", dict(prompt_length=300, new_tokens=12, train__global_batch_size=4, train__micro_batch_size=8)),
    ],
)
def test_the_plan_of_a_rollout_is_within_15_percent(tmp_path, phase, changes):
    args = grpo(tmp_path, train__activation_checkpointing=phase == "generating", **changes)
    found = estimate(args, 1, CPU)
    measured = measure_peak(args)
    print(f"estimated {found.peak_bytes_per_rank}, measured {measured}")
    assert (found.peak_phase, found.peak_bytes_per_rank) == (phase, pytest.approx(measured, rel=0.15))
    assert found.tokens == sum(each["tokens"] for each in lines(tmp_path / "run/metrics.jsonl"))


def test_a_plan_holds_for_answers_that_end_early_and_so_let_another_group_into_a_pass(tmp_path):
    args = grpo(tmp_path, new_tokens=64, generation__min_new_tokens=0, data__max_seq_len=65)
    found = estimate(args, 1, CPU)  # A group of the longest takes 520 of a pass's 1,024 tokens.
    assert (found.examples_per_pass, found.tokens_per_pass) == (16, 1024)


def test_generation_that_does_not_fit_gets_a_smaller_batch(tmp_path, capsys):
    args = grpo(tmp_path, new_tokens=2000, train__global_batch_size=32, train__micro_batch_size=1)
    args.train.precision = "auto"
    found = json.loads(command(args, tmp_path, capsys, "--device", "0.2GiB", "--json"))
    cache = 32 * 8 * args.data.max_seq_len * CACHE_PER_TOKEN
    assert found["generation_bytes_per_rank"] == pytest.approx(cache, rel=0.15)
    assert (found["peak_phase"], found["tokens"]) == ("generating", 2 * 32 * 8 * args.data.max_seq_len)
    (advice,) = next(each["changes"] for each in found["advice"] if each["fits"])
    assert advice.startswith("generation.batch_size=")


@pytest.mark.slow
def test_generation_counts_the_weights_that_it_gathers(tmp_path):
    def generation(keep):
        config = dict(MODEL, num_hidden_layers=4, intermediate_size=4096)
        changes = dict(train__precision="auto", task__group_size=2, generation__keep_gathered=keep)
        return estimate(grpo(tmp_path, model__config=config, **changes), 4, H100).generation_bytes_per_rank

    block = 2 * 3 * 128 * 4096
    assert generation(None) - generation(False) == pytest.approx(3 * block, rel=0.15)


def test_a_run_that_is_out_of_memory_in_generation_is_told_of_generation(tmp_path, monkeypatch):
    def decode_at_most_8(model, requests, *args):
        if sum(each.samples for each in requests) > 8:
            raise torch.OutOfMemoryError
        return decode(model, requests, *args)

    decode = transformers_engine.decode
    monkeypatch.setattr(transformers_engine, "decode", decode_at_most_8)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        build_trainer(grpo(tmp_path, 4)).train()
    (advice,) = failure.value.__notes__
    assert "set generation.batch_size=8:" in advice and "micro_batch_size" not in advice
    build_trainer(grpo(tmp_path, 4, generation__batch_size=8)).train()
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 2
