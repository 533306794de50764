"""8-bit AdamW against torch's AdamW and arithmetic, and sharded against whole."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.ranks import run_on_ranks
from tests.runs import At, assert_identical, plain_loop, recipe, records, save_model, train, write_rows
from trainer import BaseTrainer, UserError
from trainer.checkpoint.shards import ShardReader
from trainer.optim import adamw_8bit
from trainer.optim.adamw_8bit import CODES, AdamW8bit
from trainer.parallel.distributed import init_distributed
from trainer.parallel.dtensor import full_tensor

WIDE = dict(hidden_size=64, intermediate_size=258)


def moved(kind, gradients, start=None, **options):
    weight = nn.Parameter(torch.zeros(64, 128) if start is None else start)
    optimizer = kind([weight], **{"lr": 1e-3, "weight_decay": 0.0, **options})
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight.detach()


def noisy(steps, size=1.0, fading=1.0):
    """Rows and columns whose scales span four orders of magnitude."""
    draw = torch.Generator().manual_seed(0)
    scale = size * torch.logspace(-2, 0, 64)[:, None] * torch.logspace(-2, 0, 128)
    mean = 0.3 * torch.randn(64, 128, generator=draw)
    return ((mean + torch.randn(64, 128, generator=draw)) * scale * fading**step for step in range(steps))


def test_the_first_step_is_adamws_with_its_weight_decay():
    ours, theirs = (
        moved(kind, noisy(1), torch.ones(64, 128), lr=0.1, weight_decay=0.3, eps=1e-3)
        for kind in (AdamW8bit, torch.optim.AdamW)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("size", "options"),
    [(1e-3, {}), (1e9, {}), (1e-9, {"eps": 1e-20}), (1.0, {"betas": (0.8, 0.95)}), (1.0, {"betas": (0.9, 0.99999)})],
)
def test_it_follows_adamw_for_small_elements_as_for_large_and_at_any_scale(size, options):
    ours, theirs = (moved(kind, noisy(100, size), **options) for kind in (AdamW8bit, torch.optim.AdamW))
    for part in (slice(0, 8), slice(56, 64)):
        assert (ours - theirs)[part].norm() < 0.08 * theirs[part].norm()
        assert ours[part].norm() / theirs[part].norm() == pytest.approx(1, abs=0.04)


def test_the_moments_of_a_row_without_gradients_decay_while_others_hold_the_scale():
    def gradients():
        for step in range(700):  # A second moment that stalled would be twice too large at the end.
            gradient = torch.ones(64, 128)
            gradient[1:] = 1.0 if step == 0 else 0.01 if step == 699 else 0.0
            yield gradient

    weight = nn.Parameter(torch.zeros(64, 128))
    optimizer = AdamW8bit([weight], lr=1.0)
    for weight.grad in gradients():
        before = weight.detach().clone()
        optimizer.step()
    root = ((0.001 * 0.999**699 + 0.001 * 0.01**2) / (1 - 0.999**700)) ** 0.5
    assert float((before - weight.detach())[1:].mean()) == pytest.approx(0.1 * 0.01 / root, rel=0.08)


def test_zero_gradients_move_nothing_and_a_nan_is_not_hidden():
    assert not moved(AdamW8bit, [torch.zeros(64, 128)] * 3).any()
    bad = torch.ones(64, 128)
    bad[3, 4] = torch.nan
    assert moved(AdamW8bit, [bad])[3, 4].isnan()


@pytest.mark.parametrize("limit", [50, 1000])
def test_neither_slices_within_a_row_nor_strides_change_a_bit(monkeypatch, limit):
    expected = moved(AdamW8bit, noisy(3))
    monkeypatch.setitem(adamw_8bit.SLICE, "cpu", limit)
    assert torch.equal(moved(AdamW8bit, noisy(3)), expected)
    assert torch.equal(moved(AdamW8bit, noisy(3), torch.zeros(128, 64).T), expected)


def test_the_state_is_two_bytes_an_element_also_after_a_load_and_a_step_allocates_little():
    weights = [nn.Parameter(torch.zeros(2, 2**20)), nn.Parameter(torch.zeros(100))]
    optimizer, loaded = AdamW8bit(weights), AdamW8bit(weights)
    for weight in weights:
        weight.grad = torch.randn(weight.shape)
    optimizer.step()
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], atol=0, rtol=0)
    assert sum(each.nbytes for each in loaded.state[weights[0]].values() if torch.is_tensor(each)) == 2 * 2**21 + 4
    with torch.profiler.profile(profile_memory=True) as profile:
        loaded.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < weights[0].nbytes / 8


SHARDED = {
    "uneven rows": ((258, 128), 0),
    "columns": ((67, 66), 1),
    "experts": ((5, 30, 31), 0),
    "few experts": ((2, 48, 67), 1),
    "vector": ((4099,), 0),
    "one long row": ((1, 70_001), 0),
    "small": ((67,), 0),
}


def step_shapes(weights, optimizer, steps, place):
    for step in steps:
        draw = torch.Generator().manual_seed(step)
        for name, weight in weights.items():
            weight.grad = place(name, torch.randn(weight.shape, generator=draw) ** 3)
        optimizer.step()


def shapes_at(steps, place=lambda name, tensor: tensor):
    weights = {name: nn.Parameter(place(name, torch.ones(shape))) for name, (shape, _) in SHARDED.items()}
    optimizer = AdamW8bit(weights.values(), lr=0.7, weight_decay=0.1)
    step_shapes(weights, optimizer, range(steps), place)
    tensors = {name: weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{name}.{key}": optimizer.state[weight][key] for key in CODES if key in optimizer.state[weight]}
    return tensors


def on_ranks(home, name, changes):
    world = init_distributed()
    mesh = init_device_mesh("cpu", (world.size,))
    tensors = shapes_at(3, lambda name, each: distribute_tensor(each, mesh, [Shard(SHARDED[name][1])]))
    replicated = shapes_at(3, lambda name, each: distribute_tensor(each, mesh, [Replicate()]))
    shapes = [{key: full_tensor(value) for key, value in each.items()} for each in (tensors, replicated)]
    return shapes, train(exact_recipe(home, name, **changes), [unfreeze()])


def exact_recipe(home, name, **changes):
    settings = dict(optimizer__name="adamw_8bit", train__exact=True, train__micro_batch_size=1, train__max_steps=6)
    settings |= dict(train__precision="bf16", model__freeze=["layers.1.mlp"], checkpoint__save_hf_weights=False)
    settings |= dict(optimizer__groups=[{"params": ["lm_head"], "lr": 0.003}], optimizer__weight_decay=0.1)
    settings |= dict(ema__enabled=True, ema__decay=0.5)
    return recipe(home / name, home / "rows.jsonl", home / "model", **settings | changes)


def unfreeze():
    return At("on_step_begin", 3, lambda trainer: trainer.model.model.layers[1].mlp.requires_grad_(True))


def stored_state(checkpoint):
    reader = ShardReader(checkpoint)
    tensors = {key: reader.empty(key, None) for key in reader.stored if key.startswith(("optimizer.", "ema."))}
    reader.read_into(tensors)
    return tensors


@pytest.mark.slow
def test_any_sharding_gives_the_same_bits_and_a_run_moves_from_two_ranks_to_three_and_one(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    save_model(tmp_path / "model", **WIDE)
    unbroken = train(exact_recipe(tmp_path, "unbroken"), [unfreeze()])
    from_two = dict(checkpoint__load_path=tmp_path / "two" / "checkpoints" / "step_4")
    two = run_on_ranks(2, on_ranks, tmp_path, "two", dict(train__stop_after_steps=4))[0]
    three = run_on_ranks(3, on_ranks, tmp_path, "three", from_two)[0]
    for shapes in (*two[0], *three[0]):
        assert_identical(shapes, shapes_at(3))
    assert_identical(three[1], unbroken)
    assert_identical(train(exact_recipe(tmp_path, "one", **from_two)), unbroken)
    expected = stored_state(tmp_path / "unbroken" / "checkpoints" / "step_6")
    assert_identical(stored_state(tmp_path / "three" / "checkpoints" / "step_6"), expected)
    assert expected["optimizer.model.layers.1.mlp.up_proj.weight.exp_avg_codes"].dtype == torch.int8
    assert "ema.model.layers.1.mlp.up_proj.weight" in expected


def in_two_dimensions(home):
    changes = dict(optimizer__name="adamw_8bit", optimizer__eps=1e-4, parallel__tensor=2)
    return train(recipe(home / "four", home / "rows.jsonl", home / "model", **changes))


@pytest.mark.slow
def test_tensor_parallelism_with_fsdp_rounds_as_one_process_does(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    model = save_model(tmp_path / "model", **WIDE)
    expected = train(
        recipe(tmp_path / "one", tmp_path / "rows.jsonl", model, optimizer__name="adamw_8bit", optimizer__eps=1e-4)
    )
    for name, weight in run_on_ranks(4, in_two_dimensions, tmp_path)[0].items():
        assert ((weight - expected[name]).abs() > 1e-5).float().mean() < 0.01, name  # Other dither would move most.


def test_a_run_stays_near_a_plain_loop_with_fp32_state(tmp_path):
    rows, model = write_rows(tmp_path / "rows.jsonl"), save_model(tmp_path / "model", **WIDE)
    settings = dict(optimizer__lr=1e-3, scheduler__name="constant", data__shuffle=False, train__num_epochs=2)
    train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, optimizer__name="adamw_8bit", **settings))
    adamw = lambda model: torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)  # noqa: E731
    losses, _, _ = plain_loop(model, rows, 4, epochs=2, optimizer=adamw, clip=1.0)
    assert [each["loss"] for each in records(tmp_path / "run")] == pytest.approx(losses, abs=0.01)


def test_a_rollback_drops_the_state_of_weights_that_were_unfrozen_since(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    save_model(tmp_path / "model", **WIDE)
    once = iter([True])
    back = At("on_pre_optimizer_step", 4, lambda trainer: next(once, False) and trainer.request_rollback())
    save, skip = At("on_step_end", 2, BaseTrainer.request_save), At("on_step_begin", 4, BaseTrainer.request_skip_step)
    short = dict(train__max_steps=5, train__exact=False, train__micro_batch_size=None)
    ours = train(exact_recipe(tmp_path, "back", **short), [unfreeze(), save, back])
    assert_identical(ours, train(exact_recipe(tmp_path, "skipped", **short), [unfreeze(), skip]))


@pytest.mark.slow
@pytest.mark.parametrize(("before", "now"), [("adamw", "adamw_8bit"), ("adamw_8bit", "adamw")])
def test_a_resume_that_changes_the_width_of_the_state_is_refused(tmp_path, before, now):
    write_rows(tmp_path / "rows.jsonl")
    run = functools.partial(recipe, tmp_path / "run", tmp_path / "rows.jsonl", checkpoint__save_hf_weights=False)
    train(run(optimizer__name=before, train__stop_after_steps=1))
    with pytest.raises(UserError, match=rf"optimizer\.name is '{now}', but .* was trained with '{before}'"):
        train(run(optimizer__name=now))


def test_the_options_of_other_optimizers_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"optimizer\.momentum is for sgd, but optimizer\.name is adamw_8bit"):
        recipe(tmp_path, "rows.jsonl", optimizer__name="adamw_8bit", optimizer__momentum=0.9)
