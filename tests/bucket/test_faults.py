"""Cut uploads, damaged objects, errors, outages and rival jobs."""

import io
import itertools
import random
import re
import threading
import time

import pytest

from callbacks import Callback
from tests.bucket.conftest import run_recipe
from tests.bucket.outcome import assert_same_run, copy_of
from tests.run.test_stopping import chaos
from tests.runs import At, events, train
from trainer import BaseTrainer, UserError
from trainer.errors import DiskError
from trainer.run import bucket_folder
from trainer.storage.bucket import client, lease


def as_another_process(monkeypatch):
    monkeypatch.setattr(lease, "_IMPORTED", str(random.SystemRandom().random()))


def die_at(store, url, is_fatal):
    """Train until a request `is_fatal`. From then on nothing reaches the store, as after a kill. False if none is."""
    dead = threading.Event()

    def fault(*request):
        if dead.is_set() or is_fatal(*request):
            dead.set()
            return 403

    store.fault, running = fault, set(threading.enumerate())
    try:
        train(run_recipe(url))
    except UserError:
        assert dead.is_set()
    for thread in set(threading.enumerate()) - running:
        if thread.name == "checkpoint":
            thread.join()
    store.fault = None
    return dead.is_set()


def test_a_cut_upload_leaves_nothing_that_counts_and_costs_no_checkpoint(store, unbroken):
    url = f"{store.url}/run"

    def cut(name):
        assert die_at(store, url, lambda method, key, _: (method, key) == ("PUT", f"run/{name}"))
        assert store.names(f"run/{name.rpartition('/')[0]}/") and not store.names(f"run/{name}")

    cut("checkpoints/step_2/__0_0.distcp")
    cut("hf/latest/model.safetensors")
    with pytest.raises(SystemExit):  # before the evaluation, so that the resume replaces this checkpoint
        train(run_recipe(url), [At("on_step_end", 4, lambda trainer: trainer.requests.ask("terminate", "SIGTERM"))])
    cut("checkpoints/step_4/manifest.json")
    cut("checkpoints/step_2/.surefoot.partial")  # after the last save, as `keep_last` begins
    train(run_recipe(url))
    assert [each["step"] for each in events(assert_same_run(store, unbroken), "resume")][-3:] == [4, 4, 6]


@pytest.mark.slow
def test_a_run_that_dies_at_every_few_changes_ends_the_same(store, unbroken):
    draw, deaths = random.Random(0), 0
    while True:
        changes, most = itertools.count(), draw.randrange(8, 30) + 4 * deaths

        def is_fatal(method, key, _, changes=changes, most=most):
            return method != "GET" and ".lease" not in key and next(changes) == most

        if not die_at(store, f"{store.url}/run", is_fatal):
            break
        deaths += 1
    assert deaths >= 5
    assert_same_run(store, unbroken)


@pytest.mark.slow
def test_damaged_checkpoints_are_set_aside(store, unbroken):
    url, damaged = f"{store.url}/run", {5: "tokenizer.json", 4: "__0_0.distcp", 3: "manifest.json", 2: "rank_0.pt"}
    every_step = dict(checkpoint__save_steps=1, checkpoint__keep_last=5, checkpoint__save_hf_weights=False)
    train(run_recipe(url, train__stop_after_steps=5, **every_step))
    before = {each: store.get(each) for step in damaged for each in store.names(f"run/checkpoints/step_{step}/")}
    for key in (f"run/checkpoints/step_{step}/{name}" for step, name in damaged.items()):
        before[key] = before[key][:100] + bytes([before[key][100] ^ 1]) + before[key][101:]
        store.put(key, before[key])
    train(run_recipe(url))
    kept = ["hf/step_3.s", "hf/latest.s", "best.s", "metrics.jsonl.", "steps.jsonl."]
    run = assert_same_run(store, unbroken, set_aside=[*kept, *(f"checkpoints/step_{step}.damaged" for step in damaged)])
    assert {each["step"]: each["reason"].split()[0] for each in events(run, "fallback")} == damaged
    assert {each: store.get(re.sub(r"step_\d", r"\g<0>.damaged", each)) for each in before} == before


