"""A simulated accelerator with real values, on torch's PrivateUse1 backend. After `install()`, Surefoot runs on it.

Its tensors are plain tensors on the device `sim`, in host memory, and each operation runs the CPU's kernel. Like CUDA,
it refuses mixed devices, has a random generator of its own, and delivers a non-blocking copy to the host only at the
next wait. A side stream's copy to or from the host is made only when something waits for it. It counts operations,
waits and the memory of tensors. It cannot show other work on streams, NCCL, or what a CUDA kernel really computes.

A process cannot undo `install()`, so call it in a rank. To try a recipe:

    python -m tests.simulated_device train --config recipe.yaml
"""

import contextlib
import functools
import sys
import threading
import time
import types
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fsdp_param
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests import simulated_autocast, simulated_kernels
from trainer import device
from trainer.cli.main import main
from trainer.forward import kernel
from trainer.model.fresh import replace

NAME = "sim"
HOST = torch.device("cpu")
HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# They change only a tensor's metadata, which the CPU's kernels can do for any device.
VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "empty_permuted"}
# The host needs a value, or the size of the result depends on values.
WAITING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
WAITING |= {"_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)
    """Kernel launches, by name. Views and allocations are none."""
    waits: Counter = field(default_factory=Counter)
    """By the file and line that waited."""


class Allocator:
    """Counts the memory under the device's storages, of which several may lie over the same."""

    def __init__(self):
        self.users = Counter()
        self.live = self.peak = 0

    def add(self, storage):
        place = storage.data_ptr(), storage.nbytes()
        self.users[place] += 1
        self.live += storage.nbytes() * (self.users[place] == 1)
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self.remove, place).atexit = False

    def remove(self, place):
        self.users[place] -= 1
        if not self.users[place]:
            del self.users[place]
            self.live -= place[1]


_allocator = Allocator()
_counts = []
_side_streams = weakref.WeakSet()
_pending_copies = []
_libraries = []
_thread = threading.local()
_generator = torch.Generator()


@contextlib.contextmanager
def counting():
    """Of all threads, since the backward pass has one of its own."""
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


def count_operation(name):
    for counts in _counts:
        counts.operations[name] += 1


def wait(streams=()):
    for stream in streams:
        stream.run()
    while _pending_copies:
        target, value = _pending_copies.pop(0)
        target.data.copy_(value)
    frame = sys._getframe()
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/torch/", "/simulated_")):
        frame = frame.f_back
    for counts in _counts:
        counts.waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1


def current_device():
    """What this thread has made current, or None: on CUDA that would mean GPU 0."""
    return getattr(_thread, "device", None)


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def on_host(tensor):
    """The same memory as a CPU tensor."""
    alias = _over(tensor.untyped_storage().host, tensor, torch.empty(0, dtype=tensor.dtype, device=HOST))
    return alias.conj() if tensor.is_conj() else alias  # as in the backward pass of a complex rotary embedding


def on_device(tensor):
    """The same memory as a tensor of the accelerator."""
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _over(_storage_on_device(tensor.untyped_storage()), tensor, empty)


def _storage_on_device(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(NAME, 0), host.nbytes())
    storage.host = host
    _allocator.add(storage)
    return storage


def _move_storage(storage, *, device, non_blocking=False):
    """For `torch.load` and `copy.deepcopy`, which would ask for an allocator that a backend in Python cannot have."""
    copy = torch.storage._StorageBase.clone(getattr(storage, "host", storage))
    return _storage_on_device(copy) if torch.device(device).type == NAME else copy


def _move_states(parameters, buffers, device):
    """FSDP assigns to `.data`, which torch allows between the CPU and CUDA but not for a backend in Python."""
    for tensor in (*parameters, *buffers):
        if _is_host(tensor) and not tensor.is_meta:
            replace(tensor, tensor.detach().to(device))


def _move_module(module, to, *args, **kwargs):
    """For the same reason `Module.to` would make new parameters, and so untie those that are tied."""
    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(swapped or any(map(_is_host, module.parameters())))
    try:
        return to(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)


def launch(name, function, *args, seeded=False, **kwargs):
    """Run a host function as one kernel of the accelerator."""
    count_operation(name)
    originals = {}

    def lower(value):
        if is_simulated(value):
            alias = on_host(value)
            originals[id(alias)] = value, alias
            return alias
        return HOST if isinstance(value, torch.device) and value.type == NAME else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return on_device(value)
        original = originals[id(value)][0]
        if original.shape != value.shape:  # an `out=` that was resized
            _over(on_device(value).untyped_storage(), value, original)
        return original

    args, kwargs = _map(lower, args), {key: _map(lower, value) for key, value in kwargs.items()}
    with _own_random_numbers() if seeded else contextlib.nullcontext(), torch.no_grad():
        return _map(lift, function(*args, **kwargs))


def _map(function, value):
    return type(value)(_map(function, each) for each in value) if type(value) in (list, tuple) else function(value)


def _leaves(value):
    return [leaf for each in value for leaf in _leaves(each)] if type(value) in (list, tuple) else [value]


