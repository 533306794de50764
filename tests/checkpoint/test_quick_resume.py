"""A resume reads no weights that its checkpoint replaces, and a rank reads only its part of the others."""

import contextlib
import hashlib
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from callbacks import Callback
from callbacks.checkpoint import Checkpointer
from tests.ranks import run_on_ranks
from tests.runs import assert_identical, events, recipe, save_model, train, weights_of, write_rows
from trainer import BaseTrainer, UserError
from trainer.build_options import BuildOptions
from trainer.cli.main import main
from trainer.config import to_yaml
from trainer.hub.stored_tensors import StoredTensors
from trainer.model import weights
from trainer.storage import manifest
from trainer.tasks import new_trainer


class SourceReads(TorchDispatchMode):
    """Counts the elements that operations read from the mapped tensors of a source model."""

    def __init__(self):
        super().__init__()
        self.mapped, self.elements = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and not getattr(result, "is_meta", False):
            plain = [each for each in tree_leaves(args) if type(each) is torch.Tensor and not each.is_meta]
            self.elements += sum(each.numel() for each in plain if each.untyped_storage().data_ptr() in self.mapped)
        return result

    @contextlib.contextmanager
    def counting(self):
        get, digest = StoredTensors.__getitem__, torch.Tensor.numpy

        def noted(stored, key):
            value = get(stored, key)
            self.mapped[value.untyped_storage().data_ptr()] = value
            return value

        def hashed(value):
            self.elements += value.nbytes // 4 * (value.untyped_storage().data_ptr() in self.mapped)
            return digest(value)

        with patch.object(StoredTensors, "__getitem__", noted), patch.object(torch.Tensor, "numpy", hashed), self:
            yield


def settings(home, name, model="base", stop=None, **changes):
    changes |= dict(train__max_steps=3, train__stop_after_steps=stop)
    return recipe(home / name, home / "rows.jsonl", model and home / model, **changes)


def as_the_command(args, callbacks=(), kind=BaseTrainer):
    trainer = new_trainer(kind, BuildOptions(trains_at_once=True))
    kind.__init__(trainer, args, list(callbacks))
    return trainer


def resume(args):
    """The final weights, and how many elements of the source were read up to the first step."""
    reads = SourceReads()
    with reads.counting():
        trainer = as_the_command(args, [Callback])
        trainer.load_checkpoint(trainer.resume_from)
        trainer.run.digest_inputs()
    trainer.train()
    return weights_of(trainer), reads.elements


@pytest.fixture
def home(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    save_model(tmp_path / "base", "tied")
    return tmp_path


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("tied", {}),
        pytest.param("mixtral", dict(train__precision="bf16", ema__enabled=True), marks=pytest.mark.slow),
    ],
)
def test_a_full_fine_tune_reads_nothing_of_its_source_and_exports_the_same(home, architecture, changes):
    save_model(home / "base", architecture)
    expected = train(settings(home, "unbroken", **changes))
    train(settings(home, "run", stop=1, **changes))
    ours, elements = resume(settings(home, "run", **changes))
    assert elements == 0
    assert_identical(ours, expected)
    exports = [(home / name / "hf" / "latest" / "model.safetensors").read_bytes() for name in ("run", "unbroken")]
    assert exports[0] == exports[1]


def test_the_command_initialises_no_weight_of_a_model_from_scratch(home, monkeypatch):
    expected = train(settings(home, "unbroken", None))
    train(settings(home, "run", None, stop=1))
    monkeypatch.setattr(weights, "fresh_weights", None)
    (home / "recipe.yaml").write_text(to_yaml(settings(home, "run", None)))
    assert main(["train", "--config", str(home / "recipe.yaml")]) == 0
    exported = load_file(home / "run" / "hf" / "latest" / "model.safetensors")
    assert_identical(exported, expected)


