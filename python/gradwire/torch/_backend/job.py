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
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from gradwire import errors, roles
from gradwire._binding import abi, host_info, launcher_status, serving
from gradwire._binding.customer import Customer
from gradwire._binding.key_exchange import TOKEN_BYTES, KeyPair
from gradwire._binding.options import make_options
from gradwire.torch._backend import launcher_store
from gradwire.torch._common.group_customer import Group

_LONGEST_PAUSE_SECONDS = 0.05
_ANY_PORT = 9  # For route look-ups, which send nothing.

_MakeOptions = Callable[..., abi.Options]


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
        make_options, group_name=_name(group.group_id, ranks), timeout=launcher_store.chosen_seconds(group.timeout)
    )
    if parent is not None:
        return Group(options(parent=parent.handle, ranks=ranks))
    if launcher_store.is_behind(group.store):
        return Group(options(ranks=ranks))
    if serving.ranks_are_divided():
        return _join_training_ranks(group, options)
    if world_size == 1:
        _refuse_to_train_alone()
    if len(ranks) == world_size and _names_job_of(world_size):
        return Group(options(rank=ranks[group.group_rank], num_workers=world_size, ranks=ranks))

    private = functools.partial(options, private_job=True, rank=group.group_rank, num_workers=len(ranks), num_servers=0)
    if len(ranks) == 1:
        return Group(private())
    mailbox = _Mailbox(group.store, ranks, group.timeout.total_seconds())
    return _invite(mailbox, private) if group.group_rank == 0 else _visit(mailbox, group.group_rank, private)


def split(parent: Group, members: list[int], name: str, timeout: timedelta) -> Group:
    """A group in `parent`'s job. `members` are ranks in `parent`."""
    ranks = [parent.rank_in_job(member) for member in members]
    seconds = launcher_store.chosen_seconds(timeout)
    return Group(make_options(parent=parent.handle, ranks=ranks, group_name=_name(name, ranks), timeout=seconds))


def _join_training_ranks(group: Any, options: _MakeOptions) -> Group:
    """Shrinks `group` to the ranks that train. torch takes its world's rank and size from the group that it gets."""
    if dist.is_initialized():
        raise errors.ConfigError(
            f'GRADWIRE_SERVER_RANKS cannot take ranks out of a "{dist.get_backend()}" default group; '
            'use init_process_group("gradwire"), or start the servers apart and set GRADWIRE_NUM_SERVERS'
        )
    customer, library = Group(options()), abi.library()
    group.group_rank = library.gw_rank(customer.handle)
    group.group_size = library.gw_num_workers(customer.handle)
    return customer


def _refuse_to_train_alone() -> None:
    """torch reads only RANK and WORLD_SIZE, which an image may have preset for one process."""
    if os.environ.get("WORLD_SIZE", "").strip() != "1":
        return
    # The library compares WORLD_SIZE with the launchers that it ranks below torchrun, and raises if they disagree.
    roles.role()
    # It prefers these to WORLD_SIZE, and so sees no conflict.
    own = "GRADWIRE_NUM_WORKERS"
    for name in [own] if os.environ.get(own) else ["DMLC_NUM_WORKER", "BYTEPS_LOCAL_SIZE"]:
        count = os.environ.get(name, "").strip()
        if count.isdecimal() and int(count) > 1:
            raise errors.ConfigError(
                f'WORLD_SIZE="1" makes this process the only rank of torch\'s world, but {name}="{count}" shows that '
                "it was started as one of several; to train together, give RANK and WORLD_SIZE the job's values; "
                "to run each process as a job of its own, set GRADWIRE_NUM_WORKERS=1"
            )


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
    """Messages through torch's store, which may still hold those of an earlier group or of an attempt that failed.

    So rank 0 posts a call with a new random ID. A guest answers under that ID with one of its own, under which it is
    then invited. Each side thus reads only what was written for it. torchrun's count of restarts could not serve as the
    ID, since each host keeps its own.
    """

    def __init__(self, store: dist.Store, ranks: list[int], timeout: float) -> None:
        self.store = store
        self.ranks = ranks
        self.own_id = secrets.token_hex(8)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def put(self, name: str, message: dict[str, Any]) -> None:
        self.store.set(f"gradwire/{name}", json.dumps(message))

    def peek(self, name: str) -> dict[str, Any] | None:
        key = f"gradwire/{name}"
        return json.loads(self.store.get(key)) if self.store.check([key]) else None

    def take(self, name: str, sender: int, meanwhile: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Waits for a message that has one reader, and removes it."""
        pause = 0.001
        # The store's own wait cannot be interrupted.
        while (message := self.peek(name)) is None:
            if time.monotonic() > self._deadline:
                raise errors.TimeoutError(
                    f"rank {self.ranks[sender]} did not create this gradwire process group within {self._timeout:g} s; "
                    "every rank must create the same groups in the same order"
                )
            meanwhile()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        self.store.delete_key(f"gradwire/{name}")
        return message


def _invite(mailbox: _Mailbox, options: _MakeOptions) -> Group:
    """Starts a private job as its rank 0, and invites the other members."""
    # The call is never removed, since a guest that had just seen it would then block in reading it.
    mailbox.put("call", {"id": mailbox.own_id})
    hellos = [mailbox.take(f"hello/{mailbox.own_id}/{guest}", guest) for guest in range(1, len(mailbox.ranks))]
    uninvited, keys = list(hellos), KeyPair()
    # With None, each member reads GRADWIRE_TOKEN itself, and the secret stays out of torch's store.
    token = None if os.environ.get("GRADWIRE_TOKEN") else secrets.token_hex(TOKEN_BYTES)

    def invite(**invitation: str) -> None:
        while uninvited:
            guest = uninvited.pop()
            # torch's store is not encrypted.
            masked = token and keys.mask(token, guest["key"])
            mailbox.put(f"invitation/{guest['id']}", {**invitation, "key": keys.public, "token": masked})

    try:
        address = _listening_address(mailbox.store, hellos)
        rendezvous = host_info.tcp_url(address, 0)
        return Group(
            options(rendezvous=rendezvous, token=token),
            on_open=lambda bound: invite(rendezvous=bound),
        )
    except errors.Error as failure:
        invite(failure=str(failure))
        raise


def _visit(mailbox: _Mailbox, rank: int, options: _MakeOptions) -> Group:
    route = _route_to_store(mailbox.store)
    hello = {"id": mailbox.own_id, "host": host_info.identity(), "store_address": route.remote if route else None}
    keys, answered = KeyPair(), set()

    def answer_call() -> None:
        call = mailbox.peek("call")
        if call is not None and call["id"] not in answered:
            answered.add(call["id"])
            mailbox.put(f"hello/{call['id']}/{rank}", {**hello, "key": keys.public})

    invitation = mailbox.take(f"invitation/{mailbox.own_id}", 0, answer_call)
    if "failure" in invitation:
        launcher_status.report_peer_loss()
        raise errors.PeerLostError(f"rank {mailbox.ranks[0]} could not start the group: {invitation['failure']}")
    token = invitation["token"] and keys.mask(invitation["token"], invitation["key"])
    return Group(options(rendezvous=invitation["rendezvous"], token=token))


def _listening_address(store: dist.Store, hellos: list[dict[str, Any]]) -> str:
    here = host_info.identity()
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
    store = launcher_store.innermost(store)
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
