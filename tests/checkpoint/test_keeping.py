"""Users' files, base models and the last copy of a result, when exports and runs write near them."""

import json
import os
import shutil
import subprocess

import pytest
from safetensors.torch import load_file

from callbacks import Callback
from tests.checkpoint.killing import contents, put
from tests.runs import assert_identical, events, exported, recipe, records, train, write_rows
from trainer import BaseTrainer, UserError, build_trainer
from trainer.cli.main import main
from trainer.storage.ownership import EXPORT_MANIFEST

RUN = dict(train__max_steps=4, checkpoint__save_steps=2, checkpoint__hf_steps=2, data__eval="rows.jsonl")
RUN |= dict(eval__eval_steps=2, eval__best_metric="loss", model__fast_path=False)
MINE = {".git/HEAD": b"ref: refs/heads/main\n", ".git/objects/ab/cd": b"\0", "README.md": b"# My model\n"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("keeping"))
        write_rows("rows.jsonl")
        train(recipe("run", "rows.jsonl", **RUN))
    return home


@pytest.fixture
def home(finished, tmp_path, monkeypatch):
    """The working directory, with a finished run in `run`."""
    monkeypatch.chdir(folder := shutil.copytree(finished, tmp_path / "home", symlinks=True))
    return folder


def export(step, target):
    return main(["export", f"run/checkpoints/step_{step}", str(target)])


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def test_an_export_onto_its_own_base_is_refused_however_it_is_spelt(home, capsys):
    base = shutil.copytree("run/hf/step_4", home / "base")
    trainer = BaseTrainer(recipe("lora", "rows.jsonl", "base", model__lora={"r": 2}, train__max_steps=1))
    trainer.train()
    before = contents(base)
    (home / "link").symlink_to("base")
    for target in ("base", base, "link", "lora/../base/"):
        assert main(["export", "lora/checkpoints/step_1", str(target), "--merge"]) == 2
        assert "were trained from" in capsys.readouterr().err
    with pytest.raises(UserError, match="were trained from"):
        trainer.export("./base")
    assert contents(base) == before


def test_an_export_onto_the_teacher_is_refused(home):
    shutil.copytree("run/hf/step_2", "student")
    shutil.copytree("run/hf/step_4", "teacher")
    args = recipe(
        "distil", "rows.jsonl", "student", trainer="distillation", task__teacher="teacher", train__max_steps=1
    )
    build_trainer(args).train()
    assert main(["export", "distil/checkpoints/step_1", "teacher"]) == 2
    assert contents("teacher") == contents("run/hf/step_4")


def test_a_run_that_would_replace_the_model_it_starts_from_is_refused(home):
    shutil.rmtree("run/checkpoints")
    before = contents("run/best")
    with pytest.raises(UserError, match="would replace run/best, which it starts from"):
        train(recipe("run", "rows.jsonl", "run/best", **RUN))
    assert contents("run/best") == before


@pytest.mark.parametrize("release", [1, 2])
def test_files_added_to_an_export_stay_when_it_is_replaced(home, release):
    assert export(2, "out") == 0
    if release == 1:  # which wrote no list of files
        (home / "out" / EXPORT_MANIFEST).unlink()
    put("out", MINE)
    assert export(4, "out") == 0
    assert MINE.items() <= contents("out").items()
    assert contents("out").keys() == contents("run/hf/step_4").keys() | MINE.keys()
    assert_identical(weights("out"), exported("run"))


def test_an_export_whose_checkpoint_is_gone_is_set_aside_and_not_replaced(home, caplog):
    assert export(2, "out") == export(4, "out") == export(4, "out") == 0
    assert sorted(os.listdir()) == ["out", "rows.jsonl", "run"]
    expected = weights("out")
    shutil.rmtree("run/checkpoints/step_4")
    put("out", MINE)
    assert export(2, "out") == 0 and "out.superseded" in caplog.text
    assert_identical(weights("out.superseded"), expected)
    assert MINE.items() <= contents("out").items()


@pytest.mark.parametrize("base", ["there", "moved and named", "gone", "replaced"])
def test_a_merged_export_is_replaced_only_while_its_checkpoints_base_is_found(home, base):
    shutil.copytree("run/hf/step_4", "base")
    train(recipe("lora", "rows.jsonl", "base", model__lora={"r": 2}, train__max_steps=2, checkpoint__save_steps=1))
    assert main(["export", "lora/checkpoints/step_2", "out", "--merge"]) == 0
    merged = weights("out")
    if base != "there":
        os.rename("base", "moved")
    if base == "replaced":
        shutil.copytree("run/hf/step_2", "base")
    if base == "moved and named":
        assert main(["export", "lora/checkpoints/step_1", "out", "--merge", "model.name_or_path=moved"]) == 0
    else:
        assert export(2, "out") == 0
    if base in ("gone", "replaced"):
        assert_identical(weights("out.superseded"), merged)
    else:
        assert not os.path.exists("out.superseded")


