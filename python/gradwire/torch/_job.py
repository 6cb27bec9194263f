"""Finds or makes the job in which a torch process group is a customer."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from ctypes import c_int32
from typing import Any, NamedTuple

import torch.distributed as dist

from gradwire import _abi, _host, _serving, errors
from gradwire._customer import Customer
from gradwire._options import make_options
from gradwire.torch._companion import Group

_LONGEST_PAUSE_SECONDS = 0.05
_ANY_PORT = 9  # For route look-ups, which send nothing.

_MakeOptions = Callable[..., _abi.Options]


class _Route(NamedTuple):
    """The addresses that a connection would have."""

    local: str
    remote: str


def join(group: Any, parent: Customer | None) -> Group:
    """`group` is torch's description of the new group, and `parent` the default group's customer if it is ours."""
    # torch lists no ranks for the default group.
    ranks = list(group.global_ranks_in_group) or list(range(group.group_size))
    world_size = dist.get_world_size() if group.global_ranks_in_group else group.group_size
    options = functools.partial(
        make_options,
        group_name=_name(group.group_id, ranks),
        # torch passes its default as if it had been chosen, and that must not hide GRADWIRE_TIMEOUT.
        timeout=None if group.timeout == dist.constants.default_pg_timeout else group.timeout.total_seconds(),
    )
    if parent is not None:
        return Group(options(parent=parent.handle, ranks=ranks))
    if _serving.ranks_are_divided():
        return _join_training_ranks(group, options)
    if len(ranks) == world_size and _names_job_of(world_size):
        return Group(options(rank=ranks[group.group_rank], num_workers=world_size, ranks=ranks))

    private = functools.partial(options, private_job=True, rank=group.group_rank, num_workers=len(ranks), num_servers=0)
    if len(ranks) == 1:
        return Group(private())
    mailbox = _Mailbox(group.store, ranks, group.timeout.total_seconds())
    return _invite(mailbox, private) if group.group_rank == 0 else _visit(mailbox, group.group_rank, private)


def _join_training_ranks(group: Any, options: _MakeOptions) -> Group:
    """Shrinks `group` to the ranks that train. torch takes its world's rank and size from the group that it gets."""
    if dist.is_initialized():
        raise errors.ConfigError(
            f'GRADWIRE_SERVER_RANKS cannot take ranks out of a "{dist.get_backend()}" default group; '
            'use init_process_group("gradwire"), or start the servers apart and set GRADWIRE_NUM_SERVERS'
        )
    customer, library = Group(options()), _abi.library()
    group.group_rank = _abi.read_number(library.gw_rank, c_int32, customer.handle)
    group.group_size = _abi.read_number(library.gw_num_workers, c_int32, customer.handle)
    return customer


def _name(group_id: str, ranks: list[int]) -> str:
    """Groups of different members can share an ID. A long list is hashed, since the name is sent and printed."""
    members = ",".join(map(str, ranks))
    if len(members) > 64:
        members = hashlib.sha256(members.encode()).hexdigest()[:32]
    return f"torch:{group_id}[{members}]"


def _names_job_of(world_size: int) -> bool:
    """Whether GRADWIRE_RENDEZVOUS names a job whose workers are torch's world."""
    workers = os.environ.get("GRADWIRE_NUM_WORKERS", "").strip()
    return bool(os.environ.get("GRADWIRE_RENDEZVOUS")) and (not workers.isdecimal() or int(workers) == world_size)


class _Mailbox:
    """Messages through torch's store. Each is read once and removed, since a later group may get the same keys."""

    def __init__(self, store: dist.Store, ranks: list[int], timeout: float) -> None:
        self.store = store
        self.ranks = ranks
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def put(self, name: str, message: dict[str, Any]) -> None:
        self.store.set(f"gradwire/{name}", json.dumps(message))

    def take(self, name: str, sender: int) -> dict[str, Any]:
        key, pause = f"gradwire/{name}", 0.001
        # The store's own wait cannot be interrupted.
        while not self.store.check([key]):
            if time.monotonic() > self._deadline:
                raise errors.TimeoutError(
                    f"rank {self.ranks[sender]} did not create this gradwire process group within {self._timeout:g} s; "
                    "every rank must create the same groups in the same order"
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        message: dict[str, Any] = json.loads(self.store.get(key))
        self.store.delete_key(key)
        return message


def _invite(mailbox: _Mailbox, options: _MakeOptions) -> Group:
    """Starts a private job as its rank 0, and invites the other members."""
    guests = range(1, len(mailbox.ranks))
    hellos = [mailbox.take(f"hello/{guest}", guest) for guest in guests]
    uninvited = list(guests)
    # With None, each member reads GRADWIRE_TOKEN itself, and the secret stays out of torch's store.
    token = None if os.environ.get("GRADWIRE_TOKEN") else secrets.token_hex(32)

    def invite(**invitation: str | None) -> None:
        while uninvited:
            mailbox.put(f"invitation/{uninvited.pop()}", invitation)

    try:
        address = _listening_address(mailbox.store, hellos)
        rendezvous = _host.tcp_url(address, 0)
        return Group(
            options(rendezvous=rendezvous, token=token),
            on_open=lambda bound: invite(rendezvous=bound, token=token),
        )
    except errors.Error as failure:
        invite(failure=str(failure))
        raise


def _visit(mailbox: _Mailbox, rank: int, options: _MakeOptions) -> Group:
    route = _route_to_store(mailbox.store)
    mailbox.put(f"hello/{rank}", {"host": _host.identity(), "store_address": route.remote if route else None})
    invitation = mailbox.take(f"invitation/{rank}", 0)
    if "failure" in invitation:
        raise errors.PeerLostError(f"rank {mailbox.ranks[0]} could not start the group: {invitation['failure']}")
    return Group(options(rendezvous=invitation["rendezvous"], token=invitation["token"]))


def _listening_address(store: dist.Store, hellos: list[dict[str, Any]]) -> str:
    here = _host.identity()
    remote = [hello for hello in hellos if hello["host"] != here]
    if not remote:
        return "127.0.0.1"
    route = _route_to_store(store)
    if route is not None:
        # If this host reaches the store by loopback, the store is here, and the others know an address for it.
        candidates = [route.local, *(hello["store_address"] for hello in remote)]
    else:
        route = _route(socket.gethostname())
        candidates = [route.local] if route else []
    for address in candidates:
        if address and not ipaddress.ip_address(address).is_loopback:
            return str(address)
    raise errors.ConfigError(
        "this process group spans hosts, but torch's store reveals no address at which they reach this one; "
        "set MASTER_ADDR to an address that every host can reach, or set GRADWIRE_RENDEZVOUS"
    )


def _route_to_store(store: dist.Store) -> _Route | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _route(store.host) if isinstance(store, dist.TCPStore) else None


def _route(host: str) -> _Route | None:
    try:
        targets = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, target in targets:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return _Route(probe.getsockname()[0], probe.getpeername()[0])
    return None
