"""Runs with adapters on experts and with DoRA, and peft's plain loop from the same start."""

import peft
import torch

from tests.parallel.cases import ROWS, load, make_recipe, plain_loop
from tests.runs import weights_of
from trainer import BaseTrainer

IDS = torch.tensor([ROWS[0]["input_ids"]])
BOTH = ["gate_up_proj", "down_proj"]
EXPERTS = (
    dict(r=3, alpha=5, target_modules=["q_proj", "experts"]),
    dict(r=3, lora_alpha=5, target_modules=["q_proj"], target_parameters=BOTH),
)
DORA = (dict(r=3, alpha=5, dora=True), dict(r=3, lora_alpha=5, target_modules="all-linear", use_dora=True))
"""Each is our recipe's section, and peft's config for the same."""


def run(home, name, model, layout, lora, **changes):
    """Leaves the adapter as it starts in `start`, and the trained one in `hf/latest`."""
    changes = {"checkpoint__save_hf_weights": True, **changes}
    trainer = BaseTrainer(make_recipe(home, name, model, layout, model__lora=dict(lora), **changes))
    if not trainer.resume_from:
        trainer.export(home / f"{name}-start")
    trainer.train()
    return {"weights": weights_of(trainer), "records": list(trainer.state.log_history)}


def peft_loop(home, name, model, settings, base=None):
    """peft makes the adapter itself, and is given only our random A. Returns its model and its records."""
    theirs = peft.get_peft_model(base or load(home / model), peft.LoraConfig(**settings))
    start = peft.load_peft_weights(str(home / f"{name}-start"), device="cpu")
    shapes = {key: value.shape for key, value in peft.get_peft_model_state_dict(theirs).items()}
    assert {key: value.shape for key, value in start.items()} == shapes
    peft.set_peft_model_state_dict(theirs, {key: value for key, value in start.items() if ".lora_A." in key})
    return theirs, plain_loop(theirs)["records"]


def assert_matches_peft(home, name, ours, theirs, records, tolerance=1e-4):
    logged = [{key: record.get(key, 0.0) for key in records[0]} for record in ours["records"]]
    torch.testing.assert_close(logged, records, atol=tolerance, rtol=0)
    exported = peft.load_peft_weights(str(home / name / "hf/latest"), device="cpu")
    torch.testing.assert_close(exported, peft.get_peft_model_state_dict(theirs), atol=tolerance, rtol=0)
    assert all(value.any() for value in exported.values())


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours.eval()(IDS).logits, theirs.eval()(IDS).logits, atol=1e-4, rtol=0)
