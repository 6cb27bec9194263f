"""Runs a call that takes several collectives, each of which needs the last one's result, behind one handle."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Generator
from typing import TypeVar

from torch import Tensor

from gradwire._binding import cuda
from gradwire._binding.completion import completions
from gradwire._binding.requests import Request
from gradwire.torch._common.collectives import Handle

T = TypeVar("T")

# It yields each request that it must wait for.
Stages = Generator[Request, None, T]

# On the completion thread, watching a request would block, and ranks may finish their calls in different orders.
_relay = concurrent.futures.ThreadPoolExecutor(1, "gradwire-stages")


def after(request: Request, callback: Callable[[], None]) -> None:
    """Calls `callback`, which must not raise or start a wait, once the request has settled. Any thread may call it."""
    _relay.submit(completions.watch, request, callback)


def run(stages: Stages[T], tensor: Tensor) -> Handle[T]:
    """The first stage starts here, and raises here. The others go on whether or not the handle is awaited."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    streams = cuda.current_streams([tensor])
    requests = [next(stages)]

    def advance() -> None:
        try:
            with cuda.using(streams):
                requests[0].wait()
                requests[0] = next(stages)
            after(requests[0], advance)
        except StopIteration as end:
            outcome.set_result(end.value)
        except Exception as failure:
            outcome.set_exception(failure)

    def wait() -> T:
        result = outcome.result()
        requests[0].wait()  # This thread's CUDA streams must follow the output too.
        return result

    after(requests[0], advance)
    return Handle(outcome.done, wait)
