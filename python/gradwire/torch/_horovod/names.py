"""Refuses a second call under a name that is still in flight, as Horovod does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gradwire.errors import ArgumentError
from gradwire.torch._common.collectives import Handle
from gradwire.torch._common.session import Session

T = TypeVar("T")

_FEWEST_TO_SWEEP = 64


class _InFlight:
    def __init__(self) -> None:
        # Whether each has ended, and the session's count of calls when it began. No handle is kept beyond its wait.
        self.calls: dict[tuple[str, str], tuple[Callable[[], bool], int]] = {}
        self.sweep_at = _FEWEST_TO_SWEEP


_of_sessions: weakref.WeakKeyDictionary[Session, _InFlight] = weakref.WeakKeyDictionary()


def check(session: Session, call: str, name: str | None) -> None:
    in_flight = None if name is None else _of_sessions.get(session)
    if name is None or in_flight is None or (earlier := in_flight.calls.get((call, name))) is None:
        return
    done, calls_then = earlier
    # With no call in between, the program cannot know that it has ended, and all ranks must refuse alike.
    if calls_then == session.calls or not done():
        raise ArgumentError(f"{call} {name!r} is still in flight; synchronize it first, or use another name")


def hold(session: Session, call: str, name: str | None, handle: Handle[T]) -> Handle[T]:
    """Takes the name until the call has ended."""
    if name is None:
        return handle
    in_flight, key = _of_sessions.setdefault(session, _InFlight()), (call, name)
    if len(in_flight.calls) >= in_flight.sweep_at:
        in_flight.calls = {other: entry for other, entry in in_flight.calls.items() if not entry[0]()}
        in_flight.sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(in_flight.calls))
    entry = in_flight.calls[key] = handle.done, session.calls

    def done() -> bool:
        if (has_ended := handle.done()) and in_flight.calls.get(key) is entry:
            del in_flight.calls[key]
        return has_ended

    def wait() -> Any:
        try:
            return handle.wait()
        finally:
            done()

    return Handle(done, wait)
