import copy

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForSequenceClassification, BertForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput

from tests.architectures import ARCHITECTURES
from tests.forward.reference import assert_same_gradients, gradients, make_examples
from trainer import Example
from trainer.forward.classifier import ClassifierForward, find_layout
from trainer.parallel.blocks import apply_activation_checkpointing, transformer_blocks
from trainer.step.collate import pad_examples

TOKENS = dict(vocab_size=64, initializer_range=0.2, max_position_embeddings=64)
BERT = dict(TOKENS, hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4)
MODERN = dict(BERT, model_type="modernbert", local_attention=12, global_attn_every_n_layers=2)
MODERN |= dict(bos_token_id=1, eos_token_id=2, cls_token_id=1, sep_token_id=2)
BART = dict(TOKENS, model_type="bart", d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=48)
FUNNEL = dict(model_type="funnel", vocab_size=64, d_model=32, n_head=4, d_head=8, d_inner=48, initializer_std=0.2)
GEMMA = dict(BERT, num_hidden_layers=1, num_key_value_heads=2, head_dim=8)
MODELS = {
    "bert": (dict(BERT, model_type="bert"), "packed"),
    "roberta": (dict(BERT, model_type="roberta", type_vocab_size=2), "packed"),
    "distilbert": (dict(TOKENS, model_type="distilbert", dim=32, hidden_dim=48, n_layers=3, n_heads=4), "packed"),
    "one_block": (dict(BERT, model_type="electra", num_hidden_layers=1, embedding_size=16), "packed"),
    "windows": (MODERN, "packed"),
    "mean_pooling": (dict(MODERN, classifier_pooling="mean"), "packed"),
    "gpt2": (ARCHITECTURES["gpt2"], "packed"),
    "sliding_window": (ARCHITECTURES["sliding_window"], "packed"),
    "mixtral": (ARCHITECTURES["mixtral"], "packed"),
    "deberta": (dict(BERT, model_type="deberta-v2", pooler_hidden_size=32, relative_attention=True), "padded"),
    "albert": (dict(BERT, model_type="albert", embedding_size=16), "padded"),
    "alibi": (ARCHITECTURES["alibi"], "padded"),
    "long_rope": (ARCHITECTURES["long_rope"], "alone"),
    "convolution": (dict(BERT, model_type="convbert", embedding_size=32), "alone"),
    "bart": (dict(BART, decoder_ffn_dim=48), "padded"),
    "t5gemma": (dict(model_type="t5gemma", vocab_size=64, encoder=GEMMA, decoder=GEMMA), "alone"),
    "no_miniature": (dict(FUNNEL, block_sizes=[1, 1, 1]), "alone"),
}


def build(name):
    config = AutoConfig.for_model(**copy.deepcopy(MODELS[name][0]) | dict(num_labels=3, pad_token_id=0))
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def examples_for(name):
    rows = [{"input_ids": each["input_ids"]} for each in make_examples()]
    if name in ("bert", "roberta", "distilbert"):  # the last has no use for them
        rows = [{**row, "token_type_ids": row["input_ids"] % 2} for row in rows]
    if name == "bart":  # which is read at the end-of-text token
        rows = [{"input_ids": np.append(row["input_ids"].clip(3), 2)} for row in rows]
    if name == "no_miniature":  # which pools too often for a short text
        rows = [{"input_ids": np.tile(row["input_ids"], 9)[:41]} for row in rows]
    return [Example(row, len(row["input_ids"])) for row in rows]


def logits_of(forward, examples):
    inputs = pad_examples(examples, 0)
    return forward.logits(inputs, find_layout(inputs))


def assert_trains_like(reference, forward, examples):
    groups = [[each] for each in examples] if forward.one_at_a_time else [examples]
    actual = torch.cat([logits_of(forward, group) for group in groups])
    expected = torch.cat([reference(**pad_examples([each], 0)).logits for each in examples])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    sum(F.cross_entropy(logits, torch.arange(len(examples)) % 3) for logits in (actual, expected)).backward()
    assert_same_gradients(gradients(forward.model), gradients(reference))


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_equal_those_of_each_example_alone(name):
    forward = ClassifierForward(build(name), max_seq_len=64)
    assert ("alone" if forward.one_at_a_time else "packed" if forward.packed else "padded") == MODELS[name][1]
    assert_trains_like(build(name), forward, examples_for(name))


