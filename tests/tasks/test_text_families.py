"""seq2seq, masked_lm, regression and multi-label targets on one and three ranks, against transformers' losses."""

import functools

import peft
import pytest
import torch
import transformers as hf

from tests.exact.outcomes import differences, outcome
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_identical, lines, records, weights_of
from tests.tasks.inputs import CLASSES
from tests.tasks.test_families import merged_weights
from tests.tasks.text_families import BATCH, CASES, FAMILIES, MAIN, recipe_for, write_text_inputs
from trainer.tasks import build_trainer

pytestmark = pytest.mark.slow

AUTO = {
    "seq2seq": hf.AutoModelForSeq2SeqLM,
    "masked_lm": hf.AutoModelForMaskedLM,
    "sequence_classification": hf.AutoModelForSequenceClassification,
}
HEADS = {
    "regression": dict(num_labels=1, problem_type="regression"),
    "multi_label": dict(num_labels=3, problem_type="multi_label_classification"),
}
RUNS = [(name, None, 1) for name in CASES] + [(name, 2, 1) for name in FAMILIES]
RUNS += [(name, 1, 3) for name in FAMILIES] + [(name, None, 3) for name in (*FAMILIES, "flan", "flan_lora")]
"""With their micro-batch sizes and their ranks."""


def finish(home, name, run, **changes):
    trainer = build_trainer(recipe_for(home, name, run, **changes))
    trainer.train()
    return trainer


def train_all(home, ranks):
    results = {}
    for name, size in (run[:2] for run in RUNS if run[2] == ranks):
        settings = PLAIN_SGD | dict(optimizer__lr=0.02, train__micro_batch_size=size, data__eval=home / "texts.jsonl")
        trainer = build_trainer(recipe_for(home, name, f"{name}-{size}-{ranks}", **settings))
        results[name, "start"] = weights_of(trainer)
        if trainer.args.trainer == "masked_lm" and ranks == 1:
            results[name, "masks"] = [masks_of(trainer, trainer.train_dataloader)]
            results[name, "masks"] += [masks_of(trainer, trainer.eval_dataloaders[""])]
        trainer.train()
    for name in MAIN:
        noisy = CASES[name].dropout | dict(checkpoint__save_hf_weights=False, train__micro_batch_size=1)
        noisy |= {"train__precision": "bf16"} if ranks > 1 else {}
        first = home / f"{name}-unbroken-{ranks}" / "checkpoints" / "step_1"
        for run, more in (("unbroken", {"checkpoint__save_steps": 1}), ("resumed", {"checkpoint__load_path": first})):
            results[name, run] = weights_of(finish(home, name, f"{name}-{run}-{ranks}", **noisy, **more))
    for name in MAIN:  # last, since `train.exact` changes the process
        exact = dict(train__exact=True, train__micro_batch_size=1, checkpoint__save_hf_weights=False)
        exact |= dict(train__precision="bf16" if name in MAIN[::2] else "fp32", data__eval=home / "texts.jsonl")
        results[name, "exact"] = outcome(finish(home, name, f"{name}-exact-{ranks}", **exact, **CASES[name].dropout))
    return results


def masks_of(trainer, loader):
    """Each row's inputs and labels in the first epoch, drawn for that row alone."""
    steps = loader.steps.local_sequences({"epoch": 0, "position": 0}, 0, 1)
    examples = sorted((each for step in steps for (each,) in step.sequences), key=lambda example: example.place)
    batches = [trainer.make_micro_batch([example]).batch for example in examples]
    return [{name: batch[name] for name in ("input_ids", "labels")} for batch in batches]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_text_inputs(tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="module")
def results(home):
    return {ranks: run_on_ranks(ranks, train_all, home, ranks, timeout=1500)[0] for ranks in (1, 3)}


