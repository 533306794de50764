"""The recipe's `trainer` and the class that runs must not differ unnoticed."""

import pytest
from safetensors.torch import load_file

from tests.runs import recipe
from trainer import BaseTrainer, UserError
from trainer.cli.main import main


class Renaming(BaseTrainer):
    def export_weights(self, weights):
        return {f"mine.{name}": weight for name, weight in weights.items()}


def test_base_trainer_refuses_another_familys_recipe(home, tmp_path):
    with pytest.raises(UserError, match="is sequence_classification, but BaseTrainer was built"):
        BaseTrainer(recipe(tmp_path / "run", home / "rows.jsonl", trainer="sequence_classification"))


def test_a_class_that_a_script_built_is_needed_for_its_checkpoint(home, tmp_path, capsys):
    Renaming(
        recipe(tmp_path / "run", home / "rows.jsonl", home / "tied", model__tokenizer=None, train__max_steps=1)
    ).train()
    command = ["export", str(tmp_path / "run/checkpoints/step_1"), str(tmp_path / "out")]
    assert main(command) == 2
    assert "--trainer path/file.py:Renaming" in capsys.readouterr().err
    assert main([*command, "--trainer", f"{__name__}:Renaming"]) == 0
    assert {name.partition(".")[0] for name in load_file(tmp_path / "out/model.safetensors")} == {"mine"}
