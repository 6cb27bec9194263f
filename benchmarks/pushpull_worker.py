"""A worker that times a pushpull of many keys, on gradwire's own store or on one of MXNet's, and checks each sum."""

import importlib
import sys
import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.mxnet_jobs import import_mxnet

# Whether one call takes all the keys. MXNet's Trainer and Module make a call for each.
STYLES = {"one call": True, "a call each": False}


class Worker(ABC):
    def __init__(self, store: Any) -> None:
        self._store = store
        self._keys: dict[tuple[int, int], list[int]] = {}
        self._round = 0

    @abstractmethod
    def _full(self, size: int, value: int) -> Any: ...

    @abstractmethod
    def _read(self, array: Any) -> Any: ...

    @abstractmethod
    def _barrier(self) -> None: ...

    @abstractmethod
    def _pushpull(self, keys: list[int], values: list[Any], listed: bool) -> None:
        """Starts every key before it waits for any, and returns once all the sums are in place."""

    def measure(self, count: int, size: int, listed: bool, calls: int) -> float:
        """Returns the mean seconds of a pushpull of every key."""
        if (count, size) not in self._keys:
            first = sum(map(len, self._keys.values()))
            self._keys[count, size] = list(range(first, first + count))
            self._store.init(self._keys[count, size], [self._full(size, 0)] * count)
        return sum(self._exchange(self._keys[count, size], size, listed) for _ in range(calls)) / calls

    def _exchange(self, keys: list[int], size: int, listed: bool) -> float:
        # Every key and round has its own sum, so a stale or misplaced result shows.
        self._round += 1
        rank, total = self._store.rank, sum(range(self._store.num_workers + 1))
        values = [self._full(size, (rank + 1) * (key + self._round)) for key in keys]
        self._barrier()
        started = time.perf_counter()
        self._pushpull(keys, values, listed)
        seconds = time.perf_counter() - started
        self._barrier()
        for key, value in zip(keys, values, strict=True):
            if (self._read(value) != total * (key + self._round)).any():
                raise jobs.BenchmarkError(f"{self._store.type} gave a wrong sum for key {key}")
        return seconds


class NumPyWorker(Worker):
    def _full(self, size: int, value: int) -> Any:
        return np.full(size // 4, value, np.float32)

    def _read(self, array: Any) -> Any:
        return array

    def _barrier(self) -> None:
        self._store.barrier()

    def _pushpull(self, keys: list[int], values: list[Any], listed: bool) -> None:
        if listed:
            self._store.pushpull(keys, values)
            return
        pairs = zip(keys, values, strict=True)
        for handle in [self._store.pushpull_async(key, value, priority=-key) for key, value in pairs]:
            handle.wait()


class MXNetWorker(Worker):
    def __init__(self, name: str, native_port: str | None = None) -> None:
        import_mxnet(native_port)
        mx = importlib.import_module("mxnet")
        super().__init__(mx.kv.create(name))
        self._nd = mx.nd

    def _full(self, size: int, value: int) -> Any:
        return self._nd.full((size // 4,), value)

    def _read(self, array: Any) -> Any:
        return array.asnumpy()

    def _barrier(self) -> None:
        self._nd.waitall()
        self._store._barrier()

    def _pushpull(self, keys: list[int], values: list[Any], listed: bool) -> None:
        if listed:
            self._store.pushpull(keys, values)
        else:
            for key, value in zip(keys, values, strict=True):
                self._store.pushpull(key, value, priority=-key)
        self._nd.waitall()


if __name__ == "__main__":
    jobs.serve((MXNetWorker(*sys.argv[1:]) if sys.argv[1:] else NumPyWorker(gw.create("dist_sync"))).measure)
