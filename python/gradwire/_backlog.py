"""Holds a store's calls back, in call order, from the first whose CUDA inputs have not reached the host."""

from __future__ import annotations

import threading
from collections.abc import Callable
from ctypes import c_uint64
from typing import TYPE_CHECKING, NamedTuple

from gradwire import _abi, errors

if TYPE_CHECKING:
    from gradwire._cuda import Staging
    from gradwire._requests import Ledger, Request, Start


class _Call(NamedTuple):
    start: Start
    arguments: tuple[object, ...]
    staging: Staging | None
    callbacks: list[Callable[[], None]]


class Backlog:
    """It shares its ledger's lock. A thread runs only while there are calls, so a CPU job never has one."""

    def __init__(self, ledger: Ledger, store: c_uint64) -> None:
        self._ledger = ledger
        self._store = store
        self._changed = threading.Condition(ledger.lock)
        self._thread: threading.Thread | None = None
        # Oldest first. A call leaves only after it has started or settled, so that no later one can overtake it.
        self.calls: dict[Request, _Call] = {}

    def add(self, request: Request, start: Start, arguments: tuple[object, ...]) -> None:
        with self._changed:
            self.calls[request] = _Call(start, arguments, request.loan.staging if request.loan else None, [])
            if self._thread is not None:
                return
            # Not a daemon: killing a thread inside torch's C++ at exit would abort the process.
            self._thread = threading.Thread(target=self._run, name="gradwire-cuda", daemon=False)
            try:
                self._thread.start()
            except RuntimeError:
                # An exiting interpreter starts no threads.
                self._run()

    def wait(self, request: Request, seconds: float) -> bool:
        """Waits for up to `seconds`, and returns whether the request is no longer held."""
        if request not in self.calls:
            return True
        if seconds <= 0:
            return False
        if threading.current_thread() is self._thread:
            # A callback is waiting on the very thread that would start the call.
            self._start_oldest()
            return request not in self.calls
        with self._changed:
            return self._changed.wait_for(lambda: request not in self.calls, seconds)

    def notify(self, request: Request, callback: Callable[[], None]) -> bool:
        if request not in self.calls:
            return False
        with self._changed:
            if (call := self.calls.get(request)) is not None:
                call.callbacks.append(callback)
            return call is not None

    def cancel(self, request: Request) -> bool:
        """Returns whether the request was held."""
        return request in self.calls and self._drop(request, errors.CancelledError("the call was cancelled"))

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self.calls:
                    self._thread = None
                    return
            self._start_oldest()

    def _start_oldest(self) -> None:
        with self._changed:
            if not self.calls:
                return
            request, call = next(iter(self.calls.items()))
        try:
            if call.staging is not None:
                call.staging.await_downloads()
        except RuntimeError as cause:
            self._drop(request, errors.Error(f"could not copy a CUDA tensor to the host: {cause}"))
            return
        with self._changed:
            if request not in self.calls:
                return
            try:
                self._ledger.launch(request, call.start, call.arguments)
            except errors.Error as refusal:
                self._ledger.settle(request, refusal.with_traceback(None))
            self._remove(request)
        for callback in call.callbacks:
            callback()

    def _drop(self, request: Request, error: errors.Error) -> bool:
        library = _abi.library()
        with self._changed:
            if (call := self.calls.get(request)) is None:
                return False
            # Peers would match this worker's next call with the one that it never made. A pull involves none.
            if call.start is not library.gw_pull and call.start is not library.gw_row_sparse_pull:
                library.gw_store_abort(self._store, str(error).encode(errors="replace"))
            self._ledger.settle(request, error)
            self._remove(request)
        for callback in call.callbacks:
            callback()
        return True

    def _remove(self, request: Request) -> None:
        del self.calls[request]
        self._changed.notify_all()
