"""The thread that completes futures. It starts when the first one is asked for, and sleeps while none is pending."""

from __future__ import annotations

import atexit
import math
import threading
import time
from collections.abc import Callable

from gradwire._binding import abi
from gradwire._binding.interrupts import Interrupts
from gradwire._binding.requests import SLICE_SECONDS, Request


class Completions:
    def __init__(self) -> None:
        # Taken directly, since entering a Condition runs Python code.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._watched: dict[int, tuple[Request, list[Callable[[], None]]]] = {}
        # Requests whose CUDA inputs have not reached the host. They have no handle to watch, but can be cancelled.
        self._held: set[Request] = set()
        self._deadlines: dict[Request, float] = {}
        self._interrupts = Interrupts()
        self._thread: threading.Thread | None = None
        self._queue = 0
        self._stopping = False

    def on_own_thread(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def watch(self, request: Request, callback: Callable[[], None], deadline: float = math.inf) -> None:
        """Calls `callback`, which must not raise, once the request has settled. It is cancelled at `deadline`.

        No CUDA stream follows the outputs until the callback polls the request.
        """
        # A future's callback may start a collective and wait for it, as PowerSGD does. Nobody else could complete it.
        if not self.on_own_thread():
            with self._lock:
                if not self._stopping:
                    self._begin()
                    if self._hold(request, callback, deadline) or self._enqueue(request, callback):
                        if deadline < math.inf:
                            self._deadlines[request] = deadline
                        return
        self.await_request(request, deadline)
        callback()

    def await_request(self, request: Request, deadline: float = math.inf) -> None:
        """Waits on a thread that a KeyboardInterrupt would not reach."""
        while not request.advance(SLICE_SECONDS):
            if self._cancel_if_interrupted() or time.monotonic() >= deadline:
                request.cancel()

    def _begin(self) -> None:
        if self._thread is None:
            self._queue = abi.library().gw_queue_create()
            self._thread = threading.Thread(target=self._run, name="gradwire-futures", daemon=True)
            self._thread.start()
        if not self._is_busy():
            self._interrupts.begin_wait()
            self._changed.notify()

    def _is_busy(self) -> bool:
        return bool(self._watched or self._held)

    def _hold(self, request: Request, callback: Callable[[], None], deadline: float) -> bool:
        def watch_again() -> None:
            # It stays held until it is watched, so that a Ctrl-C in between is not forgotten.
            with self._lock:
                is_watched = not self._stopping and self._enqueue(request, callback)
                self._held.discard(request)
                if is_watched:
                    return
                self._deadlines.pop(request, None)
            self.await_request(request, deadline)
            callback()

        if not request.when_started(watch_again):
            return False
        self._held.add(request)
        return True

    def _enqueue(self, request: Request, callback: Callable[[], None]) -> bool:
        if (watched := self._watched.get(request.handle.value)) is not None:
            watched[1].append(callback)
            return True
        if not request.watch(self._queue):
            return False
        self._watched[request.handle.value] = request, [callback]
        return True

    def _run(self) -> None:
        library = abi.library()
        while self._is_busy() or self._await_work():
            if (handle := library.gw_queue_next(self._queue, SLICE_SECONDS)) is not None:
                self._complete(handle)
            else:
                self._cancel_if_interrupted()
            if self._deadlines:
                self._cancel_overdue()

    def _await_work(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._is_busy() or self._stopping)
            return self._is_busy()

    def _complete(self, handle: int) -> None:
        with self._lock:
            request, callbacks = self._watched.pop(handle)
            self._deadlines.pop(request, None)
            self._interrupts.note_progress()
        request.advance()
        for callback in callbacks:
            callback()

    def _cancel_overdue(self) -> None:
        now = time.monotonic()
        with self._lock:
            overdue = [request for request, deadline in self._deadlines.items() if now >= deadline]
        # Without the lock, since cancelling a held request runs its callbacks.
        for request in overdue:
            request.cancel()

    def _cancel_if_interrupted(self) -> bool:
        with self._lock:
            if not (self._interrupts.should_end_wait() or self._stopping):
                return False
            requests = [*(request for request, _ in self._watched.values()), *self._held]
        for request in requests:
            request.cancel()
        return True

    def stop(self) -> None:
        """Ends the thread before the interpreter does: killing it inside torch's C++ would abort the process."""
        if not abi.in_use() or self._thread is None:
            return
        with self._lock:
            self._stopping = True
            self._changed.notify()
        self._thread.join()
        abi.library().gw_queue_destroy(self._queue)


completions = Completions()
atexit.register(completions.stop)
