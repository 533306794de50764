import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile

from examples import own_model
from tests.architectures import ARCHITECTURES, build
from tests.ranks import run_on_ranks
from tests.runs import lines, recipe, write_rows
from tests.tasks.inputs import write_inputs
from trainer import UserError, build_trainer, load_config
from trainer.cli.main import main
from trainer.config import to_yaml
from trainer.config.extras import missing_extra
from trainer.plan.devices import find_device
from trainer.plan.estimate import estimate

ROOT = Path(__file__).parents[2]
CPU, H100 = find_device("cpu"), find_device("H100")
SMALL = dict(ARCHITECTURES["llama"], hidden_size=128, intermediate_size=384, vocab_size=4096)
SMALL_PARAMETERS = 2 * 4096 * 128 + 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 384 + 2 * 128) + 128


def small(folder, data="absent.jsonl", **changes):
    return recipe(folder / "run", folder / data, **{"model__config": SMALL, **changes})


def command(args, folder, capsys, *words):
    (folder / "recipe.yaml").write_text(to_yaml(args))
    code = main(["plan", "--config", str(folder / "recipe.yaml"), *words])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return printed.out


def measure_peak(args):
    """Of a real run, as the allocator reports it to torch's profiler."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        build_trainer(args).train()
    events, waiting = [], list(profiler.profiler.kineto_results.experimental_event_tree())
    while waiting:
        event = waiting.pop()
        waiting += event.children
        if event.tag == _EventType.Allocation:
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    live, peak = {}, 0
    for _, start, size in sorted(events):
        # The profiler misses what gloo's threads free. Such a block is gone once its addresses are given out again.
        live = {at: held for at, held in live.items() if at + held <= start or at >= start + abs(size)}
        if size > 0:
            live[start] = size
            peak = max(peak, sum(live.values()))
    return peak


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {"train__precision": "bf16", "train__micro_batch_size": 4}), (2, {"train__activation_checkpointing": True})],
)
def test_the_estimate_is_within_15_percent_of_a_real_runs_peak(tmp_path, ranks, changes):
    write_rows(tmp_path / "rows.jsonl", count=80, longest=64)
    quiet = dict(logging__report_throughput=False, checkpoint__save_hf_weights=False)
    args = small(tmp_path, "rows.jsonl", train__global_batch_size=32, train__max_steps=4, **quiet, **changes)
    args.model.config["vocab_size"] = 1024  # so that one buffer which gloo frees late is a small part of the peak
    found = estimate(args, ranks, CPU)
    assert not (tmp_path / "run").exists()
    measured = measure_peak(args) if ranks == 1 else max(run_on_ranks(ranks, measure_peak, args))
    print(f"estimated {found.peak_bytes_per_rank}, measured {measured}")
    assert found.peak_bytes_per_rank == pytest.approx(measured, rel=0.15)
    assert (found.steps, found.tokens) == (4, sum(each["tokens"] for each in lines(tmp_path / "run/metrics.jsonl")))
    shards = sum(file.stat().st_size for file in (tmp_path / "run/checkpoints/step_4").glob("*.distcp"))
    assert found.checkpoint_bytes == pytest.approx(shards, rel=0.05)


def test_a_model_far_beyond_this_machine_is_sized_without_data_tokenizer_or_callbacks(tmp_path, capsys):
    wide = dict(SMALL, hidden_size=32768, intermediate_size=131072, num_attention_heads=256, num_hidden_layers=1)
    args = small(tmp_path, model__config=wide, model__tokenizer=None, train__precision="auto", train__max_steps=10)
    args.callbacks = {"mine": {"_target_": "not_importable:Callback"}}
    [line] = command(args, tmp_path, capsys, "--world-size", "64", "--device", "h100", "--json").splitlines()
    found = json.loads(line)
    with torch.device("meta"):
        count = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**wide)).num_parameters()
    assert found["parameters"] == count > 15e9
    for part, each in (("weight", 4), ("gradient", 4), ("optimizer", 8)):
        assert found[f"{part}_bytes_per_rank"] == pytest.approx(each * count / 64, rel=1e-3)
    assert found["peak_bytes_per_rank"] > 2 * count  # its one block is gathered whole
    assert (found["precision"], found["tokens"]) == ("bf16", 10 * 4 * 64)
    assert "absent.jsonl" in found["assumed"][0] and "mine" in found["not_modelled"][-1]


def test_on_a_gpu_attention_keeps_no_scores_even_with_dropout(tmp_path):
    def activations(length):
        config = dict(SMALL, attention_dropout=0.1, max_position_embeddings=8192)
        args = small(tmp_path, model__config=config, data__max_seq_len=length, train__precision="auto")
        args.train.global_batch_size = 8192 // length
        return estimate(args, 1, H100)

    short, long = activations(512), activations(8192)
    assert short.tokens_per_pass == long.tokens_per_pass == 8192
    assert long.activation_bytes_per_rank == pytest.approx(short.activation_bytes_per_rank, rel=0.01)
    assert (long.steps, long.tokens) == (None, None)


def test_attentions_backward_pass_counts_its_own_buffers_and_more_if_it_is_deterministic(tmp_path):
    def peak(**changes):
        config = dict(SMALL, vocab_size=64, num_hidden_layers=1, max_position_embeddings=2**16)
        args = small(tmp_path, model__config=config, data__max_seq_len=2**16, train__precision="auto", **changes)
        args.train.global_batch_size = 1
        return estimate(args, 1, H100).peak_bytes_per_rank

    sums = 132 // 4 * 4 * 2**16 * 128  # An fp32 gradient of the queries for each 4 multiprocessors, one a head.
    assert peak() < sums < peak(debug__deterministic=True)


def test_the_advice_for_a_run_that_does_not_fit_makes_it_fit(tmp_path, capsys):
    args = small(tmp_path, train__global_batch_size=64)
    text = command(args, tmp_path, capsys, "--device", "0.04GiB")
    assert "does not fit" in text
    advice = next(line for line in text.splitlines() if " fits " in line).partition(" with ")[2].split()
    assert advice == ["train.micro_batch_size=1"]
    assert "It fits" in command(args, tmp_path, capsys, "--device", "0.04GiB", *advice)


def test_weights_that_crowd_a_device_get_more_ranks_or_lora(tmp_path, capsys):
    assert 16 * SMALL_PARAMETERS > 0.02 * 2**30
    found = json.loads(
        command(small(tmp_path, train__precision="auto"), tmp_path, capsys, "--device=0.02GiB", "--json")
    )
    assert found["fits"] is False
    assert [each["changes"] for each in found["advice"] if each["fits"]] == [["--world-size 2"], ["model.lora.r=16"]]


@pytest.mark.slow
def test_long_sequences_get_checkpointing_and_offloading_with_the_hosts_share(tmp_path, capsys):
    config = dict(SMALL, vocab_size=64, num_hidden_layers=8, max_position_embeddings=65536)
    args = small(tmp_path, model__config=config, data__max_seq_len=65536, train__precision="auto")
    args.train.global_batch_size = 1
    text = command(args, tmp_path, capsys, "--device", "0.33GiB")
    advice = next(line for line in text.splitlines() if " fits " in line).partition(" with ")[2].split()
    assert advice == ["train.activation_checkpointing=true", "train.offload=[activations]"]
    assert "Each rank pins 128.0 MiB" in text and "new run" not in text  # 8 inputs of 65,536 x 128 in bf16
    followed = command(args, tmp_path, capsys, "--device", "0.33GiB", *advice)
    assert "It fits" in followed and "on the host    128.0 MiB" in followed


@pytest.mark.slow
def test_qlora_of_llama_8b_fits_80000_tokens_in_24_gib():
    if problem := missing_extra("bitsandbytes", "bitsandbytes"):
        pytest.skip(problem)
    changes = ["model.name_or_path=null", "model.tokenizer=bytes", "train.global_batch_size=1"]
    found = estimate(load_config(ROOT / "configs/long_context.yaml", changes), 1, find_device("24GiB"))
    assert found.parameters - found.trained_parameters == 8_030_261_248
    assert found.peak_bytes_per_rank < 16 * 2**30
    assert found.host_bytes_per_rank == pytest.approx(2 * 80_000 * 4096 * 32, rel=0.03)


@pytest.mark.slow
def test_advice_says_which_changes_make_it_another_run(tmp_path, capsys):
    def advice(device, **changes):
        config = dict(SMALL, vocab_size=64, num_hidden_layers=2, hidden_size=4096, intermediate_size=16384)
        args = small(tmp_path, model__config=config, data__max_seq_len=8, train__precision="auto", **changes)
        found = json.loads(command(args, tmp_path, capsys, "--device", device, "--json"))["advice"]
        return {" ".join(each["changes"]): each["needs_new_run"] for each in found if each["fits"]}

    whole = advice("8GiB")  # 503 million weights of 18 bytes
    assert whole["train.offload=[optimizer]"] == [] and whole["optimizer.name=adamw_8bit"] == ["optimizer.name"]
    assert advice("0.8GiB", model__lora={"r": 2})["model.quantize=nf4"] == ["model.quantize"]


def test_lora_on_a_gated_model_trains_and_saves_only_its_adapters(tmp_path):
    args = small(tmp_path, model__lora={"r": 4, "target_modules": ["q_proj"]}, train__precision="bf16")
    args.model = replace(args.model, name_or_path=str(tmp_path), tokenizer=None)
    found, adapters = estimate(args, 1, H100), 2 * 2 * 4 * 128
    assert (found.parameters, found.trained_parameters) == (SMALL_PARAMETERS + adapters, adapters)
    assert found.weight_bytes_per_rank == pytest.approx(2 * SMALL_PARAMETERS + 6 * adapters, rel=1e-3)
    assert (found.checkpoint_bytes, found.export_bytes) == (pytest.approx(12 * adapters, rel=1e-3), 4 * adapters)


def test_experts_layers_and_tokens_can_all_be_divided(tmp_path):
    parallel = {"replicate": 2, "expert": 2, "tensor": 2, "context": 2}
    found = estimate(small(tmp_path, model__config=ARCHITECTURES["mixtral"], parallel=parallel), 16, H100)
    assert found.layout == {**parallel, "shard": 1}
    assert found.gradient_bytes_per_rank == pytest.approx(4 * build("mixtral").num_parameters() / 8, rel=0.1)
    assert "Every expert gets as many tokens." in found.assumed


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_inputs(folder)
    for weights in folder.glob("*/*.safetensors"):
        weights.unlink()
    return folder


@pytest.mark.parametrize(
    ("trainer", "model", "data", "models"),
    [
        ("dpo", "tied", "absent.jsonl", 2),
        ("sequence_classification", "bert", "absent.jsonl", 1),
        ("vision_language", "idefics3", "pictured.jsonl", 1),
        (f"{own_model.__file__}:ConvTrainer", "tied", "rows.jsonl", 1),
    ],
)
def test_other_families_are_planned_without_their_weights(home, tmp_path, trainer, model, data, models):
    length = 256 if model == "idefics3" else 64
    args = recipe(tmp_path, home / data, home / model, trainer=trainer, model__tokenizer=None, data__max_seq_len=length)
    found = estimate(args, 1, CPU)
    buffers = 2 * 512 * 8 if model == "bert" else 0  # an id for each position, twice
    assert found.weight_bytes_per_rank == pytest.approx(4 * models * found.parameters + buffers, rel=0.01)
    assert found.peak_bytes_per_rank > found.state_bytes


def test_mistakes_name_the_way_out(tmp_path):
    with pytest.raises(UserError, match="Write cpu, b200"):
        find_device("h1000")
    with pytest.raises(UserError, match="the a100 has no fp8"):
        estimate(small(tmp_path, train__precision="fp8"), 1, find_device("a100"))
    with pytest.raises(UserError, match="multiple of 2"):
        estimate(small(tmp_path, parallel__tensor=2), 3, H100)
    with pytest.raises(UserError, match=r"config\.json as model\.config"):
        estimate(recipe(tmp_path / "run", "absent.jsonl", tmp_path), 1, H100)
