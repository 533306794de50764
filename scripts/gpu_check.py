"""Check Surefoot on this machine's GPUs, and measure it against TRL. It needs no network.

    python scripts/gpu_check.py [tests sharding long_context benchmark profile] [--report report.json]

Each part runs even if another has failed, and is cut off after --minutes. docs/gpu.md describes them.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # so that a bare clone will do

from gpu_parts import benchmark, long_context, suite  # noqa: E402
from gpu_parts.workloads import CASES  # noqa: E402

Result = dict[str, object]
PARTS: dict[str, Callable[[argparse.Namespace, float], Result]] = {
    "tests": suite.run_one_gpu_tests,
    "sharding": suite.run_sharding_tests,
    "long_context": long_context.run_long_context,
    "benchmark": benchmark.run_benchmark,
    "profile": benchmark.run_profile,
}
PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "trl", "triton", "flash-attn")
LIST_GPUS = "import torch; [print(torch.cuda.get_device_name(i)) for i in range(torch.cuda.device_count())]"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--report", type=Path, metavar="FILE", help="JSON, with a key for each part")
    parser.add_argument("--simulate", action="store_true", help="at toy sizes, on the tests' simulated accelerator")
    parser.add_argument("--data", type=Path, help="JSON Lines with `messages`, or `question` and `answer`")
    parser.add_argument("--tokenizer", help="for --data: a folder with a tokenizer that has a chat template")
    parser.add_argument(
        "--cases", nargs="+", choices=list(CASES), default=list(CASES), help="the profile is the first's"
    )
    parser.add_argument("--steps", type=int, default=6, help="of each benchmark run, of which two are not timed")
    parser.add_argument("--also", action="append", default=[], metavar="key=value", help="Surefoot with this setting")
    parser.add_argument("--all-peers", action="store_true", help="also the peer's settings without compilation")
    parser.add_argument("--full-depth", action="store_true", help="long_context: all layers, also for 400,000 tokens")
    parser.add_argument("--minutes", type=float, help="for each part; by default 4.75, or 30 with --simulate")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"{unknown[0]} is not a part. Choose from {', '.join(PARTS)}.")
    if (options.data is None) != (options.tokenizer is None):
        parser.error("--data and --tokenizer go together.")
    if options.data and not options.data.is_file():
        parser.error(f"--data {options.data} is not a file.")
    if options.steps < 4:
        parser.error("--steps must be 4 or more.")
    options.minutes = options.minutes or (30 if options.simulate else 4.75)
    return options


def describe_machine(simulate: bool) -> Result:
    """CUDA is asked in another process, so that this one takes no memory on the GPU."""
    gpus = ["simulated accelerator"]
    if not simulate:
        gpus = subprocess.run([sys.executable, "-c", LIST_GPUS], stdout=subprocess.PIPE, text=True).stdout.splitlines()
    versions = {name: each.version for name in PACKAGES for each in importlib.metadata.distributions(name=name)}
    return {"gpus": gpus, "python": platform.python_version(), **versions}


def run_part(name: str, options: argparse.Namespace) -> Result:
    print(f"\n== {name}", flush=True)
    began = time.monotonic()
    try:
        result = PARTS[name](options, began + 60 * options.minutes)
    except Exception:
        traceback.print_exc()
        result = {"passed": False, "error": traceback.format_exc()}
    return {**result, "seconds": round(time.monotonic() - began)}


def main() -> int:
    options = parse_arguments()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking whether there is a GPU would keep forks from it.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    if options.simulate:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = describe_machine(options.simulate)
    print(json.dumps(machine))
    if not machine["gpus"]:
        print("torch sees no GPU here. Check `nvidia-smi` and torch's build, or add --simulate.", file=sys.stderr)
        return 2
    results: dict[str, Result] = {}
    for name in options.parts or PARTS:
        results[name] = run_part(name, options)
        if options.report:  # after each part, in case the machine is taken away
            options.report.write_text(json.dumps({"machine": machine, **results}, indent=2) + "\n")
    print()
    for name, result in results.items():
        print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s")
    return 0 if all(result["passed"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
