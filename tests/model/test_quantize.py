"""`model.quantize: nf4` against bitsandbytes and peft."""

import json
import logging
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from tests.model.qlora import (
    QLORA,
    bitsandbytes,
    load_in_4_bits,
    peft,
    reference,
    round_trip,
    rounded_to_nf4,
    run,
    with_peft,
)
from tests.parallel.cases import ROWS, assert_same_run, furnish, load, make_recipe
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, count_labels, save_model, summed_loss
from tests.test_compile import counted_graphs
from trainer import BaseTrainer, UserError
from trainer.cli.main import main
from trainer.model import nf4
from trainer.model.quantize import count_parameters, quantize
from trainer.parallel.dtensor import to_local
from trainer.plan.devices import find_device
from trainer.plan.estimate import estimate

EXPORT = dict(checkpoint__save_hf_weights=True)
EAGER = dict(model__config__experts_implementation="eager")
"""torch's grouped product takes no odd sizes."""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("qlora"), "qwen3", "biases", "joined", "awkward", "mixtral", "sinks")
    for name in ("gpt2", "state_space"):
        save_model(home / name, name)
    return home


@pytest.fixture(scope="module")
def trained(home):
    return run(home, "qwen3", name="trained", data__eval=home / "rows.jsonl", **EXPORT)


def loss_of(model):
    return sum(summed_loss(model, row) for row in ROWS).item() / count_labels(ROWS)


def evaluate(capsys, folder, *words):
    assert main(["eval", str(folder), *words]) == 0
    return json.loads(capsys.readouterr().out.splitlines()[-1])["eval/loss"]


@pytest.mark.parametrize("shape", [(192, 576), (33, 7), (1, 3), (3, 6, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_shape_gets_the_values_of_bitsandbytes(monkeypatch, shape, dtype):
    monkeypatch.setattr(nf4, "BLOCKS_AT_A_TIME", 100)
    monkeypatch.setattr(nf4, "LARGEST_CALL", 600)
    dense = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    dense.view(-1)[64:128] = 0
    packed = nf4.pack(dense, dense.device)
    expected = torch.stack([round_trip(matrix) for matrix in dense.view(-1, *shape[-2:])]).view(shape)
    assert torch.equal(nf4.unpack(packed, shape[-2:], torch.float32), expected)
    assert torch.equal(nf4.unpack(packed, shape[-2:], torch.bfloat16), expected.bfloat16())
    assert torch.equal(nf4.pack(expected, dense.device), packed)


def test_it_matches_peft_on_the_layers_of_bitsandbytes(home, trained):
    assert_same_run(trained, with_peft(load_in_4_bits(home / "qwen3"), trained["start"]))
    assert len(trained["packed"]) == 2 * 7


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("gpt2", {}),
        ("mixtral", dict(train__activation_checkpointing=True)),
        pytest.param("awkward", EAGER, marks=pytest.mark.slow),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("biases", "joined", "sinks", "state_space")),
    ],
)
def test_other_kinds_of_weight_train_and_merge_as_the_plain_loop(home, tmp_path, model, changes):
    merging = dict(EXPORT, model__lora={"r": 4, "merge": True}, data__eval=home / "rows.jsonl")
    ours = run(home, model, name=tmp_path, **changes, **merging)
    assert_same_run(ours, reference(home / model, ours["start"]))
    export = tmp_path / "hf" / "latest"
    assert loss_of(load(export)) == pytest.approx(ours["records"][-1]["eval/loss"], abs=1e-4)
    assert load_file(export / "model.safetensors").keys() == load_file(home / model / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("model", "lora", "changes"),
    [
        ("gpt2", {"dora": True}, {}),
        ("mixtral", {"target_modules": ["q_proj", "experts"]}, {}),
        pytest.param("sinks", {"target_modules": ["experts"]}, EAGER, marks=pytest.mark.slow),
    ],
)
def test_dora_and_adapters_on_experts_see_the_4_bit_values(home, tmp_path, model, lora, changes):
    rounded_to_nf4(load(home / model)).save_pretrained(tmp_path / "rounded")
    settings = dict(EXPORT, **changes, model__lora={"r": 4, "merge": True, **lora}, data__eval=home / "rows.jsonl")
    ours = run(home, model, name=tmp_path / "run", **settings)
    expected = run(home, tmp_path / "rounded", name=tmp_path / "dense", **settings, model__quantize=None)
    assert ours["packed"] and not expected["packed"]
    torch.testing.assert_close(ours["weights"], expected["weights"], atol=1e-4, rtol=0)
    logged = pytest.approx(expected["records"][-1]["eval/loss"], abs=1e-4)
    assert loss_of(load(tmp_path / "run/hf/latest")) == logged


