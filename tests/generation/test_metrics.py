"""`eval.metrics`, against transformers' own greedy answers."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image

from tests.generation.inputs import GRPO, HERE, byte_sum, greedy_ids, greedy_texts, trainer_for
from tests.runs import lines, recipe
from tests.tasks.inputs import write_inputs, write_jsonl
from tests.tasks.text_families import recipe_for, write_text_inputs
from trainer import Row, UserError, build_trainer
from trainer.cli.main import main
from trainer.data import Example, with_question
from trainer.data.prompts import Question
from trainer.generation import exact_match

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


@pytest.mark.parametrize(
    ("completion", "reference", "options", "expected"),
    [
        (" Paris\n", "Paris", {}, 1),
        ("paris", "Paris", {}, 0),
        ([{"role": "assistant", "content": "7"}], 7.0, {}, 1),
        ("b", ["a", "b"], {}, 1),
        ("3 and 4 make 1,007.", "3 + 4 = 7\n#### 1007", dict(pattern=NUMBER, ignore=","), 1),
        ("It costs $7.00.", "#### 7", dict(pattern=NUMBER, ignore=r",|\.0+$"), 1),
        ("It costs $2.7.", "#### 7", dict(pattern=NUMBER, ignore=r",|\.0+$"), 0),
        ("7", 7, dict(column="Answer"), 1),
        ("7 is not 8", "#### 7", dict(pattern=NUMBER), 0),
        ("so\n#### 7", 7, dict(pattern=r"#### (\d+)"), 1),
        ("7", 7, dict(pattern=r"#### (\d+)"), 0),
        ("none", "none", dict(pattern=NUMBER), 0),
    ],
)
def test_exact_match_compares_the_last_part_that_its_pattern_picks(completion, reference, options, expected):
    assert exact_match([completion], answer=[reference], **options) == [expected]


def test_a_reference_that_no_text_could_equal_is_refused():
    with pytest.raises(TypeError, match="is an object"):
        exact_match(["a"], answer=[{"text": ["a"], "answer_start": [0]}])


USER, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("row", "prompt", "completion"),
    [
        ({"prompt": "q", "completion": "a"}, "q", "a"),
        ({"prompt": "q"}, "q", None),
        ({"instruction": "q", "output": "a"}, "q", "a"),
        ({"prompt": [USER], "completion": [ANSWER]}, [USER], "a"),
        ({"messages": [USER, ANSWER, USER, ANSWER]}, [USER, ANSWER, USER], "a"),
        ({"messages": [USER]}, [USER], None),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, [USER], "a"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "q", "a"),
        ({"prompt": "q", "completion": ["a", "b"]}, "q", ["a", "b"]),
        ({"prompt": "q", "input": "1 2", "output": "3"}, "q", None),
        ({"input": "q", "output": "a"}, "q", "a"),
        ({"prompt": [USER], "messages": [USER, ANSWER]}, [USER], "a"),
    ],
)
def test_a_function_is_given_the_prompt_and_the_rows_own_answer_in_any_layout(row, prompt, completion):
    question = Question.of(with_question(Example({}, 0), Row(row)))
    assert (question.prompt, question.columns.get("completion")) == (prompt, completion)


SYSTEM = {"role": "system", "content": "s"}
TWO_PROMPTS = {"prompt": [SYSTEM, USER], "messages": [USER, ANSWER]}


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        (TWO_PROMPTS, {"messages": "ignore"}, [SYSTEM, USER]),
        (TWO_PROMPTS, {"prompt": "ignore"}, [USER]),
        ({"question": "q", "input": "i", "output": "a"}, {"instruction": "question"}, "q\n\ni"),
    ],
)
def test_a_prompt_is_not_passed_over_for_another_without_a_word(row, columns, prompt):
    ((role, column),) = columns.items()
    with pytest.raises(UserError, match=f"{role}: {column}"):
        with_question(Example({}, 0), Row(row))
    assert Question.of(with_question(Example({}, 0), Row(row, columns))).prompt == prompt


def with_some_right(home, path, right):
    """The first rows' completions are the model's own greedy answers."""
    rows = lines(home / "prompts.jsonl")
    answers = greedy_texts(home / "policy", [row["prompt"] for row in rows])
    usable = [row | {"completion": answer} for row, answer in zip(rows, answers, strict=True) if answer.strip()]
    return write_jsonl(path, usable[:right] + rows[:2])


def test_each_set_has_its_own_mean_and_all_have_one_together(home, tmp_path):
    sets = {name: str(with_some_right(home, tmp_path / f"{name}.jsonl", n)) for name, n in (("one", 1), ("three", 3))}
    trainer = trainer_for(tmp_path / "run", home, data__eval=sets, eval__metrics={"em": "exact_match"})
    metrics = trainer.evaluate()
    assert [metrics[f"eval/{name}"] for name in ("one/em", "three/em", "em")] == [1 / 3, 3 / 5, 4 / 8]


def test_the_best_starts_afresh_when_answers_are_scored_in_another_way(home, tmp_path):
    def best_step(stop, scale=1, **changes):
        metric = {"_target_": f"{__name__}:falling", "scale": scale}
        own = dict(data__eval=home / "prompts.jsonl", eval__metrics={"mine": metric}, eval__best_metric="mine")
        own |= dict(eval__eval_steps=1, train__max_steps=9, train__stop_after_steps=stop, **changes)
        trainer_for(tmp_path, home, **own).train()
        return json.loads((tmp_path / "best/best.json").read_text())["step"]

    assert [best_step(1), best_step(2), best_step(3, scale=2)] == [1, 1, 3]
    assert best_step(4, scale=2, generation__max_new_tokens=2) == 4


def falling(completions, trainer_state, scale):
    return [-scale * trainer_state.global_step] * len(completions)


def test_the_rows_that_are_held_out_are_the_ones_that_are_answered(home, tmp_path):
    trainer = trainer_for(tmp_path, home, data__eval_fraction=0.4, eval__metrics={"em": "exact_match"})
    trainer.train()
    trained = {example.origin for example in trainer.train_dataloader.examples}
    answered = {sample["origin"] for sample in lines(tmp_path / "samples.jsonl")}
    assert len(answered) == 3 and len(trained | answered) == 7


def test_rows_without_a_prompt_are_counted_aloud_and_a_set_of_them_is_refused(home, tmp_path, caplog):
    settings = dict(eval__metrics={"n": f"{HERE}:length"})
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [{"text": "abc"}, {"prompt": "a", "completion": "b"}])
    metrics = trainer_for(tmp_path / "run", home, data__eval=mixed, **settings).evaluate()
    assert metrics["eval/n"] == len(greedy_texts(home / "policy", ["a"])[0]) and "leaves out 1 rows" in caplog.text
    with pytest.raises(UserError, match=r"no row has a prompt to answer. \S*texts.jsonl:1"):
        trainer_for(
            tmp_path / "other", home, data__eval=write_jsonl(tmp_path / "texts.jsonl", [{"text": "abc"}]), **settings
        )


@pytest.mark.parametrize("family", [{}, GRPO | dict(checkpoint__save_hf_weights=True)], ids=["causal_lm", "grpo"])
def test_the_eval_command_runs_a_stored_function_only_once_it_is_named(home, tmp_path, capsys, family):
    metrics = {"bytes": {"_target_": f"{HERE}:byte_sum"}}
    settings = dict(data__eval=home / "prompts.jsonl", eval__metrics=metrics, checkpoint__hf_dtype="fp32")
    trainer_for(tmp_path, home, **settings, **family).train()
    command = ["eval", str(tmp_path / "hf/latest"), "--samples", str(tmp_path / "answers.jsonl")]
    while code := main(command):
        advice = capsys.readouterr().err.partition("If you trust that code, add ")[2].partition(". To leave")[0]
        assert code == 2 and advice and advice not in command
        command.append(advice)
    assert [advice.rpartition(":")[2] for advice in command[4:]] == ["byte_sum", *["length"] * bool(family)]

    rows = lines(home / "prompts.jsonl")
    scores = byte_sum(greedy_ids(tmp_path / "hf/latest", [row["prompt"] for row in rows]), range(7))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["eval/bytes"] == pytest.approx(sum(scores) / 7)
    assert [sample["bytes"] for sample in lines(tmp_path / "answers.jsonl")] == scores
    assert main(command) == 2 and "must be a new file" in capsys.readouterr().err


def token_sum(completion_ids, **columns):
    return [sum(token * (at + 1) for at, token in enumerate(ids)) for ids in completion_ids]


TOKEN_SUM = dict(eval__metrics={"sum": f"{__name__}:token_sum"}, generation__max_new_tokens=6)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_text_inputs(tmp_path_factory.mktemp("texts"))


def seq2seq_sums(folder, rows):
    model, tokenizer = hf.AutoModelForSeq2SeqLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer(row["prompt"], return_tensors="pt")["input_ids"] for row in rows]
    return token_sum([model.generate(ids, max_new_tokens=6, num_beams=1)[0, 1:].tolist() for ids in prompts])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "flan", "bart", "marian"])
def test_a_seq2seq_models_answers_are_those_of_its_export(texts, name):
    settings = dict(data__eval=texts / "texts.jsonl", checkpoint__hf_dtype="fp32", **TOKEN_SUM)
    build_trainer(args := recipe_for(texts, name, f"answers-{name}", **settings)).train()
    expected = seq2seq_sums(f"{args.output_dir}/hf/latest", lines(texts / "texts.jsonl"))
    assert [sample["sum"] for sample in lines(f"{args.output_dir}/samples.jsonl")] == expected


@pytest.mark.slow
def test_a_vision_language_models_answers_are_those_of_its_export(tmp_path):
    rows, data = write_inputs(tmp_path), tmp_path / "pictured.jsonl"
    for kind in ("llava", "idefics3"):
        settings = dict(trainer="vision_language", model__tokenizer=None, data__max_seq_len=256, data__eval=data)
        run = tmp_path / f"run-{kind}"
        build_trainer(recipe(run, data, tmp_path / kind, checkpoint__hf_dtype="fp32", **settings, **TOKEN_SUM)).train()
        model = hf.AutoModelForImageTextToText.from_pretrained(run / "hf/latest", dtype=torch.float32)
        processor, answers = hf.AutoProcessor.from_pretrained(run / "hf/latest"), []
        for row in rows:
            parts = [{"type": "image", "image": Image.open(tmp_path / name)} for name in row["images"]]
            turns = [{"role": "user", "content": [*parts, {"type": "text", "text": row["prompt"]}]}]
            options = dict(add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt")
            inputs = processor.apply_chat_template(turns, **options)
            answers.append(model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :].tolist())
        assert [sample["sum"] for sample in lines(run / "samples.jsonl")] == token_sum(answers)


def test_a_family_that_writes_no_text_is_refused_before_its_weights_are_loaded(texts, monkeypatch):
    monkeypatch.delattr("trainer.model.parallel_model.ParallelModel.parallelize")
    with pytest.raises(UserError, match=r"eval.metrics scores answers, but a BertForMaskedLM writes none"):
        build_trainer(recipe_for(texts, "bert", "refused", data__eval=texts / "texts.jsonl", **TOKEN_SUM))
