"""The time from launch to the first new step of a resume, for `surefoot train` and for TRL's `SFTTrainer`, in one run.

    python scripts/benchmark_resume.py [--model HuggingFaceTB/SmolLM2-360M] [--rounds 5] [--folder outputs]

Each takes one AdamW step in fp32 on one short row, and saves. They then take turns to resume in a new process, which
ends after its first step. Surefoot verifies every byte of its checkpoint, and TRL none. The files are in the page
cache, if that has room for 24 bytes a parameter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEXT = "A run is the same run whatever happens to it."
STEPS = 10
PAUSE_SECONDS = 15
"""Before each launch. In a virtual machine, memory that the last process has just freed is quicker to get."""
STOPWATCH = '''
import json, os, time
from {package} import {base}

class Stopwatch({base}):
    """Ends the process after the second step."""

    def on_step_begin(self, *args, **kwargs):
        self.begin = time.time(), sum(os.times()[:4])

    def on_step_end(self, *args, **kwargs):
        if args[{state}].global_step == 2:
            print("\\nTIMES", json.dumps([*self.begin, time.time(), sum(os.times()[:4])]), flush=True)
            os._exit(0)
'''
TRL = """
import sys
import datasets, torch, trl
from trl_stopwatch import Stopwatch

class StopAfterOne(Stopwatch):
    def on_step_end(self, args, state, control, **kwargs):
        super().on_step_end(args, state)
        control.should_save = control.should_training_stop = True

config = trl.SFTConfig(
    "trl", max_steps={steps}, per_device_train_batch_size=1, bf16=False, gradient_checkpointing=False,
    use_cpu=not torch.cuda.is_available(), report_to="none", model_init_kwargs={{"dtype": torch.float32}},
)
rows = datasets.load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="trl_cache")
trainer = trl.SFTTrainer({model!r}, config, train_dataset=rows, callbacks=[StopAfterOne()])
trainer.train(resume_from_checkpoint=sys.argv[1] == "resume")
"""


def write_programs(folder: Path, model: str) -> dict[str, tuple[list[str], list[str]]]:
    """For each contender, the arguments to Python that start its run, and those that resume it."""
    recipe = {
        "output_dir": "surefoot",
        "model": {"name_or_path": model},
        "data": {"train": "rows.jsonl", "cache_dir": "surefoot_cache"},
        "train": {"max_steps": STEPS, "global_batch_size": 1, "precision": "fp32"},
        "checkpoint": {"save_hf_weights": False},
        "callbacks": {"stopwatch": {"_target_": "stopwatch.py:Stopwatch"}},
    }
    files = {
        "rows.jsonl": f"{json.dumps({'text': TEXT})}\n" * STEPS,
        "recipe.yaml": json.dumps(recipe),
        "stopwatch.py": STOPWATCH.format(package="callbacks", base="Callback", state=0),
        "trl_stopwatch.py": STOPWATCH.format(package="transformers", base="TrainerCallback", state=1),
        "run_trl.py": TRL.format(model=model, steps=STEPS),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    ours = [str(Path(__file__).resolve().parents[1] / "train.py"), "--config", "recipe.yaml"]
    return {
        "Surefoot": ([*ours, "train.stop_after_steps=1"], ours),
        "TRL": (["run_trl.py", "start"], ["run_trl.py", "resume"]),
    }


def launch(arguments: list[str], folder: Path, is_offline: bool) -> str:
    environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if is_offline else {})  # The hub's speed is not compared.
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def time_resume(arguments: list[str], folder: Path) -> list[float]:
    launched = time.time()
    output = launch(arguments, folder, is_offline=True)
    begin, begin_cpu, end, end_cpu = json.loads(output.rpartition("TIMES")[2])
    return [begin - launched, begin_cpu, end - launched, end_cpu]


def describe(times: list[float]) -> str:
    return "the step begins after {:.1f} s ({:.1f} CPU s), and ends after {:.1f} s ({:.1f} CPU s)".format(*times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("outputs"), help="on the disk to measure")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).resolve()
        model = os.path.abspath(options.model) if os.path.isdir(options.model) else options.model
        programs = write_programs(folder, model)
        for start, _ in programs.values():
            launch(start, folder, is_offline=False)
        os.sync()
        times: dict[str, list[list[float]]] = {contender: [] for contender in programs}
        for number in range(options.rounds):
            for contender in sorted(programs, reverse=number % 2 == 1):
                time.sleep(PAUSE_SECONDS)
                times[contender].append(time_resume(programs[contender][1], folder))
                print(f"{contender}: {describe(times[contender][-1])}", flush=True)
    medians = {contender: list(map(statistics.median, zip(*each, strict=True))) for contender, each in times.items()}
    for contender, median in medians.items():
        print(f"Median of {contender}: {describe(median)}")
    if medians["Surefoot"][2] > medians["TRL"][2]:
        raise SystemExit("Surefoot took longer.")


if __name__ == "__main__":
    main()
