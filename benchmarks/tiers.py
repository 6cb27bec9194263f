"""A step on a table that is mostly on disk, or has 16-bit rows, and the server's peak memory."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from benchmarks import jobs
from benchmarks.compare import Scores, Versus
from benchmarks.report import Report, Settings, format_target
from benchmarks.sparse import ROW_BYTES, job_commands, time_steps
from benchmarks.sparse_worker import BATCH_IDS, COLUMNS, ZIPF_EXPONENT
from gradwire.bench import MIB, format_table

MOST_SLOWDOWN, MOST_EXTRA_BYTES = 1.5, 300 * MIB
INDEX_BYTES = 36  # of each row, wherever that is
TITLE = f"A step pulls and pushes {BATCH_IDS:,} Zipf({ZIPF_EXPONENT}) ids of {COLUMNS} columns, under Adagrad."
IN_MEMORY = "in memory"

# A table's rows, and its options.
Table = tuple[int, dict[str, Any]]


def tenth_of_the_rows(height: int) -> Table:
    return height, {"max_memory": height * ROW_BYTES // 10 + height * INDEX_BYTES}


def run(settings: Settings) -> Report:
    height = 50_000 if settings.quick else 1_000_000
    tables: dict[str, Table] = {
        IN_MEMORY: (height, {}),
        "a tenth of the rows in memory": tenth_of_the_rows(height),
        "ten times max_memory": (height, {"max_memory": height * ROW_BYTES // 10}),
        "float16": (height, {"dtype": "float16"}),
    }
    pairs = {name: Versus(IN_MEMORY) for name in tables if name != IN_MEMORY}
    pairs["a tenth of the rows in memory"] = Versus(IN_MEMORY, most_time=MOST_SLOWDOWN)
    return compare(f"{height:,} rows", tables, pairs, settings)


def compare(work: str, tables: Mapping[str, Table], pairs: Mapping[str, Versus], settings: Settings) -> Report:
    """Rows go under GRADWIRE_STORAGE, or else in the temporary folder."""
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        storage = ["env", f"GRADWIRE_STORAGE={os.environ.get('GRADWIRE_STORAGE') or folder}"]
        commands = {}
        for name, (height, options) in tables.items():
            processes = job_commands(folder, settings, "benchmarks.tiers_worker", height, json.dumps(options))
            commands[name] = [storage + command for command in processes]
        with jobs.start_by_hand(commands, settings.workers) as started:
            timings = time_steps(started, settings)
            peaks = {name: jobs.proc_bytes(f"{job.pid}/status", "VmHWM") for name, job in started.items()}
    scores = Scores(settings)
    scores.add(work, timings, pairs)
    speed = scores.report()
    memory, records = [["the server's process", "max_memory", "peak", "target"]], []
    for name, peak in peaks.items():
        limit = tables[name][1].get("max_memory")
        met = settings.judge(peak <= limit + MOST_EXTRA_BYTES) if limit else None
        target = format_target(f"at most {MOST_EXTRA_BYTES // MIB} MiB more", met) if limit else ""
        memory.append([name, f"{limit / MIB:.0f} MiB" if limit else "", f"{peak / MIB:.0f} MiB", target])
        records.append({"name": name, "measure": "peak", "value": peak / MIB, "unit": "MiB", "met": met})
    return Report(f"{TITLE}\n\n{speed.text}\n\n{format_table(memory)}", speed.records + records)
