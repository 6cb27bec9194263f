"""The life of a gw_store, from joining its job to the process's exit. Stores and torch's groups share it."""

from __future__ import annotations

import atexit
import sys
import warnings
from collections.abc import Callable

from gradwire import errors
from gradwire._binding import abi, serving
from gradwire._binding.requests import RequestTracker

# Membership keeps a customer's borrowed memory alive, and removal is the right to close it.
_open: dict[Customer, bool] = {}


class Customer:
    def __init__(self, store_type: str, options: abi.Options, on_open: Callable[[str], None] | None = None) -> None:
        """Joins the job. `on_open` gets the rendezvous address before the wait for the other processes."""
        library = abi.library()
        encoded_type = abi.c_string(store_type, "the store's type", errors.ConfigError)
        serving.serve_instead(store_type, options)
        self._handle = handle = library.Handle()
        self.tracker = RequestTracker(handle)
        try:
            joined = self.tracker.start(None, library.gw_store_open, encoded_type, options, handle)
            if on_open is not None:
                on_open(library.gw_store_rendezvous(handle.value))
            joined.wait()
        except BaseException:
            if handle.value:
                self.tracker.cancel()
                library.gw_store_close(handle.value)
                self.tracker.sweep()
            raise
        _open[self] = True

    @property
    def closed(self) -> bool:
        return self not in _open

    @property
    def handle(self) -> int:
        if self not in _open:
            raise errors.ArgumentError("this store or group is closed; create a new one")
        return self._handle.value

    def barrier(self) -> None:
        self._wait_and_report(abi.library().gw_barrier)

    def fetch_barrier(self) -> None:
        self._wait_and_report(abi.library().gw_fetch_barrier)

    def _wait_and_report(self, barrier: abi.Start) -> None:
        self.tracker.flush()
        try:
            barrier(self.handle)
        except errors.ForkError:
            raise
        except errors.Error:
            # One exception reports all that has failed so far.
            self.tracker.take_failure()
            raise
        if (failure := self.tracker.take_failure()) is not None:
            raise failure

    def abort(self, reason: str) -> None:
        """Fails the store and its requests at once. Peers that need this worker are told the reason."""
        abi.library().gw_store_abort(self._handle.value, reason.encode(errors="replace"))
        self.tracker.cancel_held()

    def close(self) -> None:
        library = abi.library()
        self.tracker.flush()
        if not _open.pop(self, False):
            return
        try:
            library.gw_store_leave(self._handle.value)
        except errors.Error as refusal:
            raise self.tracker.take_failure() or refusal from None
        finally:
            library.gw_store_close(self._handle.value)
        if (failure := self.tracker.take_failure()) is not None:
            raise failure

    def close_or_warn(self) -> None:
        """Closes on behalf of a caller who could not handle an exception."""
        try:
            self.close()
        except errors.Error as failure:
            warnings.warn(f"a gradwire call had failed unnoticed: {failure}", RuntimeWarning, stacklevel=2)

    def finalize(self) -> None:
        """Closes a store that nothing refers to. A busy one is left to the exit: garbage collection must not block."""
        if abi.in_use() and not self.closed and self.tracker.sweep():
            self.close_or_warn()


def shutdown() -> None:
    """Closes every store, and keeps serving until no live peer needs this process.

    A normal exit does this by itself. Call it in a process that skips exit hooks, such as a forked
    multiprocessing worker. New stores may be created afterwards.
    """
    if abi.never_loaded():
        return
    library = abi.library()
    failures = []
    for customer in list(_open):
        try:
            customer.close()
        except errors.Error as failure:
            failures.append(failure)
    library.gw_shutdown()
    if failures:
        raise failures[0]


def program_failed() -> bool:
    """For exit hooks: whether an uncaught exception is ending a program that is not interactive."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


# Registered at import, so that it runs after the hooks of whoever uses gradwire.
@atexit.register
def _quiesce() -> None:
    """Takes Python's memory back from the library before the interpreter frees it."""
    if not abi.in_use():
        return
    try:
        # Closed one by one, since Ctrl-C cannot reach a wait inside gw_quiesce.
        for customer in [] if program_failed() else list(_open):
            customer.close_or_warn()
    finally:
        for customer in list(_open):
            customer.tracker.cancel_held()
        abi.library().gw_quiesce(False)
