"""What `train.offload: [optimizer]` says and refuses. tests/gpu/test_optimizer_state.py has it at work."""

import pytest
import torch

from tests.runs import recipe, write_rows
from trainer import BaseTrainer, UserError

OFFLOAD = dict(train__offload=["optimizer"])


class Counting(torch.optim.SGD):
    """It may count its steps, or look at all the gradients together."""


class OwnOptimizer(BaseTrainer):
    def build_optimizer(self):
        return Counting(self.model.parameters(), lr=0.1)


def test_on_a_cpu_it_says_that_it_has_no_effect(tmp_path, caplog):
    write_rows(tmp_path / "rows.jsonl")
    BaseTrainer(recipe(tmp_path / "run", tmp_path / "rows.jsonl", **OFFLOAD, optimizer__name="torch.optim:RMSprop"))
    assert "train.offload has optimizer, which has no effect on a CPU" in caplog.text


def test_an_unknown_optimizer_is_refused_by_its_name_before_the_data_is_read_or_once_it_is_built(tmp_path):
    with pytest.raises(UserError, match=r"train\.offload has optimizer, but LBFGS is not known"):
        BaseTrainer(recipe(tmp_path / "run", tmp_path / "rows.jsonl", **OFFLOAD, optimizer__name="torch.optim:LBFGS"))
    write_rows(tmp_path / "rows.jsonl")
    with pytest.raises(UserError, match=r"train\.offload has optimizer, but Counting is not known"):
        OwnOptimizer(recipe(tmp_path / "run", tmp_path / "rows.jsonl", **OFFLOAD))
