"""Damaged and hostile checkpoints."""

import json
import pickle
import random
import shutil

import pytest
import torch

from tests.ranks import run_on_ranks
from tests.runs import assert_identical, events, recipe, records, train, write_rows
from trainer import UserError
from trainer.cli.main import main
from trainer.storage import manifest

RUN = dict(train__max_steps=4, checkpoint__save_steps=1, checkpoint__save_hf_weights=False)


def flip(path):
    data, draw = bytearray(path.read_bytes()), random.Random(path.name)
    data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    path.write_bytes(data)


HARMS = {
    "flip": flip,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "delete": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run that is stopped at step 2 in `stopped`, and finished in `unbroken`."""
    folder = tmp_path_factory.mktemp("damage")
    write_rows(folder / "rows.jsonl")
    train(recipe(folder / "stopped", folder / "rows.jsonl", train__stop_after_steps=2, **RUN))
    torch.save(train(recipe(folder / "unbroken", folder / "rows.jsonl", **RUN)), folder / "expected.pt")
    return folder


@pytest.fixture
def run(home, tmp_path):
    return shutil.copytree(home / "stopped", tmp_path / "run")


@pytest.mark.parametrize("harm", HARMS)
def test_harm_to_any_file_is_named_and_the_run_still_ends_identically(home, tmp_path, capsys, harm):
    names = sorted(path.name for path in (home / "stopped" / "checkpoints" / "step_2").iterdir())
    assert {".metadata", "__0_0.distcp", "rank_0.pt", "manifest.json", "surefoot.json", "tokenizer.json"} < set(names)
    for name in names:
        run = shutil.copytree(home / "stopped", tmp_path / f"run{name}")
        HARMS[harm](run / "checkpoints" / "step_2" / name)
        capsys.readouterr()
        assert main(["verify", str(run / "checkpoints" / "step_2")]) == 1
        assert f"\n  {name} " in capsys.readouterr().out
        assert_identical(train(recipe(run, home / "rows.jsonl", **RUN)), torch.load(home / "expected.pt"))
        assert records(run) == records(home / "unbroken")
        assert [event["reason"].split()[0] for event in events(run, "fallback")] == [name]
        assert len(list((run / "checkpoints" / "step_2.damaged").iterdir())) == len(names) - (harm == "delete")


def test_no_bit_of_the_manifest_can_flip_unnoticed(run):
    path = run / "checkpoints" / "step_2" / "manifest.json"
    sound = path.read_bytes()
    assert main(["verify", str(path.parent)]) == 0
    for bit in range(8 * len(sound)):
        data = bytearray(sound)
        data[bit // 8] ^= 1 << bit % 8
        assert not manifest._is_sealed(bytes(data))


def damage_each_ranks_file(home):
    args = dict(RUN, train__stop_after_steps=3)
    expected = train(recipe(home / "unbroken2", home / "rows.jsonl", **RUN))
    train(recipe(home / "two", home / "rows.jsonl", **args))
    if torch.distributed.get_rank() == 0:
        flip(home / "two" / "checkpoints" / "step_3" / "__1_0.distcp")
        flip(home / "two" / "checkpoints" / "step_2" / "rank_1.pt")
    hashed, checksum = [], manifest._checksum
    manifest._checksum = lambda path: (hashed.append(path), checksum(path))[1]
    assert_identical(train(recipe(home / "two", home / "rows.jsonl", **RUN)), expected)
    return [path.name for path in hashed if path.parent.name == "step_1"]


def test_ranks_share_the_checking_and_fall_back_together(home):
    first, second = run_on_ranks(2, damage_each_ranks_file, home)
    files = json.loads((home / "two" / "checkpoints" / "step_1" / "manifest.json").read_text())["files"]
    assert sorted(first + second) == sorted(files) and abs(len(first) - len(second)) <= 1
    assert {"__0_0.distcp", "rank_0.pt"} < set(first) and {"__1_0.distcp", "rank_1.pt"} < set(second)
    assert [event["reason"].split()[0] for event in events(home / "two", "fallback")] == ["__1_0.distcp", "rank_1.pt"]


def test_with_no_sound_checkpoint_every_start_is_an_error(home, run):
    for step in (1, 2):
        flip(run / "checkpoints" / f"step_{step}" / "__0_0.distcp")
    for _ in range(2):
        with pytest.raises(UserError, match="every checkpoint is damaged"):
            train(recipe(run, home / "rows.jsonl", **RUN))
    assert len(records(run)) == 2


def test_a_damaged_load_path_is_an_error_and_is_left_in_place(home, run, tmp_path):
    folder = run / "checkpoints" / "step_2"
    flip(folder / "rank_0.pt")
    with pytest.raises(UserError, match=r"rank_0\.pt does not match its checksum"):
        train(recipe(tmp_path / "other", home / "rows.jsonl", checkpoint__load_path=folder, **RUN))
    assert folder.is_dir()


def test_a_half_written_checkpoint_is_never_picked(home, run):
    (run / "checkpoints" / "step_2").rename(run / "checkpoints" / ".step_2.partial")
    train(recipe(run, home / "rows.jsonl", **RUN))
    assert events(run, "resume")[0]["step"] == 1 and not list(run.glob("checkpoints/.*"))


def reseal(folder):
    (folder / "manifest.json").unlink()
    manifest.write_manifest(folder, [manifest.describe_own_files(folder, 0)])


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", [".metadata", "rank_0.pt"])
def test_loading_runs_no_code_even_when_the_checksums_agree(home, run, tmp_path, name):
    folder, witness = run / "checkpoints" / "step_2", tmp_path / "ran"
    if name == ".metadata":
        (folder / name).write_bytes(pickle.dumps(Touch(witness)))
    else:
        torch.save(Touch(witness), folder / name)
    reseal(folder)
    with pytest.raises((UserError, pickle.UnpicklingError), match="open"):
        train(recipe(run, home / "rows.jsonl", **RUN))
    assert not witness.exists()


def test_export_imports_no_trainer_on_a_checkpoints_word(run, tmp_path, capsys):
    folder, witness = run / "checkpoints" / "step_2", tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    about = json.loads((folder / "surefoot.json").read_text())
    about["recipe"]["trainer"] = f"{tmp_path}/own.py:Own"
    (folder / "surefoot.json").write_text(json.dumps(about))
    reseal(folder)
    assert main(["export", str(folder), str(tmp_path / "out")]) == 2
    assert "--trainer" in capsys.readouterr().err and not witness.exists()


def test_a_later_format_is_refused_and_not_taken_for_damage(home, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        reseal(run / "checkpoints" / "step_2")
    with pytest.raises(UserError, match="Upgrade Surefoot"):
        train(recipe(run, home / "rows.jsonl", **RUN))
    assert (run / "checkpoints" / "step_2").is_dir()
