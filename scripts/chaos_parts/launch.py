"""Start torchrun and its ranks: as a shell does, or as forks of a process that has done the slow imports."""

import ctypes
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from chaos_parts.places import Folder

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
PRELOADED = [
    *("torch._dynamo", "torch.distributed.run", "torch.distributed.checkpoint", "torch.distributed.fsdp"),
    *("torchdata.stateful_dataloader", "omegaconf", "psutil", "chardet", "threadpoolctl"),
    *("transformers.models.auto.modeling_auto", "transformers.models.auto.tokenization_auto"),
    *("transformers.models.auto.processing_auto", "transformers.models.gpt2.modeling_gpt2"),
]
"""Libraries only. Each rank imports Surefoot itself, as after a cold start."""
PR_SET_PDEATHSIG = 1


class Layout(NamedTuple):
    replicate: int
    shard: int

    @property
    def ranks(self) -> int:
        return self.replicate * self.shard

    def __str__(self) -> str:
        return f"replicate {self.replicate}, shard {self.shard}"


def random_layout(draw: random.Random, most_ranks: int) -> Layout:
    ranks = draw.randint(1, most_ranks)
    replicate = draw.choice([size for size in range(1, ranks + 1) if ranks % size == 0])
    return Layout(replicate, ranks // replicate)


class Launcher:
    """torchrun's agent, training `recipe` into the folder `run`. With no `layout`, one process and no torchrun."""

    def __init__(self, recipe: Path, run: Folder, layout: Layout | None, fork: bool = False) -> None:
        self.log = run.path.with_suffix(".log")
        self._started: subprocess.Popen[bytes] | multiprocessing.context.ForkServerProcess
        os.environ.update(ENVIRONMENT)
        train = ["train", "--config", str(recipe), f"output_dir={run.output_dir}"]
        torchrun = []
        if layout:
            train += [f"parallel.replicate={layout.replicate}", f"parallel.shard={layout.shard}"]
            torchrun = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(layout.ranks)]
        if fork and layout:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(PRELOADED)
            self._started = context.Process(target=_run_agent, args=(torchrun, train, self.log))
            self._started.start()
        else:
            prefix = ["-m", "torch.distributed.run", *torchrun] if layout else []
            with self.log.open("a") as log:
                command = [sys.executable, *prefix, "-m", "surefoot", *train]
                self._started = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self.process = psutil.Process(self._started.pid)

    def poll(self) -> int | None:
        return self._started.poll() if isinstance(self._started, subprocess.Popen) else self._started.exitcode

    def wait(self) -> int | None:
        if isinstance(self._started, subprocess.Popen):
            return self._started.wait()
        self._started.join()
        return self._started.exitcode


def _run_agent(torchrun: list[str], train: list[str], log: Path) -> None:
    from torch.distributed.launcher.api import elastic_launch
    from torch.distributed.run import config_from_args, parse_args

    gc.freeze()  # or each collection would walk, and so copy, all that the imports made
    if sys.dont_write_bytecode:  # Each rank would compile all of Surefoot.
        sys.dont_write_bytecode, sys.pycache_prefix = False, str(log.with_name("bytecode").absolute())
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    options = parse_args([*torchrun, "--start-method", "fork", "unused.py"])
    options.rdzv_backend, options.rdzv_endpoint, options.rdzv_id = "c10d", "127.0.0.1:0", str(os.getpid())
    elastic_launch(config_from_args(options)[0], _run_rank)(train)


def _run_rank(train: list[str]) -> None:
    """First undo what sets a forked rank apart from one that torchrun executes."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # The agent's handlers are inherited.
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform == "linux":  # torch has asked for a SIGINT when the agent dies, on which the run would save.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, 0)
    multiprocessing.set_start_method(None, force=True)
    import surefoot

    if code := surefoot.main(train):
        sys.exit(code)