@pytest.mark.parametrize("why", ["its original is damaged", "it is another run's"])
def test_a_latest_that_is_no_mere_copy_is_set_aside(home, caplog, why):
    shutil.copytree("run", "copy")
    if why == "its original is damaged":
        os.unlink("copy/hf/step_4/model.safetensors")
    else:
        train(recipe("other", "rows.jsonl", train__max_steps=2, train__seed=1))
        shutil.rmtree("copy/hf/latest")
        os.rename("other/hf/step_2", "copy/hf/latest")
    before = contents("copy/hf/latest")
    train(recipe("copy", "rows.jsonl", **RUN | dict(train__max_steps=5, checkpoint__keep_last=1)))
    assert contents("copy/hf/latest.superseded") == before and "latest.superseded" in caplog.text
    assert os.readlink("copy/hf/latest") == "step_5"


def test_an_export_goes_through_a_link_and_into_the_working_directory(home, monkeypatch):
    (home / "real").mkdir()
    (home / "link").symlink_to("real")
    assert export(2, "link") == export(4, "link") == export(4, "run/hf/latest") == 0
    assert (home / "link").is_symlink() and os.readlink("run/hf/latest") == "step_4"
    assert_identical(weights("real"), exported("run"))
    (home / "here").mkdir()
    monkeypatch.chdir("here")
    for step in (2, 4):
        assert main(["export", f"../run/checkpoints/step_{step}", "."]) == 0
    assert_identical(weights("."), exported("../run"))
    monkeypatch.chdir(home)
    train(recipe("run", "rows.jsonl", **RUN | {"train__max_steps": 5}))
    assert os.readlink("run/hf/latest") == "step_5"


@pytest.mark.parametrize(
    "target, cause",
    [
        ("run/hf/latest", "export of step 4"),
        ("run/best", "best model"),
        ("run/checkpoints/step_4", "is a checkpoint"),
        ("run/checkpoints/step_6", "saves a checkpoint"),
        (".", "not an earlier export"),
        ("rows.jsonl", "not an earlier export"),
        ("rows.jsonl/out", "Not a directory"),
        ("hf://me/model", "is a URL"),
    ],
)
def test_an_export_that_would_make_a_folder_untrue_is_refused_in_one_line(home, capsys, target, cause):
    before = contents(home)
    assert export(2, target) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and contents(home) == before


def test_a_finished_run_without_its_checkpoints_starts_anew_and_keeps_its_results(home, caplog):
    before = {name: contents(f"run/{name}") for name in ("best", "hf/step_2", "hf/step_4")}
    metrics = (home / "run/metrics.jsonl").read_bytes()
    put("run/best", MINE)
    shutil.rmtree("run/checkpoints")
    train(recipe("run", "rows.jsonl", optimizer__lr=0.02, **RUN))
    assert {name: contents(f"run/{name}.superseded") for name in before} == before
    assert (home / "run/metrics.jsonl.superseded").read_bytes() == metrics
    assert MINE.items() <= contents("run/best").items() and len(records("run")) == 4
    assert "starts from nothing" in caplog.text and "optimizer.lr has changed from 0.01 to 0.02" in caplog.text


def test_a_run_folder_that_a_shells_star_has_emptied_is_used_again(home):
    expected = exported("run")
    subprocess.run("rm -r run/*", shell=True, check=True)
    assert sorted(os.listdir("run")) == [".earlier_best", ".lock"]
    mine = put("run/.earlier_best", {"step_1/model.safetensors": b"mine"})
    train(recipe("run", "rows.jsonl", **RUN))
    assert_identical(exported("run"), expected)
    assert mine.items() <= contents("run/.earlier_best").items()


def test_keep_last_passes_over_a_checkpoint_that_was_made_read_only(home, monkeypatch):
    before, access = contents("run/checkpoints/step_2"), os.access
    # Not by chmod, which does not bind root.
    monkeypatch.setattr(os, "access", lambda path, *mode: not str(path).endswith("step_2") and access(path, *mode))
    train(recipe("run", "rows.jsonl", **RUN | dict(train__max_steps=5, checkpoint__keep_last=1)))
    assert sorted(os.listdir("run/checkpoints")) == ["step_2", "step_5"]
    assert contents("run/checkpoints/step_2") == before


THEIRS = [
    "events.jsonl",
    ".lock",
    "checkpoints/step_1/model.pt",
    "metrics.jsonl",
    "best/model.pt",
    "hf/a",
    "config.yaml",
]


@pytest.mark.parametrize("text", [b"", b'{"time": 1, "event": "start", "step": 0}\n'], ids=["empty", "like ours"])
@pytest.mark.parametrize("name", THEIRS)
def test_a_users_folder_is_refused_and_untouched(home, name, text):
    theirs = put("mine", {name: text, ".notes.partial": b"mine"})
    with pytest.raises(UserError, match=f"not a run folder, and a run would replace its {name.partition('/')[0]}"):
        BaseTrainer(recipe("mine", "rows.jsonl"))
    assert contents("mine") == theirs


def test_a_users_files_with_the_hidden_names_of_release_1_stay(home):
    mine = put("mine", {".best.partial/notes.txt": b"mine", ".config.yaml.partial": b"mine", ".best.replaced": b"mine"})
    for steps in (1, 2):
        train(recipe("mine", "rows.jsonl", train__max_steps=steps))
        assert mine.items() <= contents("mine").items()


