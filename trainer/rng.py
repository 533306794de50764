"""The global random generators of Python, numpy and torch, as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from trainer.aliases import StateDict
from trainer.device import gpu_generator


def hash_seed(*parts: int | str) -> int:
    """64 bits that depend on all of `parts`, the same in every process and release."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "little")


def derive_seed(*parts: int | str) -> int:
    """For weights and dropout, which release 1 seeded with 56 bits."""
    return hash_seed(*parts) % 2**56


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_rank(seed: int, step: int, data_rank: int) -> None:
    """Ranks with different data draw different dropout masks."""
    seed_all(derive_seed(seed, step, data_rank))


def get_rng() -> StateDict:
    """Only types that `torch.load(weights_only=True)` accepts."""
    numpy_state: Any = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
    }
    if generator := gpu_generator():
        state["cuda"] = generator.get_state()
    return state


def set_rng(state: StateDict) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and (generator := gpu_generator()):
        generator.set_state(state["cuda"])


def torch_generators(gpu: bool = True) -> list[torch.Generator]:
    on_gpu = gpu_generator() if gpu else None
    return [torch.default_generator] if on_gpu is None else [torch.default_generator, on_gpu]


@contextmanager
def preserved_rng(*, gpu: bool = True, only_torch: bool = False) -> Iterator[None]:
    """Whatever is drawn inside, the run's random numbers go on as if nothing had been.

    A forked worker must not touch the `gpu`.
    """
    with ExitStack() as restore:
        if not only_torch:
            restore.callback(random.setstate, random.getstate())
            restore.callback(np.random.set_state, np.random.get_state())
        for generator in torch_generators(gpu):
            restore.callback(generator.set_state, generator.get_state())
        yield


def seed_host(*parts: int | str) -> None:
    """Seed the host's generators. `torch.manual_seed` would reseed CUDA too, which a forked worker must not touch."""
    seed = hash_seed(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextmanager
def seeded(*parts: int | str, gpu: bool = False) -> Iterator[None]:
    """Inside, the host's generators, and with `gpu` the device's too, start from a seed of `parts`."""
    with preserved_rng(gpu=gpu):
        seed_host(*parts)
        if gpu and (generator := gpu_generator()):
            generator.manual_seed(hash_seed(*parts))
        yield
