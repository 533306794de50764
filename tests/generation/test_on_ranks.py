"""Generation, its metrics and GRPO on real ranks."""

import os

import pytest
import torch

from tests.generation.inputs import GRPO, HERE, byte_sum, greedy_ids, greedy_texts, save_policy, trainer_for
from tests.generation.test_generate import PROMPTS, train_with_and_without_talk
from tests.generation.test_grpo import judged, save_reward_model
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_identical, lines, weights_of
from tests.tasks.text_families import recipe_for, write_text_inputs
from trainer import UserError, build_trainer

pytestmark = pytest.mark.slow

LAYOUTS = {
    "fsdp": {},
    "block by block": dict(generation__keep_gathered=False, generation__batch_size=1),
    "hsdp": dict(parallel__replicate=2, parallel__shard=1),
    "tensor": dict(parallel__tensor=2),
    "context": dict(parallel__context=2),
    "lora": dict(model__lora={}, train__activation_checkpointing=True),
    "expert": dict(model="moe", parallel__expert=2),
    "expert, block by block": dict(model="moe", parallel__expert=2, generation__keep_gathered=False),
}
EACH_RANKS_PROMPTS = [(PROMPTS, []), ([], PROMPTS[:1]), (PROMPTS[:1], PROMPTS[1:]), (PROMPTS, PROMPTS), ([], [])]


def generate_in_each_layout(home, texts, tmp_path):
    rank, results = int(os.environ["RANK"]), {}
    for name, changes in LAYOUTS.items():
        trainer = trainer_for(tmp_path / name, home, **changes)
        results[name] = [trainer.generate(each[rank], temperature=t) for t in (0, 1) for each in EACH_RANKS_PROMPTS]
    with pytest.raises(UserError, match=r"prompts\[0\]: the prompt is empty"):
        trainer.generate([""] * rank)

    trainer, gathers = trainer_for(tmp_path / "counted", home), []
    with torch.profiler.profile() as profile:
        trainer.generate(PROMPTS, min_new_tokens=6)
    gathers = [event for event in profile.events() if event.name.startswith("FSDP::all_gather_copy_out")]
    assert len(gathers) == 1 + len(trainer.blocks)

    # The encoder's blocks run once and the decoder's for each token, so the ranks want different blocks.
    asked = PROMPTS[: 1 + 2 * rank]
    answers = [
        build_trainer(recipe_for(texts, "t5", f"{keeps}", generation__keep_gathered=keeps)).generate(
            asked, max_new_tokens=3 + 2 * rank
        )
        for keeps in (True, False)
    ]
    assert answers[0] == answers[1] and any(answers[0])

    for keeps in (True, False):
        train_with_and_without_talk(
            tmp_path / f"{keeps}", home, train__keep_gathered=keeps, generation__keep_gathered=keeps
        )
    return results


def test_each_rank_gets_the_answers_to_its_own_prompts_in_any_layout(home, tmp_path, tmp_path_factory):
    save_policy(home / "moe", "mixtral")
    texts = write_text_inputs(tmp_path_factory.mktemp("texts"))
    by_rank = run_on_ranks(2, generate_in_each_layout, home, texts, tmp_path)
    expected = {}
    for model in ("policy", "moe"):
        sampled = trainer_for(tmp_path / f"alone-{model}", home, model).generate(PROMPTS)
        expected[model] = greedy_texts(home / model, PROMPTS), sampled
    for rank, results in enumerate(by_rank):
        for name, answers in results.items():
            both = expected[LAYOUTS[name].get("model", "policy")]
            own = [[each[PROMPTS.index(p)] for p in given[rank]] for each in both for given in EACH_RANKS_PROMPTS]
            assert answers == own, name


def train_with_each_judge(home, tmp_path):
    for name, judge in JUDGES.items():
        own = dict(task__reward_model=tmp_path / judge, train__max_steps=1, **LAYOUTS[name])
        trainer_for(tmp_path / name, home, **GRPO | own).train()


JUDGES = {"context": "decoder", "expert": "decoder", "tensor": "one head"}


def test_a_reward_model_need_not_fit_the_policys_layout(home, tmp_path):
    save_policy(home / "moe", "mixtral")
    save_reward_model(tmp_path / "decoder", home, num_labels=1)
    heads = dict(num_attention_heads=1, num_key_value_heads=1, ignore_mismatched_sizes=True)
    save_reward_model(tmp_path / "one head", home, num_labels=1, **heads)
    run_on_ranks(2, train_with_each_judge, home, tmp_path)
    for name, judge in JUDGES.items():
        samples = lines(tmp_path / name / "samples.jsonl")
        assert len(samples) == 4
        assert [each["reward/model"] for each in samples] == pytest.approx(judged(tmp_path / judge, samples), abs=1e-5)


