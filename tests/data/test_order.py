from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.order import (
    balance_across_ranks,
    drawn_before,
    epoch_order,
    pack,
    pack_blocks,
    permutation,
    source_shares,
)
from trainer.rng import hash_seed


def test_the_permutation_is_splitmix64_in_plain_integers():
    def key(index):
        x = (hash_seed(7, "a") + index * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert permutation(500, 7, "a").tolist() == sorted(range(500), key=key)


@given(st.lists(st.integers(1, 70), max_size=200), st.integers(2, 64))
def test_packing_places_each_example_once_and_overfills_no_sequence(lengths, limit):
    order, bounds = pack(lengths, limit)
    assert sorted(order) == list(range(len(lengths)))
    for sequence in np.split(order, bounds[1:-1]) if lengths else []:
        assert len(sequence) == 1 or 0 < sum(lengths[i] for i in sequence) <= limit


def whole_epoch(sizes, weights, seed, epoch):
    """In plain lists, with nothing in blocks."""

    def shuffled(count, *parts):
        return list(range(count)) if seed is None else permutation(count, seed, *parts).tolist()

    if weights is None:
        return shuffled(sum(sizes), "epoch", epoch)
    placed = []
    for source, (size, share) in enumerate(zip(sizes, source_shares(sizes, weights), strict=True)):
        start, stop = drawn_before(share, epoch), drawn_before(share, epoch + 1)
        draws = [n for lap in range(stop // size + 1) for n in shuffled(size, "source", source, lap)][start:stop]
        placed += [((at + 0.5) / len(draws), sum(sizes[:source]) + n) for at, n in enumerate(draws)]
    return [number for _, number in sorted(placed, key=lambda each: each[0])]


@given(
    st.lists(st.tuples(st.integers(1, 60), st.sampled_from([0.001, 0.3, 1, 7])), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([None, 0, 2**63 - 1]),
    st.integers(0, 3),
    st.integers(1, 40),
)
def test_an_epoch_is_the_same_in_blocks_of_any_size(sources, is_mixed, seed, epoch, block):
    sizes, weights = zip(*sources, strict=True)
    weights = weights if is_mixed else None
    with patch.multiple("trainer.data.order", BLOCK=block, SORTED_AT_ONCE=block, MOST_PASSES=5):
        blocks = list(epoch_order(sizes, weights, seed, epoch))
    assert np.concatenate(blocks).tolist() == whole_epoch(sizes, weights, seed, epoch)


@pytest.mark.parametrize("lookahead", [1, 3, 16])
def test_packing_in_blocks_gives_the_sequences_of_packing_all_at_once(monkeypatch, lookahead):
    monkeypatch.setattr("trainer.data.order.LOOKAHEAD", lookahead)
    draw = np.random.default_rng(lookahead)
    for _ in range(100):
        lengths, limit = draw.integers(0, 30, draw.integers(1, 200)), draw.integers(2, 64)
        examples = draw.permutation(len(lengths))
        order, bounds = pack(lengths[examples].tolist(), limit)
        blocks = np.split(examples, np.sort(draw.integers(0, len(examples), 6)))
        packed = pack_blocks(blocks, lengths, limit)
        found = [numbers[a:b].tolist() for numbers, ends in packed for a, b in pairwise(ends)]
        assert found == [examples[order[a:b]].tolist() for a, b in pairwise(bounds)]


def test_packing_short_answers_fills_99_percent():
    lengths = (70 + np.random.default_rng(0).gamma(4, 36, 7000)).astype(int)
    assert lengths.sum() / (2048 * (len(pack(lengths.tolist(), 2048)[1]) - 1)) > 0.99


def test_a_mixture_keeps_its_weights_throughout_and_repeats_only_after_a_whole_lap():
    order = np.concatenate([block for epoch in range(4) for block in epoch_order([10, 90], [3, 1], 0, epoch)])
    assert len(order) == 400
    assert all(abs((order[start : start + 20] < 10).sum() - 15) <= 1 for start in range(0, 400, 20))
    assert sorted(order[order >= 10][:90]) == list(range(10, 100))
    assert set(Counter(order[order < 10].tolist()).values()) == {30}


@given(st.lists(st.integers(1, 100), min_size=1, max_size=30), st.integers(1, 8))
def test_ranks_differ_by_no_more_than_one_sequence_of_tokens(sizes, ranks):
    by_rank = balance_across_ranks(sizes, ranks)
    assert sorted(slot for slots in by_rank for slot in slots) == list(range(len(sizes)))
    loads = [sum(sizes[slot] for slot in slots) for slots in by_rank]
    assert max(loads) - min(loads) <= max(sizes)
