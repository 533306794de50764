"""The `embedding` family, against a plain loop and against sentence-transformers."""

import csv
import json
import logging
import random
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from tests.exact.outcomes import differences, outcome
from tests.ranks import run_on_ranks
from tests.replay.replaying import replay
from tests.runs import PLAIN_SGD, assert_matches, lines, recipe, weights_of
from tests.tasks.inputs import write_jsonl
from trainer import UserError, build_trainer
from trainer.build_options import BuildOptions, Stage
from trainer.tasks import build_partly
from trainer.tasks.retrieval import contrastive_losses, retrieval_metrics

DROPOUT = dict(model__config__hidden_dropout_prob=0.2)
CASES = {"packed": {}, "twos": dict(train__micro_batch_size=2), "padded": dict(model__fast_path=False)}


def write_pairs(path, count=11):
    """With no, one or two negatives, in each of the forms that a row may have them."""
    draw = random.Random(0)

    def text():
        return " ".join(draw.choices("abcdefgh", k=draw.randint(2, 12)))

    forms = [lambda: {}, lambda: {"negative": text()}, lambda: {"negative": [text(), text()]}]
    forms.append(lambda: {"negative_1": text(), "negative_2": text()})
    return write_jsonl(path, [{"anchor": text(), "positive": text(), **forms[n % 4]()} for n in range(count)])


def negatives_of(row):
    values = [value for name, value in row.items() if name.startswith("negative")]
    return [text for value in values for text in (value if isinstance(value, list) else [value])]


def embed(model, tokenizer, texts):
    """Each text alone."""
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    return F.normalize(torch.stack(states), dim=-1)


def plain_loss(model, tokenizer, rows, reduction="mean"):
    documents = [row["positive"] for row in rows] + [text for row in rows for text in negatives_of(row)]
    scores = embed(model, tokenizer, [row["anchor"] for row in rows]) @ embed(model, tokenizer, documents).T
    return F.cross_entropy(20 * scores, torch.arange(len(rows)), reduction=reduction)


def plain_loop(folder, rows):
    model, tokenizer = hf.AutoModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    optimizer, losses, norms = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    for start in range(0, len(rows), 5):
        (loss := plain_loss(model, tokenizer, rows[start : start + 5])).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, {name: weight.detach() for name, weight in model.named_parameters()}


def args_for(folder, data, model, **changes):
    usual = dict(trainer="embedding", model__tokenizer=None, train__global_batch_size=5, data__eval=data)
    return recipe(folder, data, model, **usual | changes)


def run_all(folder, data, model):
    def finish(name, **changes):
        trainer = build_trainer(args_for(folder / name, data, model, **changes))
        trainer.train()
        return weights_of(trainer), outcome(trainer), trainer.forward.packed

    found = {name: finish(name, **PLAIN_SGD, **changes) for name, changes in CASES.items()}
    noisy = DROPOUT | dict(train__precision="bf16", train__micro_batch_size=1, checkpoint__save_hf_weights=False)
    found["unbroken"] = finish("unbroken", **noisy, checkpoint__save_steps=1)
    found["resumed"] = finish("resumed", **noisy, checkpoint__load_path=folder / "unbroken/checkpoints/step_1")
    found["exact"] = finish("exact", **noisy, train__exact=True)
    return found


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs") / "pairs.jsonl")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, home):
    folders = {ranks: tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (1, 3)}
    return {n: (folder, run_on_ranks(n, run_all, folder, data, home / "bert")[0]) for n, folder in folders.items()}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_it_matches_a_plain_loop_and_resumes_bit_identically(runs, data, home, ranks):
    folder, found = runs[ranks]
    expected = plain_loop(home / "bert", lines(data))
    for name in CASES:
        assert_matches(folder / name, found[name][0], expected)
    assert found["packed"][2] and not found["padded"][2]
    assert differences(found["resumed"][1], found["unbroken"][1]) == []