def _over(storage, like, tensor):
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    return set_storage.redispatch(HOST_KERNELS, tensor, storage, like.storage_offset(), like.shape, like.stride())


@contextlib.contextmanager
def _own_random_numbers():
    state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


def _run(op, name, *args, **kwargs):
    tensors = [each for each in _leaves([args, list(kwargs.values())]) if isinstance(each, torch.Tensor)]
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        fills_a_mask = name != "index" and len(indices) == 1 and args[2].numel() == 1 and not is_simulated(args[2])
        if any(not is_simulated(index) or (index.dtype == torch.bool and not fills_a_mask) for index in indices):
            wait()
        tensors = [args[0], *args[2:3]]
    if any(not is_simulated(each) and each.ndim for each in tensors) or (name[-1] == "_" and _is_host(args[0])):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu.")
    if name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait()
    if name in ("mul", "mul_", "div", "div_") and is_simulated(args[1]) and args[1].ndim == 0 < args[0].ndim:
        common = torch.result_type(*args[:2])  # CUDA rounds an operand without dimensions to it, and a CPU does not.
        args = args[0], on_device(on_host(args[1]).to(common)), *args[2:]
    function = simulated_kernels.KERNELS.get(op, op)
    _scratch = simulated_kernels.flash_scratch(*args[1:3]) if name == "_flash_attention_backward" else None
    return launch(name, function, *args, seeded=torch.Tag.nondeterministic_seeded in op.tags, **kwargs)


def _is_host(value):
    return isinstance(value, torch.Tensor) and not is_simulated(value)


def _allocate(op, *args, **kwargs):
    tensor = op(*args, **{**kwargs, "device": HOST, "pin_memory": None})
    return on_device(tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor)  # never read before it is set


def _copy(target, source, non_blocking=False):
    count_operation("copy_")
    to, value = (on_host(each) if is_simulated(each) else each for each in (target, source))
    crosses, stream = is_simulated(target) != is_simulated(source), getattr(_thread, "stream", None)
    if crosses and not non_blocking:
        wait()
    if non_blocking and not is_simulated(target) and is_pinned(target):
        copy = functools.partial(_copy_to_pinned, target, value)
    else:
        copy = functools.partial(_copy_from_pinned if crosses and non_blocking else _copy_now, to, value)
    if crosses and non_blocking and stream is not None:
        assert is_pinned(source if is_simulated(target) else target), "Only pinned memory is copied beside the work."
        stream.queue(copy, target if is_simulated(target) else source)
    else:
        copy()
    return target


def _copy_now(target, source):
    target.data.copy_(source)


def _copy_to_pinned(target, source):
    _pending_copies.append((target, source.clone()))
    _spoil(target)


def _copy_from_pinned(target, source):
    """The device sees what it has written, although the host does not yet."""
    written = [each for each in _pending_copies if each[0].untyped_storage() is source.untyped_storage()]
    for buffer, value in written:
        _copy_now(buffer, value)
    _copy_now(target, source)
    for buffer, _ in written:
        _spoil(buffer)


def _spoil(tensor):
    tensor.data.fill_(torch.nan if tensor.is_floating_point() else 0)


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    target.untyped_storage().pinned = non_blocking and target.device == HOST
    return target if target.is_meta else _copy(target, source, non_blocking)


def _resize(tensor, size, memory_format=None):
    resized = on_host(tensor).clone().resize_(size, memory_format=memory_format)
    return tensor if tensor.shape == resized.shape else _over(on_device(resized).untyped_storage(), resized, tensor)


def _collective(op, *args, **kwargs):
    """gloo does the work on the host's side of the same memory."""

    def finished(*args, **kwargs):
        result = op(*args, **kwargs)
        for each in _leaves(result):
            if isinstance(each, torch.ScriptObject):
                dist.Work.unbox(each).wait()
        return result

    if any(_is_host(each) for each in _leaves(args)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu.")
    return launch(op.name(), finished, *args, **kwargs)


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


class Accelerator(device.Cuda):
    type = NAME
    collective_backend = "gloo"

    def count(self):
        return 8

    def has_bf16(self, device):
        return True

    def has_flash_attention(self, device, head_size, dropout):
        return True

    def generator(self):
        return _generator

    def pinned_like(self, tensor):
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST)
        pinned.untyped_storage().pinned = True
        return pinned

    def compile(self, function):
        """By inductor for the CPU."""
        return functools.partial(launch, f"compiled {function.__name__}", super().compile(function))


class Event(torch.cpu.Event):
    def __init__(self, **options):
        self.time = self.stream = None

    def record(self, stream=None):
        self.time = time.perf_counter()
        self.stream = stream or getattr(_thread, "stream", None)
        self.copies = self.stream.queued if self.stream else 0

    def wait(self, stream=None):
        if self.stream:
            self.stream.run(self.copies)

    def synchronize(self):
        self.wait()
        wait()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream(torch.cpu.Stream):
    def __init__(self, device=None, priority=0):
        self.copies = []
        self.queued = 0

    def queue(self, copy, on_device):
        self.copies.append((copy, weakref.ref(on_device.untyped_storage())))
        self.queued += 1
        _side_streams.add(self)

    def run(self, until=None):
        while self.copies and (until is None or self.queued - len(self.copies) < until):
            copy, storage = self.copies.pop(0)
            assert storage() is not None, "A tensor was freed while a side stream was still copying it."
            copy()

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        stream.run()

    def synchronize(self):
        wait([self])


