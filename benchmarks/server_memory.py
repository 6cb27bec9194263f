"""A dedicated server's peak memory under Adam, while one worker runs ahead of a slow one."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks.adam import LEARNING_RATE, Array, check_weights, gradient_pattern
from benchmarks.memory import status_mib
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_table

# A synchronous worker may be two rounds ahead. An asynchronous store has no rounds.
OPEN_ROUNDS = {"dist_sync": 2, "dist_async": 0}
ALLOWANCE_MIB = 128
PUSHES = 12
LAG_SECONDS = 0.1


def run(size: int, settings: Settings) -> Report:
    rows = [["", "server's peak", "values + state + open rounds + allowance", "target"]]
    records: list[dict[str, Any]] = []
    for store_type, rounds in OPEN_ROUNDS.items():
        parts = [size // MIB, 2 * size // MIB, rounds * size // MIB, ALLOWANCE_MIB]
        peak, bound = peak_mib(store_type, size), sum(parts)
        met = settings.judge(peak <= bound)
        rows.append([store_type, f"{peak:.0f} MiB", " + ".join(map(str, parts)), format_target(f"under {bound}", met)])
        records.append(
            {"name": store_type, "measure": "server's peak", "value": peak, "unit": "MiB", "target": bound, "met": met}
        )
    return Report(format_table(rows), records)


def peak_mib(store_type: str, size: int) -> float:
    """Counts the server's whole process, Python included. The two workers are threads of this one."""
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, ThreadPoolExecutor(2) as pool:
        job: dict[str, Any] = {"num_workers": 2, "num_servers": 1, "timeout": 120}
        job |= {"rendezvous": f"file://{folder}/job", "token": secrets.token_hex(16)}
        environment = {**os.environ, **{f"GRADWIRE_{name.upper()}": str(job[name]) for name in job}}
        environment["GRADWIRE_RANK"] = "0"
        server, scheduler = (
            subprocess.Popen([sys.executable, "-m", "gradwire", role], env=environment)
            for role in ("server", "scheduler")
        )
        try:
            stores = list(pool.map(lambda rank: gw.create(store_type, rank=rank, **job), range(2)))
            results = list(pool.map(partial(train, size), stores))
            peak = status_mib("VmHWM", server.pid)
            gw.shutdown()
        finally:
            for process in (server, scheduler):
                process.terminate()
                process.wait()
    pattern = gradient_pattern(0)
    for weights in results:
        check_weights(weights, [2 * pattern] * PUSHES if store_type == "dist_sync" else [pattern] * 2 * PUSHES)
    return peak


def train(size: int, kv: gw.Store) -> Array:
    """Rank 0 starts all its pushes at once. Both ranks push the same, so that their order does not matter."""
    gradient = np.resize(gradient_pattern(0), size // 4)
    weights = np.zeros_like(gradient)
    kv.init("weights", weights)
    kv.set_optimizer(gw.optim.Adam(LEARNING_RATE))
    for _ in range(PUSHES):
        push = kv.push_async("weights", gradient)
        if kv.rank == 1:
            push.wait()
            time.sleep(LAG_SECONDS)
    kv.barrier()
    kv.pull("weights", weights)
    return weights
