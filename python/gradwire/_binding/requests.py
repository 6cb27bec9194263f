"""Waits for the library's requests, and keeps the memory that they borrow alive until they complete."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradwire import errors
from gradwire._binding import abi, cuda
from gradwire._binding.abi import OK, PENDING, NotPlain, Start
from gradwire._binding.held_calls import HeldCalls
from gradwire._binding.memory import Loan
from gradwire._binding.overlap import Overlaps

if TYPE_CHECKING:
    from gradwire._binding.extension import Handle

# Python runs signal handlers only between calls, so no wait stays in the library for longer than this.
SLICE_SECONDS = 0.1

_FEWEST_TO_SWEEP = 16


class Request:
    """A request that outlives the call that started it. Any thread may use it.

    While the tracker holds it back, its handle is 0. No other call waits for one that is `aside`.
    """

    __slots__ = ("_tracker", "aside", "error", "handle", "loan", "settled", "uploads")

    def __init__(self, tracker: RequestTracker, loan: Loan | None, aside: bool = False) -> None:
        self._tracker = tracker
        self.aside = aside
        self.handle = abi.library().Handle()
        self.loan = loan
        # Once settled, the outputs are in place, the handle is released and `error` is final.
        self.settled = False
        self.error: errors.Error | None = None
        self.uploads: cuda.Uploads | None = None

    def poll(self, seconds: float = 0) -> bool:
        """Waits for up to `seconds` in one call, and returns whether the request has completed.

        If it has, what this thread now puts on its current CUDA streams sees the outputs.
        """
        if not self.advance(seconds):
            return False
        if self.uploads:
            cuda.follow(self.uploads)
        return True

    def advance(self, seconds: float = 0) -> bool:
        """Like poll, for a caller that will not use the outputs: it holds up no CUDA stream."""
        library, held = abi.library(), self._tracker.held
        if held.calls and self in held.calls:
            if not held.wait(self, seconds):
                return False
            seconds = 0
        if not self.settled:
            status = library.gw_wait(self.handle, seconds)
            if status != PENDING:
                self._tracker.settle(self, None if status == OK else library.error(status))
        return self.settled

    def wait(self, timeout: float | None = None) -> None:
        """Raises the request's failure. A timeout or an interrupt leaves the request running."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.poll(SLICE_SECONDS if timeout is None else min(SLICE_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise errors.TimeoutError(f"the request is still running after {timeout:g} s; it can be awaited again")
        if self.error is not None:
            self._tracker.mark_reported(self)
            # A copy, since raising ties an exception to the caller's frames and all that they hold.
            raise copy.copy(self.error)

    def join(self) -> None:
        """Like wait, but it leaves a failure unreported."""
        while not self.poll(SLICE_SECONDS):
            pass

    def cancel(self) -> None:
        if not self.settled:
            library = abi.library()
            if not self._tracker.held.cancel(self):
                library.gw_cancel(self.handle)

    def when_started(self, callback: Callable[[], None]) -> bool:
        """If it is held back, returns True and has any thread call `callback` once it has a handle or has settled."""
        return self._tracker.held.notify(self, callback)

    def watch(self, queue: int) -> bool:
        """Has the handle put on `queue` at completion. Returns False, and does not, if it has settled already.

        It blocks while the request is held back. when_started avoids that.
        """
        library = abi.library()
        while not self._tracker.held.wait(self, SLICE_SECONDS):
            pass
        with self._tracker.lock:
            if not self.settled:
                library.gw_queue_watch(queue, self.handle)
            return not self.settled


class RequestTracker:
    """One store's unsettled requests. It owns them, so a caller may drop a handle at any time."""

    def __init__(self, store: Handle) -> None:
        # Reentrant, since a signal handler may call the store.
        self.lock = threading.RLock()
        self.held = HeldCalls(store, self.lock, self.launch, self.settle)
        self.overlaps = Overlaps()
        self._uploads: dict[Any, Any] = {}
        # These three are ordered sets, oldest first.
        self._running: dict[Request, None] = {}
        self._staged: dict[Request, None] = {}
        self._unreported: dict[Request, None] = {}
        self._sweep_at = _FEWEST_TO_SWEEP

    def try_run(self, start: Start, *arguments: object) -> bool:
        """Makes a blocking call with the caller's own arguments. Returns False, having done nothing, if it cannot."""
        if self.held.calls:
            return False
        try:
            start(*arguments)
        except NotPlain:
            return False
        if self._running:
            self._reap()
        return True

    def try_start(self, start: Start, *arguments: object) -> Request | None:
        """Like try_run, without the wait."""
        if self.held.calls:
            return None
        if self._running:
            self._reap()
        request = Request(self, None)
        try:
            self.launch(request, start, arguments)
        except NotPlain:
            return None
        return request

    def run(self, loan: Loan, start: Start, *arguments: object) -> None:
        """Makes a blocking call with arguments that have been prepared, and whose memory is in `loan`."""
        if loan.staging is not None or self.held.calls:
            self._run_in_turn(loan, start, arguments)
            return
        start(*arguments)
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
        if self.held.calls or (loan is not None and loan.staging is not None and not loan.staging.downloaded()):
            with self.lock:
                self._running[request] = None
                self.held.add(request, start, arguments, loan.staging if loan else None)
        else:
            self.launch(request, start, arguments)
        return request

    def launch(self, request: Request, start: Start, arguments: tuple[object, ...]) -> None:
        """Hands a request to the library."""
        loan = request.loan
        try:
            start(*arguments, request.handle)
        finally:
            # Even if an interrupt lands just after the call, the library now borrows the memory.
            if request.handle.value:
                with self.lock:
                    self._running[request] = None
                    if loan is not None and loan.copy_backs:
                        self._staged[request] = None

    def flush(self) -> None:
        """Waits until the library has every earlier call. It precedes any call that goes around the tracker."""
        if self.held.calls:
            abi.library()
            for request in list(self.held.calls):
                while not self.held.wait(request, SLICE_SECONDS):
                    pass

    def await_earlier(self) -> None:
        """Waits for every earlier call where Ctrl-C can end the wait. It reports and cancels nothing."""
        for request in list(self._running):
            while not request.aside and not request.advance(SLICE_SECONDS):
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
                abi.library().gw_release(request.handle)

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
            cuda.follow(self._uploads)
        return not self._running

    def _settle_completed(self) -> None:
        for request in list(self._running):
            request.advance()
        self._sweep_at = max(_FEWEST_TO_SWEEP, 2 * len(self._running))

    def cancel(self) -> None:
        for request in list(self._running):
            request.cancel()

    def cancel_held(self) -> None:
        for request in list(self.held.calls):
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
