"""Times contenders in turn, so that a noisy moment falls on all of them alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from benchmarks.jobs import Job
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import QUICK_SIZES, SIZES, Timing, calls_per_batch, format_size, format_table

FLOOR = "memory copy"

# Makes that many calls back to back, and returns the mean seconds of one.
Contender = Callable[[int], float]


def take_turns(contenders: Mapping[str, Contender], calls: int, settings: Settings) -> dict[str, Timing]:
    rounds, batches = (1, 2) if settings.quick else (8, 3)
    first = {name: measure(1) for name, measure in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    for _ in range(rounds):
        for name in names:
            # Not counted: the last contender has emptied the caches.
            contenders[name](calls)
            samples[name] += [contenders[name](calls) for _ in range(batches)]
        names.append(names.pop(0))
    return {name: Timing.of(first[name], samples[name]) for name in contenders}


def memory_copy(size: int) -> Contender:
    """One copy on one core. Every worker must at least read its tensor and write the result."""
    source, destination = np.ones(size, np.uint8).data, np.ones(size, np.uint8).data

    def measure(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            destination[:] = source
        return (time.perf_counter() - started) / calls

    return measure


def compare_allreduce(
    jobs: Mapping[str, Job], peer: str, targets: Mapping[tuple[str, int], float], settings: Settings
) -> Report:
    """The jobs answer (bytes, calls). A target is the least speed-up over the peer, for a job's name and a size."""
    rows = [["size", "", *Timing.HEADINGS, "GB/s", f"speed vs {peer}", "target"]]
    records: list[dict[str, Any]] = []
    for size in QUICK_SIZES if settings.quick else SIZES:
        contenders: dict[str, Contender] = {name: partial(job.seconds, size) for name, job in jobs.items()}
        contenders[FLOOR] = memory_copy(size)
        timings = take_turns(contenders, calls_per_batch(size, settings.workers), settings)
        for name, timing in timings.items():
            speedup = timings[peer].median / timing.median
            target = targets.get((name, size))
            met = settings.judge(speedup >= target) if target else None
            rate, ratio = f"{size / timing.median / 1e9:.2f}", "" if name in (peer, FLOOR) else f"{speedup:.2f}x"
            goal = format_target(f"{target:g}x", met) if target else ""
            rows.append([format_size(size), name, *timing.cells(), rate, ratio, goal])
            records.append(
                {
                    "name": name,
                    "bytes": size,
                    "seconds": asdict(timing),
                    "speedup": speedup,
                    "target": target,
                    "met": met,
                }
            )
    return Report(format_table(rows), records)
