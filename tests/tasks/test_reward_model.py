"""The reward model, against a plain loop on transformers' own chat template and classifier."""

import jinja2
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.data.templates import tokenizer_for
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, recipe, records, weights_of
from tests.tasks.inputs import new_tokenizer, write_jsonl
from trainer import UserError, build_trainer
from trainer.cli.main import main
from trainer.tasks.reward_model import pad_answers, reward_tokens

SIDES = ("chosen", "rejected")
FIGURES = ("loss", "grad_norm", "accuracy", "margin")
slow = pytest.mark.slow


def build(home, run, model, **changes):
    settings = {**PLAIN_SGD, "trainer": "reward_model", "model__tokenizer": None, "optimizer__lr": 0.01, **changes}
    return build_trainer(recipe(run, home / "rows.jsonl", home / model, **settings))


def tokens(tokenizer, prompt, answer):
    if not tokenizer.chat_template:
        return tokenizer(prompt + answer)["input_ids"]
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return tokenizer.apply_chat_template(turns)["input_ids"]


def scores(model, tokenizer, rows):
    """[2, rows], each answer alone."""
    answers = [tokens(tokenizer, row["prompt"], row[side]) for side in SIDES for row in rows]
    return torch.cat([model(input_ids=torch.tensor([ids])).logits for ids in answers]).view(2, -1)


def load(folder):
    return hf.AutoModelForSequenceClassification.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


def plain_loop(start, rows, center=0.0):
    model, tokenizer = load(start)
    if model.config.model_type != "bert":  # As in TRL, the token that pads is learnt where it ends a turn.
        model.get_input_embeddings().padding_idx = None
    optimizer, logged = torch.optim.SGD(model.parameters(), lr=0.01), []
    for batch in (rows[:4], rows[4:]):
        chosen, rejected = scores(model, tokenizer, batch)
        loss = -F.logsigmoid(chosen - rejected - torch.tensor([row.get("margin", 0) for row in batch])).mean()
        (loss + center * (chosen + rejected).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        values = (loss, norm, (chosen > rejected).float().mean(), (chosen - rejected).mean())
        logged.append({name: value.item() for name, value in zip(FIGURES, values, strict=True)})
    return logged, {name: weight.detach() for name, weight in model.named_parameters()}


def train(home, run, model, **changes):
    trainer = build(home, run, model, **changes)
    trainer.export(run.with_name("start"))
    trainer.train()
    return weights_of(trainer)


def assert_matches_plain_loop(run, weights, rows, center=0.0):
    logged, expected = plain_loop(run.with_name("start"), rows, center)
    torch.testing.assert_close(records(run, FIGURES), logged, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", ["tied", *(pytest.param(name, marks=slow) for name in ("gpt2", "long_rope", "bert"))])
def test_it_trains_as_a_plain_loop_does_with_margins_and_centring(home, rows, tmp_path, model):
    rows = [{**row, "margin": number / 4} if number % 2 else row for number, row in enumerate(rows)]
    data = write_jsonl(tmp_path / "pairs.jsonl", [{**row, "images": []} for row in rows])
    weights = train(home, tmp_path / "run", model, data__train=data, task__center=0.1)
    assert_matches_plain_loop(tmp_path / "run", weights, rows, center=0.1)


def train_on_rank(home, run):
    return train(home, run, "tied", train__micro_batch_size=1)


@slow
def test_two_ranks_train_as_a_plain_loop_does(home, rows, tmp_path):
    assert_matches_plain_loop(tmp_path / "run", run_on_ranks(2, train_on_rank, home, tmp_path / "run")[0], rows)


@pytest.mark.parametrize("merge", [True, pytest.param(False, marks=slow)])
def test_the_export_gives_the_runs_scores_alone_and_padded_though_the_end_of_turn_pads(home, rows, tmp_path, merge):
    lora = {"r": 2, "merge": merge}
    trainer = build(home, tmp_path / "run", "tied", model__lora=lora, data__eval=home / "rows.jsonl")
    assert trainer.forward.packed
    trainer.train()
    export = tmp_path / "run/hf/latest"
    tokenizer = hf.AutoTokenizer.from_pretrained(export)
    if merge:
        model = load(export)[0]
    else:
        config = hf.AutoConfig.from_pretrained(export / "base")
        base = hf.AutoModelForSequenceClassification.from_pretrained(home / "tied", config=config)
        model = peft.PeftModel.from_pretrained(base, export)
    assert model.config.pad_token_id == tokenizer.pad_token_id == tokenizer.eos_token_id
    alone = scores(model, tokenizer, rows)
    answers = [reward_tokens(tokenizer, row["prompt"], row[side]) for side in SIDES for row in rows]
    torch.testing.assert_close(model(**pad_answers(answers, tokenizer.pad_token_id)).logits.view(2, -1), alone)
    evaluated = trainer.state.log_history[-1]
    assert evaluated["eval/margin"] == pytest.approx((alone[0] - alone[1]).mean().item(), abs=1e-5)
    assert evaluated["eval/mean_reward"] == pytest.approx(alone.mean().item(), abs=1e-5)


@pytest.mark.parametrize("answer", ["4", "", " ", '[{"role": "assistant", "content": "4"}]'])
def test_any_answer_has_the_tokens_that_its_template_gives(answer):
    chatty, plain = new_tokenizer(), new_tokenizer(None)
    for prompt in ("2+2?", [{"role": "user", "content": "2+2?"}]):
        assert reward_tokens(chatty, prompt, answer).tolist() == tokens(chatty, "2+2?", answer)
    assert reward_tokens(plain, "2+2?", answer).tolist() == [*tokens(plain, "2+2?", answer), plain.eos_token_id]


def test_an_empty_answer_is_scored_as_a_space_where_the_template_refuses_it():
    strict = tokenizer_for("mistral_v2")
    with pytest.raises(jinja2.TemplateError, match="must be non-empty"):
        tokens(strict, "2+2?", "")
    assert reward_tokens(strict, "2+2?", "").tolist() == tokens(strict, "2+2?", " ")


@slow
def test_a_margin_that_is_no_number_is_refused_until_it_is_ignored(home, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c", "margin": "wide"}])
    with pytest.raises(UserError, match=r"pairs\.jsonl:1: margin must be a number"):
        build(home, tmp_path / "run", "tied", data__train=data)
    build(home, tmp_path / "run", "tied", data__train=data, data__columns={"margin": "ignore"}).train()


@slow
def test_preview_and_plan_know_it(home, tmp_path, capsys):
    config = tmp_path / "recipe.yaml"
    config.write_text(
        f"trainer: reward_model\nmodel: {{name_or_path: {home}/tied}}\ndata: {{train: {home}/rows.jsonl}}"
    )
    assert main(["preview", "--config", str(config)]) == 0
    assert "rejected_input_ids:" in capsys.readouterr().out
    assert main(["plan", "--config", str(config), "data.train=absent.jsonl"]) == 0
    assert "largest_example" in capsys.readouterr().out
