"""torch's view of a request."""

from __future__ import annotations

import functools
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.futures import Future

from gradwire._requests import Request
from gradwire.errors import Error
from gradwire.torch._completion import completions

Tensors = list[torch.Tensor]


class Work(dist.Work):
    """A collective. With no request, it is one that has already succeeded."""

    def __init__(self, request: Request | None, outputs: Tensors) -> None:
        super().__init__()
        self._request = request
        self._outputs = outputs
        self._future: Future[Tensors] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._request is not None:
            # To torch, zero means no limit.
            self._request.wait(timeout.total_seconds() if timeout else None)
            if self._future is not None and not completions.on_own_thread():
                self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._request is None or self._request.poll()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Error | None:
        return self._request.error if self._request is not None and self._request.poll() else None

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def get_future(self) -> Future[Tensors]:
        if self._future is None:
            inner: Future[Tensors] = Future()
            if self._request is None:
                inner.set_result(self._outputs)
            else:
                completions.watch(self._request, functools.partial(_resolve, inner, self._request, self._outputs))
            # C++ takes a future completed by set_exception for a success whose value is the exception, and DDP then
            # crashes. A callback that raises makes a future that has truly failed.
            self._future = inner.then(Future.wait)
        return self._future


def _resolve(future: Future[Tensors], request: Request, outputs: Tensors) -> None:
    try:
        request.wait()
    except Error as failure:
        future.set_exception(failure)  # type: ignore[arg-type]
    else:
        future.set_result(outputs)
