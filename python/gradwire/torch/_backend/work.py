"""torch's view of a request."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.futures import Future

from gradwire import errors
from gradwire._binding import cuda, interrupts
from gradwire._binding.completion import completions
from gradwire._binding.requests import SLICE_SECONDS, Request, RequestTracker
from gradwire.torch._common.untraced import untraced

Tensors = list[torch.Tensor]
NO_TIME = timedelta(0)


def limit_for(opts: Any) -> float:
    """A call's own timeout, in seconds. The core keeps the group's."""
    timeout = getattr(opts, "timeout", opts)
    return timeout.total_seconds() if type(timeout) is timedelta and timeout > NO_TIME else math.inf


class Pending:
    """The requests of one call, which are cancelled if they run for `limit` seconds."""

    __slots__ = ("_limit", "deadline", "requests")

    def __init__(self, requests: Sequence[Request], limit: float = math.inf) -> None:
        self.requests = requests
        self._limit = limit
        self.deadline = time.monotonic() + limit

    def poll(self, seconds: float = 0) -> bool:
        for request in self.requests:
            if request.poll(min(seconds, self.deadline - time.monotonic())):
                continue
            if time.monotonic() < self.deadline:
                return False
            request.cancel()
            if not request.poll(SLICE_SECONDS):
                return False
        return True

    @property
    def settled(self) -> bool:
        return all(request.settled for request in self.requests)

    def advance(self) -> bool:
        return all(request.advance() for request in self.requests)

    def succeeded(self) -> bool | None:
        """None while it runs. It reports and cancels nothing."""
        return all(request.error is None for request in self.requests) if self.advance() else None

    def join(self) -> None:
        while not self.poll(SLICE_SECONDS):
            pass

    def failure(self) -> errors.Error | None:
        """The first failure of requests that have all completed. The others count as reported too."""
        failures = []
        for request in self.requests:
            try:
                request.wait()
            except errors.Error as failure:
                failures.append(failure.with_traceback(None))
        if failures and isinstance(failures[0], errors.CancelledError) and time.monotonic() >= self.deadline:
            return errors.TimeoutError(
                f"a call did not complete within its timeout of {self._limit:g} s; every rank must make it in time"
            )
        return failures[0] if failures else None


class PendingBarrier(Pending):
    """The library completes a barrier after the earlier calls. This also copies their results back."""

    __slots__ = ("_tracker",)

    def __init__(self, tracker: RequestTracker, request: Request, limit: float) -> None:
        super().__init__([request], limit)
        self._tracker = tracker

    def poll(self, seconds: float = 0) -> bool:
        if not super().poll(seconds):
            return False
        self._tracker.sweep()
        return True


@untraced
class Work(dist.Work):
    """A collective. With nothing pending, it is one that has already succeeded."""

    def __init__(self, pending: Pending | None, outputs: Tensors, source: Sequence[int] = ()) -> None:
        """`source` holds the rank that a receive came from, once it has succeeded."""
        super().__init__()
        self.pending = pending
        self._outputs = outputs
        self._source = source
        self._future: Future[Tensors] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.pending is None:
            return True
        if not profiler._is_profiler_enabled:
            return self._wait(self.pending, timeout)
        with torch._C._profiler._RecordFunctionFast("gradwire:wait"):
            return self._wait(self.pending, timeout)

    def _wait(self, pending: Pending, timeout: timedelta | None) -> bool:
        # To torch, zero means no limit.
        limit = timeout.total_seconds() if timeout else math.inf
        give_up = time.monotonic() + limit
        while not pending.poll(min(SLICE_SECONDS, give_up - time.monotonic())):
            if time.monotonic() >= give_up:
                raise errors.TimeoutError(f"the call is still running after {limit:g} s; it can be awaited again")
        if (failure := pending.failure()) is not None:
            raise failure
        if self._future is not None and not completions.on_own_thread():
            self._future.wait()
        return True

    def probe(self) -> Callable[[], bool | None]:
        """A way to ask, from any thread, what Pending.succeeded tells. It does not keep the outputs alive."""
        return (self.pending or Pending([])).succeeded

    def is_completed(self) -> bool:
        return self.pending is None or self.pending.poll()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> errors.Error | None:
        return self.pending.failure() if self.pending is not None and self.pending.poll() else None

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        if not self._source:
            raise errors.ArgumentError("only a receive has a source rank")
        return self._source[0]

    _source_rank = source_rank

    def get_future(self) -> Future[Tensors]:
        if self._future is None:
            value = cuda.markers() if isinstance(self.pending, PendingBarrier) else self._outputs
            inner: Future[Tensors] = Future(devices=cuda.devices_of(value))
            if self.pending is None or not self.pending.requests:
                inner.set_result(value)
            else:
                resolve = functools.partial(_resolve, inner, self.pending, value, itertools.count(1))
                for request in self.pending.requests:
                    completions.watch(request, resolve, self.pending.deadline)
                _wait_where_handlers_run(self.pending)
            # C++ takes a future completed by set_exception for a success whose value is the exception, and DDP then
            # crashes. A callback that raises makes a future that has truly failed.
            self._future = inner.then(Future.wait)
        return self._future


def _wait_where_handlers_run(pending: Pending) -> None:
    """Has a backward pass wait in Python before DDP waits in C++, so that the program's own SIGINT handler runs."""
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward and threading.current_thread() is threading.main_thread() and interrupts.has_own_handler():
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_wait_or_cancel, pending))


@untraced
def _wait_or_cancel(pending: Pending) -> None:
    try:
        pending.join()
    finally:
        for request in pending.requests:
            request.cancel()


@untraced
def _resolve(future: Future[Tensors], pending: Pending, outputs: Tensors, settled: Iterator[int]) -> None:
    """Runs once for each request, on any thread."""
    if next(settled) < len(pending.requests):
        return
    # Whoever waits for the future follows the streams that are current here, which must not be the default ones.
    with cuda.using(cuda.upload_streams(outputs)):
        pending.poll()
        if (failure := pending.failure()) is not None:
            future.set_exception(failure)  # type: ignore[arg-type]
        else:
            future.set_result(outputs)
