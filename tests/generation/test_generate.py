"""`trainer.generate` on one process."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, RwkvConfig

from callbacks import Callback
from tests.architectures import ARCHITECTURES
from tests.generation.inputs import greedy_texts, save_policy, trainer_for
from tests.runs import assert_identical, weights_of
from tests.tasks.inputs import new_tokenizer
from trainer import Example, UserError
from trainer.generation import Request, probe
from trainer.generation.sampler import Sampler

CHAT = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
PROMPTS = ["a", "b c d e f g h a b c d e", "c d e", [*CHAT, {"role": "user", "content": "c"}], "c d f"]


@pytest.fixture(scope="module")
def trainer(home, tmp_path_factory):
    return trainer_for(tmp_path_factory.mktemp("run"), home)


def test_greedy_answers_are_those_of_transformers_for_each_prompt_alone(trainer, home):
    assert trainer.generate(PROMPTS, temperature=0) == greedy_texts(home / "policy", PROMPTS)
    assert trainer.generate([]) == []


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_padding_and_shared_prompts_change_no_architectures_answers(architecture, home, tmp_path):
    trainer = trainer_for(tmp_path / "run", home, save_policy(tmp_path / "model", architecture))
    expected = greedy_texts(tmp_path / "model", PROMPTS)
    assert trainer.generate(PROMPTS * 2, temperature=0) == expected * 2


def test_greedy_answers_follow_the_exports_own_rules_and_samples_do_not(trainer, home, tmp_path):
    folder = save_policy(tmp_path / "model")
    stored = json.loads((folder / "generation_config.json").read_text())
    rules = dict(repetition_penalty=5.0, no_repeat_ngram_size=1, do_sample=True, top_k=1)
    (folder / "generation_config.json").write_text(json.dumps(stored | rules))
    ruled = trainer_for(tmp_path / "run", home, folder)
    expected = greedy_texts(folder, PROMPTS, new_tokens=20)
    assert ruled.generate(PROMPTS, temperature=0, max_new_tokens=20) == expected
    assert expected != trainer.generate(PROMPTS, temperature=0, max_new_tokens=20)
    assert ruled.generate(PROMPTS, max_new_tokens=20) == trainer.generate(PROMPTS, max_new_tokens=20)


def test_a_sample_follows_from_the_step_the_prompt_and_its_number_alone(trainer, monkeypatch):
    first, other, second = trainer.generate(["a", "b c", "a"], min_new_tokens=6)
    assert len({first, other, second}) == 3
    assert trainer.generate(["d e f g", "a", "a", "a"], min_new_tokens=6)[1:3] == [first, second]
    monkeypatch.setattr(trainer.state, "global_step", 1)
    assert trainer.generate(["a"], min_new_tokens=6) != [first]


@pytest.mark.parametrize(("temperature", "top_p", "kept"), [(1.0, 1.0, 11), (0.5, 1.0, 11), (1.0, 0.6, 2)])
def test_tokens_are_drawn_with_their_probabilities(temperature, top_p, kept):
    logits, draws = torch.tensor([0.1, 0.01, 0.3, 0.05, 0.02, 0.0, 0.03, 0.04, 0.02, 0.03, 0.4]).log(), 20_000
    expected = (logits / temperature).softmax(-1)
    expected[expected.argsort()[: 11 - kept]] = 0
    expected /= expected.sum()
    tokens = Sampler(range(draws), temperature, top_p, lambda tokens: tokens).sample(None, logits.expand(draws, -1))
    deviation = (expected * (1 - expected) / draws).sqrt()
    assert ((tokens.bincount(minlength=11) / draws - expected).abs() <= 4 * deviation).all()


def test_a_prompts_tokens_go_through_the_model_once_for_all_its_samples(trainer):
    seen = []
    with trainer.model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0].shape)):
        trainer.generate(["a b c d"] * 5, max_new_tokens=2, min_new_tokens=2)
    assert seen == [(1, len("u:a b c d$a:") - 1), (5, 1), (5, 1)]


def test_a_model_that_padding_would_change_gets_none(home, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(home / "policy")
    assert probe.prove_shortcuts(model) == (True, True, True)
    forward = type(model.model).forward
    monkeypatch.setattr(type(model.model), "forward", lambda self, attention_mask, **inputs: forward(self, **inputs))
    assert probe.prove_shortcuts(model) == (False, True, True)


@pytest.mark.slow
def test_a_model_whose_cache_mixes_a_batch_answers_one_prompt_at_a_time(home, tmp_path):
    torch.manual_seed(0)
    config = RwkvConfig(vocab_size=258, hidden_size=256, num_hidden_layers=2)
    model, source = AutoModelForCausalLM.from_config(config), tmp_path / "rwkv"
    for weight in model.parameters():  # so that the state matters
        weight.data.normal_(std=0.2)
    model.save_pretrained(source)
    new_tokenizer().save_pretrained(source)
    requests = [
        Request(Example({"input_ids": np.array(ids)}, 3), 2, 0, 5, 5, 0.0, 1.0) for ids in ([5, 6, 7], [9, 8, 7])
    ]
    answers = trainer_for(tmp_path / "run", home, source).build_engine().generate(requests)
    model = AutoModelForCausalLM.from_pretrained(source)
    for request, samples in zip(requests, answers, strict=True):
        alone = model.generate(torch.tensor(request.prompt["input_ids"])[None], min_new_tokens=5, max_new_tokens=5)
        assert [each.ids for each in samples] == [alone[0, 3:].tolist()] * 2


def test_an_answer_ends_where_the_models_positions_do(home, tmp_path):
    trainer = trainer_for(tmp_path / "run", home, save_policy(tmp_path / "model", "gpt2"))
    prompts = ["a" * 57, "b"]
    expected = greedy_texts(tmp_path / "model", prompts[:1], new_tokens=2) + greedy_texts(tmp_path / "model", ["b"])
    assert trainer.generate(prompts, temperature=0) == expected
    with pytest.raises(UserError, match=r"prompts\[1\]: the prompt fills all 64 of the model's positions"):
        trainer.generate(["a", "a" * 59])


@pytest.mark.parametrize("prompts", ["a", CHAT])
def test_a_single_prompt_is_not_taken_for_a_list(trainer, prompts):
    with pytest.raises(UserError, match="takes a list of prompts"):
        trainer.generate(prompts)


class Talkative(Callback):
    def talk(self, state, **kwargs):
        self.trainer.generate(PROMPTS[: 3 * self.trainer.rank + 1])

    on_train_begin = on_step_begin = on_substep_end = on_pre_optimizer_step = on_step_end = talk


def train_with_and_without_talk(run, home, **changes):
    settings = dict(train__precision="bf16", train__micro_batch_size=1, model__config={"attention_dropout": 0.2})
    trainers = [
        trainer_for(run / name, home, callbacks=callbacks, checkpoint__save_hf_weights=False, **settings, **changes)
        for name, callbacks in (("quiet", []), ("talking", [Talkative]))
    ]
    results = []
    for trainer in trainers:
        torch.manual_seed(trainer.rank)
        trainer.train()
        results.append(weights_of(trainer))
    assert_identical(*results)


def test_generating_in_any_hook_leaves_the_run_as_it_was(home, tmp_path):
    train_with_and_without_talk(tmp_path, home)
