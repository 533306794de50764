"""The public interface: all that the manual names, and all that a release has offered."""

import ast
import importlib
import inspect
import itertools
import pkgutil
import re
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from callbacks import Callback
from tests.runs import assert_matches, plain_loop, recipe, save_model, train, write_rows
from trainer import BaseTrainer, ModelConfig

ROOT = Path(__file__).parents[1]
NOT_ATTRIBUTES = ("trainer.data", "trainer.generation", "trainer.tasks.", "trainer.py", "trainer.should_stop")
"""Three packages, a file, and Lightning's."""
PACKAGES = ["trainer", "callbacks", "trainer.data", "trainer.forward", "trainer.generation"]
TABLE = (ROOT / "docs" / "code.md").read_text().partition("| import from |")[2]


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_offers_exactly_the_names_that_the_manual_promises(package):
    promised = re.findall(r"`(\w+)`", TABLE.partition(f"| `{package}` |")[2].splitlines()[0])
    module = importlib.import_module(package)
    assert promised == module.__all__ and all(hasattr(module, name) for name in promised)


def test_no_other_module_offers_names():
    files = [file for package in ("trainer", "callbacks") for file in (ROOT / package).rglob("*.py")]
    offering = {str(file.relative_to(ROOT)) for file in files if "__all__ =" in file.read_text()}
    assert offering == {f"{package.replace('.', '/')}/__init__.py" for package in PACKAGES}


@pytest.mark.parametrize("file", sorted((ROOT / "trainer/tasks").glob("[a-z]*.py")), ids=lambda file: file.name)
def test_a_built_in_family_uses_only_what_a_users_may(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    for node in (each for each in nodes if isinstance(each, ast.ImportFrom)):
        if node.module.partition(".")[0] == "trainer" and not node.module.startswith("trainer.tasks."):
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
    names = {getattr(node, "attr", None) or getattr(node, "name", "") for node in nodes} - {None}
    assert not {name for name in names if re.match("_[a-z]", name) and hasattr(BaseTrainer, name)}


def test_no_callback_reaches_into_the_run():
    nodes = (node for file in (ROOT / "callbacks").glob("*.py") for node in ast.walk(ast.parse(file.read_text())))
    assert not [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node).endswith("trainer.run")]


SIGNATURES = [line for line in (ROOT / "tests/public_signatures.txt").read_text().splitlines() if line[0] != "#"]


@pytest.mark.parametrize("line", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_every_call_that_a_release_offered_still_binds(line):
    path, _, listed = line.removesuffix(")").partition("(")
    now = inspect.signature(pkgutil.resolve_name(path))
    now = now.replace(parameters=[each for each in now.parameters.values() if each.name != "self"])
    words = listed.split(", ") if listed else []
    positional = [word.rstrip("=") for word in itertools.takewhile(lambda word: word[0] != "*", words)]
    named = {word.rstrip("="): word for word in words if word[0] != "*"}

    assert list(now.parameters)[: len(positional)] == positional
    assert named.keys() <= now.parameters.keys()
    assert all(word in str(now) for word in words if word[0] == "*")
    now.bind(*positional, **{name: None for name in named if name not in positional})
    now.bind(**{name: None for name, word in named.items() if not word.endswith("=")})


ATTRIBUTES = {
    "trainer": "Task args task state tokenizer model_config max_seq_len model device dtype forward frozen lora "
    "one_at_a_time optimizer lr_scheduler train_dataloader eval_dataloaders callbacks rank world_size step layout "
    "flop_counter blocks",
    "trainer.state": "global_step epoch max_steps tokens_seen log_history tracker_ids",
    "trainer.step": "number tokens targets own_targets lengths origins micro_batches gather_origins",
    "trainer.layout": "data_rank sharing",
    "trainer.forward": "loss log_probs with_head vocabulary one_at_a_time",
    "trainer.lora": "switched_off",
    "trainer.watchdog": "mark",
    "trainer.train_dataloader": "state_dict load_state_dict __iter__ __len__",
    "frozen": "model forward",
}


class WithJudge(BaseTrainer):
    def build_frozen_models(self):
        return {"judge": self.empty_model(AutoModelForCausalLM, ModelConfig(self.args.model.name_or_path))}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    home = tmp_path_factory.mktemp("public")
    write_rows(home / "rows.jsonl")
    args = recipe(home / "run", home / "rows.jsonl", save_model(home / "model"), model__lora={}, train__max_steps=1)
    trainer = WithJudge(args)
    trainer.train()
    return SimpleNamespace(
        trainer=trainer, state=trainer.state, forward=trainer.forward, frozen=trainer.frozen["judge"]
    )


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_every_attribute_that_a_release_offered_is_there(objects, owner):
    assert [name for name in ATTRIBUTES[owner].split() if not hasattr(attrgetter(owner)(objects), name)] == []


def test_every_attribute_that_the_manual_names_is_there(objects):
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    paths = re.findall(r"`(?:with )?((?:self|trainer|state|forward)(?:\.\w+)+)", manual)
    paths = {re.sub(r"^self(\.trainer)?", "trainer", path) for path in paths}
    paths = {path for path in paths if not path.startswith(NOT_ATTRIBUTES)}
    assert len(paths) > 25
    for path in paths:
        attrgetter(path)(objects)


def test_a_callback_may_replace_the_optimizer_and_the_scheduler(tmp_path):
    class Replace(Callback):
        def on_init_end(self, state, **kwargs):
            self.trainer.optimizer = torch.optim.SGD(self.trainer.model.parameters(), lr=0.1)
            self.trainer.lr_scheduler = torch.optim.lr_scheduler.ConstantLR(self.trainer.optimizer, 1.0)

    rows, model = write_rows(tmp_path / "rows.jsonl"), save_model(tmp_path / "model")
    for stop in (1, None):
        settings = dict(data__shuffle=False, optimizer__max_grad_norm=0, train__stop_after_steps=stop)
        weights = train(recipe(tmp_path / "run", tmp_path / "rows.jsonl", model, **settings), [Replace()])
    assert_matches(tmp_path / "run", weights, plain_loop(model, rows, 4))
