"""Runs a job's dedicated roles in this process. Each keyword defaults to the environment."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from gradwire._binding import abi
from gradwire._binding.options import make_options
from gradwire._binding.program import CommandHandler, ServerProgram, Updater
from gradwire._binding.serving import serve
from gradwire.errors import ArgumentError

__all__ = ["ServerEvent", "current_event", "role", "run_scheduler", "run_server"]

_THREAD_COUNTS = range(1, 1025)


@dataclass(frozen=True)
class ServerEvent:
    """Where an update or a command came from. `sender` is a worker's rank in the job, or None for a round's sum."""

    customer_id: int
    sender: int | None
    server_rank: int


_event: ContextVar[ServerEvent] = ContextVar("gradwire_event")


def current_event() -> ServerEvent:
    """The event that the calling updater or command handler is running for."""
    event = _event.get(None)
    if event is None:
        raise ArgumentError("there is no current event; call current_event inside an updater or a command handler")
    return event


class _Program(ServerProgram):
    """Sets the current event around each callback."""

    def _handle_event(self, event: abi.Event) -> None:
        # The job has formed, so this fails only once the server has stopped, and then no callback runs.
        rank = self._library.gw_server_rank(self._handle.value)
        sender = None if event.sender == abi.UNSET else event.sender
        token = _event.set(ServerEvent(event.customer_id, sender, rank))
        try:
            super()._handle_event(event)
        finally:
            _event.reset(token)


def role() -> str:
    """The role that the environment gives this process: "worker" (the default), "server" or "scheduler"."""
    return abi.role()


def run_server(
    updater: Updater | None = None,
    command_handler: CommandHandler | None = None,
    threads: int = 1,
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> None:
    """Serves until every worker has finished. Raises gradwire.Error if the job fails. Ctrl-C stops it.

    In a replicated job, SIGTERM makes it hand its state over and return. Such a job can have neither callback.

    `updater(key, offset, gradient, value)` changes `value` in place, for keys that have no optimizer. Both are 1-D
    slices of the flattened key, from element `offset`. `command_handler(head, body, sender)` returns bytes or None.
    An exception in either goes to the workers. Up to `threads` callbacks run at once, and may keep their arguments.
    Either may call current_event to learn the store, the sender and this server's rank.
    """
    for name, callback in (("updater", updater), ("command_handler", command_handler)):
        if callback is not None and not callable(callback):
            raise ArgumentError(f"{name} must be a function or None, not {type(callback).__name__}")
    threads = abi.c_integer(threads, "threads", _THREAD_COUNTS)
    options = make_options(
        rank=rank, num_workers=num_workers, num_servers=num_servers, rendezvous=rendezvous, token=token, timeout=timeout
    )
    if updater is None and command_handler is None:
        serve(options)
    else:
        _Program(updater, command_handler).run(options, threads)


def run_scheduler(
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> None:
    """Like run_server, for the scheduler. It listens at the rendezvous address."""
    options = make_options(
        rank=rank, num_workers=num_workers, num_servers=num_servers, rendezvous=rendezvous, token=token, timeout=timeout
    )
    abi.library().gw_run_scheduler(options)
