"""An export that rounds most of its weights back to the source's says so."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.architectures import build
from tests.runs import assert_identical, exported, recipe, train, write_rows
from trainer.cli.main import main

WARNING = r"at least (\d+)% of the trained weights"


def fine_tune(folder, lr, dtype=torch.bfloat16, **changes):
    build("llama").to(dtype).save_pretrained(folder / "base")
    write_rows(folder / "rows.jsonl")
    settings = dict(optimizer__lr=lr, train__max_steps=2, scheduler__name="constant", **changes)
    return train(recipe(folder / "run", folder / "rows.jsonl", folder / "base", **settings))


def share_unchanged(folder, names=""):
    source, export = load_file(folder / "base/model.safetensors"), exported(folder / "run")
    is_same = torch.cat([(source[name] == export[name]).flatten() for name in source if names in name])
    return is_same.float().mean().item()


@pytest.mark.parametrize(
    ("lr", "dtype", "lora"),
    [(1e-6, torch.bfloat16, None), (1e-7, torch.float16, None), (1e-6, torch.bfloat16, {"merge": True})],
)
def test_a_tiny_update_has_the_share_that_a_comparison_with_the_source_gives(tmp_path, caplog, lr, dtype, lora):
    fine_tune(tmp_path, lr, dtype, model__lora=lora)
    (said,) = re.findall(WARNING, caplog.text)
    assert int(said) / 100 == pytest.approx(share_unchanged(tmp_path, "_proj" if lora else ""), abs=0.02)


def test_for_a_larger_update_the_share_is_a_lower_bound(tmp_path, caplog):
    trained = fine_tune(tmp_path, 4e-5)
    source = load_file(tmp_path / "base/model.safetensors")
    doubled = [((2 * trained[name] - first).bfloat16() == first).flatten() for name, first in source.items()]
    within_a_quarter_step = torch.cat(doubled).float().mean().item()
    (said,) = re.findall(WARNING, caplog.text)
    # At worst, each of the other weights counts against one of these. The rest is for the sampling.
    assert 2 * within_a_quarter_step - 1 - 0.05 < int(said) / 100 < share_unchanged(tmp_path) < 0.95


@pytest.mark.parametrize(
    ("lr", "changes"),
    [
        (1e-2, {}),
        (1e-2, {"model__lora": {"merge": True}}),
        (1e-6, {"model__lora": {}}),
        (1e-6, {"checkpoint__hf_dtype": "fp32"}),
        (1e-6, {"dtype": torch.float32}),
    ],
)
def test_nothing_is_said_where_the_update_is_kept(tmp_path, caplog, lr, changes):
    fine_tune(tmp_path, lr, **changes)
    assert "Exported" in caplog.text and not re.search(WARNING, caplog.text)


def test_the_advice_gives_the_trained_weights(tmp_path, caplog):
    trained = fine_tune(tmp_path, 1e-6)
    assert "--dtype fp32" in caplog.text
    caplog.clear()
    assert main(["export", str(tmp_path / "run/checkpoints/step_2"), str(tmp_path / "all"), "--dtype", "fp32"]) == 0
    assert_identical(load_file(tmp_path / "all/model.safetensors"), trained)
    assert not re.search(WARNING, caplog.text)
