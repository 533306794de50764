"""What each tracker holds, as (step, value) pairs, and ways to break a run."""

import json
import struct
import time

import pytest

from tests.runs import At, records, train


class Crash(Exception):
    pass


def crash_in(step, args, callbacks=(), **more):
    """Run until just before that step, and leave without a checkpoint."""

    def crash(trainer):
        raise Crash

    with pytest.raises(Crash):
        train(args, [*callbacks, At("on_step_begin", step, crash)], **more)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def tracker_on(store):
    return dict(tensorboard__enabled=True, wandb__enabled=True, mlflow__enabled=True, mlflow__tracking_uri=store)


def in_tensorboard(run, key="loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(key)]


def mlflow_run(store, name):
    from mlflow import MlflowClient

    client = MlflowClient(store)
    experiments = [each.experiment_id for each in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"run_name = '{name}'")
    return client, run


def in_mlflow(store, name, key="loss"):
    client, run = mlflow_run(store, name)
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, key))


def in_wandb(run, key="loss"):
    from wandb.proto.wandb_internal_pb2 import Record

    files, found = list(run.glob("wandb/offline-run-*/*.wandb")), []
    assert len({path.name for path in files}) == 1
    for path in files:
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, at + 4)
            whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4) and at <= len(data):
                items = Record.FromString(whole).history.item
                row, whole = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}, b""
                found += [(row["_step"], row[key])] if key in row else []
            at += -at % 32768 if -at % 32768 < 7 else 0
    return sorted(found)


def assert_each_tracker_has_each_step_once(run, store, steps):
    expected = [(record["step"], pytest.approx(record["loss"])) for record in records(run)]
    assert [step for step, _ in expected] == list(steps)
    assert in_tensorboard(run) == expected
    assert in_mlflow(store, run.name) == expected
    assert in_wandb(run) == expected
