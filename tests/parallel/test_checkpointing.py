"""Selective activation checkpointing, and the offloading of what checkpointed blocks keep."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.runs import assert_identical, recipe, save_model, train, write_rows
from trainer import UserError
from trainer.forward.products import matmul
from trainer.parallel import offload, selective
from trainer.parallel.blocks import apply_activation_checkpointing
from trainer.parallel.offload import Offloader


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.same, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 32), nn.Linear(32, 8)
        self.changes_in_place = False

    def forward(self, hidden_states, scale):
        states = self.same(hidden_states)
        states = states.mul_(2) if self.changes_in_place else states
        states = F.scaled_dot_product_attention(*[states[None, None]] * 3)[0, 0]
        return self.down(F.dropout(self.up(states).tanh(), 0.2)).sin() * scale


@pytest.fixture
def pinned(monkeypatch):
    """The buffers that have been made. On a CPU, a copy to one is made at once."""
    made = []
    monkeypatch.setattr(offload, "pinned_like", lambda like: made.append(torch.empty_like(like)) or made[-1])
    monkeypatch.setattr(offload, "LARGEST_BUFFER", 256)
    return made


def stacks(is_selective, offloader=None):
    torch.manual_seed(0)
    plain = nn.ModuleList(Block() for _ in range(3))
    ours = copy.deepcopy(plain)
    for block in ours:
        apply_activation_checkpointing(block, is_selective, offloader)
    return ours, plain


def loss_of(blocks, tokens=11):
    torch.manual_seed(1)
    hidden, scale = torch.randn(8, tokens, requires_grad=True).T, torch.tensor(1.5)
    hidden = blocks[0](hidden, scale)
    hidden = blocks[1](hidden_states=hidden, scale=scale)
    return blocks[2](hidden, scale=scale).square().sum()


def gradients(blocks, loss, **options):
    return dict(enumerate(torch.autograd.grad(loss, list(blocks.parameters()), **options)))


@pytest.mark.parametrize("changes_in_place", [False, True])
@pytest.mark.parametrize(("is_selective", "offloads"), [(True, False), (False, True), (True, True)])
def test_gradients_have_the_plain_ones_bits_also_the_second_time(pinned, is_selective, offloads, changes_in_place):
    ours, plain = stacks(is_selective, Offloader() if offloads else None)
    for block in (*ours, *plain):
        block.changes_in_place = changes_in_place
    expected, loss = gradients(plain, loss_of(plain)), loss_of(ours)
    assert_identical(gradients(ours, loss, retain_graph=True), expected)
    assert_identical(gradients(ours, loss), expected)
    assert bool(pinned) == offloads


def test_only_the_products_that_widen_are_computed_again(monkeypatch):
    def flops(blocks):
        loss = loss_of(blocks)
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    ours, plain = stacks(True)
    assert flops(ours) - flops(plain) == 3 * 2 * 11 * 8 * 32
    monkeypatch.setattr(selective, "MOST_ROWS", 10)
    assert flops(ours) - flops(plain) == 3 * 2 * 11 * (8 * 8 + 2 * 8 * 32)


def test_a_product_that_runs_in_one_pass_only_is_not_taken_for_the_blocks_own():
    class Trying(nn.Linear):
        tried = False

        def forward(self, inputs):
            if not self.tried:
                self.tried = True
                with selective.keeping_nothing():
                    inputs.detach() @ torch.ones(256, 256)
            return (inputs @ self.weight).sin() + matmul(inputs.detach(), self.weight.detach()).cos() * self.bias

    plain, inputs = Trying(256, 256), torch.randn(256, 256)
    ours = copy.deepcopy(plain)
    apply_activation_checkpointing(ours, selective=True)
    assert_identical(gradients(ours, ours(inputs).sum()), gradients(plain, plain(inputs).sum()))


def test_host_buffers_are_used_again_whatever_the_lengths_and_also_with_no_backward_pass(pinned):
    ours, _ = stacks(False, Offloader())
    loss_of(ours, 20).backward()
    assert [len(each) for each in pinned] == [256, 256, 128] * 3  # 20 tokens of 32 bytes
    loss_of(ours, 19)
    for tokens in (20, 11, 16):
        loss_of(ours, tokens).backward()
    assert len(pinned) == 9


def test_an_offloaded_input_that_is_changed_in_place_is_an_error(pinned):
    ours, _ = stacks(False, Offloader())
    hidden = torch.randn(4, 8)
    output = ours[0](hidden, 1.0)
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an in-place operation"):
        ours[1](output, 1.0).sum().backward()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_has_the_same_bits_and_a_cpu_says_that_it_offloads_nothing(tmp_path, caplog, precision):
    write_rows(tmp_path / "rows.jsonl", count=8)
    model = save_model(tmp_path / "model", attention_dropout=0.1)

    def weights(name, **changes):
        quiet = dict(checkpoint__save_hf_weights=False, logging__report_throughput=False)
        return train(
            recipe(tmp_path / name, tmp_path / "rows.jsonl", model, train__precision=precision, **quiet, **changes)
        )

    with caplog.at_level(logging.WARNING, "surefoot"):
        ours = weights("selective", train__activation_checkpointing="selective", train__offload=["activations"])
    assert "has no effect on activations" in caplog.text
    assert_identical(ours, weights("plain"))


def test_what_cannot_work_is_refused_with_the_recipe(tmp_path):
    with pytest.raises(UserError, match=r"train\.offload .* Set train\.activation_checkpointing=true"):
        recipe(tmp_path, "rows.jsonl", train__offload=["activations"])
    with pytest.raises(UserError, match=r"is selective, but train\.compile"):
        recipe(tmp_path, "rows.jsonl", train__activation_checkpointing="selective", train__compile=True)
