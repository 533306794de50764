import sys

import pytest
import torch

from tests.runs import write_rows


@pytest.fixture(autouse=True)
def process_settings(monkeypatch):
    """An exact run and a replay set these for the rest of their process."""
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(1)


@pytest.fixture
def data(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    return tmp_path / "rows.jsonl"
