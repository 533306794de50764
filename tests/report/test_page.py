import json
import os
import shutil
import subprocess
from datetime import UTC, datetime
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from trainer.cli.main import main
from trainer.report import samples
from trainer.report.page import render_page
from trainer.report.runs import Run, Series
from trainer.run.sample_log import SampleLog

MARKUP = "<img src=x>\"'&amp;{{ 7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())
        if text.strip() and self.tags and self.tags[-1][1].get("id") == "runs":
            self.runs = json.loads(text)

    def having(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(folder, records, events=(), tail=""):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records) + tail)
    Path(folder, "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


def report(*runs):
    assert main(["report", *runs]) == 0
    return Page(Path(runs[0] if len(runs) == 1 else ".", "report.html").read_text(encoding="utf-8"))


def test_the_page_holds_each_value_and_mark_at_its_step():
    records = [
        {"step": 1, "loss": 3.0, "lr": 1e-4, "memory/pinned_gb": 2, "note": "text"},
        {"step": 2, "loss": None},
        {"step": 3, "loss": 9.0},
        {"step": 3, "loss": 2.5, "eval/code/loss": 2.75},
    ]
    events = [{"event": kind, "step": step} for step, kind in enumerate(["start", "save", "skip", "resume", "finish"])]
    page = report(write_run("run", records, events, tail='{"step": 4, "lo'))
    assert page.having("data-key") == ["loss", "lr", "eval/code/loss", "memory/pinned_gb"]
    assert page.runs[0]["series"]["loss"] == {"steps": [1, 2, 3], "values": [3.0, None, 2.5]}
    assert page.runs[0]["marks"] == [[1, "save"], [2, "skip"], [3, "resume"]]
    assert "finished" in page.texts


def test_goodput_is_the_share_of_the_time_that_went_into_steps_that_were_kept():
    def event(seconds, kind, step, **details):
        return {"time": datetime.fromtimestamp(1e9 + seconds, UTC).isoformat(), "event": kind, "step": step, **details}

    events = [event(-900, "start", 0), event(-800, "finish", 7)]  # an earlier run in the same folder
    events += [event(5, "start", 0, startup_seconds=5), event(25, "start", 0, startup_seconds=5)]
    events += [event(40, "skip", 4), event(50, "save", 10), event(80, "stop", 15, signal=True)]
    events += [event(120, "resume", 15, startup_seconds=5), event(150, "stop", 20)]
    events += [event(5010, "resume", 20, startup_seconds=10), event(5040, "save", 25)]
    records = [{"step": step, "step_time": seconds} for step, seconds in ((10, 2.0), (20, 4.0), (30, 3.0), (40, 9.0))]
    kept, total = 9 * 2 + 10 * 4 + 5 * 3, 150 + 40
    assert f"{kept / total:.0%}" in report(write_run("run", records, events)).texts


def test_runs_of_one_name_are_told_apart_and_an_empty_run_is_listed():
    page = report(write_run("all/a/run", [{"step": 1, "loss": 1.0}]), write_run("all/b/run", []))
    assert [run["name"] for run in page.runs] == ["a/run", "b/run"]


def test_a_damaged_line_is_reported_but_a_torn_last_line_is_not(caplog):
    page = report(write_run("run", [{"step": 1, "loss": 1.0}], tail='junk\n{"step": 2, "loss": NaN}\n{"st'))
    assert page.runs[0]["series"]["loss"]["values"] == [1.0, None]
    assert "run/metrics.jsonl:2: this line is not a record. Lines left out: 1." in caplog.messages


def test_a_folder_of_runs_is_refused_with_the_runs_in_it(capsys):
    write_run("outputs/first", [])
    assert main(["report", "outputs"]) == 2
    assert "Did you mean outputs/first?" in capsys.readouterr().err


def test_a_million_records_make_a_small_page_that_keeps_every_spike_and_the_rare_event():
    steps = np.arange(1, 1_000_001)
    losses = np.random.default_rng(0).uniform(1, 2, len(steps))
    losses[[123_456, 500_001, 777_777]] = 50, 0.01, np.nan
    events = [
        {"event": "error", "step": 1, "reason": "disk full"},
        *({"event": "save", "step": n} for n in range(5000)),
    ]
    html = render_page([Run(Path("run"), {"loss": Series(steps, losses)}, events)])
    page = Page(html)
    drawn = dict(zip(*page.runs[0]["series"]["loss"].values(), strict=True))
    assert (drawn[123_457], drawn[500_002], drawn[777_778]) == (50, 0.01, None)
    assert "disk full" in page.texts
    assert len(html) < 100_000


def test_users_text_stays_text_and_the_page_fetches_nothing():
    closing = "</script></title><!--" + MARKUP
    page = report(write_run(MARKUP, [{"step": 1, closing: 1.0}], [{"event": MARKUP, "step": 1, "reason": closing}]))
    assert page.runs[0]["name"] == MARKUP
    assert page.having("data-key") == [closing]
    assert closing in page.texts
    assert not page.having("src") and not page.having("href")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_a_curve_for_each_run_and_marks_its_events():
    events = [{"event": "save", "step": 2}, {"event": "resume", "step": 2}]
    falling = [{"step": step, "loss": 4.0 - step} for step in (1, 2, 3)]
    report(write_run("a", falling, events), write_run(MARKUP, [{"step": 1, "loss": 1.0}, {"step": 2, "loss": None}]))
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={Path('profile').resolve()}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *flags, "--dump-dom", Path("report.html").resolve().as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    first, second = page.having("d")
    heights = [float(point.split()[1]) for point in first.split("L")]
    assert heights[1] - heights[0] == pytest.approx(heights[2] - heights[1], abs=0.2) and heights[0] < heights[2]
    assert float(second.split()[1]) == heights[2]
    assert {"mark save", "mark resume", "mark fault"} <= set(page.having("class"))
    assert not page.having("src")


def log_samples(folder, steps, by_name):
    for step in steps:
        SampleLog(Path(folder), writes=True).append(step, by_name(step))


def test_samples_are_shown_as_text_by_name_and_step():
    text = "</script></div></table><!-- **a** [b](c) " + MARKUP
    rows = [{"prompt": [{"role": "user", "content": text}], text: "a\0\x1b\r\u202e\u2066\ud800", "reward": 0.25}]
    write_run("run", [{"step": 1, "loss": 1.0}])
    log_samples("run", (0, 7), lambda step: {text: rows, "train": [{"completion": f"of {step}"}]})
    with open("run/samples.jsonl", "a") as file:
        file.write(
            '{"step": 8, "name": "train", "completion": "mine"}\n{"step": 8, "logged_by": "surefoot", "name": "t'
        )
    page = report("run")
    assert page.having("data-step") == ["7", "0", "7", "0"]
    assert page.texts.count(text) == 3 and page.texts.count(f"user: {text}") == 2
    assert {"a\\x00\\x1b\\r\\u202e\\u2066\\ud800", "0.25", "of 0", "of 7"} <= set(page.texts)
    assert "mine" not in page.texts and not page.having("src") and not page.having("href")
    assert [tag for tag, _ in page.tags].count("script") == 2


def test_of_many_samples_the_page_shows_the_first_and_the_last_and_says_how_many():
    long = "start" + "." * 5000 + "end"
    write_run("run", [])
    log_samples("run", range(100), lambda step: {"eval": [{"a": f"{step}:{n}", "b": long} for n in range(40)]})
    page = report("run")
    assert {"0:0", "0:39", "99:0", "99:39", "320 of 4,000 samples, from 20 of 100 steps"} <= set(page.texts)
    assert {long[:1000], "3,008 characters left out", long[-1000:], "16 of 40 samples"} <= set(page.texts)


@pytest.mark.parametrize("value", ['"' * 2500, "\U0001f600" * 2000, 1], ids=["quotes", "emoji", "number"])
def test_the_page_stays_within_its_bound_whatever_the_samples(value, monkeypatch):
    monkeypatch.setattr(samples, "MAX_NAMES", 2)
    monkeypatch.setattr(samples, "MAX_BYTES", 1_000_000)
    row = {"<" * 80 + str(key): value for key in range(17)}
    for run in "ab":
        write_run(run, [])
        log_samples(run, range(4), lambda step: {name: [row] * 3 for name in "xyz"})
    page = report("a", "b")
    assert Path("report.html").stat().st_size < 1_020_000
    assert page.having("data-step").count("3") == 4
    assert any("It leaves out 1 of the names." in text for text in page.texts)
    assert any(text.endswith("without 1 of their keys") for text in page.texts)


def test_a_run_that_trains_on_rewards_is_summed_up_by_them():
    figures = {"loss": 0.0, "reward": 0.25, "reward/format": 0.5, "completion_length": 3, "entropy": 1.0, "kl": 0.1}
    figures |= {"truncated_ratio": 0.0, "zero_std_ratio": 0.5}
    records = [{"step": 0, "eval/exact": 0.1, "eval/reward": 0.875}, {"step": 1, **figures, "eval/reward": 0.125}]
    page = report(write_run("run", records))
    completions = ["completion_length", "truncated_ratio", "zero_std_ratio", "entropy", "kl"]
    assert page.having("data-key") == ["reward", "reward/format", *completions, "loss", "eval/reward", "eval/exact"]
    assert {"Last reward", "0.25", "Best eval/reward", "0.875"} <= set(page.texts) and "Last loss" not in page.texts
    both = report("run", write_run("other", [{"step": 1, "loss": 2.5, "eval/loss": 2.75}]))
    assert {"Last reward", "Last loss", "2.5", "Best eval/loss", "2.75"} <= set(both.texts)