def test_a_start_that_fails_does_not_make_the_folder_ours(home):
    with pytest.raises(UserError, match="nowhere"):
        BaseTrainer(recipe("mine", "nowhere.jsonl"))
    put("mine", {"config.yaml": b"output_dir: mine\n"})
    with pytest.raises(UserError, match=r"would replace its config\.yaml"):
        BaseTrainer(recipe("mine", "rows.jsonl"))


@pytest.mark.parametrize("url", ["gcs://bucket/run", "file:///tmp/run", "hf://me/run", "s3:/bucket"])
def test_a_url_never_becomes_a_local_folder(home, url):
    with pytest.raises(UserError, match=r"output_dir is .*, which is a URL"):
        BaseTrainer(recipe(url, "rows.jsonl"))
    assert sorted(os.listdir()) == ["rows.jsonl", "run"]


def test_keep_last_and_a_new_best_delete_only_what_the_run_wrote(home):
    class Annotate(Callback):
        def on_save(self, state, *, checkpoint_dir, **kwargs):
            put(checkpoint_dir, {"extra.pt": b"mine"} if state.global_step == 6 else {})

    names = ("checkpoints/step_2/notes.txt", "checkpoints/step_99/model.pt", "best/README.md", "hf/step_8/card.md")
    mine = put("run", dict.fromkeys(names, b"mine")) | {"checkpoints/step_6/extra.pt": b"mine"}
    put("run", {"checkpoints/step_4/config.yaml": b"edited"})
    longer = RUN | dict(train__max_steps=8, checkpoint__keep_last=1)
    for _ in range(2):
        train(recipe("run", "rows.jsonl", **longer), [Annotate()])
    now = contents("run")
    assert mine.items() <= now.items() and now["checkpoints/step_4.damaged/config.yaml"] == b"edited"
    assert [name for name in now if name.endswith(".distcp") and "damaged" not in name] == [
        "checkpoints/step_8/__0_0.distcp"
    ]
    assert json.loads(now["best/best.json"])["step"] == 8 and len(events("run", "resume")) == 1


def test_an_edited_recipe_and_lines_added_to_the_logs_survive_a_resume(home):
    edited = (home / "run/config.yaml").read_bytes().replace(b"max_steps: 4", b"max_steps: 6  # longer")
    put("run", {"config.yaml": edited})
    added = b'{"note": "no step"}\n[1]\n# a comment\n{"step": "four"}\n7\n'
    added += b'{"step":1000,"bleu":31.5}\n{"bleu": 3,}\n{"step": 9, "bleu": 3,}\n{\n  "note": "pretty"\n}\n'
    for name in ("metrics.jsonl", "events.jsonl"):
        put("run", {name: (home / "run" / name).read_bytes() + added})
    assert main(["train", "--config", "run/config.yaml"]) == 0
    assert main(["train", "--config", "run/config.yaml", "train.max_steps=7"]) == 0
    now = contents("run")
    assert now["config.yaml.kept"] == edited and "config.yaml.kept.2" not in now
    assert "metrics.jsonl.superseded" not in now
    before, _, after = now["metrics.jsonl"].partition(added)
    assert [json.loads(line)["step"] for line in (before + after).splitlines()] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("extra", [".", "run", "run/checkpoints", ".."])
def test_extra_files_that_hold_the_run_are_refused_at_once(home, extra):
    with pytest.raises(UserError, match=r"checkpoint\.extra_files has .*, which holds the run's checkpoints"):
        BaseTrainer(recipe("run", "rows.jsonl", checkpoint__extra_files=[extra], **RUN))


def test_extra_files_cannot_hold_their_own_copy_through_a_link_or_an_export(home):
    put("code", {"a.py": b""})
    (home / "code/outputs").symlink_to(home / "run")
    with pytest.raises(UserError, match="holds the run's checkpoints"):
        BaseTrainer(recipe("code/outputs/new", "rows.jsonl", checkpoint__extra_files=["code"]))
    (home / "code/outputs").unlink()
    (home / "code/dangling").symlink_to("nowhere")
    trainer = BaseTrainer(recipe("new", "rows.jsonl", checkpoint__extra_files=["code"]))
    with pytest.raises(UserError, match="holds the folder that it would be copied into"):
        trainer.export("code/out")
    assert os.listdir(trainer.export("out") / "code") == ["a.py"]


def test_a_report_replaces_only_an_earlier_report(home, capsys):
    assert main(["report", "run"]) == 0
    put("run", {"metrics.jsonl": b'{"step": 1, "loss": 1.5}\n'})
    assert main(["report", "run"]) == 0
    before = contents(home)
    for out in ("rows.jsonl", "run/metrics.jsonl", "gs://bucket/report.html"):
        assert main(["report", "run", "--out", out]) == 2
    assert contents(home) == before and "run/report.html.kept" not in before
    assert capsys.readouterr().err.count("is not an earlier report") == 2