def train_with_metrics(home, run):
    metrics = {"sum": f"{HERE}:byte_sum"}
    settings = dict(data__eval=home / "prompts.jsonl", eval__metrics=metrics, eval__best_metric="eval/sum")
    trainer_for(run, home, checkpoint__hf_dtype="fp32", **settings).train()


def test_greedy_metrics_on_three_ranks_are_those_of_transformers_on_the_export(home, tmp_path):
    run_on_ranks(3, train_with_metrics, home, tmp_path)
    rows = lines(home / "prompts.jsonl")
    ids = greedy_ids(tmp_path / "best", [row["prompt"] for row in rows])
    scores = byte_sum(ids, [row["Lucky Number"] for row in rows])
    assert lines(tmp_path / "metrics.jsonl")[-1]["eval/sum"] == pytest.approx(sum(scores) / 7, abs=1e-12)
    samples = lines(tmp_path / "samples.jsonl")
    assert [(each["prompt"], each["sum"]) for each in samples] == list(
        zip([r["prompt"] for r in rows], scores, strict=True)
    )


RUNS = {
    "fp32": dict(task__beta=0.1, **PLAIN_SGD),
    "bf16": dict(train__precision="bf16", task__beta=0.1, model__lora={"dropout": 0.1}),
    "exact": dict(train__exact=True, train__precision="bf16", task__beta=0.1, train__micro_batch_size=3),
    "exact lora": dict(
        train__exact=True, train__precision="bf16", model__lora={"dropout": 0.1}, generation__batch_size=4
    ),
}


def train_grpo(home, folder, runs, stop=None):
    results = {}
    for name, changes in runs.items():
        trainer = trainer_for(folder / name, home, **GRPO | changes, train__max_steps=5, train__stop_after_steps=stop)
        trainer.train()
        results[name] = weights_of(trainer)
    return results


def train_grpo_on_two_ranks(home, tmp_path):
    plain = {name: RUNS[name] for name in ("fp32", "bf16")}
    unbroken = train_grpo(home, tmp_path / "unbroken", plain)
    train_grpo(home, tmp_path / "resumed", plain, stop=2)
    for name, weights in train_grpo(home, tmp_path / "resumed", plain).items():
        assert_identical(weights, unbroken[name])
    train_grpo(home, tmp_path / "moved", {name: RUNS[name] for name in RUNS if name != "bf16"}, stop=2)
    divided = {name: RUNS["fp32"] | LAYOUTS[name] for name in ("tensor", "context", "block by block")}
    return train_grpo(home, tmp_path / "divided", divided) | {"fsdp": unbroken["fp32"]}


def figures(run):
    timeless = ("loss", "reward", "reward/sum", "completion_length", "entropy", "truncated_ratio", "grad_norm")
    return [[record[name] for name in timeless] for record in lines(run / "metrics.jsonl")]


def train_alone(home, tmp_path):
    runs = {name: RUNS[name] for name in RUNS if name != "bf16"}
    return train_grpo(home, tmp_path / "alone", runs), train_grpo(home, tmp_path / "moved", runs)


def test_grpo_is_the_same_run_after_a_resume_and_on_other_ranks(home, tmp_path):
    layouts = run_on_ranks(2, train_grpo_on_two_ranks, home, tmp_path)[0]
    ((alone, moved),) = run_on_ranks(1, train_alone, home, tmp_path)
    for name in ("fp32", "bf16"):
        for file in ("samples.jsonl", "steps.jsonl"):
            assert lines(tmp_path / "resumed" / name / file) == lines(tmp_path / "unbroken" / name / file)
    for name in alone:
        assert lines(tmp_path / "moved" / name / "samples.jsonl") == lines(tmp_path / "alone" / name / "samples.jsonl")
    for name in ("exact", "exact lora"):
        assert_identical(moved[name], alone[name])
        assert figures(tmp_path / "moved" / name) == figures(tmp_path / "alone" / name)
    for weights in (moved["fp32"], *layouts.values()):
        torch.testing.assert_close(weights, alone["fp32"], atol=1e-4, rtol=0)
    for run in ("moved/fp32", "divided/tensor", "divided/context"):
        torch.testing.assert_close(figures(tmp_path / run), figures(tmp_path / "alone/fp32"), atol=1e-4, rtol=0)
