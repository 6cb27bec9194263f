"""The thread that completes futures. It starts when the first one is asked for, and sleeps while none is pending."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from ctypes import c_uint64

from gradwire import _abi
from gradwire._requests import SLICE_SECONDS, Request


class _Interrupts:
    """Lets another thread see Ctrl-C.

    DistributedDataParallel waits for futures in C++, where the main thread runs no signal handler until they complete.
    Python's C-level handler does write each signal's number to the wakeup descriptor at once.
    """

    def __init__(self) -> None:
        self._tried = False
        self._reader: int | None = None

    def listen(self) -> None:
        if self._tried or threading.current_thread() is not threading.main_thread():
            return
        self._tried = True
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        previous = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        if previous == -1:
            self._reader = reader
            os.register_at_fork(after_in_child=lambda: _release_wakeup(writer))
        else:
            # An event loop has it, and needs it more.
            signal.set_wakeup_fd(previous)
            os.close(reader)
            os.close(writer)

    def take(self) -> bool:
        """Whether a KeyboardInterrupt has come since the last call. A program's own SIGINT handler may mean "go on"."""
        interrupted = False
        with contextlib.suppress(BlockingIOError):
            while self._reader is not None and (numbers := os.read(self._reader, 4096)):
                interrupted |= signal.SIGINT in numbers
        return interrupted and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def _release_wakeup(ours: int) -> None:
    """Keeps a forked child's signals from looking like its parent's."""
    if (previous := signal.set_wakeup_fd(-1)) != ours:
        signal.set_wakeup_fd(previous)


class Completions:
    def __init__(self) -> None:
        # Taken directly, since entering a Condition runs Python code.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._watched: dict[int, tuple[Request, list[Callable[[], None]]]] = {}
        self._deadlines: dict[Request, float] = {}
        self._interrupts = _Interrupts()
        self._thread: threading.Thread | None = None
        self._queue = 0
        self._stopping = False

    def on_own_thread(self) -> bool:
        return self._thread is not None and self._thread.ident == threading.get_ident()

    def listen(self) -> None:
        """Starts to notice Ctrl-C, if this is the main thread. For callers that will watch from other threads."""
        self._interrupts.listen()

    def watch(self, request: Request, callback: Callable[[], None], deadline: float = math.inf) -> None:
        """Calls `callback`, which must not raise, once the request has settled. It is cancelled at `deadline`."""
        library = _abi.library()
        # A future's callback may start a collective and wait for it, as PowerSGD does. Nobody else could complete it.
        if not self.on_own_thread():
            self.listen()
            # Until its CUDA inputs have reached the host, a request has no handle to watch.
            if request.when_started(lambda: self.watch(request, callback, deadline)):
                return
            with self._lock:
                if not self._stopping:
                    if self._thread is None:
                        self._queue = _abi.read_number(library.gw_queue_create, c_uint64)
                        self._thread = threading.Thread(target=self._run, name="gradwire-futures", daemon=True)
                        self._thread.start()
                    if self._enqueue(request, callback):
                        if deadline < math.inf:
                            self._deadlines[request] = deadline
                        return
        self.await_request(request, deadline)
        callback()

    def await_request(self, request: Request, deadline: float = math.inf) -> None:
        """Waits on a thread that a KeyboardInterrupt would not reach."""
        while not request.poll(SLICE_SECONDS):
            if self._cancel_if_interrupted() or time.monotonic() >= deadline:
                request.cancel()

    def _enqueue(self, request: Request, callback: Callable[[], None]) -> bool:
        if (watched := self._watched.get(request.handle.value)) is not None:
            watched[1].append(callback)
            return True
        if not self._watched:
            self._interrupts.take()  # Python has already dealt with these.
            self._changed.notify()
        if not request.watch(self._queue):
            return False
        self._watched[request.handle.value] = request, [callback]
        return True

    def _run(self) -> None:
        library, handle = _abi.library(), c_uint64()
        poll, wait = _abi.keeping_gil(library, "gw_queue_next"), library.gw_queue_next
        while self._watched or self._await_work():
            if poll(self._queue, 0, handle) == _abi.OK or wait(self._queue, SLICE_SECONDS, handle) == _abi.OK:
                self._complete(handle.value)
            else:
                self._cancel_if_interrupted()
            if self._deadlines:
                self._cancel_overdue()

    def _await_work(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._watched or self._stopping)
            return bool(self._watched)

    def _complete(self, handle: int) -> None:
        with self._lock:
            request, callbacks = self._watched.pop(handle)
            self._deadlines.pop(request, None)
        request.poll()
        for callback in callbacks:
            callback()

    def _cancel_overdue(self) -> None:
        now = time.monotonic()
        with self._lock:
            for request, deadline in self._deadlines.items():
                if now >= deadline:
                    request.cancel()

    def _cancel_if_interrupted(self) -> bool:
        with self._lock:
            if not (self._interrupts.take() or self._stopping):
                return False
            for request, _ in self._watched.values():
                request.cancel()
            return True

    def stop(self) -> None:
        """Ends the thread before the interpreter does: killing it inside torch's C++ would abort the process."""
        if not _abi.in_use() or self._thread is None:
            return
        with self._lock:
            self._stopping = True
            self._changed.notify()
        self._thread.join()
        _abi.library().gw_queue_destroy(self._queue)


completions = Completions()
atexit.register(completions.stop)
