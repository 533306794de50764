"""`release1/` is a run as release 1 stored it, on rows that it misread. It is never edited."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.runs import At, events, lines, recipe, records, train
from trainer.cli.main import main


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release1"), tmp_path / "copy"))

    def run(*overrides):
        return main(["train", "--config", "recipe.yaml", *overrides]), capsys.readouterr().err

    return run


@pytest.mark.parametrize("advice", ["data.columns.label=ignore", "data.skip_bad_rows=true"])
def test_a_run_of_release_1_is_told_that_a_fix_changed_its_examples_and_goes_on(resume, advice):
    before = records("run")
    code, message = resume()
    assert code == 2
    assert re.search(r"rows\.jsonl:5: .*label: ignore.*skip_bad_rows: true.*Release 1.*the cause", message, re.DOTALL)

    code, message = resume(advice)
    assert code == 2
    assert re.search(r"Release 1 began this run.*such a fix is the cause", message)
    go_on = re.search(r"data\.changed_at_step=\d+", message)[0]

    assert resume(advice, go_on, "train.stop_after_steps=5")[0] == 0
    assert resume(advice, go_on)[0] == 0
    assert [event["step"] for event in events("run", "resume")] == [3, 5]
    assert records("run")[:3] == before
    assert [record["step"] for record in records("run")] == [1, 2, 3, 4, 5, 6]
    # Skipping leaves four rows, and the run had already taken six, so its next step begins an epoch.
    assert records("run")[3]["epoch"] == ("skip" in advice)


def test_the_setting_does_not_cover_a_later_change(resume):
    settings = ["data.columns.label=ignore", "data.changed_at_step=3"]
    assert resume(*settings, "train.stop_after_steps=4")[0] == 0
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Try.", "Again."))
    code, message = resume(*settings)
    assert code == 2
    assert "data.changed_at_step=4" in message
    assert "Release 1" not in message
    assert resume(settings[0], "data.changed_at_step=4")[0] == 0
    assert lines("run/metrics.jsonl")[-1]["step"] == 6


def test_a_stream_goes_on_at_the_same_line_of_a_file_whose_rows_have_other_lengths(tmp_path):
    def run(padding, **changes):
        rows = (json.dumps({"input_ids": [3, 4 + number], "note": " " * padding}) + "\n" for number in range(24))
        (tmp_path / "rows.jsonl").write_text("".join(rows))
        stream = dict(data__streaming=True, data__lanes=1, data__window=4, data__shuffle=False, train__max_steps=4)
        train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", **stream, **changes), [note])

    seen = []
    note = At("on_step_end", 3, lambda trainer: seen.extend(trainer.step.gather_origins()))
    run(0, train__stop_after_steps=2)
    run(7, data__changed_at_step=2)
    assert sorted(int(origin.rpartition(":")[2]) for origin in seen) == [9, 10, 11, 12]