@pytest.mark.parametrize("recompute, compiled", [(True, False), (False, True), (True, True)])
def test_recomputed_and_compiled_blocks_give_the_same_gradients(recompute, compiled):
    forward = ClassifierForward(build("windows"), max_seq_len=64)
    torch.compiler.reset()
    for block in transformer_blocks(forward.model):
        if recompute:
            apply_activation_checkpointing(block)
        if compiled:
            block.compile(backend="eager")
    assert_trains_like(build("windows"), forward, examples_for("windows"))


@pytest.mark.parametrize("name", ["gpt2", "alibi", "bart"])
def test_a_padded_decoder_can_be_recomputed(name):
    forward = ClassifierForward(build(name), max_seq_len=64, fast=False)
    for block in transformer_blocks(forward.model):
        apply_activation_checkpointing(block)
    assert_trains_like(build(name), forward, examples_for(name))


def test_a_model_that_pools_at_a_marker_gets_that_tokens_state():
    class AtMarker(BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, **kwargs):
            states = self.bert(input_ids, attention_mask, **kwargs).last_hidden_state
            marked = states[torch.arange(len(states)), (input_ids == 50).int().argmax(1)]
            return SequenceClassifierOutput(logits=self.classifier(marked))

    model = AtMarker(build("bert").config).eval()
    examples = [Example({"input_ids": ids}, len(ids)) for ids in ([3, 9, 50, 7, 8], [4, 50, 6])]
    assert_trains_like(copy.deepcopy(model), ClassifierForward(model, max_seq_len=64), examples)


@pytest.mark.parametrize("mask", [[[1, 1, 1], [1, 0, 0]], [[1, 0, 1], [1, 1, 0]], [[1, 1], [1, 1]]])
def test_a_mask_that_no_longer_fits_its_layout_is_an_error(mask):
    layout, mask = find_layout({"attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}), torch.tensor(mask)
    with pytest.raises(RuntimeError, match="attention_mask was changed after collate"):
        ClassifierForward(build("bert"), max_seq_len=64).logits({"input_ids": mask, "attention_mask": mask}, layout)


def test_adapters_get_the_right_gradients():
    def adapted():
        settings = peft.LoraConfig(target_modules=["query", "value", "dense"], init_lora_weights=False)
        return peft.inject_adapter_in_model(settings, build("bert"))

    forward = ClassifierForward(adapted(), max_seq_len=64)
    assert forward.packed
    assert_trains_like(adapted(), forward, examples_for("bert"))


def test_blocks_skip_the_padding_and_the_last_one_all_that_the_head_does_not_read():
    forward, examples = ClassifierForward(build("distilbert"), max_seq_len=64), examples_for("distilbert")
    with FlopCounterMode(display=False) as counter:
        logits_of(forward, examples)
    tokens, block, keys_and_values = sum(each.length for each in examples), 4 * 32 * 32 + 2 * 32 * 48, 2 * 32 * 32
    by_token, by_example = 2 * block + keys_and_values, block - keys_and_values + 32 * 32 + 32 * 3
    assert counter.get_flop_counts()["Global"][torch.ops.aten.addmm] == 2 * (tokens * by_token + 6 * by_example)


def test_the_model_still_runs_and_saves_as_usual(tmp_path):
    forward, examples = ClassifierForward(build("bert"), max_seq_len=64), examples_for("bert")
    logits_of(forward, examples)
    inputs = {**pad_examples(examples, 0), "output_hidden_states": True}
    torch.testing.assert_close(forward.model(**inputs).hidden_states, build("bert")(**inputs).hidden_states)
    forward.model.save_pretrained(tmp_path)
    assert "surefoot" not in (tmp_path / "config.json").read_text()
    assert not ClassifierForward(build("bert"), max_seq_len=64, fast=False).packed
