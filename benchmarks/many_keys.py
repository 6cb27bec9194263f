"""A job's time and memory with a million small keys under Adam, beside a tenth as many."""

import sys
import tempfile
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.checkpoints import processes_of, timed
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, format_table

ELEMENTS, KEYS_A_CALL, RATE = 4, 1000, 0.5
PHASES = ("init", "step", "save", "load")


def run(settings: Settings) -> Report:
    most = 10_000 if settings.quick else 1_000_000
    rows = [["keys", *PHASES, "peaks of all processes after the step", "after the load"]]
    records: list[dict[str, Any]] = []
    for count in (most // 10, most):
        figures = measure(count, settings.workers)
        rows.append([f"{count:,}", *(f"{value:.1f} {unit}" for _, value, unit in figures)])
        records += [{"name": f"{count} keys", "measure": m, "value": v, "unit": unit} for m, v, unit in figures]
    return Report(f"Keys of {ELEMENTS} floats, on 1 server.\n{format_table(rows)}", records)


def measure(count: int, workers: int) -> list[tuple[str, float, str]]:
    command = jobs.launched_module(workers, __name__, str(count), servers=1)
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, jobs.start({"keys": command}, workers) as started:
        job, times, peaks = started["keys"], [], []
        for phase in PHASES:
            if phase == "load":
                job.ask("step", folder)  # for the load to undo
            times.append((phase, job.seconds(phase, folder), "s"))
            if phase in ("step", "load"):
                peak = sum(jobs.proc_bytes(f"{pid}/status", "VmHWM") for pid in processes_of(job))
                peaks.append((f"peak after the {phase}", peak / MIB, "MiB"))
        job.ask("check", folder)
    return times + peaks


class Worker:
    def __init__(self, count: int) -> None:
        self.kv = gw.create("dist_sync")
        self.calls = [list(range(first, first + KEYS_A_CALL)) for first in range(0, count, KEYS_A_CALL)]
        self.kv.set_optimizer(gw.optim.Adam(lr=RATE))

    @staticmethod
    def first_values(keys: list[int]) -> Any:
        return np.repeat(np.array(keys, np.float32)[:, None], ELEMENTS, axis=1)

    def init(self, _: str) -> None:
        for keys in self.calls:
            self.kv.init(keys, list(self.first_values(keys)))

    def step(self, _: str) -> None:
        for keys in self.calls:
            self.kv.pushpull(keys, list(np.ones((len(keys), ELEMENTS), np.float32)))

    def save(self, folder: str) -> None:
        self.kv.save(folder)

    def load(self, folder: str) -> None:
        self.kv.load(folder)

    def check(self, _: str) -> None:
        """Adam's first step is its rate."""
        for keys in self.calls:
            pulled = np.empty((len(keys), ELEMENTS), np.float32)
            self.kv.pull(keys, list(pulled))
            if not np.allclose(pulled, self.first_values(keys) - RATE, rtol=0, atol=0.01):
                raise jobs.BenchmarkError(f"the keys from {keys[0]} did not load as they were saved")


if __name__ == "__main__":
    worker = Worker(int(sys.argv[1]))
    jobs.serve(lambda name, folder: timed(lambda: getattr(worker, name)(folder)))
