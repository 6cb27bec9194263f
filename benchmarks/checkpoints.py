"""A blocking save, the pause of one in the background, and the bytes of an incremental one.

The checkpoints go to the temporary folder, so TMPDIR chooses the disk.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_table

DIM, BATCH, SERVERS = 64, 4096, 2
# Each has its unit, and the value that it should stay under.
MEASURES = {
    "a full save": ("MiB", None),
    "save": ("ms", None),
    "pause": ("ms", None),
    "stall": ("ms", None),
    "pause and stall, of save": ("%", 20),
    "a usual step": ("ms", None),
    "a step while it is written": ("ms", None),
    "pause and loss, of save": ("%", None),
    "a delta of 1% of the rows, of a full save": ("%", 5),
    "that incremental save": ("ms", None),
    "peak memory added by save": ("MiB", None),
    "peak memory added by save_async": ("MiB", None),
}


def run(settings: Settings) -> Report:
    height, turns = (50_000, 1) if settings.quick else (1_000_000, 5)
    taken = {kind: measure(kind, height, turns, settings.workers) for kind in ("table", "dense")}
    rows = [["", *taken]]
    records: list[dict[str, Any]] = []
    for name, (unit, target) in MEASURES.items():
        rows.append([name])
        for kind, figures in taken.items():
            record = {"name": kind, "measure": name, "value": figures[name], "unit": unit}
            cell = f"{figures[name]:.1f} {unit}"
            if target is not None:
                record |= {"target": target, "met": (met := settings.judge(figures[name] < target))}
                cell += f" ({format_target(f'under {target}', met)})"
            rows[-1].append(cell)
            records.append(record)
    legend = (
        "The pause is the call of save_async. The stall is what the slowest step during the save took over a usual\n"
        "one, and the loss is what all those steps did. Memory is resident, and summed over the job's processes."
    )
    return Report(
        f"{height:,} rows of {DIM} under Adagrad, on {SERVERS} servers.\n{format_table(rows)}\n{legend}", records
    )


def measure(kind: str, height: int, turns: int, workers: int) -> dict[str, float]:
    """Gives each of the MEASURES."""
    command = jobs.launched_module(workers, __name__, kind, str(height), servers=SERVERS)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, jobs.start({kind: command}, workers) as started:
        job, taken = started[kind], []
        peaks: list[int] = []
        for _ in range(turns):
            job.ask("time_steps", folder)
            with added_memory(job, peaks):
                blocking = job.seconds("save", folder)
            with added_memory(job, peaks):
                taken.append((blocking, *map(max, zip(*job.ask("overlap", folder), strict=True))))
        job.ask("save", folder)
        full = size_of(folder)
        incremental = job.seconds("change", folder)
        if not all(job.ask("check", folder)):
            raise jobs.BenchmarkError(f"the {kind} key did not load as it was saved")
        delta = size_of(folder) - full
    blocking, pause, stall, loss, usual, during = (1000 * statistics.median(each) for each in zip(*taken, strict=True))
    return {
        "a full save": full / MIB,
        "save": blocking,
        "pause": pause,
        "stall": stall,
        "pause and stall, of save": 100 * (pause + stall) / blocking,
        "a usual step": usual,
        "a step while it is written": during,
        "pause and loss, of save": 100 * (pause + loss) / blocking,
        "a delta of 1% of the rows, of a full save": 100 * delta / full,
        "that incremental save": 1000 * incremental,
        "peak memory added by save": max(peaks[::2]) / MIB,
        "peak memory added by save_async": max(peaks[1::2]) / MIB,
    }


def processes_of(job: jobs.Job) -> list[int]:
    """The launcher's descendants."""
    found = [job.pid]
    for pid in found:
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            found.extend(map(int, listing.read_text().split()))
    return found[1:]


@contextlib.contextmanager
def added_memory(job: jobs.Job, peaks: list[int]) -> Iterator[None]:
    processes = processes_of(job)
    for pid in processes:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets VmHWM, the peak, to the present figure.
    before = sum(jobs.proc_bytes(f"{pid}/status", "VmRSS") for pid in processes)
    yield
    peaks.append(sum(jobs.proc_bytes(f"{pid}/status", "VmHWM") for pid in processes) - before)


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
        self.usual = 0.0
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

    def step_and_poll(self, saving: gw.Handle[None] | None) -> bool:
        """Reports whether the save is still being written, on which the workers must agree."""
        self.step()
        return bool(self.kv.allreduce(np.array([saving is not None and not saving.done()], np.int32))[0])

    def time_steps(self, _: str) -> None:
        """The first steps are left out, since they grow the heaps."""
        self.usual = statistics.mean([timed(lambda: self.step_and_poll(None)) for _ in range(60)][20:])

    def overlap(self, folder: str) -> tuple[float, ...]:
        """The seconds of the pause, the stall, the loss, a usual step and a step during the save."""
        usual = self.usual
        self.kv.barrier()
        times = [time.perf_counter()]
        saving, writing = self.kv.save_async(folder), True
        times.append(time.perf_counter())
        while writing:
            writing = self.step_and_poll(saving)
            times.append(time.perf_counter())
        saving.wait()
        pause, *steps = np.diff(times).tolist()
        return pause, max(0, max(steps) - usual), sum(steps) - usual * len(steps), usual, statistics.mean(steps)

    def change(self, folder: str) -> float:
        self.push(np.arange(0, self.height, 100))
        self.kv.barrier()
        return timed(lambda: self.kv.save(folder, incremental=True))

    def check(self, folder: str) -> bool:
        ids = np.arange(0, self.height, 50)
        saved = self.kv.row_sparse_pull("rows", ids)
        self.push(ids)
        self.kv.load(folder)
        return bool(np.array_equal(self.kv.row_sparse_pull("rows", ids), saved))


if __name__ == "__main__":
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    jobs.serve(lambda name, folder: getattr(worker, name)(folder))
