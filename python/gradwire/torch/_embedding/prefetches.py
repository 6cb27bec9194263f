"""The pulls that a table has started ahead of its lookups."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gradwire.store import Handle

_MOST_PREFETCHES = 64


@dataclass(eq=False, slots=True)
class Call:
    """A pull of any number of tables."""

    handle: Handle[Any]
    # Whether somebody has seen how it ended.
    is_observed: bool = False

    def wait(self) -> None:
        self.is_observed = True
        self.handle.wait()


@dataclass(eq=False, slots=True)
class Pull:
    """One lookup's share of a call."""

    call: Call
    rows: Tensor


@dataclass(eq=False, slots=True)
class Prefetch:
    ids: Tensor
    stale: bool
    pull: Pull | None = None
    crossed_step: bool = False

    def pulled(self) -> Pull:
        assert self.pull is not None
        return self.pull


class Prefetches:
    def __init__(self) -> None:
        self._waiting: deque[Prefetch] = deque()
        # Calls that nobody will use. One may still bring the news that a full table refused a step.
        self._dropped: deque[Call] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, prefetch: Prefetch) -> None:
        if len(self._waiting) == _MOST_PREFETCHES:
            self._drop(self._waiting.popleft())
        self._waiting.append(prefetch)

    def take(self, ids: Tensor) -> Prefetch | None:
        for prefetch in self._waiting:
            if prefetch.ids.equal(ids):
                self._waiting.remove(prefetch)
                return prefetch
        return None

    def end_step(self) -> list[Prefetch]:
        """Drops those that a whole step has left unused, and returns those that must be pulled behind the push."""
        if not self._waiting:
            return []
        for prefetch in self._waiting:
            if prefetch.crossed_step or not prefetch.stale:
                self._drop(prefetch)
        self._waiting = deque(prefetch for prefetch in self._waiting if not prefetch.crossed_step)
        for prefetch in self._waiting:
            prefetch.crossed_step = True
        return [prefetch for prefetch in self._waiting if prefetch.pull is None]

    def clear(self) -> None:
        while self._waiting:
            self._drop(self._waiting.popleft())

    def reap(self, *, wait: bool = False) -> None:
        """Raises the failure of a dropped call, once."""
        while self._dropped and (wait or self._dropped[0].handle.done()):
            if not (call := self._dropped.popleft()).is_observed:
                call.wait()

    def _drop(self, prefetch: Prefetch) -> None:
        if prefetch.pull is not None:
            self._dropped.append(prefetch.pull.call)
        prefetch.pull = None
