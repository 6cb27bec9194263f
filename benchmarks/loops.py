"""A server's updates with 2 loops beside 1. feeder/ runs the server, and feeds it from memory."""

import json
import statistics
from typing import Any

from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import format_table

TARGET = 1.7
WORKS = {"dense": "Adam on 16 keys of 1 MiB", "rows": "Adagrad on 16,384 of 262,144 rows of 64"}


def run(settings: Settings) -> Report:
    steps, samples = (1, 1) if settings.quick else (32, 21)
    seconds = json.loads(jobs.run_go("feeder", f"-steps={steps}", f"-samples={samples}"))
    rows = [["a step", "1 loop", "2 loops", "speed", "target"]]
    records: list[dict[str, Any]] = []
    for name, work in WORKS.items():
        one, two = (statistics.median(seconds[f"{name} {loops}"]) for loops in (1, 2))
        met = settings.judge(one / two >= TARGET)
        times = [f"{each * 1000:.2f} ms" for each in (one, two)]
        rows.append([work, *times, f"{one / two:.2f}x", format_target(f"{TARGET}x", met)])
        records.append({"name": work, "seconds": [one, two], "speedup": one / two, "target": TARGET, "met": met})
    return Report(format_table(rows), records)
