"""The server's peak memory while a table ten times max_memory is filled, trained, saved, loaded and scanned.

Its rows must come to the same bits as those of a table in memory.
"""

import tempfile
import time
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from benchmarks.sparse import job_commands
from benchmarks.sparse_worker import KEY, SPREAD, zipf_batch
from benchmarks.tiers import with_storage
from gradwire.bench import MIB, format_table

MOST_EXTRA_BYTES = 300 * MIB
WIDTHS, FILL_ROWS, ROWS_PER_STEP = (16, 64), 20_000, 100_000


def run(settings: Settings) -> Report:
    height = 50_000 if settings.quick else 10_000_000
    lines, records = [["columns", "max_memory", "peak", "target", "fill", "save", "load", "stalls"]], []
    for columns in WIDTHS:
        limit = height * 4 * columns // 10
        (plain, _), (tiered, peak) = (measure(settings, height, columns, memory) for memory in (0, limit))
        if plain["digest"] != tiered["digest"]:
            raise jobs.BenchmarkError(f"rows of {columns} columns differ between memory and disk")
        met = settings.judge(peak <= limit + MOST_EXTRA_BYTES)
        target = format_target(f"at most {MOST_EXTRA_BYTES // MIB} MiB more", met)
        times = [f"{tiered[stage]:.1f} s ({plain[stage]:.1f})" for stage in ("fill", "save", "load")]
        sizes = [f"{size / MIB:.0f} MiB" for size in (limit, peak)]
        lines.append([str(columns), *sizes, target, *times, str(tiered["stalls"])])
        records.append(
            {"name": f"{columns} columns", "measure": "peak", "value": peak / MIB, "unit": "MiB", "met": met}
        )
    title = f"{height:,} rows under SGD, with ids in no order. The times of a table in memory are in brackets."
    return Report(f"{title}\n\n{format_table(lines)}", records)


def measure(settings: Settings, height: int, columns: int, max_memory: int) -> tuple[dict[str, Any], int]:
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        commands = with_storage(folder, job_commands(folder, settings, __name__))
        with jobs.start_by_hand({"the table": commands}, settings.workers) as started:
            (job,) = started.values()
            outcome = job.ask(height, columns, max_memory, f"{folder}/checkpoint")[0]
            return outcome, jobs.proc_bytes(f"{job.pid}/status", "VmHWM")


def work(kv: gw.Store, height: int, columns: int, max_memory: int, checkpoint: str) -> dict[str, Any]:
    kv.set_optimizer(gw.optim.SGD(0.1))
    kv.init_table(KEY, columns, "uniform", seed=1, max_memory=max_memory or None)
    ones, outcome = np.ones((FILL_ROWS, columns), np.float32), dict[str, Any]()

    steps = height // ROWS_PER_STEP + 2

    def train(first: int) -> None:
        for step in range(first, first + steps):
            ids = zipf_batch(height, kv.rank, step)[0] * SPREAD
            kv.row_sparse_push(KEY, ids, kv.row_sparse_pull(KEY, ids) / 1024)

    def fill() -> None:
        for first in range(0, height, FILL_ROWS):
            rows = np.arange(first + kv.rank, min(first + FILL_ROWS, height), kv.num_workers)
            kv.row_sparse_push(KEY, rows * SPREAD, ones[: len(rows)])

    def save() -> None:
        train(0)
        saving = kv.save_async(checkpoint)
        train(steps)
        saving.wait()
        outcome["stalls"] = kv.table_info(KEY).get("stalls", 0)

    def load() -> None:
        kv.load(checkpoint)

    for stage, call in {"fill": fill, "save": save, "load": load}.items():
        started = time.perf_counter()
        call()
        kv.barrier()
        outcome[stage] = time.perf_counter() - started
    train(steps)
    kv.barrier()
    weights = np.random.default_rng(0).integers(2**63, size=columns, dtype=np.uint64) | np.uint64(1)
    digests = ((rows.view(np.uint32) @ weights * (ids | 1).view(np.uint64)).sum() for ids, rows in kv.scan_rows(KEY))
    outcome["digest"] = sum(map(int, digests)) % 2**64
    outcome["stalls"] += kv.table_info(KEY).get("stalls", 0)
    return outcome


if __name__ == "__main__":
    store = gw.create("dist_sync")
    jobs.serve(lambda *request: work(store, *request))
