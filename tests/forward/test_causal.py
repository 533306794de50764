import copy

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.architectures import ARCHITECTURES, MAX_SEQ_LEN, MIXTURES, ONE_AT_A_TIME, PADDED, build
from tests.forward.reference import (
    alone,
    assert_same_gradients,
    checkpoint_blocks,
    gradients,
    make_examples,
    train_alone,
    train_batches,
)
from trainer.forward import CausalForward, collate_tokens


def assert_trains_like(reference, model, forward, tolerance=1e-4):
    sums = train_batches(forward, [collate_tokens(make_examples())])
    torch.testing.assert_close(sums, train_alone(reference, make_examples()), rtol=tolerance / 10, atol=0)
    assert_same_gradients(gradients(model), gradients(reference), tolerance)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_losses_and_gradients_equal_those_of_each_example_alone(name, fast):
    model, reference, examples = build(name), build(name, attention="eager"), make_examples()
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN, fast=fast)
    assert (forward.packed, forward.chunked) == (fast and name not in PADDED, fast)
    assert forward.one_at_a_time == (name in ONE_AT_A_TIME)

    groups = [[example] for example in examples] if forward.one_at_a_time else [examples]
    sums = train_batches(forward, map(collate_tokens, groups))

    torch.testing.assert_close(sums, train_alone(reference, examples), rtol=1e-5, atol=0)
    assert (sums[1] > 0) == (name in MIXTURES)
    assert_same_gradients(gradients(model), gradients(reference))


@pytest.mark.parametrize("name", ["sliding_window", "mixtral", "sinks", "qwen3_5", "state_space"])
def test_recomputed_blocks_give_the_same_gradients(name):
    model = build(name)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    checkpoint_blocks(model)
    assert_trains_like(build(name, attention="eager"), model, forward)


@pytest.mark.parametrize(
    "name, recompute", [("llama", False), ("mixtral", False), ("mixtral", True), ("convolution", True)]
)
def test_compiled_blocks_give_the_same_gradients(name, recompute):
    model = build(name)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    if recompute:
        checkpoint_blocks(model)
    torch.compiler.reset()
    for block in model.model.layers:
        block.compile(backend="eager")
    assert_trains_like(build(name, attention="eager"), model, forward)


@pytest.mark.parametrize(
    "name", ["llama", "capped_logits", "gpt2", "capped_attention", "convolution", "qwen3_5", "nemotron_h"]
)
def test_bf16_is_as_close_to_fp32_as_the_untouched_model_in_bf16(name):
    exact, plain, model = (build(name, initializer_range=0.05) for _ in range(3))
    train_alone(exact, make_examples())
    train_alone(plain.bfloat16(), make_examples())
    train_batches(CausalForward(model.bfloat16(), max_seq_len=MAX_SEQ_LEN), [collate_tokens(make_examples())])
    exact, plain, ours = (torch.cat([g.flatten() for g in gradients(m).values()]) for m in (exact, plain, model))
    assert (ours - exact).norm() < 1.2 * (plain - exact).norm()


@pytest.mark.parametrize("wrap_first", [True, False])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["down_proj", "lm_head"]])
def test_lora_adapters_get_the_right_gradients(targets, wrap_first):
    def adapt(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))

    model = adapt(build("llama")) if wrap_first else build("llama")
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert forward.packed and forward.chunked
    assert_trains_like(adapt(build("llama")), model if wrap_first else adapt(model), forward)


@pytest.mark.parametrize("name, fast", [("capped_logits", True), ("alibi", True), ("llama", False)])
def test_log_probs_are_those_of_each_example_alone(name, fast, small_chunks):
    model, reference, examples = build(name), build(name, attention="eager"), make_examples()
    actual = CausalForward(model, max_seq_len=MAX_SEQ_LEN, fast=fast).log_probs(collate_tokens(examples))
    expected = torch.stack([-alone(reference, example)[0] for example in examples])
    torch.testing.assert_close(actual, expected)
    weights = torch.linspace(-1, 2, len(examples))
    (actual @ weights + expected @ weights).backward()
    assert_same_gradients(gradients(model), gradients(reference))


