"""Image classifiers and the flow-matching policy on one and three ranks, against loops of plain PyTorch."""

import copy
import functools
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

from examples.flow_policy import FlowPolicy
from tests.exact.outcomes import differences, outcome
from tests.ranks import run_on_ranks
from tests.runs import PLAIN_SGD, assert_identical, exported, lines, records, weights_of
from tests.tasks.image_inputs import AUGMENT, CLASSES, POLICY, family_recipe, write_image_inputs
from trainer.cli.main import main
from trainer.rng import hash_seed
from trainer.tasks import build_trainer
from trainer.tasks.augmentation import Augmentation

pytestmark = pytest.mark.slow

SIZES = {"vit": (1, 2), "policy": (1, 2), "vit_lora": (2,), "dinov2": (None,), "convnext": (None,)}
"""The micro-batch sizes at which each is held against its plain loop."""
PLAIN = [(name, size) for name, sizes in SIZES.items() for size in sizes]
NOISY = {"vit": {"model__config__hidden_dropout_prob": 0.2}, "policy": {}, "resnet": {}}
EXACT = ("vit", "policy")
SEED = 1


def train_all(home, ranks):
    def train(name, run, **changes):
        trainer = build_trainer(family_recipe(home, name, f"{name}-{run}-{ranks}", train__seed=SEED, **changes))
        start = weights_of(trainer)
        trainer.train()
        return trainer, start

    results = {}
    for name, size in PLAIN:
        results[name, "start"] = train(name, size, **PLAIN_SGD, train__micro_batch_size=size)[1]
    for name, noise in NOISY.items():
        changes = dict(noise, train__micro_batch_size=2, train__exact=name in EXACT)
        results[name, "unbroken"] = outcome(train(name, "unbroken", checkpoint__save_steps=1, **changes)[0])
        first = home / f"{name}-unbroken-{ranks}" / "checkpoints" / "step_1"
        results[name, "resumed"] = outcome(train(name, "resumed", checkpoint__load_path=first, **changes)[0])
    return results


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_image_inputs(folder)
    return folder


@pytest.fixture(scope="module")
def results(home):
    return {ranks: run_on_ranks(ranks, train_all, home, ranks)[0] for ranks in (1, 3)}


def generator(purpose, side, number):
    """That of an example in the first epoch."""
    return torch.Generator().manual_seed(hash_seed(purpose, hash_seed(SEED, side, 0, number, 0)))


def pictures(home):
    paths = sorted((home / "pictures").glob("*/*.png"))
    return paths, torch.tensor([CLASSES.index(path.parent.name) for path in paths])


def descend(model, loss_of, after_step=lambda: None):
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), []
    for numbers in (range(5), range(5, 10), range(10, 11)):
        (loss := loss_of(numbers)).backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return steps


def score_classifier(model, processor, home):
    paths, labels = pictures(home)
    logits = model.eval()(**processor([Image.open(path) for path in paths], return_tensors="pt")).logits
    chosen = logits.argmax(-1)
    f1 = [2 * ((chosen == c) & (labels == c)).sum() / ((chosen == c).sum() + (labels == c).sum()) for c in range(3)]
    figures = {"loss": F.cross_entropy(logits, labels), "accuracy": (chosen == labels).float().mean()}
    return {f"eval/{name}": value.item() for name, value in {**figures, "macro_f1": sum(f1) / 3}.items()}


def plain_classifier(home, name, start):
    """It takes from Surefoot only the values that are random: the new head's, and the adapters'."""
    source = home / name.removesuffix("_lora")
    processor = hf.AutoImageProcessor.from_pretrained(source)
    model = hf.AutoModelForImageClassification.from_pretrained(source, num_labels=3, ignore_mismatched_sizes=True)
    if name.endswith("_lora"):
        layers = [key for key, each in model.named_modules() if isinstance(each, torch.nn.Linear) and "layer" in key]
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, target_modules=layers)).get_base_model()
    for key, parameter in model.named_parameters():
        if key.startswith("classifier") or "lora_A" in key:
            parameter.requires_grad_().data = start[key].clone()
    paths, labels = pictures(home)

    def loss_of(numbers):
        augment = Augmentation(**AUGMENT).apply
        images = [augment(Image.open(paths[n]), generator("transform", "train", n)) for n in numbers]
        return model(**processor(images, return_tensors="pt"), labels=labels[list(numbers)]).loss

    steps = descend(model.train(), loss_of)
    figures = score_classifier(model, processor, home)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.merge()
    weights = {key.replace(".base_layer", ""): x for key, x in model.state_dict().items() if "lora_" not in key}
    return steps, figures, weights


