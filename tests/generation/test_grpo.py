"""GRPO against TRL, and what it says about its rewards."""

import asyncio
import math
import random
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from callbacks import Callback
from tests.generation.inputs import END, GRPO, HERE, byte_sum, greedy_ids, length, trainer_for
from tests.runs import PLAIN_SGD, At, assert_identical, events, lines, weights_of
from tests.tasks.inputs import new_tokenizer, write_jsonl
from trainer import UserError
from trainer.data import IGNORE
from trainer.generation import Completion

OWN = __name__


class Watch(Callback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, state, **kwargs):
        self.steps.append({"examples": self.trainer.step.rolled_out})

    def on_pre_optimizer_step(self, state, *, loss, **kwargs):
        weights = dict(self.trainer.model.named_parameters())
        self.steps[-1]["weights"] = {name: each.detach().clone() for name, each in weights.items()}
        self.steps[-1]["gradients"] = {name: each.grad.clone() for name, each in weights.items() if each.requires_grad}


def completion_of(example):
    return example["labels"][example["labels"] != IGNORE].tolist()


def trl_step(folder, rows, step, scratch, lora, **settings):
    """TRL's own rewards, advantages and loss for our completions, at our weights."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def text_length(completions, **columns):
        return length([turns[0]["content"] for turns in completions])

    class Given(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            completions = [completion_of(each) for each in step["examples"]]
            ours = [each["input_ids"].tolist() for each in step["examples"]]
            assert [prompt + own for prompt, own in zip(prompt_ids, completions, strict=True)] == ours
            return completions, *super()._generate_single_turn(prompt_ids, *args, **kwargs)[1:]

    batch = [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "lucky_number": row["Lucky Number"]} for row in rows
    ]
    sizes = dict(num_generations=4, per_device_train_batch_size=4 * len(rows), max_completion_length=6)
    config = GRPOConfig(scratch, use_cpu=True, bf16=False, reward_weights=[1, 0.1], report_to=[], **sizes, **settings)
    adapters = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None
    trl = Given(str(folder), [byte_sum, text_length], config, Dataset.from_list(batch), peft_config=adapters)
    theirs = {name.removeprefix("base_model.model."): each for name, each in trl.model.named_parameters()}
    with torch.no_grad():
        for name, weight in step["weights"].items():
            theirs[name].copy_(weight)
    trl.model.train()
    trl.current_gradient_accumulation_steps = 1
    loss = trl.compute_loss(trl.model, trl._generate_and_score_completions([row for row in batch for _ in range(4)]))
    loss.backward()
    figures = {name: values[-1] for name, values in trl._metrics["train"].items()}
    return loss.item(), {name: theirs[name].grad for name in step["gradients"]}, figures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("beta", "temperature", "scaled", "lora"), [(0, 1, True, False), (0.5, 0.7, True, False), (0.5, 1.3, False, True)]
)
def test_the_loss_and_its_gradients_are_those_of_trl(home, tmp_path, beta, temperature, scaled, lora):
    own = dict(task__beta=beta, task__scale_rewards=scaled, generation__temperature=temperature, **PLAIN_SGD)
    own |= dict(train__max_steps=2, train__micro_batch_size=5, model__lora={} if lora else None)
    trainer_for(tmp_path / "run", home, callbacks=[watch := Watch()], **GRPO, **own).train()
    settings = dict(beta=beta, temperature=temperature, scale_rewards="group" if scaled else "none")
    rows, step = lines(home / "prompts.jsonl")[3:6], watch.steps[1]  # The policy has left the reference by then.
    loss, gradients, figures = trl_step(home / "policy", rows, step, tmp_path / "trl", lora, **settings)

    record = lines(tmp_path / "run/metrics.jsonl")[1]
    assert abs(loss) > 1e-3 and record["loss"] == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(step["gradients"], gradients, atol=1e-5, rtol=0)
    names = {"reward": "reward", "entropy": "entropy", "completion_length": "completions/mean_length"}
    names |= {"zero_std_ratio": "frac_reward_zero_std", "reward/sum": "rewards/byte_sum/mean"} | (
        {"kl": "kl"} if beta else {}
    )
    assert {name: record[name] for name in names} == pytest.approx({a: figures[b] for a, b in names.items()}, abs=1e-5)


def only_for_odd(completions, lucky_number):
    return [None if number % 2 == 0 else 3.0 for number in lucky_number]


async def later(completions, trainer_state, **columns):
    await asyncio.sleep(0)
    return torch.full((len(completions),), float(trainer_state.global_step))


def test_the_record_counts_completions_and_a_groups_prompt_is_computed_once(home, tmp_path):
    rewards = {"odd": f"{OWN}:only_for_odd", "later": f"{OWN}:later"}
    own = dict(task__rewards=rewards, task__reward_weights={"odd": 2}, train__max_steps=2, data__shuffle=False)
    own |= dict(data__eval=home / "prompts.jsonl", eval__metrics={"sum": f"{HERE}:byte_sum"})
    trainer, seen = trainer_for(tmp_path, home, callbacks=[watch := Watch()], **GRPO | own), []
    embeddings = trainer.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, args, out: seen.append(args[0].numel()) if out.requires_grad else None)
    trainer.train()

    examples, record = watch.steps[1]["examples"], lines(tmp_path / "metrics.jsonl")[1]
    answers, ends = [completion_of(each) for each in examples], {END, *range(0, 256, 20)}
    assert not any(ends.intersection(ids[:-1]) for ids in answers)
    expected = {"reward": 1 + 6 * 2 / 3, "reward/odd": 3, "reward/later": 1, "zero_std_ratio": 1, "grad_norm": 0}
    expected["completion_length"] = sum(map(len, answers)) / 12
    expected["truncated_ratio"] = sum(ids[-1] not in ends for ids in answers) / 12
    rows = lines(home / "prompts.jsonl")
    expected["eval/sum"] = sum(byte_sum(greedy_ids(home / "policy", [r["prompt"] for r in rows]), range(7))) / 7
    expected["eval/reward"] = 2 + 6 * 3 / 7
    assert {name: record[name] for name in expected} == pytest.approx(expected)
    assert 0 < expected["truncated_ratio"] < 1 and record["rollout_time"] < record["step_time"]
    prompts = sum(each.length - len(completion_of(each)) for each in examples[::4])
    assert len(seen) == 2 and seen[1] <= prompts + sum(map(len, answers))


def test_an_engines_empty_answer_counts_in_its_group_and_has_no_token_to_learn(home, tmp_path):
    class Engine:
        def generate(self, requests):
            return [[Completion(ids, False) for ids in ([], [97, 98], [], [99])] for _ in requests]

    trainer = trainer_for(tmp_path, home, callbacks=[watch := Watch()], train__max_steps=1, **GRPO)
    trainer.build_engine = Engine
    trainer.train()
    examples, (record,) = watch.steps[0]["examples"], lines(tmp_path / "metrics.jsonl")
    assert {each[name].dtype.name for each in examples for name in ("input_ids", "labels")} == {"int64"}
    advantages = [each["advantage"] for each in examples]
    assert record["loss"] == pytest.approx(-(2 * sum(advantages[1::4]) + sum(advantages[3::4])) / 9)
    assert record["completion_length"] == 3 / 4


def raises(completions, lucky_number):
    return [1 / (number - 2) for number in lucky_number]


def gives_nan(completions, lucky_number):
    return [math.nan if number == 2 else 0 for number in lucky_number]


def gives_too_few(completions, lucky_number):
    return [0] * (1 if lucky_number[0] == 2 else len(completions))


def gives_text(completions, lucky_number):
    return ["1" if number == 2 else 0 for number in lucky_number]


def exits(completions, lucky_number):
    return [sys.exit() if number == 2 else 0 for number in lucky_number]


async def raises_later(completions, lucky_number):
    return raises(completions, lucky_number)


@pytest.mark.parametrize(
    ("function", "says"),
    [
        ("raises", r"raised ZeroDivisionError.*test_grpo.py:\d+, on the row"),
        ("raises_later", r"raised ZeroDivisionError.*test_grpo.py:\d+, on the row"),
        ("exits", r"raised SystemExit.*test_grpo.py:\d+, on the row"),
        ("gives_nan", "returned nan for the completion .* of"),
        ("gives_text", "returned '1' for the completion .* of"),
        ("gives_too_few", r"returned 1 value\(s\) for the 4 completion\(s\) of"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(home, tmp_path, function, says):
    own = dict(task__rewards={"mine": f"{OWN}:{function}"}, task__reward_weights={}, data__shuffle=False)
    with pytest.raises(UserError, match=f"task.rewards.mine {says} \\S*prompts.jsonl:3"):
        trainer_for(tmp_path, home, **GRPO | own).train()


STREAMED = dict(data__streaming=True, train__max_steps=1)


def wants_a_solution(completions, solution, **columns):
    raise AssertionError("It must not be called.")


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        (dict(task__rewards={}, task__reward_weights={}), "task.rewards is empty"),
        (dict(task__reward_weights={"lenght": 1}), "task.reward_weights.lenght .* sum, length"),
        (dict(task__rewards={"length": f"{OWN}:wants_a_solution"}), "takes `solution`, but .*completion, lucky_number"),
        (dict(task__rewards={"length": f"{OWN}:wants_a_solution"}, **STREAMED), "takes `solution`"),
        (dict(task__rewards={"length": "exact_mach"}), "must be exact_match, path/file.py:function"),
        (dict(task__rewards={"length": {"_target_": "exact_match", "pattern": "("}}), "cannot score .*:1: missing \\)"),
        (dict(task__rewards={"length": {"_target_": "exact_match", "regex": "a"}}), "regex is no argument.*pattern"),
        (dict(generation__temperature=0), "generation.temperature is 0"),
        (dict(generation__max_new_tokens=60), "prompts.jsonl:1: the prompt's .* do not fit in data.max_seq_len"),
        (dict(data__packing=True), "data.packing is true"),
        (dict(task__reference="other"), "task.beta is 0"),
    ],
)
def test_a_mistake_is_told_before_the_model_is_built(home, tmp_path, monkeypatch, changes, says):
    monkeypatch.delattr("trainer.base.BaseTrainer.build_model")
    with pytest.raises(UserError, match=says):
        trainer_for(tmp_path, home, **GRPO | changes)


def changes_its_arguments(prompts, completions, **columns):
    for prompt, completion in zip(prompts, completions, strict=True):
        prompt += completion
    return [None if tests is None else len(prompt) for prompt, tests in zip(prompts, columns["tests"], strict=True)]


async def draws(completions, tests):
    return [random.random() for _ in completions]


def test_functions_get_their_own_copies_and_none_for_a_column_that_only_a_small_source_has(home, tmp_path):
    row = {"prompt": [{"role": "user", "content": "a"}]}
    sources = [
        write_jsonl(tmp_path / "many.jsonl", [row] * 301),
        write_jsonl(tmp_path / "one.jsonl", [row | {"tests": 1}]),
    ]
    own = dict(
        task__rewards={"turns": f"{OWN}:changes_its_arguments", "draws": f"{OWN}:draws"}, task__reward_weights={}
    )
    trainer = trainer_for(tmp_path / "run", home, data__train=list(map(str, sources)), **GRPO | own)
    prompts, before = [trainer.train_dataloader.examples[number] for number in (0, 301)], random.getstate()
    scores = trainer.rewards(trainer.text_generator.answer(prompts, 3))
    assert [each["reward/turns"] for each in scores] == [[None] * 3, [2] * 3]
    assert random.getstate() == before


def test_the_spike_guard_takes_no_loss_near_zero_for_a_yardstick(home, tmp_path):
    guard = dict(spike_guard__enabled=True, spike_guard__min_steps=1, train__max_steps=3)
    trainer_for(tmp_path, home, **GRPO, **guard, task__beta=1.0, generation__min_new_tokens=6).train()
    losses = [record["loss"] for record in lines(tmp_path / "metrics.jsonl")]
    assert abs(losses[0]) < 1e-6 < losses[1] and not events(tmp_path, "skip")


def in_some_steps(completion_ids, trainer_state, **columns):
    has_signal = trainer_state.global_step + 1 in (4, 7, 10)
    return [has_signal * each for each in byte_sum(completion_ids, [0] * len(completion_ids))]


SPARSE = dict(task__rewards={"sum": f"{OWN}:in_some_steps"}, task__reward_weights={}, task__beta=0.04)
SPARSE |= dict(optimizer__lr=1e-4, optimizer__weight_decay=0.1, train__max_steps=10)
GUARD = dict(spike_guard__enabled=True, spike_guard__min_steps=1, spike_guard__window=2)


def test_the_spike_guard_takes_no_step_without_signal_for_a_yardstick(home, tmp_path):
    guarded = trainer_for(tmp_path / "guarded", home, **GRPO | SPARSE | GUARD)
    guarded.train()
    norms = [record["grad_norm"] for record in lines(tmp_path / "guarded/metrics.jsonl")]
    assert 0 < 10 * max(norms[1:3]) < norms[3] and 0 < 10 * max(norms[4:6]) < norms[6]  # The KL term pulls a little.
    assert not events(tmp_path / "guarded", "skip")
    (plain := trainer_for(tmp_path / "plain", home, **GRPO | SPARSE)).train()
    assert_identical(weights_of(guarded), weights_of(plain))


def test_steps_without_signal_do_not_break_a_row_of_spikes(home, tmp_path):
    def blow_up(trainer):
        trainer.advantages = lambda rewards: [1e4 * each for each in type(trainer).advantages(trainer, rewards)]

    own = GRPO | SPARSE | GUARD | dict(spike_guard__max_in_a_row=1)
    with pytest.raises(FloatingPointError, match="2 steps in a row were spikes"):
        trainer_for(tmp_path, home, callbacks=[At("on_step_end", 4, blow_up)], **own).train()
    assert [each["step"] for each in events(tmp_path, "skip")] == [7]


REWARD_FILE = """
import functools
from tests.generation.inputs import byte_sum
reward = functools.partial(byte_sum)
"""


@pytest.mark.parametrize("entry", [str, lambda target: {"_target_": target}])
def test_a_rewards_file_may_move_or_be_edited_but_not_both_at_once(home, tmp_path, caplog, entry):
    def run(target, stop=None):
        own = dict(task__rewards={"v1.0": entry(f"{tmp_path}/{target}")}, task__reward_weights={})
        trainer_for(tmp_path / "run", home, train__max_steps=3, train__stop_after_steps=stop, **GRPO | own).train()

    (tmp_path / "own.py").write_text(REWARD_FILE)
    run("own.py:reward", stop=1)
    (tmp_path / "own.py").rename(tmp_path / "moved.py")
    (tmp_path / "other.py").write_text(REWARD_FILE + "# another\n")
    with pytest.raises(UserError, match="had other code"):
        run("other.py:reward")
    with pytest.raises(UserError, match=r"task\.rewards.* was trained with"):
        run("moved.py:byte_sum")
    run("moved.py:reward", stop=2)
    assert "has been edited" not in caplog.text
    (tmp_path / "moved.py").write_text(REWARD_FILE + "# edited\n")
    run("moved.py:reward")
    assert "moved.py has been edited since" in caplog.text
    assert [record["step"] for record in lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]


def save_reward_model(folder, home, **config):
    """With another chat template than the policy's."""
    torch.manual_seed(1)
    AutoModelForSequenceClassification.from_pretrained(home / "policy", **config).save_pretrained(folder)
    new_tokenizer("{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}").save_pretrained(folder)
    return folder


