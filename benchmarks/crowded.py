"""All-reduce with twice as many workers as cores, where a worker that spins takes the core that its peer needs."""

import os

from benchmarks import jobs
from benchmarks.allreduce import PEER, SHARED, launched
from benchmarks.compare import Versus, compare_allreduce
from benchmarks.report import Report, Settings
from gradwire.bench import MIB

WORKERS, CORES, SIZE = 4, 2, 16 * MIB


def run(settings: Settings) -> Report:
    confined = ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:CORES]))]
    commands = {SHARED: confined + launched(WORKERS), PEER: confined + launched(WORKERS, "gloo")}
    with jobs.start(commands, WORKERS) as started:
        return compare_allreduce(started, PEER, {(SHARED, SIZE): Versus(PEER, 4)}, settings, [SIZE], CORES)
