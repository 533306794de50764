"""Examples, and what an untouched model makes of each of them alone."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.architectures import VOCABULARY

LENGTHS = (9, 33, 33, 1, 26, 5)


def make_examples(lengths=LENGTHS, seed=0):
    """The first third of each is a prompt, and some later tokens are not learnt either."""
    random = np.random.default_rng(seed)
    examples = []
    for length in lengths:
        ids = random.integers(3, VOCABULARY, length)
        labels = np.where((np.arange(length) < length // 3) | (random.random(length) < 0.2), -100, ids)
        examples.append({"input_ids": ids, "labels": labels})
    return examples


def alone(model, example, **inputs):
    """The example's summed cross-entropy, and its balance loss as the design weights it."""
    ids, labels = torch.tensor(example["input_ids"])[None], torch.tensor(example["labels"])[1:]
    coefficient = getattr(model.config, "router_aux_loss_coef", 0)
    output = model(input_ids=ids, use_cache=False, **inputs, **({"output_router_logits": True} if coefficient else {}))
    loss = F.cross_entropy(output.logits[0, :-1].float(), labels, reduction="sum")
    return loss, coefficient * output.aux_loss * (labels != -100).sum() if coefficient else torch.zeros(())


def train_alone(model, examples):
    """Leave the gradients in `model`, and return the two sums."""
    loss, balance = (sum(parts) for parts in zip(*(alone(model, example) for example in examples), strict=True))
    (loss + balance).backward()
    return loss.detach(), balance.detach()


def train_batches(forward, batches):
    sums = torch.zeros(2)
    for batch in batches:
        loss = forward.loss(batch)
        parts = torch.stack([loss.total, loss.penalties.get("balance_loss", torch.zeros(()))])
        parts.sum().backward()
        sums += parts.detach()
    return tuple(sums)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    largest = max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        # A key's bias has no true gradient, only rounding: hence the floor.
        assert (actual[name] - gradient).abs().max() <= tolerance * max(gradient.abs().max(), 0.01 * largest), name


def checkpoint_blocks(model):
    for block in model.base_model.layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