def judged(folder, samples):
    """Each alone, through transformers alone."""
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [
        [{"role": "user", "content": each["prompt"]}, {"role": "assistant", "content": each["completion"]}]
        for each in samples
    ]
    return [model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item() for turns in chats]


@pytest.mark.parametrize("pad_token_id", [None, 257])
def test_a_reward_model_scores_each_answer_as_it_does_alone(home, tmp_path, pad_token_id):
    judge = save_reward_model(tmp_path / "judge", home, num_labels=1, pad_token_id=pad_token_id)
    own = dict(task__reward_model=judge, task__reward_weights={"model": 2}, task__rewards={}, train__max_steps=2)
    trainer_for(tmp_path / "run", home, **GRPO | own).train()
    samples = lines(tmp_path / "run/samples.jsonl")
    assert len(samples) == 8
    for sample, score in zip(samples, judged(judge, samples), strict=True):
        assert (sample["reward/model"], sample["reward"]) == pytest.approx((score, 2 * score), abs=1e-5)


def test_a_reward_model_without_a_template_reads_no_conversations(home, tmp_path):
    judge = save_reward_model(tmp_path / "judge", home, num_labels=1)
    (judge / "chat_template.jinja").unlink()
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": [{"role": "user", "content": "a"}]}])
    own = dict(task__reward_model=judge, task__reward_weights={}, task__rewards={}, data__train=chats)
    with pytest.raises(UserError, match=r"task.reward_model has no chat template.*Give the prompts as text"):
        trainer_for(tmp_path / "run", home, **GRPO | own).train()


