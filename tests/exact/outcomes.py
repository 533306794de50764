"""All that a run must have in common with another one to be the same run."""

import hashlib

import torch

from trainer.check.observer import TIMED
from trainer.parallel.dtensor import full_tensor


def bits(tensor):
    return hashlib.sha256(full_tensor(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()[:12]


def outcome(trainer):
    """All ranks call this together."""
    found = {}
    with trainer.parallel_model.sharded() as model:
        for name, weight in model.named_parameters():
            found[name] = bits(weight)
            for key, value in sorted(trainer.optimizer.state.get(weight, {}).items()):
                found[f"{name}/{key}"] = bits(value) if isinstance(value, torch.Tensor) else value
    for record in trainer.state.log_history:
        found |= {f"step {record['step']}/{key}": x for key, x in record.items() if not key.startswith(TIMED)}
    return found | {"digest": trainer.train_module.last_result.digest}


def differences(ours, theirs):
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