@pytest.mark.slow
def test_an_exact_run_has_the_same_bits_on_three_ranks(runs):
    assert differences(runs[3][1]["exact"][1], runs[1][1]["exact"][1]) == []


@pytest.mark.slow
def test_one_process_replays_a_step_of_three_ranks_and_lists_each_anchors_loss(runs, data, home):
    outcome = replay(args_for(runs[3][0] / "packed", data, home / "bert", **PLAIN_SGD), 1)
    model, tokenizer = hf.AutoModel.from_pretrained(home / "bert"), hf.AutoTokenizer.from_pretrained(home / "bert")
    expected = plain_loss(model, tokenizer, lines(data)[:5], reduction="none").tolist()
    listed = {int(line): float(loss) for loss, line in re.findall(r"(\S+) +1  \S+jsonl:(\d+)", outcome.text)}
    assert outcome.code == 0 and listed == pytest.approx(dict(enumerate(expected, 1)), abs=2e-4), outcome.text


@pytest.mark.slow
def test_sentence_transformers_loads_the_export_and_gives_the_same_retrieval_metrics(runs, data):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    run, rows = runs[3][0] / "twos", lines(data)
    texts = {text for row in rows for text in (row["positive"], *negatives_of(row))}
    queries, relevant = ({str(n): make(row) for n, row in enumerate(rows)} for make in (anchor_of, positives_of))
    evaluator = InformationRetrievalEvaluator(queries, {text: text for text in texts}, relevant)
    theirs, ours = evaluator(SentenceTransformer(str(run / "hf/latest"))), lines(run / "metrics.jsonl")[-1]
    for name in ("recall@1", "recall@10", "mrr@10", "ndcg@10"):
        assert ours[f"eval/{name.replace('@', '_at_')}"] == pytest.approx(theirs[f"cosine_{name}"])


def anchor_of(row):
    return row["anchor"]


def positives_of(row):
    return {row["positive"]}


@pytest.mark.slow
@pytest.mark.parametrize("model, pooling, more", [("bert", "cls", {}), ("tied", "last", {"model__lora__r": 2})])
def test_other_poolings_prompts_and_adapters_give_sentence_transformers_our_loss(
    tmp_path, home, data, model, pooling, more
):
    from sentence_transformers import SentenceTransformer

    prompts = dict(task__query_prompt="a a ", task__document_prompt="b ", train__global_batch_size=11)
    trainer = build_trainer(args_for(tmp_path / "run", data, home / model, task__pooling=pooling, **prompts, **more))
    trainer.train()
    theirs, rows = SentenceTransformer(str(tmp_path / "run/hf/latest")), lines(data)
    documents = [row["positive"] for row in rows] + [text for row in rows for text in negatives_of(row)]
    scores = theirs.similarity(theirs.encode_query([row["anchor"] for row in rows]), theirs.encode_document(documents))
    expected = F.cross_entropy(20 * scores, torch.arange(11)).item()
    assert trainer.state.log_history[-1]["eval/loss"] == pytest.approx(expected, abs=1e-4)

    theirs.save(str(tmp_path / "saved"))  # in its newest format, and without our own note of the pooling
    if (config := tmp_path / "saved/config.json").exists():
        config.write_text(json.dumps({k: x for k, x in json.loads(config.read_text()).items() if "sentence" not in k}))
    assert (
        build_trainer(args_for(tmp_path / "again", data, tmp_path / "saved")).model_config.sentence_pooling == pooling
    )


def test_a_source_with_a_module_that_would_be_lost_is_refused_and_the_advice_works(tmp_path, home, data):
    source = shutil.copytree(home / "bert", tmp_path / "source")
    (source / "modules.json").write_text(
        json.dumps([{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}])
    )
    with pytest.raises(UserError, match=r"has a Dense module.* set task.pooling"):
        build_trainer(args_for(tmp_path / "run", data, source))
    assert build_trainer(args_for(tmp_path / "run", data, source, task__pooling="mean")).evaluate()["eval/loss"] > 0