@pytest.mark.parametrize(
    ("settings", "stacks"),
    [
        (dict(model_type="llama4_text", head_dim=8, intermediate_size_mlp=48, num_local_experts=4), "experts"),
        pytest.param(
            dict(model_type="jetmoe", kv_channels=8, num_local_experts=4), "put_linear", marks=pytest.mark.slow
        ),
    ],
)
def test_experts_that_are_called_in_a_way_of_their_own_are_in_4_bits_too(home, tmp_path, caplog, settings, stacks):
    save_model(source := tmp_path / "model", **settings, router_aux_loss_coef=0.0, aux_loss_coef=0.0)
    merging = dict(EXPORT, model__lora={"r": 4, "merge": True}, data__eval=home / "rows.jsonl")
    with caplog.at_level(logging.INFO, "surefoot"):
        ours = run(home, source, name=tmp_path / "run", **merging)
    before, after = (dict(load(each).named_parameters()) for each in (source, tmp_path / "run/hf/latest"))
    names = [name for name, weight in before.items() if weight.ndim == 3]
    assert names and all(stacks in name and f"{name}_nf4" in ours["packed"] for name in names)
    for name in names:
        assert torch.equal(after[name], torch.stack([round_trip(matrix) for matrix in before[name].detach()]))
    assert loss_of(load(tmp_path / "run/hf/latest")) == pytest.approx(ours["records"][-1]["eval/loss"], abs=1e-4)
    values = round(sum(each.numel() for each in ours["packed"].values()) * 8 / 4.5)
    assert f"NF4: {values:,} of the" in caplog.text


class DenseCopies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if "dequantize_4bit" in str(function):
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_the_backward_pass_keeps_no_dense_weight(home, tmp_path, experts):
    settings = dict(QLORA, model__config__experts_implementation=experts)
    model = BaseTrainer(make_recipe(home, tmp_path, "mixtral", "", **settings)).model
    with DenseCopies() as copies:
        loss = summed_loss(model, ROWS[0])
    assert len(copies.made) >= 2 * 6 and all(each.expired() for each in copies.made)
    loss.backward()
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


def test_a_layer_follows_autocast_trains_its_bias_and_lets_its_output_be_changed_in_place():
    layer, dense = torch.nn.Linear(33, 7), torch.nn.Linear(33, 7)
    dense.load_state_dict({"weight": round_trip(layer.weight.detach()), "bias": layer.bias})
    quantize([(layer, "weight")], torch.bfloat16)
    results = []
    for each in (layer, dense):
        inputs = torch.linspace(-1, 1, 330).view(2, 5, 33).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            output = each(inputs).relu_()
        output.square().sum().backward()
        results.append((output, inputs.grad, each.bias.grad))
    torch.testing.assert_close(*results)
    assert torch.equal(layer.weight, dense.weight.bfloat16()) and count_parameters(layer) == 33 * 7 + 7


def test_bf16_rounds_as_it_does_on_dense_weights_with_the_same_values(home, tmp_path):
    rounded_to_nf4(load(home / "qwen3")).save_pretrained(tmp_path / "rounded")
    ours = run(home, "qwen3", name=tmp_path / "run", train__precision="bf16")
    expected = run(home, tmp_path / "rounded", name=tmp_path / "dense", train__precision="bf16", model__quantize=None)
    assert_identical(ours["weights"], expected["weights"])


