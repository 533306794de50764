"""The parts of `train.exact` that need no ranks, against Python's integers, float64 and torch's own AdamW."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer import Example
from trainer.optim.adamw import PaddedAdamW
from trainer.optim.gradients import PRIME, ExactGradients, Gradients
from trainer.step.micro_batches import group_examples

ONE_PROCESS = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"), dry_run=None)


def measure(kind, *parts):
    weights = [torch.nn.Parameter(torch.zeros_like(part)) for part in parts]
    for weight, part in zip(weights, parts, strict=True):
        weight.grad = part.clone()
    gradients = kind(torch.optim.SGD(weights), ONE_PROCESS)
    totals = {name: float(term) for name, term in gradients.terms().items()}
    return gradients.norm(totals), gradients.digest(totals["gradients/digest"])


def spread(count, seed=0):
    """Magnitudes over several orders, as a model's gradients have."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, generator=generator) * (3 * torch.randn(count, generator=generator)).exp()


@pytest.mark.parametrize("size", [1e-25, 1e-6, 1.0, 1e25])
def test_the_exact_norm_is_float64s_and_no_division_changes_a_bit(size):
    values = spread(300_001) * size
    norm, digest = measure(ExactGradients, values)
    assert norm == pytest.approx(float(values.double().norm()), rel=3e-7, abs=0)
    for sizes in ([1, 300_000], [0, 70_000, 230_001], 999):
        assert measure(ExactGradients, *reversed(values.split(sizes))) == (norm, digest)


def test_the_exact_norm_of_zeros_infinities_and_nan():
    norms = [measure(ExactGradients, torch.tensor([0.0, value]))[0] for value in (0.0, -math.inf, -math.nan)]
    assert norms[:2] == [0.0, math.inf] and math.isnan(norms[2])


def test_the_digest_is_the_sum_of_the_bits_and_shows_any_flipped_one():
    values = spread(1024)
    digest = measure(Gradients, values)[1]
    assert int(digest, 16) == sum(values.view(torch.int32).tolist()) % PRIME
    for bit in range(32):
        flipped = values.clone()
        flipped.view(torch.int32)[500] ^= torch.tensor(1 << bit).to(torch.int32)
        assert measure(Gradients, flipped)[1] != digest
    # A sum in 32 bits would miss both: 1,024 times the exponent's last bit, and an even number of signs.
    assert digest not in (measure(Gradients, 2 * values)[1], measure(Gradients, values.abs())[1])


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_padded_adamw_on_any_shards_is_torchs_on_a_tensor_without_a_tail(options):
    start, *gradients = (spread(640, seed) for seed in range(4))
    results = []
    for kind, sizes in ((torch.optim.AdamW, [640]), (PaddedAdamW, [1, 0, 64, 67, 508])):
        shards = [torch.nn.Parameter(part.clone()) for part in start.split(sizes)]
        optimizer = kind(shards, lr=0.3, weight_decay=0.1, fused=True, **options)
        for gradient in gradients:
            for shard, part in zip(shards, gradient.split(sizes), strict=True):
                shard.grad = part.clone()
            optimizer.step()
        keys = sorted(optimizer.state[shards[0]].keys() - {"step"})
        results.append([torch.cat(shards), *(torch.cat([optimizer.state[s][key] for s in shards]) for key in keys)])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.none() | st.integers(1, 9))
def test_a_cut_has_each_example_once_in_even_micro_batches(lengths, size):
    examples = [Example({}, length) for length in lengths]
    groups = group_examples([[example] for example in examples], size, 1024, for_any_ranks=True)
    assert sorted(map(id, itertools.chain(*groups))) == sorted(map(id, examples))
    tokens = [sum(example.length for example in group) for group in groups]
    if size is None:
        assert len(groups) in (1, 2, 4, 8, 16) and max(tokens) <= 1024 + 300
    else:
        assert len(groups) == math.ceil(len(lengths) / size) and max(map(len, groups)) <= size
        assert max(tokens) - min(tokens) <= max(lengths)
