"""Every family and kind of data: trained exactly on two ranks, and replayed on one process."""

import pytest

from examples import own_model
from tests.generation.inputs import HERE
from tests.ranks import run_on_ranks
from tests.replay.replaying import replay
from tests.runs import At, recipe
from tests.tasks.inputs import write_inputs
from trainer.tasks import build_trainer

pytestmark = pytest.mark.slow

CASES = {
    "packing": dict(data__packing=True, train__global_batch_size=2),
    "stream": dict(data__streaming=True),
    "workers_bf16": dict(data__num_workers=1, train__precision="bf16"),
    "lora": dict(model__lora__r=2, model__lora__dropout=0.2),
    "muon": dict(optimizer__name="muon"),
    "classifier": dict(trainer="sequence_classification", model="bert", data__columns={"text": "prompt"}),
    "distillation": dict(trainer="distillation"),
    "dpo": dict(trainer="dpo"),
    "grpo": dict(trainer="grpo", task__rewards={"n": f"{HERE}:length"}, generation__max_new_tokens=6),
    "vision": dict(trainer="vision_language", model="idefics3", data="pictured.jsonl", data__max_seq_len=256),
    "own_model": dict(trainer=f"{own_model.__file__}:ConvTrainer", model=None),
}


def recipe_of(home, name):
    settings = dict(train__exact=True, train__global_batch_size=3, train__max_steps=4, checkpoint__save_steps=2)
    settings |= CASES[name]
    model, data = settings.pop("model", "tied"), settings.pop("data", "rows.jsonl")
    settings |= {"model__tokenizer": None} if model else {"model__config": {}}
    if name == "distillation":
        settings["task__teacher"] = home / "teacher"
    return recipe(home / "runs" / name, home / data, model and home / model, **settings)


def train_all(home):
    """The rows of each one's steps 2 and 4."""
    origins = {name: [] for name in CASES}
    for name, seen in origins.items():
        note = [At("on_step_end", step, lambda t, seen=seen: seen.append(t.step.gather_origins())) for step in (2, 4)]
        build_trainer(recipe_of(home, name), note).train()
    return origins


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("families")
    write_inputs(home)
    return home, run_on_ranks(2, train_all, home)[0]


@pytest.mark.parametrize("name", CASES)
def test_the_steps_are_confirmed_and_their_rows_listed(trained, name):
    home, origins = trained
    for step, rows in zip((2, 4), origins[name], strict=True):  # from the initial weights, and from a checkpoint
        outcome = replay(recipe_of(home, name), step)
        assert outcome.is_bitwise, outcome.text
        assert sorted(origin for _, _, origin in outcome.examples) == sorted(rows)
