"""Weights that are unfrozen, and groups that are added, in mid-run: against a plain loop, and across resumes."""

import math
import os

import pytest
import torch
from safetensors.torch import load_file
from torch.optim import lr_scheduler
from transformers import AutoModelForCausalLM

from callbacks import Callback
from tests import simulated_device
from tests.precision.families import ValueHead, build, seeded_model, state_of
from tests.ranks import run_on_ranks
from tests.runs import (
    PLAIN_SGD,
    At,
    assert_identical,
    count_labels,
    exported,
    lines,
    recipe,
    records,
    save_model,
    summed_loss,
    train,
    weights_of,
    write_rows,
)
from trainer import BaseTrainer, UserError
from trainer.cli.main import main

FIRST = "model.layers.0.mlp.up_proj.weight"
STEPS, THAW, FREEZE = 6, 3, 5
SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, STEPS),
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, STEPS + 1, cycle_momentum=False),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 4), lr_scheduler.ExponentialLR(optimizer, 0.5)],
        [4],
    ),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unfreezing")
    write_rows(folder / "rows.jsonl", count=4 * STEPS, longest=12)
    save_model(folder / "llama")
    return folder


def settings_of(home, run, **changes):
    usual = dict(model__freeze=["layers.0"], checkpoint__save_hf_weights=False, logging__report_throughput=False)
    return recipe(home / run, home / "rows.jsonl", home / "llama", **usual | changes)


class Thaw(Callback):
    """The first layer trains from step THAW on, its attention in a group of its own, and its MLP until FREEZE."""

    def __init__(self, hook="on_step_begin", again=False, group=True):
        super().__init__()
        self.again, self.group, self.lead = again, group, int(hook != "on_step_begin")
        setattr(self, hook, self.act)

    def act(self, state, **kwargs):
        if self.trainer.step.number + self.lead == THAW:
            self.thaw()
        if self.trainer.step.number + self.lead == FREEZE:
            self.trainer.model.model.layers[0].mlp.requires_grad_(False)

    def on_load(self, state, **kwargs):
        if self.again and state.global_step + self.lead >= THAW:
            self.thaw()
            self.trainer.model.model.layers[0].mlp.requires_grad_(state.global_step + self.lead < FREEZE)

    def thaw(self):
        layer = self.trainer.model.model.layers[0].requires_grad_(True)
        if self.group:
            self.trainer.optimizer.add_param_group({"params": layer.self_attn.parameters(), "lr": 0.03})


def plain_loop(home, rates):
    """SGD. `rates(done)` gives the rate of the first layer's attention, and that of all else."""
    model = AutoModelForCausalLM.from_pretrained(home / "llama", dtype=torch.float32, attn_implementation="eager")
    rows, layer = lines(home / "rows.jsonl"), model.model.layers[0]
    for done in range(STEPS):
        layer.requires_grad_(done + 1 >= THAW).mlp.requires_grad_(THAW <= done + 1 < FREEZE)
        batch = rows[4 * done : 4 * done + 4]
        (sum(summed_loss(model, row) for row in batch) / count_labels(batch)).backward()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                weight.data -= rates(done)["layers.0.self_attn" not in name] * weight.grad
        model.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}


def cosine(done):
    share = (1 + math.cos(math.pi * done / STEPS)) / 2
    return 0.03 * share, 0.1 * share


def with_sgd(home, label, precision, **changes):
    changes |= PLAIN_SGD | dict(scheduler__name="cosine", train__precision=precision, train__micro_batch_size=1)
    return train(settings_of(home, f"sgd-{precision}-{label}", **changes), [Thaw()])


def assert_like_the_plain_loop(home, fp32, bf16):
    expected, start = plain_loop(home, cosine), load_file(home / "llama" / "model.safetensors")
    torch.testing.assert_close(fp32, expected, atol=1e-5, rtol=0)
    for name, weight in expected.items():
        assert (bf16[name].cpu() - weight).norm() < 0.15 * (weight - start[name]).norm(), name


