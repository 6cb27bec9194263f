"""The least that an all-reduce must do: every worker, at the same time, reads its tensor and writes it back."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from benchmarks import jobs

NAME = "one pass in place"
# Long enough for every worker to have woken.
_NOTICE_SECONDS = 0.005


@contextlib.contextmanager
def start(workers: int, cores: int | None = None) -> Iterator[Callable[[int, int], float]]:
    """Yields what times so many passes over so many bytes, and returns the mean seconds of one."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    commands = [[sys.executable, "-m", __name__, str(allowed[rank % len(allowed)])] for rank in range(workers)]
    with jobs.start_by_hand({NAME: commands}, workers) as started:
        yield lambda size, calls: started[NAME].seconds(size, calls, time.monotonic() + _NOTICE_SECONDS)


@functools.lru_cache(maxsize=1)
def _tensor(size: int) -> NDArray[np.float32]:
    # Not zeros, which some memory moves faster.
    return np.arange(size // 4, dtype=np.float32)


def _measure(size: int, calls: int, begin: float) -> float:
    tensor = _tensor(size)
    while time.monotonic() < begin:
        os.sched_yield()
    for _ in range(calls):
        np.negative(tensor, out=tensor)
    return (time.monotonic() - begin) / calls


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[1])])
    jobs.serve(_measure)
