"""`optimizer.groups` and `scheduler.warmup_ratio`, against a plain loop."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.runs import count_labels, recipe, records, save_model, summed_loss, train, write_rows
from trainer import BaseTrainer, UserError
from trainer.config.schema import SchedulerConfig
from trainer.optim.schedule import rate_factor

STEPS = 5
FIRST = [{"params": ["lm_head"], "lr": 0.3}, {"params": ["layers.0", "lm_head"], "lr": 0.02, "weight_decay": 0.5}]
SECOND = [{"params": ["norm"], "weight_decay": 0.3}, {"params": ["layers.0"], "lr": 0.2}]


def as_first(name):
    decays = "norm" not in name
    return (0.3, 0.1) if "lm_head" in name else (0.02, 0.5 * decays) if "layers.0" in name else (0.1, 0.1 * decays)


def as_second(name):
    return (
        (0.1, 0.3) if name == "model.norm.weight" else (0.2 if "layers.0" in name else 0.1, 0.1 * ("norm" not in name))
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    save_model(folder / "llama")
    return folder


def settings_of(home, run, groups, **changes):
    rows = write_rows(home / "rows.jsonl", count=4 * STEPS, longest=12)
    changes |= dict(optimizer__name="sgd", optimizer__lr=0.1, optimizer__momentum=0.9, optimizer__weight_decay=0.1)
    changes |= dict(optimizer__max_grad_norm=0, scheduler__name="constant", scheduler__warmup_ratio=0.5)
    changes |= dict(optimizer__groups=groups, data__shuffle=False, checkpoint__save_hf_weights=False)
    return recipe(home / run, home / "rows.jsonl", home / "llama", **changes), rows


def plain_loop(home, rows, settings):
    """`settings[step](name)` is a weight's peak rate and its decay. Half of five steps is a warm-up of three."""
    model = AutoModelForCausalLM.from_pretrained(home / "llama", dtype=torch.float32, attn_implementation="eager")
    optimizer = torch.optim.SGD([{"params": [each]} for each in model.named_parameters()], momentum=0.9)
    for step in range(STEPS):
        for group in optimizer.param_groups:
            peak, group["weight_decay"] = settings[step](group["param_names"][0])
            group["lr"] = peak * min(1, (step + 1) / 3)
        batch = rows[4 * step : 4 * step + 4]
        (sum(summed_loss(model, row) for row in batch) / count_labels(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}


def test_a_weight_has_the_settings_of_the_first_group_that_matches_it(home):
    args, rows = settings_of(home, "first", FIRST)
    torch.testing.assert_close(train(args), plain_loop(home, rows, [as_first] * STEPS), atol=1e-5, rtol=0)
    assert [each["lr"] for each in records(home / "first")] == pytest.approx([0.1 / 3, 0.2 / 3, 0.1, 0.1, 0.1])


def test_a_resume_applies_changed_groups_and_keeps_the_momentum(home):
    train(settings_of(home, "changed", FIRST, train__stop_after_steps=2)[0])
    args, rows = settings_of(home, "changed", SECOND)
    expected = plain_loop(home, rows, [as_first] * 2 + [as_second] * 3)
    torch.testing.assert_close(train(args), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "patterns, problem", [(["layers.9"], "layers.9"), (["layers.0.mlp"], "an earlier group has taken")]
)
def test_a_group_with_no_weight_is_an_error(home, patterns, problem):
    with pytest.raises(UserError, match=rf"optimizer\.groups\.2\.params.*{problem}"):
        BaseTrainer(settings_of(home, "empty", [*FIRST, {"params": patterns}])[0])


@pytest.mark.parametrize("ratio, steps, warmup", [(0.07, 100, 7), (0.071, 100, 8), (0.01, 10, 1), (1.0, 4, 4)])
def test_the_warm_up_is_a_share_of_the_run_rounded_up(ratio, steps, warmup):
    by_ratio, by_steps = SchedulerConfig(warmup_ratio=ratio), SchedulerConfig(warmup_steps=warmup)
    assert all(rate_factor(by_ratio, done, steps) == rate_factor(by_steps, done, steps) for done in range(steps))
