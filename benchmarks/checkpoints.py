"""A blocking save, the pause of one in the background, and the bytes of an incremental one.

The checkpoints go to the temporary folder, so TMPDIR chooses the disk.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_table

DIM, BATCH, SERVERS = 64, 4096, 2


def run(settings: Settings) -> Report:
    height, turns = (50_000, 1) if settings.quick else (1_000_000, 5)
    rows = [["", "full save", "blocking", "pause", "stall", "of blocking", "1% changed", "of full"]]
    records: list[dict[str, Any]] = []
    for kind in ("table", "dense"):
        blocking, pause, stall, full, delta = measure(kind, height, turns, settings.workers)
        shares = {"pause": ((pause + stall) / blocking, 0.2), "incremental bytes": (delta / full, 0.05)}
        judged = []
        for name, (share, target) in shares.items():
            met = settings.judge(share < target)
            judged.append(f"{share:.1%} ({format_target(f'under {target:.0%}', met)})")
            records.append({"name": kind, "measure": name, "value": share, "unit": "", "target": target, "met": met})
        times = [f"{seconds * 1000:.1f} ms" for seconds in (blocking, pause, stall)]
        rows.append([kind, f"{full / MIB:.0f} MiB", *times, judged[0], f"{delta / MIB:.1f} MiB", judged[1]])
    legend = (
        "The pause is the call of save_async. The stall is what the slowest step during the save took over a usual one."
    )
    return Report(
        f"{height:,} rows of {DIM} under Adagrad, on {SERVERS} servers.\n{format_table(rows)}\n{legend}", records
    )


def measure(kind: str, height: int, turns: int, workers: int) -> tuple[float, ...]:
    """The seconds of a blocking save, a pause and a stall, and the bytes of a full save and a delta."""
    command = jobs.launched_module(workers, __name__, kind, str(height), servers=SERVERS)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, jobs.start({kind: command}, workers) as started:
        job, taken = started[kind], []
        for _ in range(turns):
            blocking = job.seconds("save", folder)
            taken.append((blocking, *map(max, zip(*job.ask("overlap", folder), strict=True))))
        job.ask("save", folder)
        full = size_of(folder)
        job.ask("change", folder)
        if not all(job.ask("check", folder)):
            raise jobs.BenchmarkError(f"the {kind} key did not load as it was saved")
        return *map(statistics.median, zip(*taken, strict=True)), full, size_of(folder) - full


def size_of(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).iterdir())


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


class Worker:
    def __init__(self, kind: str, height: int) -> None:
        self.kv, self.height = gw.create("dist_sync"), height
        self.random = np.random.default_rng(self.kv.rank)
        self.gradient = np.ones((BATCH, DIM), np.float32)
        if kind == "table":
            self.kv.init_table("rows", DIM)
        else:
            self.kv.init("rows", np.zeros((height, DIM), np.float32))
        self.kv.set_optimizer(gw.optim.Adagrad(lr=0.1))
        self.push(np.arange(height))

    def push(self, ids: Any) -> None:
        for first in range(0, len(ids), BATCH):
            batch = ids[first : first + BATCH]
            self.kv.row_sparse_push("rows", batch, self.gradient[: len(batch)])

    def step(self) -> None:
        ids = self.random.integers(self.height, size=BATCH)
        self.push(ids)
        self.kv.row_sparse_pull("rows", ids)

    def save(self, folder: str) -> float:
        self.kv.barrier()
        return timed(lambda: self.kv.save(folder))

    def overlap(self, folder: str) -> tuple[float, float]:
        usual = statistics.median(timed(self.step) for _ in range(20))
        self.kv.barrier()
        began = time.perf_counter()
        saving = self.kv.save_async(folder)
        pause, slowest = time.perf_counter() - began, timed(self.step)
        while self.kv.allreduce(np.array([not saving.done()], np.int32))[0]:
            slowest = max(slowest, timed(self.step))
        saving.wait()
        return pause, max(0, slowest - usual)

    def change(self, folder: str) -> None:
        self.push(np.arange(0, self.height, 100))
        self.kv.save(folder, incremental=True)

    def check(self, folder: str) -> bool:
        ids = np.arange(0, self.height, 50)
        saved = self.kv.row_sparse_pull("rows", ids)
        self.push(ids)
        self.kv.load(folder)
        return bool(np.array_equal(self.kv.row_sparse_pull("rows", ids), saved))


if __name__ == "__main__":
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    jobs.serve(lambda name, folder: getattr(worker, name)(folder))