@pytest.mark.parametrize("model", ["base", None])
@pytest.mark.slow
def test_all_code_that_runs_before_the_load_sees_the_initial_weights(home, model, monkeypatch):
    initial, seen = weights_of(BaseTrainer(settings(home, "unused", model))), []
    expected = train(settings(home, "unbroken", model))
    train(settings(home, "run", model, stop=1))

    class InHook(Callback):
        def on_init_end(self, state, **kwargs):
            seen.append(weights_of(self.trainer))

    class InConstructor(Callback):
        def __init__(self, trainer):
            super().__init__()
            seen.append(weights_of(trainer))

    class Family(BaseTrainer):
        def build_optimizer(self):
            seen.append(weights_of(self))
            return super().build_optimizer()

    args = settings(home, "run", model)
    as_the_command(args, [InHook])
    as_the_command(args, [InConstructor])
    as_the_command(args, kind=Family)
    seen.append(weights_of(BaseTrainer(args)))
    assert len(seen) == 4
    for each in seen:
        assert_identical(each, initial)

    monkeypatch.setattr(Checkpointer, "on_init_end", lambda *args: None)  # as if the checkpoint had just been deleted
    trainer = as_the_command(args, [Callback])
    assert all(each.isnan().all() for each in weights_of(trainer).values())
    trainer.train()
    assert_identical(weights_of(trainer), expected)
    assert not events(home / "run", "resume")


def test_without_its_source_or_its_checkpoint_a_model_is_neither_exported_nor_saved(home):
    train(settings(home, "run", stop=1))
    shutil.rmtree(home / "base")
    trainer = BaseTrainer(settings(home, "run"))
    trainer.resume_from = None
    for attempt in (lambda: trainer.export(home / "out"), trainer.save_checkpoint, trainer.train):
        with pytest.raises(UserError, match="no checkpoint was loaded"):
            attempt()
    assert not (home / "out").exists()


def test_a_large_file_has_two_checksums_and_either_finds_a_flipped_bit(home, monkeypatch):
    monkeypatch.setattr(manifest, "ALWAYS_HASH_BYTES", 100_000)
    monkeypatch.setattr(manifest, "BLOCK_BYTES", 999)
    train(settings(home, "run", stop=1))
    folder = home / "run" / "checkpoints" / "step_1"
    data = (folder / "__0_0.distcp").read_bytes()
    entry = manifest.read_sealed(folder / "manifest.json")["files"]["__0_0.distcp"]
    assert (entry["sha256"], entry["xxh3_128"]) == (hashlib.sha256(data).hexdigest(), xxhash.xxh3_128_hexdigest(data))
    assert not manifest.find_damage(folder, quick=True)
    (folder / "__0_0.distcp").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert main(["verify", str(folder)]) == 1
    with pytest.raises(UserError, match="every checkpoint is damaged"):
        train(settings(home, "run"))


def resume_with_frozen_weights(home):
    lora = dict(model__lora={"r": 2})
    expected = train(settings(home, "unbroken", **lora))
    train(settings(home, "run", stop=1, **lora))
    _, elements = resume(settings(home, "run", stop=2, **lora))
    assert_identical(resume(settings(home, "run", **lora))[0], expected)

    torch.distributed.barrier()
    path = home / "base" / "model.safetensors"
    sound = path.read_bytes()
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        tensors = load_file(path)
        tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 1  # in the last rank's part
        save_file(tensors, path, {"format": "pt"})
    torch.distributed.barrier()
    with pytest.raises(UserError, match="does not have the frozen weights"):
        resume(settings(home, "run", **lora))
    if torch.distributed.get_rank() == 0:
        path.write_bytes(sound)
    return elements


@pytest.mark.slow
def test_a_rank_reads_only_its_part_of_frozen_weights_and_a_change_in_any_part_is_refused(home):
    total = sum(each.numel() for each in load_file(home / "base" / "model.safetensors").values())
    # Each half is read twice: to load it and to hash it.
    assert run_on_ranks(2, resume_with_frozen_weights, home) == [total, total]
    about = [Path(home, name, "hf", "latest", "surefoot.json").read_text() for name in ("run", "unbroken")]
    digests = [[line for line in text.splitlines() if '"base_' in line] for text in about]
    assert digests[0] == digests[1] and len(digests[0]) == 2
    BaseTrainer(settings(home, "run", model__lora={"r": 2})).export(home / "on one rank")
