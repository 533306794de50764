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
