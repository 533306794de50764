"""Connecting the ranks at start-up: over the right network interface, and within minutes or not at all."""

import atexit
import ipaddress
import logging
import math
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from trainer.device import collective_backend
from trainer.errors import UserError

# Once connected, one rank may download or tokenise for hours while the others wait. Hangs are the watchdog's to find.
TIMEOUT = timedelta(hours=24)
CONNECT_SECONDS = 300
"""For each stage of connecting, unless SUREFOOT_CONNECT_SECONDS says otherwise."""

ADVICE = {
    "gloo": "Set GLOO_SOCKET_IFNAME on each node to an interface that the other nodes can reach.",
    "nccl": "Run with NCCL_DEBUG=INFO to see why. NCCL_SOCKET_IFNAME and NCCL_IB_HCA choose its interfaces.",
}


def connect(device: torch.device) -> None:
    """Meet the ranks that the launcher's environment variables describe, and make the default process group."""
    place = f"{os.environ.get('MASTER_ADDR', 'MASTER_ADDR')}:{os.environ.get('MASTER_PORT', 'MASTER_PORT')}"
    advice = f"Check that all {os.environ['WORLD_SIZE']} ranks have started, and that every node can reach that port."
    with connecting(f"meet the other ranks at {place}", advice):
        store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            store = fresh_store(store, rank, size)
            _warn_of_shared_store()
        choose_gloo_interface(store, rank, size)
    init_default_group(store, rank, size, device)
    atexit.register(_disconnect)


def init_default_group(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    backend = collective_backend(device)
    device_id = device if backend == "nccl" else None
    with connecting_over(backend):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT, device_id=device_id)
        # NCCL opens its links in the first collective, so only that shows whether they work.
        count = torch.ones(1, device=device)
        dist.all_reduce(count)
        count.item()


@contextmanager
def connecting_over(backend: str) -> Iterator[None]:
    interface = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME")
    where = f" on the interface {interface}" if interface else ""
    with connecting(f"connect to the other ranks over {backend}{where}", ADVICE.get(backend, "")):
        yield


@contextmanager
def connecting(action: str, advice: str) -> Iterator[None]:
    """A failure inside becomes a `UserError`. If it takes too long, the process says so and ends with code 2.

    A process group's own timeout cannot serve: it also limits every later wait, and NCCL's start-up ignores it.
    """
    seconds = _connect_seconds()
    problem = f"Rank {os.environ.get('RANK', '?')} on {socket.gethostname()} could not {action}"

    def give_up() -> None:
        patience = "If ranks are only slow to start, raise SUREFOOT_CONNECT_SECONDS."
        print(f"error: {problem} within {seconds:g} seconds. {advice} {patience}", file=sys.stderr, flush=True)
        os._exit(2)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    except (RuntimeError, ValueError) as error:  # torch.distributed's own errors are of the first kind
        cause = " ".join(str(error).partition("Exception raised from")[0].split())
        raise UserError(f"{problem}: {cause.rstrip('.')}. {advice}") from None
    finally:
        timer.cancel()
        timer.join()


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless it is set, to the interface that routes to MASTER_ADDR. All ranks call this.

    By itself gloo offers the address that the host's name resolves to, which other nodes often cannot reach.
    """
    keys = [f"gloo_address/{each}" for each in range(size)]
    own = _source_address(os.environ.get("MASTER_ADDR", ""))
    store.set(keys[rank], own)
    store.wait(keys, TIMEOUT)
    if os.environ.get("GLOO_SOCKET_IFNAME") or not own:
        return
    if _is_loopback(own):  # The first node may know its own name as 127.0.1.1. It takes its route to another node.
        addresses = (address.decode() for address in store.multi_get(keys))
        if other := next((address for address in addresses if address and not _is_loopback(address)), None):
            own = _source_address(other)
    for name, addresses_here in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses_here):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of `store` that no earlier ranks have used. All ranks call this together.

    torchrun keeps its store across restarts, and gloo would dial the addresses of dead ranks. The count of restarts
    cannot name the part: each node counts for itself, and a node that joins causes a restart that nobody counts.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asking/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"{name}/joined", 1)
    while rank == 0 and store.add(f"{name}/joined", 0) < size - 1:  # some of the questions may be dead ranks'
        asking = store.multi_get([f"asking/{other}" for other in range(1, size)])
        for each in asking:
            store.set(f"answer/{each.decode()}", name)
        time.sleep(0.05)
    return dist.PrefixStore(name, store)


def _source_address(host: str) -> str:
    """This machine's address on its route to `host`, or nothing. Connecting a UDP socket sends no packet."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0].partition("%")[0]
    return ""


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _connect_seconds() -> float:
    given = os.environ.get("SUREFOOT_CONNECT_SECONDS") or CONNECT_SECONDS
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise UserError(f"SUREFOOT_CONNECT_SECONDS is {given!r}, but must be a number of seconds above 0, such as 900.")
    return min(seconds, TIMEOUT.total_seconds())


def _warn_of_shared_store() -> None:
    if int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1 and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        advice = "Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on every node."
        logging.getLogger("surefoot").warning(f"A node that is started again will not be able to rejoin. {advice}")


def _disconnect() -> None:
    has_failed = hasattr(sys, "last_value")  # which Python sets for an uncaught error
    # NCCL would wait for the other ranks to do the same, while they wait for this one in a collective.
    if dist.is_initialized() and not (has_failed and dist.get_backend() == "nccl"):
        dist.destroy_process_group()
    # gloo's threads outlive their group. One that still needs the GIL, to drop the last collective's tensors, would
    # abort a finished run once the interpreter has begun to shut down. torch offers no way to wait for them.
    time.sleep(0.2)
