"""Surefoot and its peers on the same data, precision and threads, in one run. It uses CUDA where there is a GPU.

    pip install trl
    python scripts/speed/benchmark.py DATA [a b c d1 d2 e]

DATA holds gsm8k/, banking77/ and shakespeare/. docs/speed.md describes the cases and the method.
"""

import argparse
import functools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import CASES, Case, fill
from contenders import DEVICE

ENVIRONMENT = dict(os.environ)  # before Surefoot is imported: what it sets must not reach the peers
HEADER = "| case | trainer | tokens/s | Surefoot's lead | peak GB | first step, s | held-out loss | of matmul rate |"


def contend(name: str, case: Case, settings: dict[str, Any], folder: Path, options: Any) -> dict[str, float]:
    """The first step is start-up and warm-up. The rate is that of the others."""
    folder.mkdir()
    (folder / "job").write_bytes(pickle.dumps((name, case, settings)))
    (folder / "train.jsonl").write_text("".join(json.dumps(as_users_have_it(row)) + "\n" for row in case.train))
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={case.ranks}",
    ]
    command: Any = [
        sys.executable,
        *(launcher if case.ranks > 1 else []),
        Path(__file__).with_name("contenders.py"),
        folder,
    ]
    started, environment = time.time(), dict(ENVIRONMENT, OMP_NUM_THREADS=str(options.threads))
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} {settings} failed:\n{done.stderr[-4000:]}")
    ranks = [json.loads(path.read_text()) for path in folder.glob("rank*.json")]
    assert all(len(rank["wall"]) == case.steps for rank in ranks), f"{name} took another number of steps"
    seconds = max(rank[options.clock][-1] - rank[options.clock][0] for rank in ranks)
    loss, flops = score(case, folder / "result") if options.score else (float("nan"), float("nan"))
    shutil.rmtree(folder)
    return {
        "rate": sum(len(row["input_ids"]) for row in case.train[case.batch :]) / seconds,
        "peak": max(rank["peak"] for rank in ranks) / 1e9,
        "first": max(rank["wall"][0] - started if options.clock == "wall" else rank["cpu"][0] for rank in ranks),
        "loss": loss,
        "flops": flops / seconds / case.ranks,
    }


def as_users_have_it(row: dict[str, Any]) -> dict[str, Any]:
    if "text" in row:
        return {"text": row["text"], "label": row["labels"]}
    return {"messages": row["messages"]} if "messages" in row else row


@torch.no_grad()
def score(case: Case, folder: Path) -> tuple[float, float]:
    """The held-out loss in fp32, by transformers alone; and the FLOPs that the timed steps need, whoever runs them."""
    from trainer.forward import FlopCounter

    classes = case.kind == "classes"
    kind = transformers.AutoModelForSequenceClassification if classes else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32).to(DEVICE).eval()

    def count(row: dict[str, Any]) -> int:
        return 1 if classes else sum(label != -100 for label in row["labels"][1:])

    total = 0.0
    for row in case.held_out:
        inputs = {key: torch.tensor([row[key]], device=DEVICE) for key in ("input_ids", "labels")}
        total += model(**inputs).loss.item() * count(row)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not case.lora or "lora_" in name)
    timed = case.train[case.batch :]
    flops = FlopCounter(model)([len(row["input_ids"]) for row in timed], sum(map(count, timed)))
    return total / sum(map(count, case.held_out)), flops


@functools.cache
def matmul_rate(precision: str) -> float:
    size, dtype = 8192 if DEVICE == "cuda" else 1024, torch.bfloat16 if precision == "bf16" else torch.float32
    left, right = torch.randn(2, size, size, device=DEVICE).to(dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        (left @ right)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def run_case(key: str, case: Case, scratch: Path, options: Any) -> None:
    fill(case, options.data, scratch)
    entries: list[tuple[str, str, dict[str, Any]]] = [("Surefoot", "defaults", {})]
    entries += [("Surefoot", each, dict(one.split("=", 1) for one in each.split())) for each in options.also]
    entries += [(case.peer, label, settings) for label, settings in case.peer_settings.items()]
    rates = {each: matmul_rate(each) for each in ([case.precision] if case.precision else ["bf16", "fp32"])}
    case.precision = max(rates, key=rates.__getitem__)
    limit, ours = rates[case.precision], 0.0
    for number, (name, label, settings) in enumerate(entries):
        if re.search(options.only, f"{name}, {label}"):
            got = contend(name, case, settings, scratch / f"{key}-{number}", options)
            ours = ours or got["rate"]
            cells = [f"({key}) {case.title}", f"{name}, {label}", f"{got['rate']:,.0f}", f"{ours / got['rate']:.2f}"]
            cells += [f"{got['peak']:.2f}", f"{got['first']:.0f}", f"{got['loss']:.3f}", f"{got['flops'] / limit:.0%}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"({key}): one device multiplies {case.precision} matrices at {limit / 1e9:,.0f} GFLOP/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--steps", type=int, help="in place of each case's own number")
    parser.add_argument("--precision", choices=["bf16", "fp32"], help="in place of the faster of the two")
    parser.add_argument(
        "--clock", choices=["wall", "cpu"], default="wall", help="cpu: for one thread on a busy machine"
    )
    parser.add_argument("--also", action="append", default=[], metavar="key=value", help="Surefoot with these, too")
    parser.add_argument("--only", default="", metavar="REGEX", help="the table's trainers to run")
    parser.add_argument("--no-score", dest="score", action="store_false", help="leave out the held-out loss")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(f"{HEADER}\n{'|---' * (HEADER.count('|') - 1)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for key in options.cases:
            case = CASES[key]
            case = replace(case, steps=options.steps or case.steps, precision=options.precision or case.precision)
            run_case(key, case, Path(scratch), options)


if __name__ == "__main__":
    main()
