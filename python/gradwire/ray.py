"""Runs a function on Ray actors as one gradwire job."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from gradwire import errors, roles
from gradwire._binding import abi, host_info
from gradwire._binding.customer import shutdown

__all__ = ["JobError", "run"]

T = TypeVar("T")

# Those who lose a peer may report it before the peer's own exception arrives.
_CAUSE_WAIT_SECONDS = 5
_DEDICATED_EXIT_SECONDS = 5


class JobError(errors.Error):
    """A member of the job failed. `__cause__` is Ray's error, which holds the member's exception and traceback."""


class _Process:
    """The body of every actor."""

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def free_ports(self, address: str) -> tuple[int, int]:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family) as first, socket.socket(family) as second:
            first.bind((address, 0))
            second.bind((address, 0))
            return first.getsockname()[1], second.getsockname()[1]

    def play(self, environment: dict[str, str], function: Callable[[], Any]) -> Any:
        os.environ.update(environment)
        result = function()
        # An actor is killed, so no exit hook would keep it serving its peers.
        shutdown()
        return result


@dataclass
class _Member:
    role: str
    rank: int
    actor: Any
    address: str = ""

    def __str__(self) -> str:
        name = {"worker": f"rank {self.rank}", "server": f"server {self.rank}"}.get(self.role, "the scheduler")
        return f"{name} on {self.address}" if self.address else name


def run(
    function: Callable[..., T],
    *arguments: Any,
    num_workers: int,
    num_servers: int = 0,
    worker_options: Mapping[str, Any] | None = None,
    server_options: Mapping[str, Any] | None = None,
    start_timeout: float = 300,
) -> list[T]:
    """Calls `function(*arguments)` on each worker of a new job, and returns the results by rank.

    The function finds its job in the environment, so it can call gradwire.create or init_process_group. The options
    are Ray's for an actor, and reserve one CPU by default. Ray has `start_timeout` seconds to place the actors.
    A failure raises JobError. However the call ends, its actors are killed.
    """
    if not callable(function):
        raise errors.ArgumentError(f"function must be callable, not {type(function).__name__}")
    num_workers = abi.c_integer(num_workers, "num_workers", range(1, 2**16), errors.ConfigError)
    num_servers = abi.c_integer(num_servers, "num_servers", range(2**16), errors.ConfigError)
    layout = [
        ("worker", num_workers, {"num_cpus": 1, **(worker_options or {})}),
        ("server", num_servers, {"num_cpus": 1, **(server_options or {})}),
        ("scheduler", min(num_servers, 1), {"num_cpus": 0}),
    ]
    actor_class: Any = ray.remote(_Process)
    members: list[_Member] = []
    with contextlib.ExitStack() as actors:
        for role, count, options in layout:
            for rank in range(count):
                members.append(_Member(role, rank, actor_class.options(**options).remote()))
                actors.callback(ray.kill, members[-1].actor)
        _locate(members, start_timeout)
        shared = _shared_environment(members, num_workers, num_servers)
        # Stored once, however many workers read it.
        work = ray.put(functools.partial(function, *arguments))
        parts = {"worker": work, "server": roles.run_server, "scheduler": roles.run_scheduler}
        calls = {
            member.actor.play.remote(shared | _own_environment(member, members), parts[member.role]): member
            for member in members
        }
        return _results(calls)


def _locate(members: list[_Member], timeout: float) -> None:
    calls = [member.actor.address.remote() for member in members]
    ray.wait(calls, num_returns=len(calls), timeout=timeout)
    for member, call in zip(members, calls, strict=True):
        try:
            member.address = ray.get(call, timeout=0)
        except GetTimeoutError:
            raise errors.TimeoutError(
                f"Ray did not start {member} within {timeout:g} s, and has {ray.available_resources()} free; "
                "ask for less in worker_options or server_options, add nodes, or raise start_timeout"
            ) from None
        except RayError as failure:
            raise JobError(f"Ray could not start {member}: {failure}") from failure


def _shared_environment(members: list[_Member], num_workers: int, num_servers: int) -> dict[str, str]:
    one_host = len({member.address for member in members}) == 1
    first, scheduler = members[0], members[-1 if num_servers else 0]
    master, host = ("127.0.0.1", "127.0.0.1") if one_host else (first.address, scheduler.address)
    master_port, port = ray.get(first.actor.free_ports.remote(master))
    if host != master:
        port, _ = ray.get(scheduler.actor.free_ports.remote(host))
    return {
        **{name: value for name, value in os.environ.items() if name.startswith("GRADWIRE_")},
        **{name: os.environ[name] for name in host_info.BORROWED_SETTINGS if name in os.environ},
        "GRADWIRE_SERVER_RANKS": "",
        "GRADWIRE_NUM_WORKERS": str(num_workers),
        "GRADWIRE_NUM_SERVERS": str(num_servers),
        "GRADWIRE_RENDEZVOUS": host_info.tcp_url(host, port),
        "GRADWIRE_TOKEN": secrets.token_hex(32),
        "WORLD_SIZE": str(num_workers),
        "MASTER_ADDR": master,
        "MASTER_PORT": str(master_port),
    }


def _own_environment(member: _Member, members: list[_Member]) -> dict[str, str]:
    own = {"GRADWIRE_ROLE": member.role, "GRADWIRE_RANK": str(member.rank)}
    if member.role == "worker":
        local = [other.rank for other in members if other.role == "worker" and other.address == member.address]
        own.update(RANK=str(member.rank), LOCAL_RANK=str(local.index(member.rank)), LOCAL_WORLD_SIZE=str(len(local)))
    return own


def _results(calls: dict[Any, _Member]) -> list[Any]:
    """Dedicated roles are only watched for failure: they would wait on if the function never joined the job."""
    pending, results = dict(calls), {}
    while any(member.role == "worker" for member in pending.values()):
        (call,), _ = ray.wait(list(pending))
        member = pending.pop(call)
        try:
            results[member.role, member.rank] = ray.get(call)
        except RayError as failure:
            culprit, cause = _first_cause(member, failure, pending)
            own = cause.cause if isinstance(cause, RayTaskError) else cause
            raise JobError(f"{culprit} failed: {type(own).__name__}: {own}") from cause
    if pending:
        ray.wait(list(pending), num_returns=len(pending), timeout=_DEDICATED_EXIT_SECONDS)
    return [results[key] for key in sorted(results) if key[0] == "worker"]


def _first_cause(member: _Member, failure: RayError, pending: dict[Any, _Member]) -> tuple[_Member, RayError]:
    if _is_consequence(failure) and pending:
        ended, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_CAUSE_WAIT_SECONDS)
        for call in ended:
            try:
                ray.get(call)
            except RayError as other:
                if not _is_consequence(other):
                    return pending[call], other
    return member, failure


def _is_consequence(failure: RayError) -> bool:
    return isinstance(failure, RayTaskError) and isinstance(failure.cause, errors.PeerLostError)
