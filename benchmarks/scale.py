"""How a job's costs grow with its size.

Up to 64 workers are threads of one process. Up to 1,024 members are nodes in 4 processes, with every link on loopback
TCP and encrypted, as it would be between hosts.
"""

import json
import resource
import secrets
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks.jobs import BenchmarkError, run_go
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import format_seconds, format_table

MEASURES = ("start-up", "barrier", "pushpull of 4 KiB")
MOST_SECONDS_TO_JOIN = 10
# Each is a node's greatest, over the job's life: its name in the program's output, and its unit.
GAUGES = {
    "memory, KiB": ("memory", 1024),
    "links": ("links", 1),
    "control messages": ("control_messages", 1),
    "control KiB": ("control_bytes", 1024),
}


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
    reports = [time_workers(settings), time_members(settings)]
    return Report("\n\n".join(each.text for each in reports), [record for each in reports for record in each.records])


def time_members(settings: Settings) -> Report:
    sizes = (32, 128) if settings.quick else (64, 256, 1024)
    columns: list[dict[str, float]] = []
    for size in sizes:
        output = run_go("members", f"-members={size}", GRADWIRE_TRANSPORT="tcp", GRADWIRE_ENCRYPTION="always")
        phases = json.loads(output)
        gauges = {title: max(phase[name] for phase in phases) / unit for title, (name, unit) in GAUGES.items()}
        columns.append({phase["phase"]: phase["seconds"] for phase in phases} | gauges)
    rows = [["members", *map(str, sizes)]]
    for title in columns[0]:
        cells = (f"{each[title]:.0f}" if title in GAUGES else format_seconds(each[title]) for each in columns)
        rows.append([f"a node's {title}" if title in GAUGES else title, *cells])
    smaller, largest = columns[-2:]
    growth, most_growth = max(largest[title] / smaller[title] for title in GAUGES), sizes[-1] / sizes[-2]
    quick, linear = settings.judge(largest["join"] < MOST_SECONDS_TO_JOIN), settings.judge(growth <= most_growth)
    summary = (
        f"{sizes[-1]} members joined in {largest['join']:.1f} s "
        f"({format_target(f'under {MOST_SECONDS_TO_JOIN} s', quick)}). From {sizes[-2]}, a node's costs grew "
        f"{growth:.1f}x at most ({format_target(f'at most {most_growth:g}x', linear)})."
    )
    records: list[dict[str, Any]] = [{"members": size, **each} for size, each in zip(sizes, columns, strict=True)]
    records.append({"name": "join", "seconds": largest["join"], "met": quick})
    records.append({"name": "growth", "growth": growth, "met": linear})
    return Report(f"{format_table(rows)}\n{summary}", records)


def time_workers(settings: Settings) -> Report:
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
