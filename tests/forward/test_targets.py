"""The path that models of published sizes get. Their results are compared in tests/tasks/test_text_families.py."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from trainer.forward import TargetForward


@pytest.mark.parametrize(
    ("model_type", "settings", "targets_only", "one_at_a_time"),
    [
        ("t5", {"decoder_start_token_id": 0}, True, False),
        ("bart", {}, True, False),
        ("mbart", {}, True, False),
        ("marian", {}, True, False),
        ("m2m_100", {}, False, False),
        ("bert", {}, True, False),
        ("roberta", {}, True, False),
        ("distilbert", {}, True, False),
        ("modernbert", {}, True, False),
        ("convbert", {}, False, True),
    ],
)
def test_a_shortcut_is_taken_where_it_changes_nothing(model_type, settings, targets_only, one_at_a_time):
    config = AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForMaskedLM).from_config(config)
    path = TargetForward(model, max_seq_len=64)._path
    assert (path.targets_only, path.one_at_a_time) == (targets_only, one_at_a_time), path.reason
    assert "could not be checked" not in path.reason


def test_fsmts_decoder_reads_the_labels_and_leaves_them_as_they_are():
    sizes = dict(d_model=16, encoder_layers=1, decoder_layers=1, src_vocab_size=32, tgt_vocab_size=32, init_std=0.3)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("fsmt", **sizes)).eval()
    ids, labels = torch.tensor([[5, 6, 7, 2], [8, 9, 10, 2]]), torch.tensor([[11, 12, 13, 2], [14, 2, -100, -100]])
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels.clone()}
    TargetForward.find_targets(batch)
    logits, _ = TargetForward(model, max_seq_len=8).logits(batch)
    expected = [
        model(row[None], decoder_input_ids=torch.tensor([shifted]), use_cache=False).logits[0]
        for row, shifted in zip(ids, ([2, 11, 12, 13], [2, 14]), strict=True)
    ]
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert torch.equal(batch["labels"], labels)
