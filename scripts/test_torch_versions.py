"""Run the parity and resume tests, on one process and on several ranks, with each version of torch that we support.

    python scripts/test_torch_versions.py [--envs FOLDER] [VERSION ...] [-- PYTEST ARGUMENTS]

Each version has an environment at FOLDER/VERSION. One that is missing is made with venv and pip, which on Linux
fetches a CUDA build of about 5 GB. To use another build or another Python, put your own environment there first.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
VERSIONS = ["2.11.0", "2.12.1", "2.13.0", "2.14.1"]
TESTS = [
    "tests/test_parity.py",
    "tests/run/test_resume.py",
    "tests/checkpoint/test_format.py",
    "tests/parallel/test_unused_weights.py",
    "tests/parallel/test_edited_outputs.py",
    "tests/exact/test_same_bits.py",
]
TEST_PACKAGES = ["hypothesis", "peft", "pillow", "pyarrow", "pytest"]


def installed_torch(python: Path) -> str | None:
    """Its version, without the name of the build."""
    code = "from importlib.metadata import version; print(version('torch'))"
    answer = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return answer.stdout.strip().partition("+")[0] or None


def prepare(folder: Path, version: str) -> Path:
    """The Python of an environment that has this torch, and all other packages as constraints.txt pins them."""
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if (found := installed_torch(python)) is None:
        subprocess.run([*install, f"torch=={version}"], check=True)
    elif found != version:
        sys.exit(f"{folder} has torch {found}, not {version}. Remove it, or choose another folder with --envs.")
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("torch==")]
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, f"torch=={version}", sep="\n", file=constraints, flush=True)
        subprocess.run([*install, "-c", constraints.name, *required, *TEST_PACKAGES], check=True)
    return python


def main() -> int:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("versions", nargs="*", default=VERSIONS, metavar="VERSION")
    parser.add_argument("--envs", type=Path, default=Path("~/.cache/surefoot/torch"), metavar="FOLDER")
    options, selection = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :] or ["-m", "not slow", *TESTS]

    outcomes = {}
    for version in options.versions:
        print(f"== torch {version}", flush=True)
        try:
            python = prepare(options.envs.expanduser().absolute() / version, version)
        except subprocess.CalledProcessError:
            outcomes[version] = "could not be installed"
            continue
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        tests = subprocess.run([python, "-m", "pytest", "-q", *selection], cwd=ROOT, env=environment)
        outcomes[version] = "FAILED" if tests.returncode else "passed"
    for version, outcome in outcomes.items():
        print(f"torch {version}: {outcome}")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