def plain_policy(home, start):
    episodes = lines(home / "episodes.jsonl")
    seen, done = (torch.tensor([x for each in episodes for x in each[key]]) for key in ("observations", "actions"))
    chunks = [torch.tensor(each["actions"][at : at + 4]) for each in episodes for at in range(len(each["actions"]))]
    mean, std = done.mean(0), done.std(0, correction=0)
    model = FlowPolicy(3, 2, 4, 16, 2)
    statistics = {"observations.mean": seen.double().mean(0), "observations.std": seen.double().std(0, correction=0)}
    statistics["observations.std"][2] = 1  # It never varies.
    model.load_state_dict(start | statistics | {"actions.mean": mean, "actions.std": std})
    average = copy.deepcopy(model)

    def errors(model, side, number):
        """Of the velocity and of a sampled chunk, for each action that the episode has."""
        draw, chunk, observation = generator("loss", side, number), chunks[number], seen[number][None]
        target = (torch.cat([chunk, chunk[-1:].expand(4 - len(chunk), 2)]) - mean) / std
        noise, time = torch.randn(4, 2, generator=draw), torch.rand((), generator=draw)
        velocity = model(observation, ((1 - time) * noise + time * target)[None], time[None])[0]
        sampled = torch.randn(4, 2, generator=draw)
        for time in (0, 1 / 3, 2 / 3):
            sampled = sampled + model(observation, sampled[None], torch.tensor([time], dtype=torch.float32))[0] / 3
        distance = ((sampled * std + mean)[: len(chunk)] - chunk).square().sum(1).sqrt()
        return (velocity - target + noise)[: len(chunk)].square().mean(1), distance

    def follow():
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data = (slow.data + fast.data) / 2

    steps = descend(model, lambda numbers: torch.cat([errors(model, "train", n)[0] for n in numbers]).mean(), follow)
    loss, error = (
        torch.cat(x).mean().item() for x in zip(*(errors(average, "eval", n) for n in range(11)), strict=True)
    )
    return steps, {"eval/loss": loss, "eval/action_error": error}, average.state_dict()


@pytest.fixture(scope="module")
def plain(home, results):
    @functools.cache
    def train(name):
        start = results[1][name, "start"]
        return plain_policy(home, start) if name == "policy" else plain_classifier(home, name, start)

    return train


def load_export(home, name, folder):
    if name == "policy":
        return load_file(folder / "model.safetensors")
    if name.endswith("_lora"):
        config = hf.AutoConfig.from_pretrained(folder / "base")
        base = hf.ViTForImageClassification.from_pretrained(home / "vit", config=config, ignore_mismatched_sizes=True)
        return peft.PeftModel.from_pretrained(base, folder).merge_and_unload().state_dict()
    model, info = hf.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and model.config.id2label == dict(enumerate(CLASSES))
    return model.state_dict()


def evaluation(run):
    return {key: value for key, value in lines(run / "metrics.jsonl")[-1].items() if key.startswith("eval/")}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("name", "size"), PLAIN)
def test_training_evaluation_and_export_match_a_plain_loop(home, plain, name, size, ranks):
    steps, figures, weights = plain(name)
    run = home / f"{name}-{size}-{ranks}"
    assert steps[0]["grad_norm"] > 0.01
    torch.testing.assert_close(records(run, ("loss", "grad_norm")), steps, atol=1e-4, rtol=0)
    assert evaluation(run) == pytest.approx(figures, abs=1e-4)
    torch.testing.assert_close(load_export(home, name, run / "hf" / "latest"), weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", NOISY)
def test_a_resume_is_bit_identical_with_its_statistics_and_averages(home, results, name, ranks):
    assert differences(results[ranks][name, "resumed"], results[ranks][name, "unbroken"]) == []
    assert_identical(*(exported(home / f"{name}-{run}-{ranks}") for run in ("resumed", "unbroken")))


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_run_has_the_same_bits_on_one_and_three_ranks(home, results, name):
    assert differences(results[1][name, "unbroken"], results[3][name, "unbroken"]) == []
    assert_identical(*(exported(home / f"{name}-unbroken-{ranks}") for ranks in (1, 3)))


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_resnets_export_scores_what_the_run_logged(home, results, ranks):
    run = home / f"resnet-unbroken-{ranks}"
    classify = hf.pipeline("image-classification", str(run / "hf" / "latest"))
    assert evaluation(run) == pytest.approx(score_classifier(classify.model, classify.image_processor, home), abs=1e-4)
    paths, labels = pictures(home)
    right = [
        answer[0]["label"] == path.parent.name for path, answer in zip(paths, classify([*map(str, paths)]), strict=True)
    ]
    assert sum(right) / len(labels) == pytest.approx(evaluation(run)["eval/accuracy"])


@pytest.mark.parametrize("name", ["policy-2", "vit-2", "vit_lora-2", "resnet-unbroken"])
def test_the_commands_export_and_score_without_the_training_data(home, results, score, tmp_path, name):
    run, own = home / f"{name}-3", ["--trainer", POLICY] * name.startswith("policy")
    data = home / ("episodes.jsonl" if own else "pictures")
    moved = shutil.move(data, tmp_path / data.name)
    try:
        assert main(["export", str(run / "checkpoints" / "step_3"), str(tmp_path / "out"), *own]) == 0
        (weights,) = (path.name for path in (run / "hf" / "latest").glob("*.safetensors"))
        assert_identical(load_file(tmp_path / "out" / weights), load_file(run / "hf" / "latest" / weights))
        for folder in (run / "checkpoints" / "step_3", tmp_path / "out"):
            assert score(folder, f"data.eval={moved}", *own) == pytest.approx(evaluation(run), abs=1e-4)
    finally:
        shutil.move(moved, data)
