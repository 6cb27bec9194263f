"""Waits for the library's requests, and keeps the memory that they borrow alive until they complete."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable
from ctypes import c_uint64

from gradwire import _abi, errors
from gradwire._abi import OK, PENDING
from gradwire._memory import Loan

# Python runs signal handlers only between calls, so no wait stays in the library for longer than this.
SLICE_SECONDS = 0.1

_FEWEST_TO_SWEEP = 16

# A function of the ABI whose last parameter receives a request.
Start = Callable[..., int]


def run(start: Start, *arguments: object, on_success: Callable[[c_uint64], object] | None = None) -> None:
    """Starts a request and waits for it. However this ends, the library has let go of the caller's memory.

    `on_success` gets the request before it is released.
    """
    library = _abi.library()
    handle = c_uint64()
    status = PENDING
    try:
        _abi.check(start(*arguments, handle))
        while status == PENDING:
            status = library.gw_wait(handle, SLICE_SECONDS)
        if status != OK:
            raise _abi.error(status)
        if on_success is not None:
            on_success(handle)
    finally:
        if status != PENDING:
            library.gw_release(handle)
        elif handle.value:
            _abandon(handle)


def _abandon(handle: c_uint64) -> None:
    library = _abi.library()
    library.gw_cancel(handle)
    library.gw_wait(handle, -1)
    library.gw_release(handle)


class Request:
    """A request that outlives the call that started it. Any thread may use it."""

    __slots__ = ("_ledger", "error", "handle", "loan", "settled")

    def __init__(self, ledger: Ledger, loan: Loan | None) -> None:
        self._ledger = ledger
        self.handle = c_uint64()
        self.loan = loan
        # Once settled, the outputs are in place, the handle is released and `error` is final.
        self.settled = False
        self.error: errors.Error | None = None

    def poll(self, seconds: float = 0) -> bool:
        """Waits for up to `seconds` in one call, and returns whether the request has completed."""
        library = _abi.library()
        if not self.settled:
            status = library.gw_wait(self.handle, seconds) if seconds > 0 else library.gw_test(self.handle)
            if status != PENDING:
                self._ledger.settle(self, None if status == OK else _abi.error(status))
        return self.settled

    def wait(self, timeout: float | None = None) -> None:
        """Raises the request's failure. A timeout or an interrupt leaves the request running."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.poll(min(SLICE_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise errors.TimeoutError(f"the request is still running after {timeout:g} s; it can be awaited again")
        if self.error is not None:
            self._ledger.mark_reported(self)
            # A copy, since raising ties an exception to the caller's frames and all that they hold.
            raise copy.copy(self.error)

    def cancel(self) -> None:
        if not self.settled:
            _abi.library().gw_cancel(self.handle)

    def watch(self, queue: int) -> bool:
        """Has the handle put on `queue` at completion. Returns False, and does not, if it has settled already."""
        library = _abi.library()
        with self._ledger.lock:
            if not self.settled:
                _abi.check(library.gw_queue_watch(queue, self.handle))
            return not self.settled


class Ledger:
    """One store's unsettled requests. It owns them, so a caller may drop a handle at any time."""

    def __init__(self) -> None:
        # Reentrant, since a signal handler may call the store.
        self.lock = threading.RLock()
        # These three are ordered sets, oldest first.
        self._running: dict[Request, None] = {}
        self._staged: dict[Request, None] = {}
        self._unreported: dict[Request, None] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def run(self, loan: Loan, start: Start, *arguments: object) -> None:
        """Makes a blocking call."""
        run(start, *arguments)
        if self._running:
            self._reap()
        if loan.copy_backs:
            with self.lock:
                self._copy_back(loan)

    def start(self, loan: Loan | None, start: Start, *arguments: object) -> Request:
        """Starts a request."""
        if self._running:
            self._reap()
        request = Request(self, loan)
        try:
            _abi.check(start(*arguments, request.handle))
        finally:
            # Even if an interrupt lands just after the call, the library now borrows the memory.
            if request.handle.value:
                with self.lock:
                    self._running[request] = None
                    if loan is not None and loan.copy_backs:
                        self._staged[request] = None
        return request

    def settle(self, request: Request, error: errors.Error | None) -> None:
        with self.lock:
            # A thread that lost the race may have waited on a released handle, so its outcome means nothing.
            if request.settled:
                return
            if error is not None:
                request.error = error
                self._unreported[request] = None
            elif request.loan is not None and request.loan.copy_backs:
                self._copy_back(request.loan, request)
            request.settled = True
            request.loan = None
            self._running.pop(request, None)
            self._staged.pop(request, None)
            _abi.library().gw_release(request.handle)

    def _copy_back(self, loan: Loan, request: Request | None = None) -> None:
        # An older output that was copied later would overwrite this one if both go to the same array.
        for older in list(self._staged):
            if older is request:
                break
            older.poll()
        loan.copy_back()

    def _reap(self) -> None:
        """Settles requests that nobody may ever wait for, at a constant cost per call on average."""
        if len(self._running) >= self._sweep_at:
            self.sweep()
            return
        with self.lock:
            while self._running and next(iter(self._running)).poll():
                pass

    def sweep(self) -> bool:
        """Settles every completed request, and returns whether none is left."""
        for request in list(self._running):
            request.poll()
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._running))
        return not self._running

    def cancel(self) -> None:
        for request in list(self._running):
            request.cancel()

    def mark_reported(self, request: Request) -> None:
        with self.lock:
            self._unreported.pop(request, None)

    def take_failure(self) -> errors.Error | None:
        """Sweeps, and returns the first failure that no wait has raised. The later ones count as reported too."""
        self.sweep()
        with self.lock:
            failed, self._unreported = self._unreported, {}
        # Whoever cancelled a request knows of it.
        failures = (request.error for request in failed if not isinstance(request.error, errors.CancelledError))
        return copy.copy(next(failures, None))
