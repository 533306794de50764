"""What a pass asks of a GPU, counted on the simulated accelerator, and how Surefoot chooses its device."""

import json
import logging
import random
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers as hf

from callbacks import Callback
from tests import simulated_device
from tests.architectures import build
from tests.forward.reference import make_examples
from tests.ranks import run_on_ranks
from tests.runs import recipe, save_model, write_rows
from tests.tasks.inputs import new_tokenizer
from trainer import UserError, build_trainer, device
from trainer.dry_run import DryRun
from trainer.forward import CausalForward, collate_tokens, kernel
from trainer.forward.flash_attention import flash_works
from trainer.parallel.distributed import DistContext
from trainer.step.micro_batches import micro_batch_tokens
from trainer.transfer import to_device

LENGTHS = {"short": [5, 9, 14, 7] * 4, "equal": [12] * 16, "one long": [400] + [5, 9, 14] * 5}


class PassCounter(Callback):
    """The operations of the second step's first pass, from its batch's copy to the device to its last gradient."""

    def __init__(self):
        super().__init__()
        self.stack, self.counts = ExitStack(), None

    def on_step_begin(self, state, **kwargs):
        if state.global_step == 1:
            self.counts = self.stack.enter_context(simulated_device.counting())

    def on_substep_end(self, state, **kwargs):
        self.stack.close()


def count_pass(home, name, data, model, **changes):
    counter = PassCounter()
    settings = dict(train__precision="bf16", train__max_steps=2, checkpoint__save_hf_weights=False, **changes)
    trainer = build_trainer(recipe(home / name, data, model, **settings), [counter])
    trainer.run.saves.save = lambda background: None
    trainer.train()
    return counter.counts.operations


def count_llama(home):
    write_rows(home / "rows.jsonl", 8, alike=0)
    return count_pass(home, "llama-run", home / "rows.jsonl", save_model(home / "llama", num_hidden_layers=30))


def count_distilbert(home):
    """Ours and plain transformers', whose model is all in bf16 and so has no casts."""
    config = hf.DistilBertConfig(vocab_size=258, dim=32, hidden_dim=48, n_heads=4, pad_token_id=257)
    hf.DistilBertModel(config).save_pretrained(home / "bert")
    new_tokenizer().save_pretrained(home / "bert")
    plain = hf.DistilBertForSequenceClassification(config).to("sim", torch.bfloat16).train()
    counts, draw = {}, random.Random(0)
    for name, lengths in LENGTHS.items():
        rows = [{"text": "".join(draw.choices("abc", k=n)), "label": "ab"[at % 2]} for at, n in enumerate(lengths)]
        (home / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = dict(trainer="sequence_classification", train__global_batch_size=16, data__max_seq_len=512)
        ours = count_pass(home, name, home / f"{name}.jsonl", home / "bert", model__tokenizer=None, **settings)
        batch = new_tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
        plain.zero_grad()
        with simulated_device.counting() as theirs:
            inputs = {key: batch[key].to("sim") for key in ("input_ids", "attention_mask")}
            plain(**inputs, labels=torch.zeros(16, dtype=torch.long).to("sim")).loss.backward()
        counts[name] = ours, theirs.operations
    return counts


def attention_kernels(name, dtype, lengths, fast=True, **overrides):
    forward = CausalForward(build(name, **overrides).to("sim", dtype), max_seq_len=64, fast=fast)
    with simulated_device.counting() as counts:
        forward.loss(to_device(collate_tokens(make_examples(lengths)), torch.device("sim")))
    return {name for name in counts.operations if name.endswith(("_attention", "_attention_forward"))}


def shortcuts_that_fail(place):
    def doubled(values):
        return (values * 2,)

    values, found = torch.ones(5, 3, device=place), {}
    compilers = {"wrong": lambda _: lambda values: (values * 2.1,), "broken": mock.Mock(side_effect=OSError("no cc"))}
    for name, compiler in compilers.items():
        with (
            mock.patch.object(kernel, "_can_compile", True),
            mock.patch.object(device.gpu, "compile", compiler),
            mock.patch.object(kernel.logger, "warning") as warning,
        ):
            found[name] = kernel.Kernel(doubled)(values)[0].sum().item(), warning.call_args.args[0]
    flash_works.cache_clear()
    with mock.patch("trainer.forward.flash_attention.flash_attention", lambda q, k, v, *_: q + (k + v).sum()):
        found["flash"] = attention_kernels("llama", torch.bfloat16, (9, 33))
    return found


def mixes_devices(place):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=place) + torch.ones(2)
    values = torch.arange(4.0).to(place)
    with simulated_device.counting() as counts:
        float(values[values > 1].sum())
        copy = values.to("cpu", non_blocking=True)
        early = copy.clone()
        torch.get_device_module(place).synchronize()
    return counts.waits.total(), early.isnan().all().item(), copy.tolist()


