"""How start-up, a barrier and a small round grow with the job's size. The workers are threads of one process."""

import resource
import secrets
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import gradwire as gw
from benchmarks.jobs import BenchmarkError
from benchmarks.report import Report, Settings
from gradwire.bench import format_seconds, format_table

MEASURES = ("start-up", "barrier", "pushpull of 4 KiB")


def mean_seconds(call: Callable[[], object], calls: int) -> float:
    call()  # Links open on first use.
    started = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - started) / calls


def run_job(workers: int, calls: int) -> list[float]:
    """Returns the slowest worker's seconds for each measure."""
    together, token = threading.Barrier(workers), secrets.token_hex(16)

    def work(rank: int, rendezvous: str) -> list[float]:
        together.wait()
        started = time.perf_counter()
        with gw.create(
            "dist_sync", rank=rank, num_workers=workers, num_servers=0, rendezvous=rendezvous, token=token, timeout=120
        ) as kv:
            joining = time.perf_counter() - started
            value, total = np.full(1024, rank, np.float32), np.zeros(1024, np.float32)
            kv.init(0, value)
            seconds = [
                joining,
                mean_seconds(kv.barrier, calls),
                mean_seconds(lambda: kv.pushpull(0, value, total), calls),
            ]
        if (total != sum(range(workers))).any():
            raise BenchmarkError(f"rank {rank} of {workers} got a wrong sum")
        return seconds

    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, ThreadPoolExecutor(workers) as threads:
        try:
            results = list(threads.map(work, range(workers), [f"file://{folder}/job"] * workers))
        finally:
            gw.shutdown()
    return [max(column) for column in zip(*results, strict=True)]


def run(settings: Settings) -> Report:
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    sizes, repeats, calls = ((8, 64), 1, 3) if settings.quick else ((8, 16, 32, 64), 7, 50)
    runs: dict[int, list[list[float]]] = {workers: [] for workers in sizes}
    for _ in range(repeats):
        for workers in sizes:
            runs[workers].append(run_job(workers, calls))
    medians = {size: [statistics.median(column) for column in zip(*runs[size], strict=True)] for size in sizes}
    rows = [["workers", *MEASURES]]
    for workers, seconds in medians.items():
        pairs = zip(seconds, medians[sizes[0]], strict=True)
        rows.append([str(workers), *(f"{format_seconds(own)} ({own / least:.1f}x)" for own, least in pairs)])
    records = [{"workers": size, **dict(zip(MEASURES, medians[size], strict=True))} for size in sizes]
    return Report(format_table(rows), records)
