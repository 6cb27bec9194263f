"""A reader's pull of random rows from a running job, beside Redis's MGET of the same rows, idle and during training."""

import contextlib
import importlib.util
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.live_rows_worker import COLUMNS, KEY, PUSHED_IDS, Rows, redis_names, values_of
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import format_table

WORKER = "benchmarks.live_rows_worker"
READ_IDS = 1000
LEAST_SPEEDUP = 3.0
# Both writers are paced to this, so that each store takes the same stream.
STEPS_A_SECOND = 25

Read = Callable[[Any], Rows]


def run(settings: Settings) -> Report:
    if not shutil.which("redis-server") or not all(map(importlib.util.find_spec, ("redis", "hiredis"))):
        return Report("Skipped: it needs redis-server on PATH, and the Python packages redis and hiredis.", [])
    height = 10_000 if settings.quick else 1_000_000
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, redis_server(folder) as port:
        rendezvous, token = f"file://{folder}/job", secrets.token_hex(16)
        job = ["env", f"GRADWIRE_RENDEZVOUS={rendezvous}", f"GRADWIRE_TOKEN={token}"]
        job += ["GRADWIRE_NUM_WORKERS=1", "GRADWIRE_NUM_SERVERS=1", "GRADWIRE_RANK=0", sys.executable, "-m"]
        commands = {
            "gradwire": [[*job, "gradwire", "server"], [*job, "gradwire", "scheduler"], [*job, WORKER, str(height)]],
            "Redis": [[sys.executable, "-m", WORKER, str(height), str(port)]],
        }
        with (
            jobs.start_by_hand(commands, 1) as writers,
            gw.connect(rendezvous, token=gw.reader_token(token=token)) as reader,
            redis_reads(port) as from_redis,
        ):
            reads: dict[str, Read] = {"gradwire": lambda ids: reader.row_sparse_pull(KEY, ids), "Redis": from_redis}
            return compare(reads, writers, height, settings)


@contextlib.contextmanager
def redis_server(folder: str) -> Iterator[int]:
    """Yields the loopback port of a server that saves nothing."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as server:
        try:
            # Its own word shows that the port is not another program's.
            if not any("Ready to accept connections" in line for line in server.stdout or ()):
                raise jobs.BenchmarkError("redis-server did not start")
            yield port
        finally:
            server.terminate()


@contextlib.contextmanager
def redis_reads(port: int) -> Iterator[Read]:
    import redis

    with redis.Redis("127.0.0.1", port) as client:

        def read(ids: Any) -> Rows:
            found: Any = client.mget(redis_names(ids))
            return np.frombuffer(b"".join(found), np.float32).reshape(len(ids), COLUMNS)

        yield read


def time_reads(name: str, read: Read, batches: Any) -> list[float]:
    seconds = []
    for ids in batches:
        began = time.perf_counter()
        rows = read(ids)
        seconds.append(time.perf_counter() - began)
        # A step adds one whole number to all of a row, so this holds during training too, unless a row is torn.
        steps = rows - values_of(ids)
        if not (steps == steps[:, :1]).all() or steps.min() < 0:
            raise jobs.BenchmarkError(f"{name} gave a wrong or torn row")
    return seconds


def compare(reads: dict[str, Read], writers: dict[str, jobs.Job], height: int, settings: Settings) -> Report:
    turns, calls = (1, 30) if settings.quick else (8, 400)
    random = np.random.default_rng(0)
    table = [["", "", "calls/s", "median", "99th percentile", "writer's steps/s", "rate", "target"]]
    records: list[dict[str, Any]] = []
    for name, read in reads.items():
        time_reads(name, read, random.integers(height, size=(10, READ_IDS)))
    for case, pace in (("idle", 0), ("training", STEPS_A_SECOND)):
        seconds: dict[str, list[float]] = {name: [] for name in reads}
        paces: dict[str, list[float]] = {name: [] for name in reads}
        for _ in range(turns):
            batches = random.integers(height, size=(calls, READ_IDS))
            for name, read in reads.items():
                writers[name].ask("start", pace)
                seconds[name] += time_reads(name, read, batches)
                paces[name] += writers[name].ask("stop")
        for name, times in seconds.items():
            rate, speedup = len(times) / sum(times), sum(seconds["Redis"]) / sum(times)
            median, tail = (1e6 * float(each) for each in np.percentile(times, [50, 99]))
            steps = float(np.mean(paces[name]))
            record = {"name": name, "case": case, "value": rate, "unit": "calls/s"}
            record |= {"median_us": median, "p99_us": tail, "steps_a_second": steps}
            judged = ["", ""]
            if name != "Redis":
                met = settings.judge(speedup >= LEAST_SPEEDUP)
                judged = [f"{speedup:.1f}x", format_target(f"at least {LEAST_SPEEDUP:g}x", met)]
                record |= {"ratio": speedup, "target": LEAST_SPEEDUP, "met": met}
            table.append([case, name, f"{rate:,.0f}", f"{median:,.0f} us", f"{tail:,.0f} us", f"{steps:.0f}", *judged])
            records.append(record)
    title = (
        f"A call reads {READ_IDS:,} uniform ids of {height:,} rows of {COLUMNS} columns into a new NumPy array. "
        f"A writer's step changes {PUSHED_IDS:,} rows."
    )
    return Report(f"{title}\n\n{format_table(table)}", records)