def plain_inputs(home, name):
    tokenizer = hf.AutoTokenizer.from_pretrained(home / CASES[name].model)
    for row in lines(home / "texts.jsonl"):
        if name in HEADS:
            target = [row["score"]] if name == "regression" else [float(each in row["tags"]) for each in CLASSES]
            yield {**tokenizer(row["text"], return_tensors="pt"), "labels": torch.tensor([target])}
        else:
            yield dict(tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt"))


@pytest.fixture(scope="module")
def plain(home, results):
    """It takes from Surefoot only what is random: a new head, the adapters' first values, and the masks."""

    @functools.cache
    def train(name):
        case = CASES[name]
        model = AUTO[case.trainer].from_pretrained(home / case.model, **HEADS.get(name, {})).train()
        if "lora" in name:
            layers = [key.partition(".lora_A")[0] for key in results[1][name, "start"] if ".lora_A" in key]
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=layers)
            ).get_base_model()
        for key, parameter in model.named_parameters():
            if key.startswith("classifier") or "lora_A" in key:
                parameter.data = results[1][name, "start"][key].clone()
            if "marian" in name and "embed_positions" in key:  # fixed sinusoids, which `from_pretrained` unfreezes
                parameter.requires_grad_(False)
        rows, held_out = results[1].get((name, "masks")) or [list(plain_inputs(home, name))] * 2

        def mean_loss(rows):
            counts = [1 if name in HEADS else int((row["labels"] != -100).sum()) for row in rows]
            return sum(model(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)

        optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.02), []
        for start in range(0, len(rows), BATCH):
            (loss := mean_loss(rows[start : start + BATCH])).backward()
            norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
            steps.append({"loss": loss.item(), "grad_norm": norm.item()})
            optimizer.step()
            optimizer.zero_grad()
        return model, steps, mean_loss(held_out).item()

    return train


def load_export(name, folder):
    if "lora" in name:
        kind = peft.AutoPeftModelForSeq2SeqLM if CASES[name].trainer == "seq2seq" else peft.AutoPeftModel
        return kind.from_pretrained(folder).merge_and_unload()
    model, info = AUTO[CASES[name].trainer].from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return model


@pytest.mark.parametrize(("name", "size", "ranks"), RUNS)
def test_training_matches_a_plain_loop_and_the_export_loads_alone(home, plain, name, size, ranks):
    model, steps, final_loss = plain(name)
    run = home / f"{name}-{size}-{ranks}"
    assert steps[0]["grad_norm"] > 0.01
    torch.testing.assert_close(records(run, ("loss", "grad_norm")), steps, atol=1e-4, rtol=0)
    assert lines(run / "metrics.jsonl")[-1]["eval/loss"] == pytest.approx(final_loss, abs=1e-4)
    exported = load_export(name, run / "hf" / "latest")
    torch.testing.assert_close(dict(exported.named_parameters()), merged_weights(model), atol=1e-4, rtol=0)
    assert exported.config.problem_type == model.config.problem_type
    if CASES[name].trainer == "seq2seq":
        ids = next(plain_inputs(home, name))["input_ids"]
        assert torch.equal(*(each.eval().generate(input_ids=ids, max_new_tokens=4) for each in (exported, model)))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", MAIN)
def test_a_resume_with_dropout_is_bit_identical(home, results, name, ranks):
    assert_identical(results[ranks][name, "resumed"], results[ranks][name, "unbroken"])
    assert records(home / f"{name}-resumed-{ranks}") == records(home / f"{name}-unbroken-{ranks}")[1:]


@pytest.mark.parametrize("name", MAIN)
def test_an_exact_run_has_the_same_bits_on_one_and_on_three_ranks(results, name):
    assert "step 3/eval/loss" in results[1][name, "exact"]
    assert differences(results[3][name, "exact"], results[1][name, "exact"]) == []


@pytest.mark.parametrize("name", ["flan", "flan_lora", "bert", "roberta_lora", "regression", "multi_label"])
def test_the_eval_command_scores_checkpoints_and_exports_as_the_run_did(home, results, score, name):
    run = home / f"{name}-None-1"
    logged = {key: x for key, x in lines(run / "metrics.jsonl")[-1].items() if key.startswith("eval/")}
    for folder in (run / "checkpoints" / "step_3", run / "hf" / "latest"):
        assert score(folder) == pytest.approx(logged, rel=1e-4, abs=1e-4, nan_ok=True)
