import importlib
import re
from pathlib import Path

import pytest

PACKAGES = ["trainer", "callbacks", "trainer.data", "trainer.forward"]
TABLE = (Path(__file__).parents[1] / "docs" / "code.md").read_text().partition("| import from |")[2]


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_offers_exactly_the_names_that_the_manual_promises(package):
    promised = re.findall(r"`(\w+)`", TABLE.partition(f"| `{package}` |")[2].splitlines()[0])
    module = importlib.import_module(package)
    assert promised == module.__all__ and all(hasattr(module, name) for name in promised)


def test_no_other_module_offers_names():
    root = Path(__file__).parents[1]
    files = [file for package in ("trainer", "callbacks") for file in (root / package).rglob("*.py")]
    offering = {str(file.relative_to(root)) for file in files if "__all__ =" in file.read_text()}
    assert offering == {f"{package.replace('.', '/')}/__init__.py" for package in PACKAGES}