def test_a_model_that_was_not_trained_to_reward_is_refused(home, tmp_path):
    classifier = save_reward_model(tmp_path / "classifier", home, num_labels=3)
    for number, (judge, says) in enumerate([(classifier, "has 3 outputs"), (home / "policy", "trainer: reward_model")]):
        with pytest.raises(UserError, match=f"task.reward_model .*{says}"):
            trainer_for(tmp_path / str(number), home, **GRPO, task__reward_model=judge).train()


@pytest.mark.slow
def test_qlora_takes_the_steps_of_lora_on_the_same_rounded_weights(home, tmp_path):
    from tests.model.qlora import rounded_to_nf4

    shutil.copytree(home / "policy", tmp_path / "rounded")
    rounded_to_nf4(model := AutoModelForCausalLM.from_pretrained(home / "policy"))
    model.save_pretrained(tmp_path / "rounded")
    own, steps = dict(task__beta=0.5, model__lora={}, train__max_steps=3, **PLAIN_SGD), []
    for name, source, quantize in (("4-bit", "policy", "nf4"), ("dense", tmp_path / "rounded", None)):
        trainer_for(tmp_path / name, home, source, [watch := Watch()], model__quantize=quantize, **GRPO, **own).train()
        steps.append([([completion_of(each) for each in step["examples"]], step["gradients"]) for step in watch.steps])
    torch.testing.assert_close(*steps, atol=1e-5, rtol=0)
    assert lines(tmp_path / "4-bit/metrics.jsonl")[-1]["kl"] > 0