def test_the_adapter_loads_with_peft_alone_and_each_command_gives_the_logged_loss(home, trained, tmp_path, capsys):
    logged = pytest.approx(trained["records"][-1]["eval/loss"], abs=1e-5)
    adapter, checkpoint = home / "trained/hf/latest", home / "trained/checkpoints/step_3"
    assert loss_of(peft.PeftModel.from_pretrained(load_in_4_bits(home / "qwen3"), adapter).train()) == logged
    on_dense = loss_of(peft.PeftModel.from_pretrained(load(home / "qwen3"), adapter))
    assert on_dense != logged
    for number, folder in enumerate((adapter, checkpoint)):
        assert evaluate(capsys, folder) == logged
        assert evaluate(capsys, folder, "model.quantize=null") == pytest.approx(on_dense, abs=1e-5)
        assert main(["export", "--merge", str(folder), str(tmp_path / f"merged{number}")]) == 0
        assert loss_of(load(tmp_path / f"merged{number}")) == logged
    assert evaluate(capsys, tmp_path / "merged0") == logged
    assert main(["export", "--merge", str(adapter), str(tmp_path / "original"), "model.quantize=null"]) == 0
    assert loss_of(load(tmp_path / "original")) == pytest.approx(on_dense, abs=1e-5)


def test_a_run_goes_on_from_an_adapter_and_is_told_if_its_base_is_held_otherwise(home, trained, tmp_path, caplog):
    def start_from(name, **changes):
        args = make_recipe(home, tmp_path / name, "trained/hf/latest", "", data__eval=home / "rows.jsonl", **changes)
        return BaseTrainer(args).evaluate()["eval/loss"]

    logged = pytest.approx(trained["records"][-1]["eval/loss"], abs=1e-5)
    assert start_from("same", model__quantize="nf4") == logged and "4-bit" not in caplog.text
    assert start_from("dense") != logged and "was trained on 4-bit weights" in caplog.text


def test_a_checkpoint_holds_no_base_and_refuses_another(home, trained, tmp_path):
    checkpoint = home / "trained/checkpoints/step_3"
    assert b"_nf4" not in (checkpoint / ".metadata").read_bytes()
    resuming = dict(checkpoint__load_path=checkpoint, data__eval=home / "rows.jsonl")
    with pytest.raises(UserError, match=r"model\.quantize is None, but .* was trained with 'nf4'"):
        run(home, "qwen3", name=tmp_path / "dense", **resuming, model__quantize=None)
    save_model(tmp_path / "other", "qwen3", seed=1)
    with pytest.raises(UserError, match="had other weights"):
        run(home, tmp_path / "other", name=tmp_path / "moved", **resuming)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("qwen3", dict(bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"])),
        pytest.param("gpt2", dict(bnb_4bit_quant_storage=torch.bfloat16), marks=pytest.mark.slow),
    ],
)
def test_a_source_in_4_bits_is_taken_as_it_is(home, tmp_path, caplog, model, settings):
    theirs = load_in_4_bits(home / model, **settings)
    theirs.save_pretrained(source := tmp_path / "source")
    evaluating = dict(EXPORT, data__eval=home / "rows.jsonl")
    as_dense = BaseTrainer(make_recipe(home, tmp_path / "dense", source, "", **evaluating))
    assert as_dense.evaluate()["eval/loss"] == pytest.approx(loss_of(theirs), abs=1e-5)
    assert "is stored in 4 bits, and is loaded as dense weights" in caplog.text

    ours = run(home, source, name=tmp_path / "run", **evaluating)
    assert len(ours["packed"]) == sum(isinstance(each, bitsandbytes.nn.Linear4bit) for each in theirs.modules())
    assert_same_run(ours, with_peft(theirs, ours["start"]))
    adapter = shutil.copytree(tmp_path / "run/hf/latest", tmp_path / "foreign")
    (adapter / "surefoot.json").unlink()
    assert main(["export", "--merge", str(adapter), str(merged := tmp_path / "merged")]) == 0
    assert "quantization_config" not in (merged / "config.json").read_text()
    assert load_file(merged / "model.safetensors").keys() == load_file(home / model / "model.safetensors").keys()
    assert loss_of(load(merged)) == pytest.approx(ours["records"][-1]["eval/loss"], abs=1e-4)


