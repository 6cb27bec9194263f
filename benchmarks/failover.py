"""How long training stands still when a server or the scheduler is killed."""

import os
import signal
import statistics
import threading
import time
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_seconds, format_size, format_table

KEYS, KEY_BYTES, SERVERS = 4, MIB, 3
# The most seconds that training may stand still.
TARGETS = {"server 1": 1.0, "scheduler 0": 2.0}
_KILL_AFTER_SECONDS = 0.2


def run(settings: Settings) -> Report:
    samples, seconds = (1, 0.5) if settings.quick else (5, 2.0)
    rows = [["killed", "usual step", "longest step, median", "worst", "target"]]
    records: list[dict[str, Any]] = []
    for victim, target in TARGETS.items():
        usual, pauses = zip(*(_measure(victim, seconds, settings.workers) for _ in range(samples)), strict=True)
        met, name = settings.judge(max(pauses) <= target), victim.split()[0]
        times = map(format_seconds, (statistics.median(usual), statistics.median(pauses), max(pauses)))
        rows.append([name, *times, format_target(f"at most {target:g} s", met)])
        records.append({"name": name, "usual_seconds": usual, "pause_seconds": pauses, "target": target, "met": met})
    work = f"A step is a pushpull of {format_size(KEYS * KEY_BYTES)} with SGD and a barrier, on {SERVERS} servers"
    return Report(f"{format_table(rows)}\n{work} with 2 copies. Each of the {samples} kill(s) had a new job.", records)


def _measure(victim: str, seconds: float, workers: int) -> tuple[float, float]:
    """Returns the usual step and the longest. A new job's scheduler is sure to be the one that leads."""
    command = ["env", "GRADWIRE_REPLICAS=2", *jobs.launched_module(workers, __name__, servers=SERVERS)]
    with jobs.start({"failover": command}, workers) as started:
        job = started["failover"]
        usual = statistics.median(job.ask(seconds / 2)[0])
        killer = threading.Timer(_KILL_AFTER_SECONDS, os.kill, (jobs.members(job.pid)[victim], signal.SIGKILL))
        killer.start()
        try:
            steps = job.ask(seconds)
        finally:
            killer.join()
        return usual, max(map(max, steps))


class Worker:
    def __init__(self) -> None:
        self._store, self._steps = gw.create("dist_sync"), 0
        self._gradients = [np.full(KEY_BYTES // 4, -1, np.float32) for _ in range(KEYS)]
        self._weights = [np.zeros_like(gradient) for gradient in self._gradients]
        self._store.init(list(range(KEYS)), self._weights)
        self._store.set_optimizer(gw.optim.SGD(lr=1, average=True))

    def train(self, seconds: float) -> list[float]:
        """Returns the time of each step. The weights count the steps, so an update that is lost or doubled shows."""
        times, finished = [time.monotonic()], False
        while not finished:
            self._store.pushpull(list(range(KEYS)), self._gradients, self._weights)
            self._steps += 1
            if any((weights != self._steps).any() for weights in self._weights):
                raise jobs.BenchmarkError(f"the weights are wrong after step {self._steps}")
            self._store.barrier()
            finished = self._store.allreduce(np.array([time.monotonic() - times[0]]), "max")[0] > seconds
            times.append(time.monotonic())
        steps: list[float] = np.diff(times).tolist()
        return steps


if __name__ == "__main__":
    jobs.serve(Worker().train)
