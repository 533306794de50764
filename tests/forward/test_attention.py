import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.forward import attention, blockwise_attention, varlen
from trainer.forward.attention import VarlenMetadata, attend


def masked_attention(query, key, value, lengths, window, scale, causal, softcap=None, sinks=None):
    owners = torch.repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(owners))[:, None] - torch.arange(len(owners))
    reach = window or len(owners)
    seen = (owners[:, None] == owners) & ((distance >= 0) & (distance < reach) if causal else distance.abs() <= reach)
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = scores.exp() / (scores.exp().sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights, value)


def errors(
    function,
    lengths,
    window,
    dtype,
    device="cpu",
    value_size=16,
    key_offset=0.0,
    causal=True,
    softcap=None,
    sinks=False,
):
    """Relative errors of the output and the gradients."""
    torch.manual_seed(0)
    total = sum(lengths)
    inputs = torch.randn(total, 6, 16), torch.randn(total, 2, 16) + key_offset, torch.randn(total, 2, value_size)
    inputs += (torch.linspace(-1, 4, 6),) if sinks else ()
    ours = [states.to(device, dtype).requires_grad_() for states in inputs]
    exact = [states.detach().to("cpu", torch.float64).requires_grad_() for states in ours]
    offsets = torch.tensor((0, *lengths)).cumsum(0).to(device, torch.int32)
    row = VarlenMetadata(lengths, offsets, max(lengths), window, causal=causal)
    actual = function(*ours[:3], row, scale=0.3, softcap=softcap, sinks=ours[3] if sinks else None)
    expected = masked_attention(*exact[:3], lengths, window, 0.3, causal, softcap, *exact[3:])
    upstream = torch.randn(expected.shape).to(dtype)
    actual, expected = (
        (output, *torch.autograd.grad(output, leaves, upstream.to(output)))
        for output, leaves in ((actual, ours), (expected, exact))
    )
    return [
        float((a.detach().cpu() - e.detach()).norm() / e.detach().norm()) for a, e in zip(actual, expected, strict=True)
    ]


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("lengths", [(1, 20, 21), (64, 64, 65, 3, 3, 130), (9, 9), (530,)])
@pytest.mark.parametrize("causal", [True, False])
def test_attention_equals_a_masked_softmax(lengths, window, dtype, tolerance, causal):
    assert max(errors(attend, lengths, window, dtype, causal=causal)) < tolerance


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("causal", [True, False])
def test_the_padded_attention_of_a_gpu_equals_a_masked_softmax(window, causal, monkeypatch):
    monkeypatch.setattr(attention, "device_kind", lambda device: "cuda")
    monkeypatch.delattr(attention, "_same_length")
    assert max(errors(attend, (20, 1, 33, 9), window, torch.float32, value_size=8, causal=causal)) < 1e-5


def test_values_may_be_narrower_than_keys():
    assert max(errors(attend, (70, 5), None, torch.bfloat16, value_size=8)) < 1e-2


def test_large_scores_keep_their_precision_in_bf16():
    assert errors(attend, (70,), None, torch.bfloat16, key_offset=100.0)[0] < 1e-2


@pytest.mark.parametrize("extra", [{"sinks": True}, {"softcap": 1.5}, {"sinks": True, "softcap": 1.5}], ids=str)
@pytest.mark.parametrize("window, causal", [(None, True), (20, True), (None, False), (20, False)])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_attention_with_sinks_or_a_cap_equals_its_formula(kind, window, causal, extra, monkeypatch):
    for module in (blockwise_attention, varlen):
        monkeypatch.setattr(module, "device_kind", lambda _: kind)
    monkeypatch.setitem(blockwise_attention.QUERIES, kind, 32)
    run = dict(lengths=(1, 33, 33, 90, 3, 21), window=window, causal=causal, value_size=8, **extra)
    assert max(errors(attend, dtype=torch.float32, **run)) < 1e-5
    assert max(errors(attend, dtype=torch.bfloat16, **run)) < 2e-2


def test_capped_attention_drops_the_same_weights_forwards_and_backwards():
    """With one-hot values, the output is the matrix of weights, and the values' gradient its transpose."""
    query, value = torch.zeros(200, 1, 8), torch.eye(200)[:, None].requires_grad_()
    row = VarlenMetadata((150, 50), torch.tensor([0, 150, 200]), 150)
    weights = attend(query, query, value, row, scale=1.0, dropout=0.25, softcap=5.0)
    after_forward = torch.get_rng_state()
    weights.backward(value.detach())
    assert torch.equal(value.grad[:, 0], weights[:, 0].T) and torch.equal(torch.get_rng_state(), after_forward)
    assert weights.count_nonzero() / (150 * 151 / 2 + 50 * 51 / 2) == pytest.approx(0.75, abs=0.02)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.elements = max(self.elements, *sizes, 0)
        return result


def test_the_memory_of_one_long_example_with_sinks_and_a_cap_grows_with_its_length():
    def elements(length):
        states, kept = torch.randn(length, 1, 8, requires_grad=True), []
        row = VarlenMetadata((length,), torch.tensor([0, length]), length)
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each)
        with LargestTensor() as largest:
            with keeping:
                output = attend(states, states, states, row, scale=0.3, softcap=5.0, sinks=torch.zeros(1))
            output.sum().backward()
        return torch.tensor([largest.elements, sum(each.numel() for each in kept)])

    assert (elements(1024) <= 2 * elements(512)).all()


def test_buckets_stay_few_and_mostly_real_beside_one_long_example():
    lengths = (*range(1, 200), 5000)
    places, shapes = VarlenMetadata(lengths, torch.tensor((0, *lengths)).cumsum(0), 5000).buckets
    assert len(places.unique()) == sum(lengths) and len(shapes) <= 6
    assert sum(rows * width for rows, width in shapes) < 1.7 * sum(lengths)
