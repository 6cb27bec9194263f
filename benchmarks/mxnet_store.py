"""A pushpull from MXNet, beside its native dist_sync with one server. Workers run in MXNet's own environment."""

import importlib
import os
import socket
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import jobs
from benchmarks.compare import take_turns
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import Timing, format_size, format_table

PYTHON = Path(os.environ.get("MXNET_VENV") or "~/.cache/gradwire/mxnet").expanduser() / "bin/python"
SKIPPED = "Skipped: MXNet has no environment. Make one with `python .ci/prepare_mxnet.py`."
NATIVE, SHARED = "native dist_sync", "gradwire, shared memory"
# Keys, bytes in each, and whether one call takes them all. Trainer and Module make a call for each key.
CASES = ((25, 4 << 20, False), (1000, 4 << 10, False), (1000, 4 << 10, True))
TARGETS = {(SHARED, CASES[0]): 3.0}


def run(settings: Settings) -> Report:
    if not PYTHON.exists():
        return Report(SKIPPED, [])
    ours = program(__name__, "gradwire_dist_sync")
    commands = {
        NATIVE: launched_native(settings.workers, __name__),
        SHARED: jobs.launched(settings.workers, *ours),
        "gradwire, TCP": jobs.launched(settings.workers, *ours, transport="tcp"),
    }
    rows = [["keys", "", *Timing.HEADINGS, "speed vs native", "target"]]
    records: list[dict[str, Any]] = []
    with jobs.start(commands, settings.workers) as started:
        for case in CASES:
            timings = take_turns({name: partial(job.seconds, *case) for name, job in started.items()}, 1, settings)
            keys, size, listed = case
            for name, timing in timings.items():
                speedup, target = timings[NATIVE].median / timing.median, TARGETS.get((name, case))
                met = settings.judge(speedup >= target) if target else None
                label = f"{keys} x {format_size(size)}" + (", one call" if listed else "")
                goal = format_target(f"{target:g}x", met) if target else ""
                rows.append([label, name, *timing.cells(), "" if name == NATIVE else f"{speedup:.2f}x", goal])
                record = {"name": name, "keys": keys, "bytes": size, "one_call": listed, "seconds": asdict(timing)}
                records.append(record | {"speedup": speedup, "target": target, "met": met})
    return Report(format_table(rows), records)


def program(module: str, *arguments: str) -> list[str]:
    return [f"PYTHONPATH={jobs.ROOT / 'python'}", str(PYTHON), "-m", module, *arguments]


def launched_native(workers: int, module: str, *arguments: str) -> list[str]:
    """Runs the module in every role. Its last two arguments are the store's name, and the port for import_mxnet."""
    command = jobs.launched(workers, *program(module, *arguments, "dist_sync", str(free_port())), servers=1)
    command.insert(command.index("--"), "--all-roles")
    return command


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Worker:
    def __init__(self, name: str) -> None:
        self._mx = importlib.import_module("mxnet")
        self._store = self._mx.kv.create(name)
        self._keys: dict[tuple[int, int], list[int]] = {}
        self._round = 0

    def measure(self, count: int, size: int, listed: bool, calls: int) -> float:
        """Returns the mean seconds of a pushpull of every key."""
        nd, shape = self._mx.nd, (size // 4,)
        if (count, size) not in self._keys:
            first = sum(map(len, self._keys.values()))
            self._keys[count, size] = list(range(first, first + count))
            self._store.init(self._keys[count, size], [nd.zeros(shape)] * count)
        return sum(self._exchange(self._keys[count, size], shape, listed) for _ in range(calls)) / calls

    def _exchange(self, keys: list[int], shape: tuple[int], listed: bool) -> float:
        nd, store = self._mx.nd, self._store
        # Every key and round has its own sum, so a stale or misplaced result shows.
        self._round += 1
        values = [nd.full(shape, (store.rank + 1) * (key + self._round)) for key in keys]
        nd.waitall()
        store._barrier()
        started = time.perf_counter()
        if listed:
            store.pushpull(keys, values)
        else:
            for key, value in zip(keys, values, strict=True):
                store.pushpull(key, value, priority=-key)
        nd.waitall()
        seconds = time.perf_counter() - started
        store._barrier()
        for key, value in zip(keys, values, strict=True):
            if (value.asnumpy() != sum(range(store.num_workers + 1)) * (key + self._round)).any():
                raise jobs.BenchmarkError(f"{store.type} gave a wrong sum for key {key}")
        return seconds


def import_mxnet(native_port: str | None) -> None:
    if native_port is None:
        importlib.import_module("gradwire.mxnet")
    else:
        # Importing MXNet now plays its own server or scheduler, if that is this process's role.
        os.environ.update(
            DMLC_ROLE=os.environ["GRADWIRE_ROLE"],
            DMLC_NUM_WORKER=os.environ["GRADWIRE_NUM_WORKERS"],
            DMLC_NUM_SERVER="1",
            DMLC_PS_ROOT_URI="127.0.0.1",
            DMLC_PS_ROOT_PORT=native_port,
            DMLC_NODE_HOST="127.0.0.1",
        )
        importlib.import_module("mxnet")


def work(name: str, native_port: str | None = None) -> None:
    import_mxnet(native_port)
    jobs.serve(Worker(name).measure)


if __name__ == "__main__":
    work(*sys.argv[1:])
