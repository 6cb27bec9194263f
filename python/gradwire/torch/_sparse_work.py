"""torch's view of a sparse all_reduce, whose second request cannot start until its first has given the sizes."""

from __future__ import annotations

import atexit
import threading
import weakref
from datetime import timedelta

from torch import Tensor
from torch.futures import Future

from gradwire import _abi, _cuda, errors
from gradwire.torch._collectives import Handle
from gradwire.torch._work import Tensors, Work

_EXIT_SECONDS = 1.0

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class SparseWork(Work):
    """A thread of its own waits for the entries and adds them up, so that this holds up no other call's future."""

    def __init__(self, handle: Handle[Tensor], tensor: Tensor) -> None:
        super().__init__(None, [tensor])
        self._failure: Exception | None = None
        self._ended = threading.Event()
        self._inner: Future[Tensors] = Future(devices=_cuda.devices_of([tensor]))
        # As in Work.get_future, only a callback that raises makes a future that has failed for C++ too.
        self._future = self._inner.then(Future.wait)
        thread = threading.Thread(target=self._finish, args=(handle,), name="gradwire-sparse", daemon=True)
        _threads.add(thread)
        thread.start()

    def _finish(self, handle: Handle[Tensor]) -> None:
        try:
            handle.wait()
        except Exception as failure:
            self._failure = failure
        self._ended.set()
        if self._failure is None:
            self._inner.set_result(self._outputs)
        else:
            self._inner.set_exception(self._failure)  # type: ignore[arg-type]

    def join(self, seconds: float | None = None) -> bool:
        """Waits without raising the call's failure, and returns whether it has ended."""
        return self._ended.wait(seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout.total_seconds() if timeout else None
        if not self.join(limit):
            raise errors.TimeoutError(f"the call is still running after {limit:g} s; it can be awaited again")
        if self._failure is not None:
            raise self._failure
        self._inner.wait()
        return True

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def exception(self) -> Exception | None:  # type: ignore[override]
        return self._failure


@atexit.register
def _let_threads_leave_torch() -> None:
    """The interpreter would abort the process by ending one inside torch's C++."""
    if _abi.in_use():
        for thread in list(_threads):
            thread.join(_EXIT_SECONDS)