def measure(home):
    simulated_device.install()
    place = device.claim_device()
    return {
        "simulation": mixes_devices(place),
        "llama": count_llama(home),
        "distilbert": count_distilbert(home),
        "bf16": attention_kernels("llama", torch.bfloat16, (9, 33), attention_dropout=0.1),
        "fp32": attention_kernels("llama", torch.float32, (33, 33)) | attention_kernels("llama", torch.float32, (9, 3)),
        "padded": attention_kernels("convolution", torch.bfloat16, (9, 33), fast=False),
        "failing": shortcuts_that_fail(place),
    }


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return run_on_ranks(1, measure, tmp_path_factory.mktemp("costs"))[0]


def test_the_simulation_counts_waits_and_delivers_a_copy_only_at_one(measured):
    assert measured["simulation"] == (3, True, [0, 1, 2, 3])


def test_a_llama_of_30_layers_takes_at_most_2200_operations_a_pass(measured):
    counts = measured["llama"]
    print(counts.total(), counts)
    assert counts["mm"] >= 3 * 7 * 30 and counts["_flash_attention_backward"] == 30
    assert counts.total() <= 2200


@pytest.mark.parametrize("lengths", LENGTHS)
def test_distilbert_with_dropout_takes_at_most_a_tenth_more_operations_than_in_transformers(measured, lengths):
    ours, theirs = measured["distilbert"][lengths]
    print(ours.total(), theirs.total(), ours - theirs, theirs - ours)
    assert ours["_flash_attention_backward"] == 6 and ours["native_dropout"] == theirs["native_dropout"] > 0
    assert ours.total() <= 1.1 * theirs.total()


def test_attention_never_takes_cudnn_or_whole_scores(measured):
    assert measured["bf16"] == {"_flash_attention_forward"}
    assert measured["fp32"] == measured["padded"] == {"efficient_attention"}


def test_a_kernel_that_is_wrong_or_does_not_compile_runs_eagerly_with_a_warning(measured):
    wrong, broken = measured["failing"]["wrong"], measured["failing"]["broken"]
    assert wrong[0] == broken[0] == 30
    assert "another result" in wrong[1] and "no cc" in broken[1]
    assert measured["failing"]["flash"] == {"efficient_attention"}


@pytest.mark.parametrize(
    "parameters, gib, tokens",
    [(135e6, 79, 32768), (596e6, 79, 16384), (8e9, 79, 8192), (135e6, 39.5, 16384), (135e6, 23, 8192), (1e6, 8, 8192)],
)
def test_a_small_model_on_a_large_gpu_gets_larger_micro_batches(parameters, gib, tokens):
    rank = DistContext(DryRun("modern_gpu", int(gib * 2**30)))
    model = torch.nn.Linear(int(parameters), 1, bias=False, device="meta")
    assert micro_batch_tokens(model, rank) == tokens


@pytest.mark.parametrize("gpus, torchrun, index", [(4, True, 3), (4, False, 3), (1, False, 0), (1, True, None)])
def test_a_rank_takes_its_own_gpu_or_the_only_one_that_its_launcher_shows_it(gpus, torchrun, index, monkeypatch):
    monkeypatch.setattr(device.gpu, "count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setenv("LOCAL_RANK", "3")
    if torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    if index is None:
        with pytest.raises(UserError, match="--nproc-per-node 1"):
            device.claim_device()
    else:
        assert device.claim_device() == torch.device("cuda", index)


@pytest.mark.parametrize(
    "mps, built, cause", [(True, False, "Apple"), (False, True, "driver"), (False, False, "build")]
)
def test_an_unused_gpu_is_named_unless_the_cpu_was_asked_for(mps, built, cause, monkeypatch, caplog):
    monkeypatch.setattr(device.gpu, "count", lambda: 0)
    monkeypatch.setattr(device, "_has_nvidia_driver", lambda: not mps)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(logging.getLogger("surefoot"), "propagate", True)
    assert device.claim_device().type == "cpu" and not caplog.text  # with CUDA_VISIBLE_DEVICES empty, as it advises
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert device.claim_device().type == "cpu" and cause in caplog.text
