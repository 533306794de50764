"""Tiny models, short runs of them in a layout, and the plain loop that those must match."""

import functools
import json
import os

import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from tests.forward.reference import alone
from tests.runs import PLAIN_SGD, count_labels, recipe, save_model, weights_of, write_rows
from trainer import BaseTrainer
from trainer.parallel.dtensor import to_local

# Three steps. No number of ranks divides a batch. The last has one row, so that some ranks run a spare batch, and that
# row has two tokens, so that some ranks get no token or no target of it.
ROWS, BATCH = [*write_rows(os.devnull, 6, alike=3), {"input_ids": [7, 63], "labels": [-100, 63]}], 3
# No number of ranks divides this vocabulary either. The padding token, which gets no gradient, is in its second half.
ODD = dict(vocab_size=67, pad_token_id=40)
_CHUNKED = dict(head_dim=8, attention_chunk_size=20, moe_layers=[], router_aux_loss_coef=0.0, intermediate_size_mlp=48)
MODELS = {
    "tied": ("tied", ODD),
    "qwen3": ("qwen3", {}),
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", ODD),
    "biases": ("head_bias", dict(ODD, num_key_value_heads=4)),
    "capped": ("capped_logits", ODD),
    "joined": ("llama", dict(ODD, model_type="phi3")),
    "sinks": ("sinks", {}),
    # Each token goes to every expert, so that rounding in bf16 cannot change its route.
    "all_experts": ("mixtral", dict(num_experts_per_tok=4)),
    "one_expert": ("mixtral", dict(num_experts_per_tok=1, router_aux_loss_coef=0.0)),
    # Nearly nothing here divides evenly, and it has fewer experts than four ranks.
    "awkward": (
        "qwen3_moe",
        dict(ODD, hidden_size=33, intermediate_size=46, moe_intermediate_size=6, num_experts=2, mlp_only_layers=[0]),
    ),
    "padded": ("llama", dict(ODD, model_type="llama4_text", **_CHUNKED)),
}


def furnish(home, *models):
    (home / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for name in models:
        save_model(home / name, MODELS[name][0], **MODELS[name][1])
    return home


def degrees(layout):
    """`tensor2-shard2` as the recipe's section."""
    return {part[:-1]: int(part[-1]) for part in layout.split("-") if part}


def make_recipe(home, name, model, layout, **changes):
    common = dict(train__global_batch_size=BATCH, checkpoint__save_hf_weights=False, logging__report_throughput=False)
    settings = {**PLAIN_SGD, **common, "parallel": degrees(layout), **changes}
    return recipe(home / name, home / "rows.jsonl", model and home / model, **settings)


def run(home, model, layout, name=None, *, save=False, kind=BaseTrainer, **changes):
    """Train, and return the weights, the records, and each weight's placements and local shape."""
    trainer = kind(make_recipe(home, name or f"{model}-{layout}", model, layout, **changes))
    if not save:
        trainer.run.saves.save = lambda background: None
    trainer.train()
    parts = {name: (placements(p), tuple(to_local(p).shape)) for name, p in trainer.model.named_parameters()}
    return {"weights": weights_of(trainer), "records": list(trainer.state.log_history), "parts": parts}


def placements(tensor):
    if not isinstance(tensor, DTensor):
        return {}
    pairs = zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True)
    return {name: None if placement.is_replicate() else placement.dim for name, placement in pairs}


def load(folder):
    eager = dict(attn_implementation="eager", experts_implementation="eager")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **eager).train()


def plain_loop(model, optimizer=None):
    """Each example alone through transformers' own forward pass, with its own balance loss."""
    optimizer, logged = optimizer or torch.optim.SGD(model.parameters(), lr=0.1), []
    for start in range(0, len(ROWS), BATCH):
        batch = ROWS[start : start + BATCH]
        terms = zip(*(alone(model, row) for row in batch), strict=True)
        loss, balance = (sum(each) / count_labels(batch) for each in terms)
        (loss + balance).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        tokens = sum(len(row["input_ids"]) for row in batch)
        logged.append(dict(loss=loss.item(), balance_loss=balance.item(), grad_norm=norm.item(), tokens=tokens))
    return {"weights": {name: p.detach() for name, p in model.named_parameters()}, "records": logged}


@functools.cache
def reference(folder):
    return plain_loop(load(folder))


def assert_same_run(ours, expected, tolerance=1e-4):
    logged = [{key: record.get(key, 0.0) for key in expected["records"][0]} for record in ours["records"]]
    torch.testing.assert_close(logged, expected["records"], atol=tolerance, rtol=0)
    torch.testing.assert_close(ours["weights"], expected["weights"], atol=tolerance, rtol=0)
