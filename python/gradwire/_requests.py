"""Waits for the library's requests, and keeps the memory that they borrow alive until they complete."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable
from ctypes import c_uint64
from typing import Any

from gradwire import _abi, _cuda, errors
from gradwire._abi import OK, PENDING
from gradwire._backlog import Backlog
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
    """A request that outlives the call that started it. Any thread may use it.

    While the ledger holds it back, its handle is 0.
    """

    __slots__ = ("_ledger", "error", "handle", "loan", "settled", "uploads")

    def __init__(self, ledger: Ledger, loan: Loan | None) -> None:
        self._ledger = ledger
        self.handle = c_uint64()
        self.loan = loan
        # Once settled, the outputs are in place, the handle is released and `error` is final.
        self.settled = False
        self.error: errors.Error | None = None
        self.uploads: _cuda.Uploads | None = None

    def poll(self, seconds: float = 0) -> bool:
        """Waits for up to `seconds` in one call, and returns whether the request has completed.

        If it has, what this thread now puts on its current CUDA streams sees the outputs.
        """
        if not self.advance(seconds):
            return False
        if self.uploads:
            _cuda.follow(self.uploads)
        return True

    def advance(self, seconds: float = 0) -> bool:
        """Like poll, for a caller that will not use the outputs: it holds up no CUDA stream."""
        library, backlog = _abi.library(), self._ledger.backlog
        if backlog.calls and self in backlog.calls:
            if not backlog.wait(self, seconds):
                return False
            seconds = 0
        if not self.settled:
            status = library.gw_wait(self.handle, seconds) if seconds > 0 else library.gw_test(self.handle)
            if status != PENDING:
                self._ledger.settle(self, None if status == OK else _abi.error(status))
        return self.settled

    def wait(self, timeout: float | None = None) -> None:
        """Raises the request's failure. A timeout or an interrupt leaves the request running."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.poll(SLICE_SECONDS if timeout is None else min(SLICE_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise errors.TimeoutError(f"the request is still running after {timeout:g} s; it can be awaited again")
        if self.error is not None:
            self._ledger.mark_reported(self)
            # A copy, since raising ties an exception to the caller's frames and all that they hold.
            raise copy.copy(self.error)

    def cancel(self) -> None:
        if not self.settled:
            library = _abi.library()
            if not self._ledger.backlog.cancel(self):
                library.gw_cancel(self.handle)

    def when_started(self, callback: Callable[[], None]) -> bool:
        """If it is held back, returns True and has any thread call `callback` once it has a handle or has settled."""
        return self._ledger.backlog.notify(self, callback)

    def watch(self, queue: int) -> bool:
        """Has the handle put on `queue` at completion. Returns False, and does not, if it has settled already.

        It blocks while the request is held back. when_started avoids that.
        """
        library = _abi.library()
        while not self._ledger.backlog.wait(self, SLICE_SECONDS):
            pass
        with self._ledger.lock:
            if not self.settled:
                _abi.check(library.gw_queue_watch(queue, self.handle))
            return not self.settled


class Ledger:
    """One store's unsettled requests. It owns them, so a caller may drop a handle at any time."""

    def __init__(self, store: c_uint64) -> None:
        # Reentrant, since a signal handler may call the store.
        self.lock = threading.RLock()
        self.backlog = Backlog(self, store)
        self._uploads: dict[Any, Any] = {}
        # These three are ordered sets, oldest first.
        self._running: dict[Request, None] = {}
        self._staged: dict[Request, None] = {}
        self._unreported: dict[Request, None] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def run(self, loan: Loan, start: Start, *arguments: object) -> None:
        """Makes a blocking call."""
        if loan.staging is not None or self.backlog.calls:
            self._run_in_turn(loan, start, arguments)
            return
        run(start, *arguments)
        if self._running:
            self._reap()
        if loan.copy_backs:
            with self.lock:
                self._copy_back(loan)

    def _run_in_turn(self, loan: Loan, start: Start, arguments: tuple[object, ...]) -> None:
        request = self.start(loan, start, *arguments)
        try:
            request.wait()
        finally:
            request.cancel()
            while not request.advance(SLICE_SECONDS):
                pass
            self.mark_reported(request)

    def start(self, loan: Loan | None, start: Start, *arguments: object) -> Request:
        """Starts a request, or holds it back until its CUDA inputs are on the host and earlier ones have started."""
        if self._running:
            self._reap()
        request = Request(self, loan)
        if self.backlog.calls or (loan is not None and loan.staging is not None and not loan.staging.downloaded()):
            with self.lock:
                self._running[request] = None
                self.backlog.add(request, start, arguments)
        else:
            self.launch(request, start, arguments)
        return request

    def launch(self, request: Request, start: Start, arguments: tuple[object, ...]) -> None:
        """Hands a request to the library."""
        loan = request.loan
        try:
            _abi.check(start(*arguments, request.handle))
        finally:
            # Even if an interrupt lands just after the call, the library now borrows the memory.
            if request.handle.value:
                with self.lock:
                    self._running[request] = None
                    if loan is not None and loan.copy_backs:
                        self._staged[request] = None

    def flush(self) -> None:
        """Waits until the library has every earlier call. It precedes any call that goes around the ledger."""
        if self.backlog.calls:
            _abi.library()
            for request in list(self.backlog.calls):
                while not self.backlog.wait(request, SLICE_SECONDS):
                    pass

    def await_earlier(self) -> None:
        """Waits for every earlier call where Ctrl-C can end the wait. It reports and cancels nothing."""
        for request in list(self._running):
            while not request.advance(SLICE_SECONDS):
                pass

    def settle(self, request: Request, error: errors.Error | None) -> None:
        with self.lock:
            # A thread that lost the race may have waited on a released handle, so its outcome means nothing.
            if request.settled:
                return
            loan = request.loan
            if loan is not None and loan.copy_backs:
                error = self._deliver(request, loan, error)
            if error is not None:
                request.error = error
                self._unreported[request] = None
            request.settled = True
            request.loan = None
            self._running.pop(request, None)
            self._staged.pop(request, None)
            if request.handle.value:
                _abi.library().gw_release(request.handle)

    def _deliver(self, request: Request, loan: Loan, error: errors.Error | None) -> errors.Error | None:
        """Copies a success's outputs back, and returns the request's final outcome."""
        if error is None:
            try:
                self._copy_back(loan, request)
            except RuntimeError as cause:
                error = errors.Error(f"could not copy a result into its tensor: {cause}")
        if loan.staging is not None:
            request.uploads = loan.staging.uploads
            self._uploads.update(request.uploads)
            loan.staging.release()
        return error

    def _copy_back(self, loan: Loan, request: Request | None = None) -> None:
        # An older output that was copied later would overwrite this one if both go to the same array.
        for older in list(self._staged):
            if older is request:
                break
            older.advance()
        loan.copy_back()

    def _reap(self) -> None:
        """Settles requests that nobody may ever wait for, at a constant cost per call on average."""
        if len(self._running) >= self._sweep_at:
            self._settle_completed()
            return
        with self.lock:
            while self._running and next(iter(self._running)).advance():
                pass

    def sweep(self) -> bool:
        """Settles every completed request, and returns whether none is left. CUDA streams follow as in poll."""
        self._settle_completed()
        if self._uploads:
            _cuda.follow(self._uploads)
        return not self._running

    def _settle_completed(self) -> None:
        for request in list(self._running):
            request.advance()
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._running))

    def cancel(self) -> None:
        for request in list(self._running):
            request.cancel()

    def cancel_held(self) -> None:
        for request in list(self.backlog.calls):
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
