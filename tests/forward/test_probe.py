import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from tests.architectures import MAX_SEQ_LEN, build
from tests.forward.reference import make_examples, train_alone, train_batches
from trainer.forward import CausalForward, collate_tokens


class CapsLogitsUnannounced(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 100 * torch.tanh(output.logits / 100)
        return output


class MixesNeighbours(LlamaForCausalLM):
    def forward(self, input_ids, **inputs):
        embedded = self.model.embed_tokens(input_ids)
        return super().forward(inputs_embeds=embedded + 0.1 * nn.functional.pad(embedded, (0, 0, 1, -1)), **inputs)


class SeesItsLength(LlamaForCausalLM):
    def forward(self, input_ids, **inputs):
        return super().forward(inputs_embeds=self.model.embed_tokens(input_ids) + 1 / input_ids.shape[1], **inputs)


class NeedsMoreThanAConfig(LlamaForCausalLM):
    def __init__(self, config, secret):
        super().__init__(config)


@pytest.mark.parametrize(
    "make, verdict, reason",
    [
        (CapsLogitsUnannounced, (True, False, False), "no padding, whole logits (its logits are more"),
        (MixesNeighbours, (False, True, False), "padded, chunked loss (without padding its results change"),
        (SeesItsLength, (False, True, True), "padding changes its results"),
        (lambda config: NeedsMoreThanAConfig(config, 1), (False, False, False), "could not be checked"),
    ],
)
def test_an_unknown_model_gets_a_path_that_is_right_and_a_line_that_says_why(
    make, verdict, reason, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("surefoot"), "propagate", True)
    caplog.set_level(logging.INFO, "surefoot")
    model, examples = make(build("llama").config), make_examples()
    expected = train_alone(model, examples)
    forward = CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert (forward.packed, forward.chunked, forward.one_at_a_time) == verdict
    assert reason in caplog.text
    groups = [[example] for example in examples] if forward.one_at_a_time else [examples]
    torch.testing.assert_close(train_batches(forward, map(collate_tokens, groups)), expected)


def test_a_layer_that_the_config_does_not_describe_is_not_trusted():
    model = build("llama")
    model.model.layers[1].mixer = nn.Conv1d(32, 32, 3)
    assert not CausalForward(model, max_seq_len=MAX_SEQ_LEN).packed


@pytest.mark.parametrize(
    "model_type, packed",
    [
        ("llama", True),
        ("mistral", True),
        ("qwen3_moe", True),
        ("deepseek_v3", True),
        ("gpt_oss", True),
        ("qwen3_5_text", True),
        ("nemotron_h", True),
        ("mpt", False),
    ],
)
def test_a_full_size_model_is_judged_on_the_meta_device(model_type, packed):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type), dtype=torch.bfloat16)
        before = model.config.to_dict()
        forward = CausalForward(model, max_seq_len=8192)
    assert (forward.packed, forward.chunked, forward.one_at_a_time) == (packed, True, False)
    assert model.config.to_dict() == before


def test_the_probe_takes_no_random_numbers():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model = build("mixtral")
    before = states()
    CausalForward(model, max_seq_len=MAX_SEQ_LEN)
    assert states() == before
