"""LoRA on stacked experts. peft gives the expected values."""

import json
import logging

import peft
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

from tests.model.lora_cases import BOTH, EXPERTS, IDS, assert_matches_peft, assert_same_logits, peft_loop, run
from tests.model.test_adapters import merge, save_adapter
from tests.parallel.cases import furnish, load, make_recipe, plain_loop
from tests.runs import save_model
from trainer import BaseTrainer, UserError
from trainer.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("experts"), "mixtral", "qwen3_moe", "sinks")
    save_model(home / "shared", "qwen3_moe", model_type="qwen2_moe", shared_expert_intermediate_size=8)
    return home


def build(home, model, name="unused", **changes):
    return BaseTrainer(make_recipe(home, name, model, "", **changes))


def adapted(home, model, patterns, **changes):
    """What has an adapter in the second block, with its rank."""
    weights = build(home, model, model__lora__target_modules=patterns, **changes).model.model.layers[1]
    names = {name: each for name, each in weights.named_parameters() if "lora_A" in name}
    return {name.split(".lora_A.")[0].replace("lora_A_", ""): each.shape[-2] for name, each in names.items()}


@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        ("sinks", None),
        pytest.param("mixtral", None, marks=slow),
        pytest.param("qwen3_moe", None, marks=slow),
        pytest.param("qwen3_moe", "eager", marks=slow),
        pytest.param("sinks", "eager", marks=slow),
    ],
)
def test_a_run_is_pefts_and_its_adapter_loads_merges_and_is_scored(home, tmp_path, capsys, model, kernel):
    name, config = f"{model}-{kernel}", {"experts_implementation": kernel} if kernel else {}
    ours = run(home, name, model, "", EXPERTS[0], model__config=config, data__eval=home / "rows.jsonl")
    theirs, records = peft_loop(home, name, model, EXPERTS[1])
    assert_matches_peft(home, name, ours, theirs, records)
    adapter = home / name / "hf/latest"
    assert_same_logits(peft.PeftModel.from_pretrained(load(home / model), adapter), theirs)
    assert_same_logits(hf.AutoModelForCausalLM.from_pretrained(adapter), theirs)
    assert_same_logits(merge(adapter, tmp_path / "merged"), theirs)
    capsys.readouterr()
    assert main(["eval", str(adapter)]) == 0
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert scores["eval/loss"] == pytest.approx(ours["records"][-1]["eval/loss"], abs=1e-5)


@slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3_moe", dict(target_modules="all-linear")),  # with the routers, and twice the rank on gate_up_proj
        ("mixtral", dict(target_modules=[], target_parameters=["layers.0.mlp.experts.gate_up_proj", "down_proj"])),
        ("sinks", dict(target_parameters=BOTH, target_modules=[], use_rslora=True, rank_pattern={"down_proj": 2})),
    ],
)
def test_pefts_adapter_merges_and_trains_on(home, tmp_path, model, settings):
    theirs = save_adapter(tmp_path / "adapter", load(home / model), **settings)
    assert_same_logits(merge(tmp_path / "adapter", tmp_path / "merged"), theirs)
    name = f"continued-{model}"
    ours = run(home, name, tmp_path / "adapter", "", {})
    assert_matches_peft(home, name, ours, theirs, plain_loop(theirs.train())["records"])
    assert_same_logits(peft.PeftModel.from_pretrained(load(home / model), home / name / "hf/latest"), theirs)


@slow
def test_the_names_in_models_files_give_the_adapter_that_they_give_in_peft(home):
    names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    ours = run(home, "names", "qwen3_moe", "", dict(r=2, alpha=3, target_modules=names))
    theirs, records = peft_loop(home, "names", "qwen3_moe", dict(r=2, lora_alpha=3, target_modules=names))
    assert_matches_peft(home, "names", ours, theirs, records)
    assert_same_logits(peft.PeftModel.from_pretrained(load(home / "qwen3_moe"), home / "names/hf/latest"), theirs)


def test_a_pattern_that_matches_a_linear_layer_leaves_the_experts_out_and_says_how_to_have_them(home, caplog):
    shared, both = {"mlp.shared_expert.down_proj": 8}, {f"mlp.experts.{name}": 8 for name in BOTH}
    with caplog.at_level(logging.INFO, "surefoot"):
        assert adapted(home, "shared", ["down_proj"]) == shared
        assert "leaves out the stacked experts" in caplog.text and "[down_proj, experts]" in caplog.text
        caplog.clear()
        assert adapted(home, "shared", ["down_proj", "experts"]) == shared | both
        assert "leaves out" not in caplog.text


@slow
def test_patterns_choose_among_the_stacks(home, caplog):
    both = {f"mlp.experts.{name}": 8 for name in BOTH}
    with caplog.at_level(logging.INFO, "surefoot"):
        dense = adapted(home, "shared", [])
    assert "[all-linear, experts]" in caplog.text and not dense.keys() & both.keys()
    assert adapted(home, "shared", ["all-linear", "experts"]) == dense | both
    assert adapted(home, "shared", BOTH) == both | {"mlp.shared_expert.down_proj": 8}
    assert adapted(home, "shared", ["experts.down_proj"]) == {"mlp.experts.down_proj": 8}
    assert adapted(home, "mixtral", ["w1", "w2", "w3"]) == both | {"mlp.experts.gate_up_proj": 16}
    assert adapted(home, "mixtral", ["experts"], model__freeze=["layers.1"]) == {}


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (dict(target_modules=["up_proj"]), "gate_proj and up_proj, which are one weight. Name both, or gate_up_proj"),
        (dict(target_modules=["expert"]), "no linear layer or stack of experts .* Did you mean experts"),
        (dict(target_modules=["experts"], dropout=0.1), "model.lora.dropout cannot go with adapters on stacked"),
        (dict(target_modules=["experts"], dora=True), "model.lora.dora cannot go with adapters on stacked"),
    ],
)
def test_what_cannot_work_is_refused(home, lora, message):
    with pytest.raises(UserError, match=message):
        build(home, "mixtral", model__lora=lora)


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.shapes.add(tuple(sorted(result.shape)))
        return result


def test_no_tensor_of_a_stacks_size_is_made_and_switched_off_it_is_the_base(home):
    trainer = build(home, "mixtral", "sizes", model__lora=EXPERTS[0])
    trainer.train()
    with NewTensors() as made:
        trainer.model(IDS).logits.sum().backward()
    assert (4, 8, 96) in made.shapes and not made.shapes & {(4, 32, 96), (4, 32, 48)}
    base = load(home / "mixtral")
    assert not torch.allclose(trainer.model(IDS).logits, base(IDS).logits, atol=1e-3)
    with trainer.lora.switched_off():
        assert_same_logits(trainer.model, base)
