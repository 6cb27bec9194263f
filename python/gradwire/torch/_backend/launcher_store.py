"""torch's store under mpirun and srun, which give it no address.

The ranks meet as gradwire's own jobs do. Rank 0 then starts the store on a free port, and tells the others.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from gradwire._binding import abi, host_info
from gradwire._binding.options import make_options
from gradwire.torch._backend import core_calls
from gradwire.torch._common.group_customer import Group

_LOOPBACK = "127.0.0.1"
_DIGEST_BYTES = 16

# The host and port of the store that `meet` made last.
_address: tuple[str, int] | None = None


def meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The store, the rank and the size, as a rendezvous handler gives them. A serving rank serves here, and exits."""
    global _address
    library = abi.library()
    with contextlib.closing(Group(make_options(group_name="torch:store", timeout=chosen_seconds(timeout)))) as group:
        member = core_calls.Member(library.gw_rank(group.handle), library.gw_num_workers(group.handle))

        def run(call: core_calls.Call) -> None:
            group.tracker.run(call[0], library.gw_collective, group.handle, call[1])

        digest = hashlib.sha256(host_info.identity().encode()).digest()[:_DIGEST_BYTES]
        hosts = torch.empty(member.size, _DIGEST_BYTES, dtype=torch.uint8, device="cpu")
        run(member.all_gather(hosts, torch.tensor(list(digest), dtype=torch.uint8, device="cpu")))
        on_one_host = bool((hosts == hosts[0]).all())
        address = "" if on_one_host else json.loads(library.gw_stats(group.handle))["rank0_address"]
        host = address or _LOOPBACK

        server = _serve(host, on_one_host, timeout) if member.rank == 0 else None
        port = torch.tensor([0 if server is None else server.port], device="cpu")
        run(member.broadcast(port, 0))
        store = dist.TCPStore(host, int(port), timeout=timeout) if server is None else server
        # Rank 0 must not fail or finish, and take the store with it, while another is still connecting.
        group.barrier()
    _address = store.host, store.port
    return store, member.rank, member.size


def _serve(host: str, loopback_only: bool, timeout: timedelta) -> dist.TCPStore:
    """torch's store admits anyone, and by itself listens on every address."""
    port, descriptor = 0, None
    if loopback_only:
        listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
        port, descriptor = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(
        host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=descriptor
    )


def is_behind(store: dist.Store) -> bool:
    """Whether a group's store came from `meet`. torch's world is then the workers of the launcher's job."""
    store = innermost(store)
    return isinstance(store, dist.TCPStore) and (store.host, store.port) == _address


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def chosen_seconds(timeout: timedelta) -> float | None:
    """torch passes its default as if it had been chosen, and that must not hide GRADWIRE_TIMEOUT."""
    return None if timeout == dist.constants.default_pg_timeout else timeout.total_seconds()
