"""Uneven inputs: how a rank that has run out of batches takes its part in the others' calls on the store.

Join runs its hooks once for each forward pass of DDP, but the others may step only after several, and may unscale or
clip first. So they announce each such call in an all-reduce, and a thread on the rank that has joined follows them.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from gradwire.errors import MismatchError, ResourceError
from gradwire.store import Store
from gradwire.torch._embedding.norms import norm_of_mean


class Call(enum.IntEnum):
    # A rank that has joined announces this, so it is the greatest only once all have.
    END = 0
    STEP = 1
    # Its detail is whether a gradient overflowed.
    OVERFLOW = 2
    # Its details are the order, the rows' width, and whether they are float64.
    NORM = 3


class Joining(JoinHook):
    """One optimizer's. `stop` readies its tables for steps without gradients, and `resume` follows those steps."""

    def __init__(self, joinable: Joinable, store: Store, stop: Callable[[], None], resume: Callable[[], None]) -> None:
        self._joinable = joinable
        self._store = store
        self._stop = stop
        self._resume = resume
        self._has_joined = False
        # Never reset: a Join may be entered again, and tells its hooks nothing until it is left.
        self.is_in_use = False

    def announce(self, call: Call, *details: float) -> list[float]:
        """Precedes each call that needs every rank. Returns the details, which for OVERFLOW are all the ranks'."""
        if not self.is_in_use and call != Call.OVERFLOW:
            return list(details)
        Join.notify_join_context(self._joinable)
        return list(details) if self._store.type == "dist_async" else _agree(self._store, call, *details)[1:]

    def main_hook(self) -> None:
        if not self._has_joined:
            self._has_joined = True
            self._stop()
        if self._store.type == "dist_async":
            self._stop()  # Its push of no rows counts for staleness.
        elif self._store not in _followers:
            _followers[self._store] = _Follower(self._store)
        elif not _followers[self._store].is_alive():
            _followers.pop(self._store).finish()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._has_joined = False
        if self._store in _followers:
            _followers.pop(self._store).finish()
        elif self._store.type != "dist_async":
            _agree(self._store, Call.END)
        if not is_last_joiner:
            self._resume()


class _Follower(threading.Thread):
    def __init__(self, store: Store) -> None:
        super().__init__(name="gradwire-joined", daemon=True)
        self._store = store
        self._failure: Exception | None = None
        self.start()

    def run(self) -> None:
        try:
            while self._follow():
                pass
        except Exception as failure:
            self._failure = failure

    def finish(self) -> None:
        self.join()
        if self._failure is not None:
            raise self._failure

    def _follow(self) -> bool:
        call, order, width, is_double = _agree(self._store, Call.END)
        if call == Call.NORM:
            rows = torch.empty(0, int(width), dtype=torch.float64 if is_double else torch.float32, device="cpu")
            norm_of_mean(self._store, torch.empty(0, dtype=torch.int64, device="cpu"), rows, order)
        elif call == Call.STEP:
            try:
                self._store.send_barrier()
            except (MismatchError, ResourceError) as refusal:
                self._failure = self._failure or refusal  # The store is still usable, so the others may go on.
        return call != Call.END


# Optimizers that share a store share its follower.
_followers: dict[Store, _Follower] = {}


def _agree(store: Store, call: Call, *details: float) -> list[float]:
    header = torch.tensor([call, *details, 0, 0, 0][:4], dtype=torch.float64, device="cpu")
    agreed: list[float] = store.allreduce(header, "max", "the embeddings' next call").tolist()
    return agreed