@pytest.mark.parametrize("name, fast", [("head_bias", True), ("mixtral", True), ("llama", False)])
def test_a_batch_without_targets_gives_every_weight_a_zero_gradient(name, fast):
    model = build(name)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN, fast=fast)
    assert train_batches(forward, [collate_tokens([{"input_ids": [0], "labels": [-100]}])]) == (0, 0)
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_attention_dropout_follows_the_torch_generator_also_on_recompute():
    def run(seed, recompute=False, training=True):
        model = build("llama", attention_dropout=0.5).train(training)
        forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
        if recompute:
            checkpoint_blocks(model)
        torch.manual_seed(seed)
        train_batches(forward, [collate_tokens(make_examples())])
        return model.model.embed_tokens.weight.grad

    assert torch.equal(run(1), run(1, recompute=True))
    assert not torch.equal(run(1), run(2))
    assert torch.equal(run(1, training=False), run(2, training=False))


@pytest.mark.parametrize(
    "name, attention", [("sliding_window", "sdpa"), ("gpt2", "eager"), ("qwen3_5", "sdpa"), ("sinks", "eager")]
)
def test_the_model_still_runs_generates_and_saves_as_usual(name, attention, tmp_path):
    model, reference = build(name, attention=attention), build(name, attention=attention)
    CausalForward(model, max_seq_len=MAX_SEQ_LEN).loss(collate_tokens(make_examples()))
    ids = torch.randint(3, 64, (2, 30))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(30) >= torch.tensor([[0], [7]])).long()}
    for candidate in (model, copy.deepcopy(model)):
        torch.testing.assert_close(candidate(**inputs).logits[:, 7:], reference(**inputs).logits[:, 7:])
    assert torch.equal(*(m.generate(**inputs, max_new_tokens=4, pad_token_id=0) for m in (model, reference)))
    model.save_pretrained(tmp_path)
    assert "surefoot" not in (tmp_path / "config.json").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().keys() == reference.state_dict().keys()


def test_replacing_the_attention_afterwards_is_an_error_and_not_a_leak():
    model = build("llama")
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    model.set_attn_implementation("eager")
    with pytest.raises(RuntimeError, match="would see each other"):
        forward.loss(collate_tokens(make_examples()))
    assert model(torch.ones(1, 3, dtype=torch.long)).logits.shape == (1, 3, 64)


def test_dynamic_rotary_scaling_does_not_remember_earlier_examples():
    settings = dict(max_position_embeddings=16, rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=100.0))
    assert not CausalForward(build("llama", **settings), max_seq_len=16).one_at_a_time
    forward = CausalForward(build("llama", **settings), max_seq_len=MAX_SEQ_LEN)
    examples = make_examples((50, 30, 16))
    for example in examples:
        expected, _ = alone(build("llama", **settings), example)
        torch.testing.assert_close(forward.loss(collate_tokens([example])).total, expected)
    with pytest.raises(ValueError, match="one example at a time"):
        forward.loss(collate_tokens(examples))


def test_images_reach_a_vision_language_model():
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = AutoConfig.for_model(
        "idefics3",
        text_config=dict(ARCHITECTURES["llama"]),
        vision_config=dict(vision, image_size=8, patch_size=2),
        image_token_id=2,
        pad_token_id=0,
    )
    reference = AutoModelForImageTextToText.from_config(config)
    model = copy.deepcopy(reference)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert forward.packed and forward.chunked
    examples, images = make_examples((20, 31)), torch.randn(2, 1, 3, 8, 8)
    for example in examples:
        example["input_ids"][1:5] = 2

    actual = forward.loss(collate_tokens(examples), pixel_values=images).total
    expected = sum(alone(reference, e, pixel_values=image[None])[0] for e, image in zip(examples, images, strict=True))
    torch.testing.assert_close(actual, expected)
    (actual + expected).backward()
    assert_same_gradients(gradients(model), gradients(reference))
