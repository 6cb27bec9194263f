"""Holds a store's calls back, in call order, from the first whose CUDA inputs have not reached the host."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from gradwire import errors
from gradwire._binding import abi
from gradwire._binding.abi import Start
from gradwire._binding.cuda import Staging

if TYPE_CHECKING:
    from gradwire._binding.extension import Handle

# This module only tells requests apart. Their tracker starts and settles them.
Request = TypeVar("Request")

# A wait for a CUDA event has no deadline and cannot be interrupted, so the event is polled. The pause between polls is
# a share of the time waited so far, which bounds both the added delay and the work.
_PAUSE_SHARE = 1 / 16
_SHORTEST_PAUSE_SECONDS = 20e-6
_LONGEST_PAUSE_SECONDS = 1e-3

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class _Call(NamedTuple):
    start: Start
    arguments: tuple[object, ...]
    staging: Staging | None
    callbacks: list[Callable[[], None]]
    made_at: float


class HeldCalls(Generic[Request]):
    """It shares its tracker's lock. A thread runs only while there are calls, so a CPU job never has one."""

    def __init__(
        self,
        store: Handle,
        lock: threading.RLock,
        launch: Callable[[Request, Start, tuple[object, ...]], None],
        settle: Callable[[Request, errors.Error], None],
    ) -> None:
        self._store = store
        self._launch = launch
        self._settle = settle
        self._changed = threading.Condition(lock)
        self._thread: threading.Thread | None = None
        # Oldest first. A call leaves only after it has started or settled, so that no later one can overtake it.
        self.calls: dict[Request, _Call] = {}

    def add(self, request: Request, start: Start, arguments: tuple[object, ...], staging: Staging | None) -> None:
        with self._changed:
            self.calls[request] = _Call(start, arguments, staging, [], time.monotonic())
            if self._thread is not None:
                return
            # A daemon, or a program that has failed would wait for its streams before the exit hooks cancel its calls.
            self._thread = threading.Thread(target=self._run, name="gradwire-cuda", daemon=True)
            _threads.add(self._thread)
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
            self._await_inputs(request, call)
        except errors.Error as failure:
            self._drop(request, failure.with_traceback(None))
            return
        except RuntimeError as cause:
            self._drop(request, errors.Error(f"could not copy a CUDA tensor to the host: {cause}"))
            return
        with self._changed:
            if request not in self.calls:
                return
            try:
                self._launch(request, call.start, call.arguments)
            except errors.Error as refusal:
                self._settle(request, refusal.with_traceback(None))
            self._remove(request)
        for callback in call.callbacks:
            callback()

    def _await_inputs(self, request: Request, call: _Call) -> None:
        """Returns early if the call is cancelled. Raises at the store's timeout."""
        began = time.monotonic()
        while call.staging is not None and request in self.calls and (device := call.staging.awaited_device()):
            timeout = abi.library().gw_get_timeout(self._store.value)
            now = time.monotonic()
            if now - call.made_at >= timeout:
                raise errors.TimeoutError(
                    f"a call timed out after {timeout:g} s, waiting for earlier work on its tensor's stream on "
                    f"{device}; look for a kernel that never ends, or raise the timeout (GRADWIRE_TIMEOUT)"
                )
            time.sleep(min(max((now - began) * _PAUSE_SHARE, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))

    def _drop(self, request: Request, error: errors.Error) -> bool:
        library = abi.library()
        with self._changed:
            if (call := self.calls.get(request)) is None:
                return False
            # Peers would match this worker's next call with the one that it never made. These involve none.
            if call.start not in (library.gw_pull, library.gw_row_sparse_pull, library.gw_publish):
                library.gw_store_abort(self._store.value, str(error).encode(errors="replace"))
            self._settle(request, error)
            self._remove(request)
        for callback in call.callbacks:
            callback()
        return True

    def _remove(self, request: Request) -> None:
        del self.calls[request]
        self._changed.notify_all()


# Registered before the hook that closes the stores, so it runs after that, when no call is left.
@atexit.register
def _let_threads_leave_torch() -> None:
    """The interpreter would abort the process by ending one inside torch's C++."""
    for thread in list(_threads):
        if thread.is_alive():
            thread.join()