def test_one_process_trains_them_as_a_plain_loop_does(home):
    assert_like_the_plain_loop(home, with_sgd(home, "1", "fp32"), with_sgd(home, "1", "bf16"))


def scheduled(name):
    class Scheduled(BaseTrainer):
        def build_optimizer(self):
            return torch.optim.SGD([each for each in self.model.named_parameters() if each[1].requires_grad], lr=0.1)

        def build_scheduler(self):
            return SCHEDULERS[name](self.optimizer)

    return Scheduled


@pytest.mark.parametrize("name", SCHEDULERS)
def test_under_a_users_optimizer_and_scheduler_they_follow_the_schedule_and_resume(home, name):
    scheduler, rates = SCHEDULERS[name](torch.optim.SGD([torch.zeros(1)], lr=0.1)), []
    for _ in range(STEPS):
        rates.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step()
    for stop in (THAW, None):
        args = settings_of(home, name, **PLAIN_SGD, train__stop_after_steps=stop)
        ours = train(args, [Thaw(group=False)], scheduled(name))
    torch.testing.assert_close(ours, plain_loop(home, lambda done: [rates[done]] * 2), atol=1e-5, rtol=0)


def test_a_group_added_under_a_scheduler_that_builds_on_the_last_rate_starts_at_its_own(home):
    class Stepped(BaseTrainer):
        def build_scheduler(self):
            return SCHEDULERS["step"](self.optimizer)

    ours = train(settings_of(home, "stepped", **PLAIN_SGD), [Thaw()], Stepped)
    expected = plain_loop(home, lambda done: (0.03 * 0.5 ** (done // 2 - 1), 0.1 * 0.5 ** (done // 2)))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_an_unfrozen_weight_joins_the_recipes_group_but_one_left_out_on_purpose_does_not(home):
    class WithoutHead(BaseTrainer):
        def build_optimizer(self):
            return torch.optim.SGD(self.model.model.layers[1].parameters(), lr=0.1)

    groups = [{"params": ["layers.0.self_attn"], "lr": 0.03}]
    changes = PLAIN_SGD | dict(scheduler__name="cosine", optimizer__groups=groups)
    ours = train(settings_of(home, "joined", **changes), [Thaw(group=False)])
    torch.testing.assert_close(ours, plain_loop(home, cosine), atol=1e-5, rtol=0)
    ours = train(settings_of(home, "left out"), [Thaw(group=False)], WithoutHead)
    start = load_file(home / "llama" / "model.safetensors")
    assert torch.equal(ours["lm_head.weight"], start["lm_head.weight"]) and not torch.equal(ours[FIRST], start[FIRST])


def test_a_group_can_be_added_for_weights_that_have_joined_by_themselves(home):
    def add(trainer):
        trainer.optimizer.add_param_group({"params": trainer.model.model.layers[0].self_attn.parameters(), "lr": 0.03})

    for stop in (4, None):
        args = settings_of(home, "later", **PLAIN_SGD, train__stop_after_steps=stop)
        ours = train(args, [Thaw(group=False), At("on_pre_optimizer_step", 4, add)])
    expected = plain_loop(home, lambda done: (0.03 if done >= 3 else 0.1, 0.1))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("source", ["pretrained", "from scratch", "build_model"])
def test_the_master_starts_from_the_unrounded_values(home, source):
    def unfreeze(precision):
        changes = dict(train__precision=precision, model__freeze=["0"])
        if source == "build_model":
            trainer = build(home / f"{source}-{precision}", ValueHead, **changes)
        else:
            model = home / "llama" if source == "pretrained" else None
            trainer = BaseTrainer(recipe(home / f"{source}-{precision}", home / "rows.jsonl", model, **changes))
        dtypes = {weight.dtype for weight in trainer.model.parameters()}
        trainer.model.requires_grad_(True)
        trainer.refresh_weights()
        return dtypes, weights_of(trainer)

    dtypes, ours = unfreeze("bf16")
    assert torch.bfloat16 in dtypes and {weight.dtype for weight in ours.values()} == {torch.float32}
    assert_identical(ours, unfreeze("fp32")[1])


FULL = dict(train__precision="bf16", ema__enabled=True, ema__decay=0.5, optimizer__weight_decay=0.1)


def outcome(home, run, callbacks, **changes):
    trainer = BaseTrainer(settings_of(home, run, **FULL | changes), callbacks=callbacks)
    trainer.train()
    with trainer.parallel_model.averaged():
        averages = {f"average of {name}": value for name, value in weights_of(trainer).items()}
    return weights_of(trainer) | averages


def resumed(home, run, stops, make_callback, **changes):
    return [outcome(home, run, [make_callback()], train__stop_after_steps=stop, **changes) for stop in stops][-1]


@pytest.fixture(scope="module")
def unbroken(home):
    return outcome(home, "unbroken", [Thaw()], checkpoint__save_hf_weights=True)


@pytest.mark.parametrize("hook, again", [("on_step_begin", False), ("on_step_end", False), ("on_step_end", True)])
def test_a_resume_has_the_same_bits_whether_or_not_the_callback_repeats_itself(home, unbroken, hook, again):
    run = f"resumed-{hook}-{again}"
    assert_identical(resumed(home, run, (2, 3, 5, None), lambda: Thaw(hook, again)), unbroken)
    assert records(home / run) == records(home / "unbroken")


def rolled_back(home, run, **changes):
    """From step 5 to the checkpoint of step 2, before anything was unfrozen; and a run that only skips step 5."""
    once = iter([True])
    back = At("on_pre_optimizer_step", 5, lambda trainer: next(once, False) and trainer.request_rollback())
    save, skip = At("on_step_end", 2, BaseTrainer.request_save), At("on_step_begin", 5, BaseTrainer.request_skip_step)
    ours = outcome(home, run, [Thaw(again=True), save, back], **changes)
    return ours, outcome(home, f"{run}-skipped", [Thaw(), skip], **changes)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_rollback_freezes_them_again_with_their_pretrained_values(home, precision):
    assert_identical(*rolled_back(home, f"back-{precision}", train__precision=precision))


def test_a_resume_with_another_rate_keeps_the_added_group(home):
    changes = PLAIN_SGD | dict(scheduler__name="cosine")
    train(settings_of(home, "new rate", **changes, train__stop_after_steps=THAW), [Thaw()])
    ours = train(settings_of(home, "new rate", **changes | dict(optimizer__lr=0.05)), [Thaw()])
    expected = plain_loop(home, lambda done: (cosine(done)[0], cosine(done)[1] / (2 if done >= THAW else 1)))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_a_callback_that_is_new_at_a_resume_can_unfreeze_before_the_load(home):
    class Early(Thaw):
        def on_init_end(self, state, **kwargs):
            self.thaw()

        def act(self, state, **kwargs):
            self.trainer.model.model.layers[0].mlp.requires_grad_(self.trainer.step.number < FREEZE)

    changes = PLAIN_SGD | dict(scheduler__name="cosine")
    train(settings_of(home, "early", **changes, train__stop_after_steps=THAW - 1))
    ours = train(settings_of(home, "early", **changes), [Early()])
    torch.testing.assert_close(ours, plain_loop(home, cosine), atol=1e-5, rtol=0)


def test_exports_hold_the_trained_values_also_that_of_an_earlier_checkpoint(home, unbroken):
    expected = {name.removeprefix("average of "): value for name, value in unbroken.items() if "average of" in name}
    assert_identical(exported(home / "unbroken"), expected)
    assert main(["export", str(home / "unbroken" / "checkpoints" / f"step_{STEPS}"), str(home / "out")]) == 0
    assert_identical(load_file(home / "out" / "model.safetensors"), expected)

    def look_back(trainer):
        with trainer.checkpoint_manager.weights_of(2):
            trainer.export(home / "earlier")

    callbacks = [Thaw(), At("on_step_end", 2, BaseTrainer.request_save), At("on_step_end", 4, look_back)]
    assert_identical(outcome(home, "looking back", callbacks), unbroken)
    start = load_file(home / "llama" / "model.safetensors")
    assert torch.equal(load_file(home / "earlier" / "model.safetensors")[FIRST], start[FIRST])


def test_under_lora_a_base_weight_is_refused_by_name_and_the_advice_works(home):
    changes = dict(model__freeze=[], model__lora__r=2, train__precision="bf16", checkpoint__save_hf_weights=True)
    thaw = At("on_step_begin", 2, lambda trainer: trainer.model.model.norm.requires_grad_(True))
    with pytest.raises(UserError, match=r"model\.norm\.weight has been unfrozen.*model\.lora\.merge=true"):
        train(settings_of(home, "lora", **changes), [thaw])
    ours = train(settings_of(home, "lora", **changes, model__lora__merge=True), [thaw])["model.norm.weight"]
    assert torch.equal(exported(home / "lora")["model.norm.weight"], ours)
    assert not torch.equal(load_file(home / "llama" / "model.safetensors")["model.norm.weight"], ours)


EXACT = dict(train__exact=True, train__micro_batch_size=1, optimizer__name="muon")


def wrapped(home, run, stop):
    """Unfrozen with no file to read the values from, beside weights that compute in fp32."""
    thaw = At("on_step_begin", 2, lambda trainer: trainer.model.requires_grad_(True))
    changes = dict(train__exact=True, train__micro_batch_size=1, model__freeze=["language"], train__num_epochs=2)
    trainer = build(home / run, ValueHead, callbacks=[thaw], **changes, train__stop_after_steps=stop)
    trainer.train()
    return state_of(trainer)


def on_two_ranks(home):
    found = {"sgd": [with_sgd(home, "2", "fp32"), with_sgd(home, "2", "bf16", train__keep_gathered=False)]}
    found["resumed"] = resumed(home, "resumed-2", (3, None), Thaw), outcome(home, "unbroken-2", [Thaw()])
    found["rolled back"] = rolled_back(home, "back-2")
    with pytest.raises(UserError, match="on every rank"):
        outcome(home, "one rank", [At("on_step_begin", 2, lambda it: it.model.requires_grad_(True), rank=0)])
    resumed(home, "resized", (4,), Thaw, **EXACT)
    wrapped(home, "wrapped", 3)
    return found


def on_one_process(home):
    found = [(resumed(home, "resized", (None,), Thaw, **EXACT), outcome(home, "exact", [Thaw()], **EXACT))]
    return [*found, (wrapped(home, "wrapped", None), wrapped(home, "wrapped alone", None))]


@pytest.mark.slow
def test_two_ranks_train_resume_and_roll_back_and_an_exact_run_goes_on_with_one(home):
    found = run_on_ranks(2, on_two_ranks, home)[0]
    assert_like_the_plain_loop(home, *found["sgd"])
    for pair in (found["resumed"], found["rolled back"], *run_on_ranks(1, on_one_process, home)[0]):
        assert_identical(*pair)
    name = "tower.embeddings.patch_embeddings.projection.weight"
    assert 0 < (pair[0][name] - seeded_model(ValueHead).get_parameter(name)).abs().max() < 0.5


def on_the_accelerator(home):
    os.environ["LOCAL_RANK"] = "0"  # All simulated tensors are on device 0.
    simulated_device.install()
    return {name: weight.cpu() for name, weight in with_sgd(home, "sim", "bf16").items()}


@pytest.mark.slow
def test_on_the_simulated_accelerator(home):
    assert_like_the_plain_loop(home, plain_loop(home, cosine), run_on_ranks(2, on_the_accelerator, home)[0])
