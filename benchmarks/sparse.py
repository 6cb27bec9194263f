"""A pull and a push of a batch of rows: beside MXNet's native dist_sync, as the key grows, and the server's memory."""

import secrets
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import jobs, mxnet_jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings, format_target
from benchmarks.sparse_worker import BATCH_IDS, COLUMNS, ZIPF_EXPONENT
from gradwire.bench import GIB, MIB, Timing, format_table

WORKER = "benchmarks.sparse_worker"
KINDS = {"key": "fixed-height key", "table": "hash table"}
DEDICATED, EMBEDDED = "1 server", "embedded servers"
NATIVE = "native dist_sync"
LEAST_SPEEDUP, LEAST_SPEEDUP_FROM_MXNET = 4.0, 3.0
MOST_SLOWDOWN, MOST_MEMORY = 1.5, 1.3
# float32 weights, and Adagrad's sum for each.
ROW_BYTES = 2 * 4 * COLUMNS


def run(settings: Settings) -> Report:
    heights = (10_000, 100_000) if settings.quick else (1_000_000, 10_000_000)
    title = f"A step pulls and pushes {BATCH_IDS:,} Zipf({ZIPF_EXPONENT}) ids of {COLUMNS} columns, under Adagrad."
    reports = [Report(title, []), beside_mxnet(heights[0], settings), growth_and_memory(heights, settings)]
    return Report("\n\n".join(one.text for one in reports), [record for one in reports for record in one.records])


def time_steps(started: Mapping[str, jobs.Job], settings: Settings) -> dict[str, Timing]:
    contenders = {name: partial(job.seconds, "steps") for name, job in started.items()}
    return take_turns(contenders, 2 if settings.quick else 25, settings)


def beside_mxnet(height: int, settings: Settings) -> Report:
    if not mxnet_jobs.PYTHON.exists():
        return Report(mxnet_jobs.SKIPPED, [])
    workers, rows = settings.workers, str(height)
    commands = {NATIVE: mxnet_jobs.launched_native(workers, WORKER, rows)}
    for layout, servers in [(DEDICATED, 1)] + ([] if settings.quick else [(EMBEDDED, 0)]):
        program = mxnet_jobs.program(WORKER, rows, "gradwire_dist_sync")
        commands[f"gradwire.mxnet, {layout}"] = jobs.launched(workers, *program, servers=servers)
        commands[f"gradwire.Store, {layout}"] = jobs.launched_module(workers, WORKER, rows, "key", servers=servers)
    with jobs.start(commands, workers) as started:
        timings = time_steps(started, settings)
    scores = Scores(settings)
    pairs = {name: Versus(NATIVE, LEAST_SPEEDUP_FROM_MXNET if "mxnet" in name else LEAST_SPEEDUP) for name in timings}
    del pairs[NATIVE]
    scores.add(f"{height:,} rows", timings, pairs, rows=height)
    return scores.report()


def growth_and_memory(heights: tuple[int, int], settings: Settings) -> Report:
    needed = 1.5 * sum(heights) * ROW_BYTES
    if jobs.proc_bytes("meminfo", "MemAvailable") < needed:
        return Report(f"Skipped: {heights[1]:,} rows need {needed / GIB:.0f} GiB of free memory.", [])
    scores, (fewer, more) = Scores(settings), (f"{height:,} rows" for height in heights)
    memory = [["the server's process", "rows", "", "measured", "rows + state", "ratio", "target"]]
    records: list[dict[str, Any]] = []
    for kind, name in KINDS.items():
        timings, sizes = measure_kind(kind, heights, settings)
        pairs = {more: Versus(fewer, most_time=MOST_SLOWDOWN)}
        scores.add(f"{name}, {DEDICATED}", dict(zip((fewer, more), timings, strict=True)), pairs)
        for height, measure, size in sizes:
            raw = height * ROW_BYTES
            met = settings.judge(size / raw <= MOST_MEMORY)
            figures = [f"{size / MIB:.0f} MiB", f"{raw / MIB:.0f} MiB", f"{size / raw:.2f}x"]
            memory.append([name, f"{height:,}", measure, *figures, format_target(f"at most {MOST_MEMORY:g}x", met)])
            record = {"name": name, "rows": height, "measure": measure, "value": size / MIB, "unit": "MiB"}
            records.append(record | {"ratio": size / raw, "target": MOST_MEMORY, "met": met})
    speed = scores.report()
    return Report(f"{speed.text}\n\n{format_table(memory)}", speed.records + records)


def measure_kind(
    kind: str, heights: tuple[int, int], settings: Settings
) -> tuple[list[Timing], list[tuple[int, str, int]]]:
    """The step's time at each height, and the server's bytes as (height, when, bytes). Only the smaller is saved."""
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        commands = {f"{kind} of {height}": job_commands(folder, settings, WORKER, height, kind) for height in heights}
        with jobs.start_by_hand(commands, settings.workers) as started:
            timings = list(time_steps(started, settings).values())
            sizes = [
                (height, "resident", jobs.proc_bytes(f"{job.pid}/status", "VmRSS"))
                for height, job in zip(heights, started.values(), strict=True)
            ]
            smaller = next(iter(started.values()))
            # This resets VmHWM, the peak, to the present figure.
            Path(f"/proc/{smaller.pid}/clear_refs").write_text("5")
            smaller.ask("save", f"{folder}/checkpoint")
            sizes.append((heights[0], "peak in a save", jobs.proc_bytes(f"{smaller.pid}/status", "VmHWM")))
        if sum(file.stat().st_size for file in Path(folder, "checkpoint").rglob("*")) < heights[0] * ROW_BYTES:
            raise jobs.BenchmarkError(f"the checkpoint of the {KINDS[kind]} is smaller than its rows and state")
    return timings, sizes


def job_commands(folder: str, settings: Settings, *worker: object) -> list[list[str]]:
    """With no launcher, and the server first, so that the job's pid is the server's."""
    meeting = f"GRADWIRE_RENDEZVOUS=file://{folder}/{secrets.token_hex(4)}"
    job = [f"GRADWIRE_NUM_WORKERS={settings.workers}", "GRADWIRE_NUM_SERVERS=1", meeting]

    def command(rank: int, *module: str) -> list[str]:
        return ["env", *job, f"GRADWIRE_RANK={rank}", sys.executable, "-m", *module]

    roles = [command(0, "gradwire", role) for role in ("server", "scheduler")]
    return roles + [command(rank, *map(str, worker)) for rank in range(settings.workers)]
