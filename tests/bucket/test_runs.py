"""A run whose `output_dir` is a URL, against the same run on a disk. Each new trainer starts with an empty disk."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.bucket.conftest import run_recipe
from tests.bucket.outcome import assert_same_run, copy_of, files_in
from tests.bucket.store import KEY_ID, SECRET
from tests.ranks import run_on_ranks
from tests.runs import At, assert_identical, events, exported, records, save_model, train
from trainer import BaseTrainer, UserError
from trainer.cli.main import main
from trainer.config import to_yaml


def test_a_run_goes_on_from_the_bucket_alone(store, unbroken, capsys):
    url = f"{store.url}/run"
    for stop in (3, None):
        train(run_recipe(url, checkpoint__save_hf_weights=not stop, train__stop_after_steps=stop))
    run = assert_same_run(store, unbroken)
    assert [each["checkpoint"] for each in events(run, "resume")] == [f"{url}/checkpoints/step_3"]
    told = "".join(capsys.readouterr())
    assert f"Saved {url}/checkpoints/step_6." in told
    stored = told.encode() + b"".join(map(store.get, store.names()))
    assert not any(each.encode() in stored for each in (SECRET, KEY_ID, tempfile.tempdir))
    assert not any(name.startswith("s3") for name in os.listdir())

    names = store.names()
    store.requests.clear()
    train(run_recipe(url))
    assert {key for method, key, _ in store.requests if method != "GET" and ".lease" not in key} <= {store.name}
    assert store.names() == names  # A request to delete names only the bucket.


def test_commands_take_urls(store, unbroken, capsys):
    """Of a run that was begun on a disk and copied."""
    store.upload(unbroken, "run")
    url, before = f"{store.url}/run", {name: store.get(name) for name in store.names()}
    Path("recipe.yaml").write_text(to_yaml(run_recipe(url)))

    def command(*words, code=0):
        assert main(words) == code
        return "".join(capsys.readouterr())

    assert command("verify", f"{url}/checkpoints/step_6/") == f"{url}/checkpoints/step_6 is sound.\n"
    assert "is sound" in command("verify", f"{url}/hf/latest")
    assert f"such as {url}/checkpoints/step_6" in command("verify", url, code=2)
    assert "no such folder" in command("verify", f"{url}/checkpoints/step_60", code=2)
    command("export", f"{url}/checkpoints/step_6", f"{store.url}/model")
    assert_identical(load_file(copy_of(store, "model") / "model.safetensors"), exported(unbroken))
    assert "is not empty" in command("export", f"{url}/checkpoints/step_4", f"{store.url}/model", code=2)
    (loss,) = {
        json.loads(command("eval", each).splitlines()[-1])["eval/loss"]
        for each in (f"{url}/hf/latest", f"{url}/checkpoints/step_6")
    }
    assert loss == pytest.approx(json.loads(store.get("run/metrics.jsonl").splitlines()[-1])["eval/loss"])
    command("report", url)
    assert "eval/loss" in Path("report.html").read_text()
    command("replay", "--config", "recipe.yaml", "--step", "6")
    assert {name: store.get(name) for name in store.names("run/")} == before

    for name in ("run/checkpoints/step_6/__0_0.distcp", "run/hf/latest/model.safetensors"):
        store.put(name, before[name][:-1] + b"?")
        folder, file = name.rsplit("/", 1)
        assert f"{file} does not match its checksum" in command("verify", f"{store.url}/{folder}", code=1)


@pytest.mark.slow
@pytest.mark.parametrize("in_bucket", [False, True])
def test_load_path_takes_a_url_and_brings_the_best_along(store, unbroken, in_bucket):
    store.upload(unbroken, "old")
    changes = dict(
        checkpoint__load_path=f"{store.url}/old/checkpoints/step_4", eval__eval_steps=100, train__stop_after_steps=5
    )
    train(run_recipe(f"{store.url}/new" if in_bucket else "new", **changes))
    new = copy_of(store, "new") if in_bucket else Path("new")
    assert records(new)[-1] == records(unbroken)[4]
    assert json.loads((new / "best/best.json").read_text())["step"] <= 4 and load_file(new / "best/model.safetensors")


@pytest.mark.slow
def test_a_rollback_is_remembered(store):
    def run(folder, stops):
        for stop in stops:
            train(
                run_recipe(folder, train__stop_after_steps=stop), [At("on_step_end", 5, BaseTrainer.request_rollback)]
            )

    run("local", [None])
    run(f"{store.url}/run", [4, 5, None])
    run = copy_of(store)
    assert_identical(exported(run), exported("local"))
    assert records(run) == records("local") and len(events(run, "rollback")) == 1


@pytest.mark.slow
def test_a_run_goes_on_when_its_source_model_is_gone_and_its_export_is_deleted(store):
    save_model("base")
    train(run_recipe("local", model="base"))
    train(run_recipe(f"{store.url}/run", model="base", train__stop_after_steps=4))
    shutil.rmtree("base")
    train(run_recipe(f"{store.url}/run", model="base"))
    for name in store.names("run/hf/"):
        store.delete(name)
    train(run_recipe(f"{store.url}/run", model="base"))
    assert_identical(exported(copy_of(store)), exported("local"))


@pytest.mark.slow
def test_what_others_put_in_the_bucket_stays(store):
    url = f"{store.url}/run"
    train(run_recipe(url, train__stop_after_steps=2))
    mine = {f"run/{name}": name.encode() for name in ("notes.txt", "checkpoints/step_2/notes.txt", "best/README.md")}
    for name, data in mine.items():
        store.put(name, data)
    meanwhile = At("on_step_end", 3, lambda _: store.put("run/checkpoints/step_2/late.txt", b"late"))
    train(run_recipe(url), [meanwhile])
    assert {name: store.get(name) for name in mine} == mine
    assert store.names("run/checkpoints/step_2/") == [
        f"run/checkpoints/step_2/{each}.txt" for each in ("late", "notes")
    ]


def on_own_disk(url, changes):
    tempfile.tempdir = tempfile.mkdtemp(dir="temporary")
    train(run_recipe(url, **changes))
    return sum(path.stat().st_size for path in Path(tempfile.tempdir).rglob("*.distcp"))


def twice_on_own_disks(url):
    train(run_recipe("local"))
    on_own_disk(url, dict(train__stop_after_steps=3, checkpoint__save_hf_weights=False))
    return on_own_disk(url, {})


@pytest.mark.slow
def test_ranks_share_no_disk_and_keep_no_shard_on_theirs(store):
    assert max(run_on_ranks(2, twice_on_own_disks, f"{store.url}/run")) < 4096
    run = assert_same_run(store, Path("local"))
    assert {"checkpoints/step_6/__1_0.distcp", "checkpoints/step_6/rank_1.pt"} <= files_in(run)
    assert_identical(train(run_recipe(f"{store.url}/run")), train(run_recipe("local")))  # on one rank


def test_what_cannot_work_is_refused_at_the_start(store, monkeypatch):
    def refused(url, cause, **changes):
        with pytest.raises(UserError, match=cause) as error:
            BaseTrainer(run_recipe(url, **changes))
        assert SECRET not in str(error.value) and KEY_ID not in str(error.value)

    refused("s3://no-such-bucket/run", "no such bucket")
    refused(f"s3://{KEY_ID}:{SECRET}@{store.name}/run", "URL with credentials")
    refused(f"https://{KEY_ID}:{SECRET}@127.0.0.1/run?key={SECRET}", "s3://, gs:// or az://")
    refused(f"{store.url}//run", "empty or odd part")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    refused(f"{store.url}/run", "mlflow.tracking_uri is required", mlflow__enabled=True)
    store.put("mine/config.yaml", b"mine")
    refused(f"{store.url}/mine", "would replace its config.yaml")
    store.fault = lambda method, *_: 403 if method == "PUT" else None
    refused(f"{store.url}/run", "refuses access")
    assert store.names() == ["mine/config.yaml"]
    store.fault = lambda method, _, query: 403 if method == "DELETE" or "delete" in query else None
    refused(f"{store.url}/run", "refuses access")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    refused(f"{store.url}/run", "no usable credentials")
