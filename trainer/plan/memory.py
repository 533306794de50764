"""Runs torch's operators on fake tensors, and counts the memory that real ones would take."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.device import pinned_size
from trainer.dry_run import DryRun, stands_for_host_memory
from trainer.parallel.dtensor import to_local
from trainer.plan.cuda_kernels import scratch_bytes

aten = torch.ops.aten
GLOO_COPIES = ("_allgather_base_", "_reduce_scatter_base_")
"""Collectives for which gloo makes a copy of the whole tensor."""


def bytes_of(tensors: Iterable[object]) -> int:
    """Of this rank's parts, on its device."""
    parts = (to_local(tensor) for tensor in tensors if isinstance(tensor, Tensor))
    return sum(part.nbytes for part in parts if not stands_for_host_memory(part.untyped_storage()))


class Memory(TorchDispatchMode):
    """A batch is real, and so are the masks and positions made from it: code that looks at them takes its true branch.

    Whatever has met a weight is fake, and so is every new floating-point tensor.
    """

    def __init__(self, dry_run: DryRun, deterministic: bool = False) -> None:
        super().__init__()
        self.dry_run = dry_run
        self.deterministic = deterministic
        self.sizes: dict[int, int] = {}
        """Of each live storage, by its id."""
        self.resized: set[int] = set()
        """The storages that FSDP fills with a block's whole weights."""
        self.live = self.peak = self.phase_peak = 0
        self.pinned: dict[int, int] = {}
        """What each live storage in host memory takes there."""
        self.pinned_peak = 0
        self.phase = self.peak_phase = "starting"
        self.guessed: set[str] = set()
        """The phases in which code asked for values that fake tensors do not have."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        gc.collect()
        for tensor in [each for each in gc.get_objects() if type(each) is FakeTensor]:
            self._count(tensor.untyped_storage())
        resize = torch.UntypedStorage.resize_

        def resize_and_count(
            storage: torch.UntypedStorage, size: int
        ) -> torch.UntypedStorage:  # not an operator, so no mode sees it
            resize(storage, size)
            self.resized.add(id(storage))
            return self._count(storage)

        # A deep copy goes through unset memory, which is fake here, and so could not take a batch's real values.
        copying = patch.object(Tensor, "__deepcopy__", lambda tensor, memo: tensor.clone())
        with patch.object(torch.UntypedStorage, "resize_", resize_and_count), copying, self:
            yield

    def own_bytes(self) -> int:
        """All that is live, less the weights that are gathered from other ranks."""
        return self.live - sum(self.sizes[key] for key in self.resized)

    def __torch_dispatch__(self, func: OpOverload, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if DTensor in types:
            return NotImplemented  # it comes back as operators on this rank's parts
        if active_fake_mode():  # DTensor is working out a shape, on whole tensors
            return func(*args, **kwargs)
        if FakeTensor in types:
            result = self._run_fake(func, args, kwargs)
        elif _makes_floats(func, args, kwargs):
            with self.dry_run:
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        for each in [result] if isinstance(result, Tensor) else tree_leaves(result):
            if type(each) in (Tensor, FakeTensor):
                self._count(each.untyped_storage())
        if self.dry_run.target != "cpu":
            self.note_peak(self.live + scratch_bytes(func, args, self.deterministic))
        return result

    def _run_fake(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in func.tags:
            return args[0] if func._schema.returns else None  # only values would change
        if name in GLOO_COPIES and self.dry_run.target == "cpu":
            self.note_peak(self.live + max(tensor.nbytes for tensor in args[:2]))
        if func is aten._local_scalar_dense.default:
            self.guessed.add(self.phase)
            return 1.0 if args[0].is_floating_point() else True if args[0].dtype == torch.bool else 1
        if func is aten.nonzero.default:
            self.guessed.add(self.phase)
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        if func is aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in self._as_positions(index)]
        if func is aten._grouped_mm.default:  # its fake kernel takes only bf16, unlike the real one
            left, right = args[:2]
            groups = [len(args[2])] if left.ndim == right.ndim == 2 else []
            return left.new_empty(*groups, left.shape[-2], right.shape[-1])
        return func(*args, **kwargs)

    def _as_positions(self, index: Tensor | None) -> Any:
        if index is None or index.dtype != torch.bool:
            return [index]
        return (self._run_fake(aten.nonzero.default, [index], {}) if type(index) is FakeTensor else index.nonzero()).T

    def _count(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        key = id(storage)
        if self.dry_run.is_pinning or stands_for_host_memory(storage):
            return self._count_pinned(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.note_peak(self.live)
        return storage

    def _count_pinned(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if id(storage) not in self.pinned:
            weakref.finalize(storage, self.pinned.pop, id(storage))
            self.pinned[id(storage)] = pinned_size(storage.nbytes())
            self.pinned_peak = max(self.pinned_peak, sum(self.pinned.values()))
        return storage

    def begin_phase(self, phase: str) -> None:
        self.phase, self.phase_peak = phase, self.live

    def note_peak(self, size: int) -> None:
        self.phase_peak = max(self.phase_peak, size)
        if size > self.peak:
            self.peak, self.peak_phase = size, self.phase

    def _free(self, key: int) -> None:
        self.live -= self.sizes.pop(key)
        self.resized.discard(key)


def _makes_floats(func: OpOverload, args: Any, kwargs: Any) -> bool:
    """Or unset memory, which FSDP takes as bytes."""
    name = func.overloadpacket.__name__
    if name in ("empty", "empty_strided"):
        return True
    is_float = (kwargs.get("dtype") or torch.float32).is_floating_point
    return name in ("zeros", "ones", "rand", "randn") and is_float
