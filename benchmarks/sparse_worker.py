"""A worker of the sparse section. It trains one key's rows with Adagrad, and checks them against NumPy."""

import importlib
import itertools
import sys
import time
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import gradwire as gw
from benchmarks import jobs
from benchmarks.mxnet_jobs import import_mxnet

BATCH_IDS, COLUMNS, ZIPF_EXPONENT = 4096, 64, 1.05
LEARNING_RATE = 0.1
KEY = 0

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

_FILL_ROWS = 50_000
# A prime, so multiplying by it permutes the rows of any height below it.
SCATTER = 2_654_435_761
# Odd, so multiplying by it spreads the rows over all of int64 with no collision.
SPREAD = 0x5851F42D4C957F2D
# A row's gradient is one number times this, so the reference needs one number a row.
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), COLUMNS)


def zipf_batch(height: int, rank: int, step: int) -> tuple[Ids, Floats]:
    """Row numbers, with the popular ones scattered, and a gradient for each."""
    random, power = np.random.default_rng([rank, step]), 1 - ZIPF_EXPONENT
    popularity = (1 + random.random(BATCH_IDS) * ((height + 1) ** power - 1)) ** (1 / power)
    gradients = (random.integers(1, 9, BATCH_IDS) / 8).astype(np.float32)
    return popularity.astype(np.int64) * SCATTER % height, gradients


def summed(rows: Ids, gradients: Floats) -> tuple[Ids, Floats]:
    unique, positions = np.unique(rows, return_inverse=True)
    return unique, np.bincount(positions, gradients).astype(np.float32)


class Client(Protocol):
    store: Any

    def prepare(self, rows: Ids, gradients: Floats) -> tuple[Any, Any]:
        """The ids and the gradient, as a training loop would hold them."""

    def pull(self, ids: Any) -> None:
        """Returns once the rows can be read."""

    def push(self, ids: Any, gradient: Any) -> None: ...

    def pulled(self, rows: Ids) -> Any:
        """What the last pull gave for these, its rows."""

    def barrier(self) -> None: ...


class OwnClient:
    """Passes a row for every id, repeats included, and gets one back for each."""

    def __init__(self, kind: str, height: int, columns: int = COLUMNS, spread: int = SPREAD, **options: Any) -> None:
        self.store = gw.create("dist_sync")
        self._spread = spread if kind == "table" else 1
        self._signs = _SIGNS[:columns]
        self._out = np.zeros((BATCH_IDS, columns), np.float32)
        self.store.set_optimizer(gw.optim.Adagrad(LEARNING_RATE))
        if kind == "table":
            self.store.init_table(KEY, columns, **options)
        else:
            self.store.init(KEY, np.zeros((height, columns), np.float32))

    def prepare(self, rows: Ids, gradients: Floats) -> tuple[Any, Any]:
        return rows * self._spread, np.outer(gradients, self._signs)

    def pull(self, ids: Any) -> None:
        self.store.row_sparse_pull(KEY, ids, self._out)

    def push(self, ids: Any, gradient: Any) -> None:
        self.store.row_sparse_push(KEY, ids, gradient)

    def pulled(self, rows: Ids) -> Any:
        return self._out

    def barrier(self) -> None:
        self.store.barrier()


class MXNetClient:
    """Pushes each row once, as the backward pass of an embedding leaves it."""

    def __init__(self, name: str, height: int) -> None:
        mx = importlib.import_module("mxnet")
        self.store, self._nd, self._shape = mx.kv.create(name), mx.nd, (height, COLUMNS)
        self._out = mx.nd.sparse.zeros("row_sparse", self._shape)
        self.store.set_optimizer(mx.optimizer.AdaGrad(learning_rate=LEARNING_RATE))
        self.store.init(KEY, self._sparse(np.arange(height), mx.nd.zeros(self._shape)))

    def prepare(self, rows: Ids, gradients: Floats) -> tuple[Any, Any]:
        unique, sums = summed(rows, gradients)
        return self._nd.array(rows, dtype=np.int64), self._sparse(unique, np.outer(sums, _SIGNS))

    def pull(self, ids: Any) -> None:
        self.store.row_sparse_pull(KEY, self._out, row_ids=ids)
        self._out.wait_to_read()

    def push(self, ids: Any, gradient: Any) -> None:
        self.store.push(KEY, gradient)

    def pulled(self, rows: Ids) -> Any:
        return self._out.data.asnumpy()[np.searchsorted(self._out.indices.asnumpy(), rows)]

    def barrier(self) -> None:
        self._nd.waitall()
        self.store._barrier()

    def _sparse(self, rows: Ids, values: Any) -> Any:
        return self._nd.sparse.row_sparse_array((values, rows), shape=self._shape)


class Worker:
    def __init__(self, client: Client, height: int, tolerance: float = 1e-4) -> None:
        self._tolerance = tolerance
        self._client, self._height, self._step = client, height, 0
        self._rank, self._size = client.store.rank, client.store.num_workers
        self._fill()
        self._weights = np.full(height, -LEARNING_RATE, np.float32)
        self._history = np.ones(height, np.float32)

    def answer(self, request: str, argument: Any) -> Any:
        return self._measure(argument) if request == "steps" else self._client.store.save(argument)

    def _fill(self) -> None:
        """Pushes every row once, so that all rows and their state exist and are resident."""
        for first in range(0, self._height, _FILL_ROWS):
            rows = np.array_split(np.arange(first, min(first + _FILL_ROWS, self._height)), self._size)[self._rank]
            self._client.push(*self._client.prepare(rows, np.ones(len(rows), np.float32)))
        self._client.barrier()

    def _measure(self, count: int) -> float:
        """Returns the mean seconds of a step: a push, then the pull of the next batch, which waits for its round."""
        client, steps = self._client, range(self._step, self._step + count)
        self._step += count
        batches = [zipf_batch(self._height, self._rank, step) for step in range(steps.start, steps.stop + 1)]
        prepared = [client.prepare(*batch) for batch in batches]
        client.barrier()
        started = time.perf_counter()
        for (ids, gradient), (next_ids, _) in itertools.pairwise(prepared):
            client.push(ids, gradient)
            client.pull(next_ids)
        seconds = time.perf_counter() - started
        client.barrier()
        self._check(steps, batches[-1][0])
        return seconds / count

    def _check(self, steps: range, last_rows: Ids) -> None:
        for step in steps:
            everyone = zip(*(zipf_batch(self._height, rank, step) for rank in range(self._size)), strict=True)
            rows, sums = summed(*map(np.concatenate, everyone))
            self._history[rows] += sums**2
            self._weights[rows] -= LEARNING_RATE * sums / np.sqrt(self._history[rows])
        pulled = self._client.pulled(last_rows)
        wanted = np.outer(self._weights[last_rows], _SIGNS[: pulled.shape[1]])
        if not np.allclose(pulled, wanted, self._tolerance, 0):
            raise jobs.BenchmarkError(f"{self._client.store.type} gave wrong rows after step {steps[-1]}")


def work(height: str, kind: str, native_port: str | None = None) -> None:
    """`kind` is "key", "table", or the name of an MXNet store."""
    if kind in ("key", "table"):
        client: Client = OwnClient(kind, int(height))
    else:
        import_mxnet(native_port)
        client = MXNetClient(kind, int(height))
    jobs.serve(Worker(client, int(height)).answer)


if __name__ == "__main__":
    work(*sys.argv[1:])