@pytest.mark.slow
def test_errors_that_pass_are_retried_also_in_an_upload_of_several_parts(store, unbroken):
    draw, refused = random.Random(0), []

    def fault(*request):
        if draw.random() < 0.15:
            refused.append(request)
            return draw.choice([500, 503])

    store.fault = fault
    for stop in (3, None):
        train(run_recipe(f"{store.url}/run", checkpoint__save_hf_weights=not stop, train__stop_after_steps=stop))
    assert len(refused) > 20
    assert_same_run(store, unbroken)

    failures = iter([503] * 4 + ["404 NoSuchUpload"])  # more than the client's own tries of one part
    store.fault = lambda method, key, query: next(failures, None) if "partNumber=2" in query else None
    data = draw.randbytes(1 << 20) * 33
    client.Bucket(store.url).upload("large", lambda: io.BytesIO(data), len(data), lambda: None)
    assert store.get("large") == data and next(failures, None) is None


@pytest.mark.slow
def test_an_outage_holds_up_saves_and_not_training(store, unbroken, caplog):
    class Outage(Callback):
        def on_step_end(self, state, **kwargs):
            if state.global_step == 1:
                store.fault = lambda *_: 503
            if state.global_step == 6:
                assert store.names("run/checkpoints/") == []
                store.fault = None

    train(run_recipe(f"{store.url}/run"), [Outage()])
    assert "the store answers 503" in caplog.text and "Training goes on" in caplog.text
    run = copy_of(store)
    assert [each["step"] for each in events(run, "save")] == [2, 6]
    assert (run / "hf/latest/model.safetensors").read_bytes() == (unbroken / "hf/latest/model.safetensors").read_bytes()


def test_of_jobs_that_race_for_a_run_one_gets_it(store, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3.0)
    monkeypatch.setattr(lease, "_this_process", lambda: str(threading.get_ident()))
    leases = [lease.Lease(client.Bucket(f"{store.url}/run"), f"job {number}") for number in range(4)]
    together, outcomes = threading.Barrier(len(leases)), []

    def race(own):
        together.wait()
        try:
            own.acquire()
            outcomes.append("got it")
        except lease.LeaseHeld:
            outcomes.append("refused")

    threads = [threading.Thread(target=race, args=(each,)) for each in leases]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(outcomes) == ["got it", "refused", "refused", "refused"]
    for each in leases:
        each.release()


@pytest.mark.slow
def test_a_live_job_keeps_its_run_and_a_silent_one_loses_it_for_good(store, unbroken, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3.0)
    monkeypatch.setattr(bucket_folder.atomic, "discard_copy", lambda _: None)  # The rival is on another machine.
    url, left = f"{store.url}/run", {}

    def rival(first):
        first.run.saves.finish(block=True)
        first.run_folder.publish(block=True)
        as_another_process(monkeypatch)
        monkeypatch.setattr(first.run_folder.lease, "_body", as_before(first.run_folder.lease._body))
        with pytest.raises(UserError, match="another run is using"):
            BaseTrainer(run_recipe(url))
        monkeypatch.setattr(first.run_folder.lease, "_try_to_renew", lambda: None)  # as on a suspended machine
        began = time.monotonic()
        train(run_recipe(url))
        assert time.monotonic() - began > 1
        left.update({name: store.get(name) for name in store.names()})

    def as_before(body):
        return lambda: body().replace(lease._IMPORTED.encode(), b"first")

    with pytest.raises(DiskError, match="taken over by another job"):
        train(run_recipe(url), [At("on_step_begin", 3, rival)])
    assert {name: store.get(name) for name in store.names()} == left
    assert_same_run(store, unbroken)


@pytest.mark.slow
def test_a_killed_run_whose_disk_is_wiped_waits_for_its_lease_and_ends_as_an_unbroken_one(tmp_path):
    assert "1 kills" in chaos(tmp_path / "chaos", "--bucket", "--kills", "1", "--start", "fork")
