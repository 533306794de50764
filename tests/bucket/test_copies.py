"""The temporary copies of what lies under a URL."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

HOLD_A_COPY = """
import sys
from trainer.storage.bucket.fetch import local_copy
print(local_copy(sys.argv[1], "MODEL"), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_a_killed_process_loses_its_copy_and_a_live_one_keeps_it(store, tmp_path):
    store.put("model/config.json", b"{}")
    environment = os.environ | {"TMPDIR": str(tmp_path / "temporary"), "PYTHONPATH": str(Path(__file__).parents[2])}
    (other_nodes := tmp_path / "temporary/surefoot-copies-notlocked").mkdir()
    (other_nodes / ".locked-on-another-node").touch()
    with ExitStack() as processes:

        def start():
            command = [sys.executable, "-c", HOLD_A_COPY, f"{store.url}/model"]
            process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return processes.enter_context(process), Path(process.stdout.readline().decode().strip(), "config.json")

        (_, of_live), (killed, of_killed) = start(), start()
        killed.kill()
        killed.wait()
        assert of_killed.exists()
        _, of_next = start()
        assert [each.exists() for each in (of_live, of_killed, of_next, other_nodes)] == [True, False, True, True]
    assert list((tmp_path / "temporary").glob("surefoot-*")) == [other_nodes]