def test_an_adapter_on_a_4_bit_source_keeps_that_sources_dense_layers_and_its_config(home, tmp_path, caplog):
    theirs = load_in_4_bits(home / "qwen3", llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"])
    theirs.save_pretrained(source := tmp_path / "source")
    evaluating = dict(data__eval=home / "rows.jsonl")
    first = run(home, source, name=tmp_path / "run", **EXPORT, **evaluating)
    adapter, logged = tmp_path / "run/hf/latest", pytest.approx(first["records"][-1]["eval/loss"], abs=1e-5)

    def go_on(name):
        return BaseTrainer(make_recipe(home, tmp_path / name, adapter, "", **evaluating, model__quantize="nf4"))

    assert go_on("on").evaluate()["eval/loss"] == logged
    base = AutoModelForCausalLM.from_pretrained(source, config=AutoConfig.from_pretrained(adapter / "base"))
    assert loss_of(peft.PeftModel.from_pretrained(base, adapter).train()) == logged

    (adapter / "surefoot.json").unlink()
    settings = json.loads((adapter / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(home / "qwen3")
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    BaseTrainer(make_recipe(home, tmp_path / "dense", adapter, ""))
    assert "stored in 4 bits" not in caplog.text


def test_other_quantized_sources_and_damaged_ones_are_refused(home, tmp_path):
    load_in_4_bits(home / "qwen3", bnb_4bit_quant_type="fp4").save_pretrained(tmp_path / "fp4")
    with pytest.raises(UserError, match=r"Name the unquantized model\. .* only bitsandbytes' NF4"):
        run(home, tmp_path / "fp4", name=tmp_path / "first")
    load_in_4_bits(home / "qwen3").save_pretrained(tmp_path / "nf4")
    tensors = load_file(path := tmp_path / "nf4/model.safetensors")
    save_file({key: value.clone() for key, value in tensors.items() if "up_proj.weight.absmax" not in key}, path)
    with pytest.raises(UserError, match=r"lacks model\.layers\.0\.mlp\.up_proj\.weight\.absmax"):
        run(home, tmp_path / "nf4", name=tmp_path / "second")


@pytest.mark.parametrize(
    ("changes", "ranks", "message"),
    [
        (dict(model__lora=None), 1, r"needs adapters\. Set model\.lora\.r"),
        (dict(train__precision="fp8"), 1, "fp8"),
        (dict(parallel={"tensor": 2}), 2, r"Use parallel\.shard"),
    ],
)
def test_what_cannot_work_is_refused_with_no_weights_read(home, changes, ranks, message):
    with pytest.raises(UserError, match=message):
        estimate(make_recipe(home, "refused", "qwen3", "", **QLORA | changes), ranks, find_device("cpu"))


def test_a_missing_library_is_named(home, tmp_path, monkeypatch):
    nf4.levels.cache_clear()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r"model\.quantize needs bitsandbytes"):
        run(home, "qwen3", name=tmp_path)


@pytest.mark.slow
def test_a_plan_has_the_true_sizes(home):
    ranks = 2
    found = estimate(make_recipe(home, "plan", "mixtral", "", **QLORA), ranks, find_device("cpu"))
    sizes = {name: weight.numel() for name, weight in load(home / "mixtral").named_parameters()}
    packed = sum(size for name, size in sizes.items() if "_proj" in name)
    assert found.parameters == sum(sizes.values()) + found.trained_parameters
    expected = (packed * 4.5 / 8 + (found.parameters - packed) * 4) / ranks
    assert found.weight_bytes_per_rank == pytest.approx(expected, rel=0.01)


BF16 = dict(EAGER, train__precision="bf16", train__exact=True, optimizer__name="adamw", checkpoint__save_steps=1)


def on_two_ranks(home):
    results = {
        "dense": run(home, "qwen3", "shard2", **EXPORT, model__lora={"r": 4, "merge": True}),
        "awkward": run(home, "awkward", "shard2", **EAGER, train__keep_gathered=False),
        "experts": run(home, "mixtral", "expert2", train__keep_gathered=False),
        "replicas": run(home, "qwen3", "replicate2"),
        "context": run(home, "qwen3", "context2"),
        "exact": run(home, "awkward", "shard2", "exact", **BF16),
    }
    trainer = BaseTrainer(make_recipe(home, "held", "qwen3", "shard2", **QLORA, train__precision="bf16"))
    block = trainer.blocks[0]
    layer = block.mlp.up_proj.base_layer
    with pytest.raises(RuntimeError, match="full_weight"):
        layer.weight.sum()
    results["held"] = [to_local(layer.weight_nf4).nbytes, tuple(layer.weight.shape), layer.weight.dtype]
    results["full_weight"] = layer.full_weight()
    block.unshard()
    return results | {"gathered": layer.weight_nf4.nbytes}


@pytest.mark.slow
def test_two_ranks_hold_half_of_the_same_bytes_and_match_the_plain_loop(home, trained):
    results = run_on_ranks(2, on_two_ranks, home)[0]
    expected = with_peft(load_in_4_bits(home / "qwen3"), trained["start"])
    for name in ("dense", "replicas", "context"):
        assert_same_run(results[name], expected)
        assert_identical(results[name]["packed"], trained["packed"])
    for name, model in (("awkward", "awkward"), ("experts", "mixtral")):
        assert_same_run(results[name], reference(home / model, results[name]["start"]))
    assert loss_of(load(home / "qwen3-shard2/hf/latest")) == pytest.approx(
        trained["records"][-1]["eval/loss"], abs=1e-4
    )
    assert results["gathered"] == 48 * 32 * 4.5 / 8
    assert results["held"] == [results["gathered"] / 2, (48, 32), torch.bfloat16]
    assert torch.equal(results["full_weight"], rounded_to_nf4(load(home / "qwen3")).model.layers[0].mlp.up_proj.weight)

    resumed = run(home, "awkward", name="resumed", **BF16, checkpoint__load_path=home / "exact/checkpoints/step_1")
    for part in ("weights", "packed"):
        assert_identical(resumed[part], results["exact"][part])


@pytest.mark.slow
def test_layers_share_one_compiled_graph_that_gives_the_same_results():
    with counted_graphs() as graphs:
        compiled = torch.compile(lambda layer, inputs: layer(inputs), fullgraph=True)
        for layer in (torch.nn.Linear(33, 7), torch.nn.Linear(33, 7)):
            quantize([(layer, "weight")], torch.float32)
            inputs = torch.linspace(-1, 1, 330).view(10, 33).requires_grad_()
            outputs = compiled(layer, inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias)
            torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), inputs)) for each in outputs))
    assert len(graphs) == 1


def test_it_generates_as_transformers_calls_it_and_with_its_adapters_off(home, tmp_path):
    trainer = BaseTrainer(make_recipe(home, tmp_path, "mixtral", "", **QLORA))
    trainer.train()
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
    settings = dict(attention_mask=(ids > 0).long(), max_new_tokens=6, do_sample=False, pad_token_id=0)
    expected = rounded_to_nf4(load(home / "mixtral")).generate(ids, **settings)
    with trainer.lora.switched_off(), torch.inference_mode():
        assert torch.equal(trainer.model.generate(ids, **settings), expected)
