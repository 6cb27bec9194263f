"""torch's view of a call that takes more than its requests: a sparse all_reduce, or a barrier that follows one."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta

from torch.futures import Future

from gradwire import errors
from gradwire._binding import abi, cuda
from gradwire._binding.customer import Customer
from gradwire.torch._backend.work import Tensors, Work
from gradwire.torch._common.untraced import untraced

_EXIT_SECONDS = 1.0

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@untraced
class ThreadWork(Work):
    """A thread of its own runs `finish`, so that this holds up no other call's future. It uses the caller's streams."""

    def __init__(self, finish: Callable[[], object], outputs: Tensors) -> None:
        super().__init__(None, outputs)
        # A barrier has no outputs, and stands for the earlier calls on every device.
        self._value = outputs or cuda.markers()
        self._streams = cuda.current_streams(self._value)
        self._failure: Exception | None = None
        self._ended = threading.Event()
        self._inner: Future[Tensors] = Future(devices=cuda.devices_of(self._value))
        # As in Work.get_future, only a callback that raises makes a future that has failed for C++ too.
        self._future = self._inner.then(Future.wait)
        thread = threading.Thread(target=self._finish, args=(finish,), name="gradwire-sparse", daemon=True)
        _threads.add(thread)
        thread.start()

    def _finish(self, finish: Callable[[], object]) -> None:
        with cuda.using(self._streams):
            try:
                finish()
            except Exception as failure:
                self._failure = failure
            self._ended.set()
            if self._failure is None:
                self._inner.set_result(self._value)
            else:
                self._inner.set_exception(self._failure)  # type: ignore[arg-type]

    @property
    def settled(self) -> bool:
        return self._ended.is_set()

    def advance(self) -> bool:
        return self.settled

    def join(self) -> None:
        """Waits without raising the call's failure. The caller's CUDA streams then follow the outputs."""
        self._ended.wait()
        with contextlib.suppress(Exception):
            self._inner.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout.total_seconds() if timeout else None
        if not self._ended.wait(limit):
            raise errors.TimeoutError(f"the call is still running after {limit:g} s; it can be awaited again")
        if self._failure is not None:
            raise self._failure
        self._inner.wait()
        return True

    def probe(self) -> Callable[[], bool | None]:
        return lambda: self._failure is None if self.settled else None

    def is_completed(self) -> bool:
        if not self.settled:
            return False
        self.join()
        return True

    def exception(self) -> Exception | None:  # type: ignore[override]
        return self._failure


def finish_within(seconds: float, customer: Customer, finish: Callable[[], object]) -> None:
    """Runs `finish`, and fails the group if that takes too long, which ends every wait on it."""
    reason = f"a call did not complete within its timeout of {seconds:g} s; every rank must make it in time"
    deadline, timer = time.monotonic() + seconds, threading.Timer(seconds, customer.abort, (reason,))
    timer.daemon = True
    timer.start()
    try:
        finish()
    except errors.Error:
        if time.monotonic() >= deadline:
            raise errors.TimeoutError(reason) from None
        raise
    finally:
        timer.cancel()


@atexit.register
def _let_threads_leave_torch() -> None:
    """The interpreter would abort the process by ending one inside torch's C++."""
    if abi.in_use():
        for thread in list(_threads):
            thread.join(_EXIT_SECONDS)
