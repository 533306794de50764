"""Muon against torch's own, against plain arithmetic, and sharded against unsharded."""

from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.ranks import run_on_ranks
from tests.runs import assert_matches, plain_loop, recipe, save_model, train, write_rows
from trainer import UserError
from trainer.optim.muon import Muon
from trainer.parallel.dtensor import full_tensor

SHAPES = [(5, 8), (8, 3), (3, 4, 6), (1, 6, 4), (7, 7)]
MUON = dict(optimizer__name="muon", optimizer__weight_decay=0.1, optimizer__eps=1e-4, optimizer__max_grad_norm=0)
MUON |= dict(scheduler__name="constant", data__shuffle=False)


def three_steps(optimizer, place=lambda tensor: tensor, shapes=SHAPES):
    """How far each weight moves."""
    draw = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=draw) for shape in shapes]
    weights = [torch.nn.Parameter(place(each.clone())) for each in start]
    optimizer = optimizer(weights)
    for _ in range(3):
        for weight in weights:
            weight.grad = place(torch.randn(weight.shape, generator=draw))
        optimizer.step()
    return [full_tensor(weight) - first for weight, first in zip(weights, start, strict=True)]


def muon(weights):
    return Muon([{"params": weights, "muon": True}], lr=0.1, weight_decay=0.1)


class PlainMuon:
    """The Newton-Schulz polynomial, applied to singular values."""

    def __init__(self, model):
        named = dict(model.named_parameters())
        self.averages = {p: 0 for name, p in named.items() if "layers" in name and p.ndim > 1}
        rest = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in named.values() if p not in self.averages]
        self.adamw, self.zero_grad = torch.optim.AdamW(rest, lr=0.01, eps=1e-4), model.zero_grad

    @torch.no_grad()
    def step(self):
        self.adamw.step()
        for weight, average in self.averages.items():
            average = self.averages[weight] = 0.95 * average + 0.05 * weight.grad
            left, values, right = torch.linalg.svd((0.95 * average + 0.05 * weight.grad).double(), full_matrices=False)
            values = values / values.norm(dim=-1, keepdim=True).clamp(min=1e-7)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            weight -= 0.01 * (0.1 * weight + 0.2 * max(weight.shape[-2:]) ** 0.5 * left * values[..., None, :] @ right)


def on_two_ranks(home):
    weights = train(recipe(home / "2", home / "rows.jsonl", home / "model", **MUON))
    mesh = init_device_mesh("cpu", (2,))
    placements = (Shard(0), Shard(1), Replicate())
    moves = [three_steps(muon, lambda t, p=p: distribute_tensor(t, mesh, [p])) for p in placements]
    with mock.patch("torch.distributed.all_to_all_single", wraps=torch.distributed.all_to_all_single) as exchange:
        three_steps(muon, lambda t: distribute_tensor(t, mesh, [Shard(0)]), [(4, 10)] * 6)
    # In a step, a rank gets three of the six matrices, and its half of each result.
    assert sum(call.args[0].numel() for call in exchange.call_args_list) == 3 * (3 * 40 + 6 * 20)
    return weights, moves


def test_it_follows_torchs_muon_which_computes_in_bf16():
    def theirs(weights):
        return torch.optim.Muon(weights, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")

    for ours, expected in zip(
        *(three_steps(kind, shapes=[(16, 40), (40, 16)]) for kind in (muon, theirs)), strict=True
    ):
        assert (ours - expected).norm() < 0.03 * expected.norm()


def test_sharded_equals_unsharded_and_both_match_a_plain_loop_on_a_mixture_of_experts(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl")
    model = save_model(tmp_path / "model", "mixtral", router_aux_loss_coef=0.0)
    reference = plain_loop(model, rows, 4, optimizer=PlainMuon)
    assert_matches(tmp_path / "1", train(recipe(tmp_path / "1", tmp_path / "rows.jsonl", model, **MUON)), reference)
    for weights, moves in run_on_ranks(2, on_two_ranks, tmp_path):
        assert_matches(tmp_path / "2", weights, reference)
        torch.testing.assert_close(moves, [three_steps(muon)] * 3)


def test_a_model_with_no_trained_matrix_in_its_blocks_is_refused(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    with pytest.raises(UserError, match="no matrix in the model's blocks"):
        train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model__freeze="h", **MUON))
