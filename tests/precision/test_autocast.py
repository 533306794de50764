"""bf16 against a plain loop under `torch.autocast`, on one process, under FSDP and on the simulated accelerator."""

import pytest
import torch
import transformers as hf
from torch.optim.swa_utils import AveragedModel

from tests import simulated_device
from tests.precision.families import (
    MODELS,
    TIMESTEPS,
    Denoiser,
    ValueHead,
    autocast_loop,
    batch_of,
    bert,
    build,
    error_of_update,
    make_rows,
    state_of,
)
from tests.ranks import run_on_ranks
from tests.runs import At, assert_identical, recipe, save_model, train, write_rows
from trainer import UserError

WHOLLY_IN_BF16 = ("value_head", "t5")
"""Their language models have a bf16 residual stream, where the plain loop's is fp32."""
ALL_AT_ONCE = dict(train__micro_batch_size=4)


def trained(folder, name, **changes):
    trainer = build(folder, MODELS[name], blocks="momentum" not in name, **changes)
    trainer.train()
    return state_of(trainer)


@pytest.mark.parametrize("name", MODELS)
def test_one_process_has_the_plain_loops_result(name, tmp_path):
    ours, theirs = trained(tmp_path, name, **ALL_AT_ONCE), autocast_loop(MODELS[name])
    if name in WHOLLY_IN_BF16:
        assert error_of_update(MODELS[name], ours, theirs) < 0.05
    else:
        assert_identical(ours, theirs)


def on_ranks(home):
    found = {name: trained(home / name, name) for name in MODELS if name not in ("batch_norm", "resnet")}
    changes = dict(train__keep_gathered=False, train__activation_checkpointing=True, train__micro_batch_size=1)
    found["value_head, recomputed"] = trained(home / "recomputed", "value_head", **changes)
    found["value_head, accumulated"] = trained(home / "accumulated", "value_head", train__micro_batch_size=1)
    return found, arrivals(home), exact_runs(home / "exact")


def exact_runs(home):
    changes = dict(train__exact=True, train__micro_batch_size=1, train__activation_checkpointing=True)
    with pytest.raises(UserError, match=r"changes the frozen weight teacher\..*on_step_end"):
        trained(home / "momentum", "momentum", train__exact=True)
    return {name: trained(home / name, name, **changes) for name in ("value_head", "whisper")}


def arrivals(home):
    """The times that the model was given in a step, and what it gives a callback."""
    seen = {}

    def call(trainer):
        seen["times"] = trainer.model.last_times.tolist()
        with torch.no_grad():
            seen["guess"] = trainer.model(batch_of(make_rows(3)))

    trainer = build(home / "arrivals", Denoiser, callbacks=[At("on_step_end", 3, call)])
    trainer.train()
    plain = Denoiser()
    plain.load_state_dict(state_of(trainer))
    with torch.autocast("cpu", torch.bfloat16):
        return seen["times"], seen["guess"], plain(batch_of(make_rows(3))).detach()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return run_on_ranks(2, on_ranks, tmp_path_factory.mktemp("autocast"))[0]


@pytest.mark.slow
def test_two_ranks_have_the_plain_loops_result_and_an_average_in_a_frozen_submodule_moves(sharded):
    for case, ours in sharded[0].items():
        make = MODELS[case.partition(",")[0]]
        theirs = autocast_loop(make)
        assert error_of_update(make, ours, theirs) < 0.05, case
        assert "momentum" not in case or error_of_update(make, ours, theirs, "teacher") < 0.05


def test_timesteps_arrive_as_given_and_a_callbacks_call_is_under_autocast(tmp_path):
    times, ours, theirs = arrivals(tmp_path)
    assert set(times) == set(TIMESTEPS) and torch.equal(ours, theirs)


@pytest.mark.slow
def test_they_do_under_fsdp_too(sharded):
    times, ours, theirs = sharded[1]
    assert set(times) <= set(TIMESTEPS) and torch.equal(ours, theirs)


@pytest.mark.slow
def test_an_exact_run_with_weights_of_both_types_has_the_same_bits_on_two_ranks(sharded, tmp_path):
    for name, alone in run_on_ranks(1, exact_runs, tmp_path)[0].items():
        assert_identical(sharded[2][name], alone)


def test_a_wrapped_models_frozen_matrices_take_two_bytes_each_and_its_head_can_be_called_apart(tmp_path):
    model = build(tmp_path, ValueHead, model__freeze=["language"]).model
    assert {weight.dtype for weight in model.language.parameters()} == {torch.bfloat16}
    layers = [each for each in model.tower.modules() if isinstance(each, (torch.nn.Linear, torch.nn.Conv2d))]
    assert {layer.weight.dtype for layer in layers} == {torch.bfloat16} and model.head.weight.dtype == torch.float32
    assert model.head(model.language(batch_of(make_rows(2))["ids"]).last_hidden_state).shape == (2, 5, 1)
    assert not torch.is_autocast_enabled("cpu")


def test_a_deep_copy_of_a_wrapper_computes_as_it_does(tmp_path):
    model, batch = build(tmp_path, ValueHead).model, batch_of(make_rows(3))
    assert torch.equal(AveragedModel(model)(batch), model(batch))


def test_a_language_models_float_labels_are_not_rounded(tmp_path):
    model = build(tmp_path, lambda: hf.BertForSequenceClassification(bert(num_labels=1))).model
    output = model(batch_of(make_rows(3))["ids"], labels=torch.tensor(TIMESTEPS))
    output.loss.backward()
    torch.testing.assert_close(output.loss, (output.logits[:, 0].float() - torch.tensor(TIMESTEPS)).square().mean())


@pytest.mark.parametrize("freeze", [[], ["layers.0"]])
def test_a_deep_copy_is_independent_of_the_model(freeze, tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    inputs = tmp_path / "rows.jsonl", save_model(tmp_path / "llama")
    settings = dict(train__precision="bf16", model__freeze=freeze, checkpoint__save_hf_weights=False)
    ids, seen = torch.tensor([[3, 4, 5]]), {}

    def copy(trainer):
        seen["copy"], seen["logits"] = AveragedModel(trainer.model), trainer.model(ids).logits

    def call(trainer):
        assert torch.equal(seen["copy"](ids).logits, seen["logits"])
        assert not torch.equal(trainer.model(ids).logits, seen["logits"])

    callbacks = [At("on_step_end", 1, copy), At("on_step_end", 2, call), At("on_step_end", 3, call)]
    ours = train(recipe(tmp_path / "copied", *inputs, **settings), callbacks)
    assert_identical(ours, train(recipe(tmp_path / "alone", *inputs, **settings)))


def on_the_accelerator(home):
    simulated_device.install()
    found = {}
    for name, make in MODELS.items():
        found[name] = error_of_update(make, trained(home / name, name, **ALL_AT_ONCE), autocast_loop(make))
    return found


@pytest.mark.slow
def test_every_model_trains_under_cudas_rules_of_autocast(tmp_path):
    errors = run_on_ranks(1, on_the_accelerator, tmp_path)[0]
    print(errors)
    assert {name: error for name, error in errors.items() if not error < 0.1} == {}
