"""The writer of live_rows: it fills a table, or Redis if it is given a port, and then changes rows at a set pace."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

import gradwire as gw
from benchmarks import jobs

KEY = "rows"
COLUMNS = 64
PUSHED_IDS = 4096

Rows = npt.NDArray[np.float32]
Step = Callable[[Any], None]


def values_of(ids: Any) -> Rows:
    """The first values: whole numbers, which stay exact as steps add to them."""
    rows: Rows = ids.astype(np.float32)[:, None] * 2 + np.arange(COLUMNS, dtype=np.float32)
    return rows


def redis_names(ids: Any) -> list[bytes]:
    """The bytes of each id, which is the quickest way to name them."""
    names: list[bytes] = ids.view("V8").tolist()
    return names


def batches_of(height: int) -> list[Any]:
    return np.array_split(np.arange(height), -(-height // PUSHED_IDS))


def fill_table(kv: gw.Store, height: int) -> Step:
    kv.init_table(KEY, COLUMNS)
    kv.set_optimizer(gw.optim.SGD(lr=1.0))
    for ids in batches_of(height):
        kv.set_rows(KEY, ids, values_of(ids))
    gradient = np.full((PUSHED_IDS, COLUMNS), -1, np.float32)

    def step(ids: Any) -> None:
        kv.row_sparse_push(KEY, ids, gradient)

    return step


def fill_redis(port: int, height: int) -> Step:
    import redis

    client = redis.Redis("127.0.0.1", port)

    def write(ids: Any, rows: Rows) -> None:
        client.mset(dict(zip(redis_names(ids), rows.view(f"V{4 * COLUMNS}").ravel().tolist(), strict=True)))

    for ids in batches_of(height):
        write(ids, values_of(ids))
    return lambda ids: write(ids, values_of(ids) + 1)


class Writer:
    def __init__(self, step: Step, height: int) -> None:
        self._step = step
        self._height = height
        self._random = np.random.default_rng(1)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._pace = 0.0

    def answer(self, request: str, pace: float = 0) -> float:
        """The answer to "stop" is the steps a second that it made."""
        if request == "start" and pace:
            self._stopping.clear()
            self._pace = -1.0
            self._thread = threading.Thread(target=self._train, args=(pace,))
            self._thread.start()
        elif self._thread:
            self._stopping.set()
            self._thread.join()
            self._thread = None
            if self._pace < 0:
                raise jobs.BenchmarkError("a step failed")
            return self._pace
        return 0

    def _train(self, pace: float) -> None:
        began, steps = time.monotonic(), 0
        while not self._stopping.wait(began + steps / pace - time.monotonic()):
            self._step(self._random.integers(self._height, size=PUSHED_IDS))
            steps += 1
        self._pace = steps / max(time.monotonic() - began, max(steps, 1) / pace)


def main() -> None:
    height, *port = map(int, sys.argv[1:])
    if port:
        jobs.serve(Writer(fill_redis(port[0], height), height).answer)
        return
    with gw.create("dist_sync") as kv:
        jobs.serve(Writer(fill_table(kv, height), height).answer)


if __name__ == "__main__":
    main()
