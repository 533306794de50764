"""A loss over the whole global batch, against a loop that runs the batch at once."""

import pytest
import torch
from torch import nn

from tests.exact.outcomes import differences, outcome
from tests.ranks import run_on_ranks
from tests.runs import At, assert_matches, lines, weights_of
from tests.step.families import Contrastive, ContrastiveWithDropout, Towers, contrastive, pairs, plain_recipe
from trainer import UserError, build_trainer
from trainer.cli.main import main
from trainer.config import to_yaml

BATCH = dict(train__global_batch_size=16, data__eval="held_out")  # of 33 rows: in the last step, ranks have none
LAYOUTS = {
    "by_length": {},
    "singly": dict(train__micro_batch_size=1, train__keep_gathered=False, train__activation_checkpointing=True),
    "fours": dict(train__micro_batch_size=4),
    "exact": dict(train__micro_batch_size=3, train__exact=True),
}
EXACT = dict(train__exact=True, train__micro_batch_size=2, optimizer__name="adamw", ema__enabled=True)


def stacked(examples):
    left, right = (torch.stack([torch.tensor(each[name]) for each in examples]) for name in ("left", "right"))
    return 2 * left, right


def plain_loop(start):
    model, examples = Towers(), pairs(33)
    model.load_state_dict(start)
    optimizer, losses, norms = torch.optim.SGD(model.parameters(), lr=0.1), [], []
    for batch in (examples[:16], examples[16:32], examples[32:]):
        loss = contrastive(*model(*stacked(batch))) / len(batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        optimizer.step()
        optimizer.zero_grad()
    held_out = contrastive(*model(*stacked(pairs(11, seed=1)))).item() / 11
    return (losses, norms, {name: weight.detach() for name, weight in model.named_parameters()}), held_out


def finish(args):
    trainer = build_trainer(args)
    start = weights_of(trainer)
    trainer.train()
    return start, weights_of(trainer), outcome(trainer)


def run_all(folder):
    found = {name: finish(plain_recipe(folder / name, Contrastive, **BATCH, **more)) for name, more in LAYOUTS.items()}
    noisy = dict(BATCH, train__micro_batch_size=3, checkpoint__save_steps=1)
    found["unbroken"] = finish(plain_recipe(folder / "unbroken", ContrastiveWithDropout, **noisy))
    first = str(folder / "unbroken/checkpoints/step_1")
    found["resumed"] = finish(
        plain_recipe(folder / "resumed", ContrastiveWithDropout, **noisy, checkpoint__load_path=first)
    )
    for precision in ("fp32", "bf16"):
        args = plain_recipe(folder / precision, ContrastiveWithDropout, **BATCH, **EXACT, train__precision=precision)
        found[precision] = finish(args)
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (1, 3)}
    return {ranks: (folder, run_on_ranks(ranks, run_all, folder)[0]) for ranks, folder in folders.items()}


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_is_the_plain_loops(runs, ranks, layout):
    folder, found = runs[ranks]
    start, weights, _ = found[layout]
    reference, held_out = plain_loop(start)
    assert_matches(folder / layout, weights, reference)
    last = lines(folder / layout / "metrics.jsonl")[-1]
    assert last["eval/loss"] == pytest.approx(held_out, abs=1e-4) and last["eval/in_order"] == 1


@pytest.mark.parametrize("ranks", [1, 3])
def test_with_dropout_a_resume_is_bit_identical(runs, ranks):
    assert differences(runs[ranks][1]["resumed"][2], runs[ranks][1]["unbroken"][2]) == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_exact_run_has_the_same_bits_on_three_ranks(runs, precision):
    assert differences(runs[3][1][precision][2], runs[1][1][precision][2]) == []


def test_with_dropout_the_gradient_is_that_of_the_loss_that_was_recorded(tmp_path):
    """By a central difference along the gradient, with the step's masks."""

    def first_step(name, shift):
        args = plain_recipe(tmp_path / name, ContrastiveWithDropout, train__max_steps=1, train__micro_batch_size=3)
        trainer, seen = build_trainer(args), {}
        for key, weight in trainer.model.named_parameters():
            weight.data += shift.get(key, 0)
        note = lambda each: seen.update({key: x.grad.clone() for key, x in each.model.named_parameters()})  # noqa: E731
        trainer.callbacks.append(At("on_pre_optimizer_step", 1, note))
        trainer.train()
        return trainer.state.log_history[0], seen

    record, gradient = first_step("here", {})
    ahead, behind = (
        first_step(f"{size}", {key: size * x / record["grad_norm"] for key, x in gradient.items()})[0]["loss"]
        for size in (2e-3, -2e-3)
    )
    assert (ahead - behind) / 4e-3 == pytest.approx(record["grad_norm"], rel=2e-3)


class WithStatistics(Contrastive):
    def build_model(self):
        model = Towers()
        model.first = nn.Sequential(model.first, nn.Flatten(0, 1), nn.BatchNorm1d(10), nn.Unflatten(0, (2, -1)))
        nn.utils.parametrizations.spectral_norm(model.last)
        model.last.parametrizations.weight[0]._v.normal_()  # far from settled, so each pass moves it
        return model


def test_running_twice_counts_once_in_buffers_that_the_forward_pass_updates(tmp_path):
    trainer = build_trainer(plain_recipe(tmp_path, WithStatistics, train__max_steps=1, train__micro_batch_size=2))
    trainer.train()
    assert trainer.model.first[2].num_batches_tracked == 4


class OwnGenerator(Contrastive):
    generator = torch.Generator()

    def represent_examples(self, batch):
        batch["right"] += torch.randn(batch["right"].shape, generator=self.generator)
        return super().represent_examples(batch)


class WeightInTheLoss(Contrastive):
    def compute_loss(self, batch):
        return contrastive(batch["left"], batch["right"], self.model.log_scale.exp())


class OneRow(Contrastive):
    def represent_examples(self, batch):
        return {name: value[:1] for name, value in super().represent_examples(batch).items()}


@pytest.mark.parametrize(
    "kind, error, message",
    [
        (OwnGenerator, UserError, "gave other values when it ran again"),
        (WeightInTheLoss, UserError, "compute_loss uses a weight"),
        (OneRow, ValueError, "a row for each of the batch's 4 examples, but 'left' is a Tensor of 1 rows"),
    ],
)
def test_what_would_give_a_wrong_gradient_is_refused_before_the_update(tmp_path, kind, error, message):
    trainer = build_trainer(plain_recipe(tmp_path, kind, train__micro_batch_size=4))
    with pytest.raises(error, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


class GlobalNoise(ContrastiveWithDropout):
    def represent_examples(self, batch):
        batch["right"] += torch.randn_like(batch["right"])
        return super().represent_examples(batch)


@pytest.mark.slow
def test_check_passes_a_correct_loss_over_the_batch(tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(to_yaml(plain_recipe(tmp_path / "run", GlobalNoise, ema__enabled=True)))
    code, printed = main(["check", "--config", str(tmp_path / "recipe.yaml")]), capsys.readouterr()
    assert code == 0 and "skipped" not in printed.out, printed
