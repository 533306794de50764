import tempfile
from pathlib import Path

from tests.runs import assert_identical, exported, lines, records
from trainer.model.checksums import find_changes
from trainer.storage.manifest import find_damage


def copy_of(store, prefix="run"):
    return store.download(prefix, tempfile.mkdtemp(dir="."))


def files_in(run):
    names = {path.relative_to(run).as_posix() for top in (run, run / "hf/latest") for path in top.rglob("*")}
    return {name for name in names if (run / name).is_file() and not name.startswith((".lock", ".surefoot.lease"))}


def assert_same_run(store, unbroken, prefix="run", set_aside=()):
    """The bucket, read by another client, has the files of a run that was never stopped, and they are sound."""
    run = copy_of(store, prefix)
    assert_identical(exported(run), exported(unbroken))
    assert records(run) == records(unbroken) and lines(run / "steps.jsonl") == lines(unbroken / "steps.jsonl")
    assert {name for name in files_in(run) if not name.startswith(tuple(set_aside))} == files_in(unbroken)
    for name in ("best/best.json", "best/model.safetensors", "hf/step_3/model.safetensors"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes()
    assert [find_damage(each) for each in run.glob("checkpoints/step_?")] == [[], []]
    assert not any(map(find_changes, (*run.glob("hf/step_?"), run / "hf/latest", run / "best")))
    return Path(run)
