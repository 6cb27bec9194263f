"""`gradwire bench`: how fast the job that this process belongs to moves float32 tensors. It needs only NumPy.

measure_ddp and the benchmarks share its timings and tables.
"""

import argparse
import json
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gradwire as gw

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = (4 * KIB, 64 * KIB, MIB, 16 * MIB, 100 * MIB)
QUICK_SIZES = (4 * KIB, MIB)

_UNITS = {"GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1}
_ELEMENT_BYTES = 4
_BATCH_BYTES = 32 * MIB
# A prime, so that a chunk which lands in the wrong place does not hold the right values.
_PATTERN_PERIOD = 251
# For 16-bit types, whose sums are exact only while they are small.
_SHORT_PATTERN_PERIOD = 31
_BLOCK_ELEMENTS = 1 << 16


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])(?:iB)?|B)?", text, re.IGNORECASE | re.ASCII)
    size = int(match[1]) * (_UNITS[f"{match[2].upper()}iB"] if match[2] else 1) if match else 0
    if size == 0 or size % _ELEMENT_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid; use a multiple of 4 bytes, such as 4096 or 16MiB")
    return size


def format_size(size: int) -> str:
    return next(f"{size // factor} {unit}" for unit, factor in _UNITS.items() if size % factor == 0)


def format_seconds(seconds: float) -> str:
    factor, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    value = seconds * factor
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


@dataclass(frozen=True)
class Timing:
    """Seconds per call. The first call is kept out of the quartiles, since it pays for setting up."""

    first: float
    lower_quartile: float
    median: float
    upper_quartile: float
    samples: int

    HEADINGS = ("median", "middle half", "first call")

    @staticmethod
    def of(first: float, samples: Sequence[float]) -> "Timing":
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(first, lower, median, upper, len(samples))

    def cells(self) -> list[str]:
        spread = f"{format_seconds(self.lower_quartile)} to {format_seconds(self.upper_quartile)}"
        return [format_seconds(self.median), spread, format_seconds(self.first)]


def calls_per_batch(size: int, num_workers: int) -> int:
    """Enough calls to outweigh the barrier before them, but too few for repeated sums to overflow float32."""
    return max(1, min(_BATCH_BYTES // size, int(100 / math.log2(max(2, num_workers)))))


class Workload:
    """A buffer that workers sum in place, again and again, so that the result depends on every call."""

    def __init__(self, size: int, rank: int, num_workers: int, dtype: str = "float32") -> None:
        self.buffer: NDArray[Any] = np.zeros(size // np.dtype(dtype).itemsize, dtype)
        self._short = self.buffer.itemsize < _ELEMENT_BYTES
        period = _SHORT_PATTERN_PERIOD if self._short else _PATTERN_PERIOD
        # One block, which the buffer repeats.
        self._pattern = np.tile(
            np.arange(period, dtype=np.float32), min(self.buffer.size, _BLOCK_ELEMENTS) // period + 1
        )
        self._rank = rank
        self._num_workers = num_workers

    def time(self, calls: int, add_up: Callable[[], object], barrier: Callable[[], object]) -> float:
        """Returns the mean seconds of back-to-back calls of `add_up`, having checked every element."""
        for _, block, values in self._blocks(self._pattern + (self._rank + 1)):
            block[:] = values
        barrier()
        started = time.perf_counter()
        for _ in range(calls):
            add_up()
        seconds = time.perf_counter() - started
        # A worker that began to check would take a core from one that is still being timed.
        barrier()
        self._check(calls)
        return seconds / calls

    def _blocks(self, pattern: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """Each block's start and elements, and as much of the pattern in the same type."""
        pattern = pattern.astype(self.buffer.dtype)
        for start in range(0, self.buffer.size, pattern.size):
            block = self.buffer[start : start + pattern.size]
            yield start, block, pattern[: block.size]

    def _check(self, calls: int) -> None:
        workers = self._num_workers
        # Sums of a power of two of equal values are exact.
        exact = workers.bit_count() == 1 and not (self._short and workers > 4)
        tolerance = 0 if exact else 0.05 if self._short else 1e-4
        expected = (self._pattern + np.float32((workers + 1) / 2)) * np.float32(float(workers) ** calls)
        for start, found, wanted in self._blocks(expected):
            if np.array_equal(found.view(np.uint16), wanted.view(np.uint16)):
                continue
            if not np.allclose(found.astype(np.float32), wanted.astype(np.float32), rtol=tolerance, atol=0):
                raise gw.Error(
                    f"rank {self._rank} got a wrong sum of {format_size(self.buffer.nbytes)}, "
                    f"among the {found.size} elements from {start} on"
                )


def _measure(store: gw.Store, operation: str, size: int, batches: int) -> Timing:
    workload = Workload(size, store.rank, store.num_workers)
    buffer, key = workload.buffer, f"bench/{size}"
    if operation == "pushpull":
        store.init(key, buffer)
    add_up = (lambda: store.pushpull(key, buffer)) if operation == "pushpull" else (lambda: store.allreduce(buffer))
    counts = [1] + [calls_per_batch(size, store.num_workers)] * batches
    seconds = np.array([workload.time(calls, add_up, store.barrier) for calls in counts])
    # A sum is done when its slowest worker has it.
    store.allreduce(seconds, op="max")
    return Timing.of(float(seconds[0]), seconds[1:].tolist())


def run(store: gw.Store, sizes: Sequence[int], quick: bool, as_json: bool) -> None:
    """Every worker calls this, and rank 0 prints."""
    results = [
        (operation, size, _measure(store, operation, size, batches=3 if quick else 15))
        for operation in ("allreduce", "pushpull")
        for size in sizes
    ]
    if store.rank != 0:
        return
    build = gw.build_info()
    transports = sorted(set(store.stats()["links"].values()))
    if as_json:
        job = {"num_workers": store.num_workers, "num_servers": store.num_servers, "transports": transports}
        records = [{"operation": name, "bytes": size, "seconds": asdict(timing)} for name, size, timing in results]
        print(json.dumps({"build": build, **job, "results": records}))
        return
    print(f"gradwire {build['version']}, kernels: {build['kernels']}, transports: {', '.join(transports) or 'none'}")
    print(f"{store.num_workers} workers, {store.num_servers} dedicated servers, float32, every result checked\n")
    rows = [
        [operation, format_size(size), *timing.cells(), f"{size / timing.median / 1e9:.2f}"]
        for operation, size, timing in results
    ]
    print(format_table([["operation", "size", *Timing.HEADINGS, "GB/s"], *rows]))
