"""An export of several files, which the ranks write between them."""

import json
import os
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.ranks import run_on_ranks
from tests.runs import assert_identical, recipe, save_model, write_rows
from trainer import BaseTrainer
from trainer.cli.main import main
from trainer.export import shards


class OnRank0(BaseTrainer):
    def export_weights(self, weights):
        assert self.rank == 0
        return weights


def export_in_each_way(home):
    """How many files this rank has written of each export."""
    shards.SHARD_BYTES, counts = 30_000, {}
    trainer = BaseTrainer(recipe(home / "run", home / "rows.jsonl", home / "model"))
    own = OnRank0(recipe(home / "own run", home / "rows.jsonl", home / "model"))
    with patch.object(shards, "save_tensors", side_effect=shards.save_tensors) as save:
        for name, exporter in {"shared": trainer, "adapted": own, "unseen": trainer}.items():
            is_blind = name == "unseen" and trainer.rank == 1
            with patch.object(os.path, "exists", (lambda path: False) if is_blind else os.path.exists):
                exporter.export(home / name)
            counts[name] = save.call_count - sum(counts.values())
        if trainer.rank == 1:
            save.side_effect = OSError(28, os.strerror(28))
        with pytest.raises(OSError, match="No space left"):
            trainer.export(home / "full")
    return counts


@pytest.mark.slow
def test_ranks_that_see_the_folder_share_the_files_unless_the_family_adapts_the_weights(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    path = save_model(tmp_path / "model", "mixtral", num_hidden_layers=4) / "model.safetensors"
    source = load_file(path) | {"carried.weight": torch.ones(3)}
    save_file(source, path, {"format": "pt"})
    first, second = run_on_ranks(2, export_in_each_way, tmp_path)
    assert min(first["shared"], second["shared"]) > 1 and second["adapted"] == second["unseen"] == 0
    for name in first:
        folder = tmp_path / name
        files = {path.name: load_file(path) for path in folder.glob("model-*.safetensors")}
        assert len(files) == first[name] + second[name]
        assert_identical({key: value for tensors in files.values() for key, value in tensors.items()}, source)
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {key: file for file, tensors in files.items() for key in tensors}
        assert index["metadata"]["total_size"] == sum(value.nbytes for value in source.values())
        assert main(["verify", str(folder)]) == 0
        assert all(path.suffix for path in folder.iterdir())
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "shared", output_loading_info=True)[1]["missing_keys"]
    assert not (tmp_path / "full").exists()