@pytest.mark.parametrize(
    "row, message",
    [
        ({"question": "a", "answer": "b"}, "data.columns: {anchor: question, positive: answer}"),
        ({"anchor": "a", "positive": " "}, "rows.jsonl:1: the positive must be Unicode text that is not empty"),
        ({"anchor": "a", "positive": "b", "negative": [3]}, "the negative must be"),
        ({"anchor": "a", "positive": "b", "label": 0}, "would be learnt as a match"),
        ({"anchor": "a", "positive": "b", "label": -1}, "would be learnt as a match"),
        ({"anchor": "a", "positive": "b", "score": "0.000"}, "would be learnt as a match"),
    ],
)
def test_a_bad_row_is_named(tmp_path, home, row, message):
    with pytest.raises(UserError, match=message):
        build_trainer(args_for(tmp_path / "run", write_jsonl(tmp_path / "rows.jsonl", [row]), home / "bert"))


def test_a_list_of_negatives_in_a_cell_is_read_however_it_was_printed(tmp_path, home):
    cells = {'["a", "b c"]': 2, "['a', \"b's\"]": 2, "['a' 'b'\n 'c']": 3, "[]": 0, "": 0, "[a] b [c]": 1, "(a)": 1}
    with (data := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("anchor", "positive", "negatives"), *(("a", "b", cell) for cell in cells)])
    trainer = build_partly(args_for(tmp_path / "run", data, home / "bert"), BuildOptions(Stage.TOKENIZER))
    examples = trainer.build_dataset(str(data), train=True)
    assert [len(example.fields.get("negative_lengths", ())) for example in examples] == list(cells.values())


def test_an_export_as_the_source_is_read_by_its_files_and_what_is_lost_is_told(
    tmp_path, home, data, caplog, monkeypatch
):
    def build(**changes):
        args = args_for(tmp_path / "run", data, source, model__tokenizer="bytes", **changes)
        return build_partly(args, BuildOptions(Stage.TOKENIZER))

    source = shutil.copytree(home / "bert", tmp_path / "source")
    (source / "1_Pooling").mkdir()
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    files = {
        "config.json": json.loads((source / "config.json").read_text()) | {"sentence_pooling": "mean"},
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode": "cls", "include_prompt": False},
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    for name, value in files.items():
        (source / name).write_text(json.dumps(value))
    monkeypatch.setattr(logging.getLogger("surefoot"), "handlers", [caplog.handler])
    assert build().model_config.sentence_pooling == "cls"
    caplog.clear()
    build(task__pooling="mean")
    assert all(words in caplog.text for words in ("task.query_prompt", "out of its pooling", "lower case"))
    (source / "modules.json").write_text(json.dumps([*modules, {"path": "2_Dense", "type": "models.Dense"}]))
    with pytest.raises(UserError, match="has a Dense module"):
        build()


def test_a_large_batch_is_scored_in_chunks_with_the_same_loss_and_gradient():
    anchors, documents = (torch.randn(300, *shape, requires_grad=True) for shape in ((4,), (1, 4)))
    ours = contrastive_losses(anchors, documents, torch.ones(300, 1), 2.0)[0].sum()
    theirs = F.cross_entropy(2 * anchors @ documents[:, 0].T, torch.arange(300), reduction="sum")
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, (anchors, documents))) for loss in (ours, theirs)))


def test_a_repeated_document_is_one_candidate_and_a_repeated_anchor_has_several_right_answers():
    x, y, z = torch.eye(3)
    anchors, documents = torch.stack([x + y / 2, x + y / 2, y + x / 2 + z / 4]), torch.stack([x, z, x])[:, None]
    figures = retrieval_metrics(anchors, torch.tensor([7, 7, 8]), documents, torch.tensor([[1], [2], [1]]))
    assert figures == {"recall_at_1": (1 / 2 + 1) / 2, "recall_at_10": 1, "mrr_at_10": 1, "ndcg_at_10": 1}