_default_stream = Stream()


class Module(_DummyBackendModule):
    """`torch.sim`, the counterpart of `torch.cuda`."""

    Event, Stream = Event, Stream
    _initialized = True  # or activation checkpointing would not restore its generator

    def device_count(self):
        return 8

    def set_device(self, index):
        _thread.device = index

    def device(self, index):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        outer, _thread.stream = getattr(_thread, "stream", None), None if stream is _default_stream else stream
        try:
            yield
        finally:
            _thread.stream = outer

    def current_stream(self, device=None):
        return getattr(_thread, "stream", None) or _default_stream

    def synchronize(self, device=None):
        wait(_side_streams)

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_name(self, device=None):
        return "simulated accelerator"

    def get_device_properties(self, device=None):
        return types.SimpleNamespace(name=self.get_device_name(), total_memory=80 * 2**30)

    def memory_allocated(self, device=None):
        return _allocator.live

    def max_memory_allocated(self, device=None):
        return _allocator.peak

    max_memory_reserved = max_memory_allocated

    def reset_peak_memory_stats(self, device=None):
        _allocator.peak = _allocator.live

    def empty_cache(self):
        pass


def install(compiles=False):
    """With `compiles`, small kernels go through inductor, which takes some seconds for each."""
    kernel._can_compile = compiles
    if isinstance(device.gpu, Accelerator):
        return
    _setup_privateuseone_for_python_backend(NAME, Module())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the kernels that are replaced
        _register_kernels()
        _libraries.extend(simulated_autocast.register(NAME))
    # The memory of a simulated tensor cannot be resized, so FSDP's gathered weights keep theirs.
    _fsdp_param.alloc_storage = _fsdp_param.free_storage = lambda tensor: None
    _fsdp_init._move_states_to_device = _move_states
    torch.nn.Module.to = functools.partialmethod(_move_module, torch.nn.Module.to)
    torch.UntypedStorage.to = _move_storage
    torch.UntypedStorage.clone = lambda storage: _move_storage(storage, device=storage.device)
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = lambda tensor: tensor if is_pinned(tensor) else device.pinned_like(tensor).copy_(tensor)
    torch.cuda.current_device = lambda: 0  # torchdata asks it for the thread that pins
    device.gpu = Accelerator()


def _register_kernels():
    """One for each operator that is a single kernel on CUDA. The others decompose into those, as they do there."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    aten, c10d = (torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d"))
    _libraries.extend([aten, c10d])
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if namespace not in ("aten", "c10d") or not hasattr(getattr(torch.ops, namespace), name):
            continue
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
        if namespace == "c10d":
            if has_kernel(full_name, "PrivateUse1") and "barrier" not in name:
                c10d.impl(overloaded, functools.partial(_collective, op), "PrivateUse1")
        elif name in VIEWS or name == "set_":
            if has_kernel(full_name, "CPU"):
                aten.impl(overloaded, functools.partial(op.redispatch, HOST_KERNELS), "PrivateUse1")
        elif overloaded in ("empty.memory_format", "empty_strided"):
            aten.impl(overloaded, functools.partial(_allocate, op), "PrivateUse1")
        elif op in simulated_kernels.KERNELS or (_is_one_kernel(full_name, name) and name not in SPECIAL):
            aten.impl(overloaded, functools.partial(_run, op, name), "PrivateUse1")
    for name, function in SPECIAL.items():
        aten.impl(name, function, "PrivateUse1")
    aten.impl("scaled_dot_product_attention", simulated_kernels.fused_attention(launch), "AutogradPrivateUse1")
    _libraries.append(bitsandbytes := torch.library.Library("bitsandbytes", "IMPL"))
    bitsandbytes.impl("dequantize_4bit", _dequantize, "PrivateUse1")


def _dequantize(*args):
    """bitsandbytes, which is imported later or never, would run its plain form, whose temporaries CUDA lacks."""
    return _run(torch.ops.bitsandbytes.dequantize_4bit.default, "dequantize_4bit", *args)


def _is_one_kernel(full_name, name):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(full_name, "CPU"):
        return name not in ALLOCATIONS
    on_cuda = name.startswith(("_foreach_", "_grouped_mm")) or name in ("convolution", "convolution_backward")
    return on_cuda and not has_kernel(full_name, "CompositeImplicitAutograd")


SPECIAL = {"copy_": _copy, "_to_copy": _to_copy, "resize_": _resize, "record_stream": lambda tensor, stream: None}


if __name__ == "__main__":
    install(compiles=True)
    sys.exit(main(sys.argv[1:]))
