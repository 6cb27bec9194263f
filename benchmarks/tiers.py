"""A step on a table that is mostly on disk, or has 16-bit rows."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from benchmarks import jobs
from benchmarks.compare import Scores, Versus
from benchmarks.report import Report, Settings
from benchmarks.sparse import ROW_BYTES, job_commands, time_steps
from benchmarks.sparse_worker import BATCH_IDS, COLUMNS, ZIPF_EXPONENT
from gradwire.bench import MIB, format_table

MOST_SLOWDOWN = 1.5
# What memory holds for an id, and beside a row.
BOOKKEEPING_BYTES = 40
IN_MEMORY, A_TENTH = "in memory", "a tenth of the rows in memory"
_WARM_STEPS = 200

# A table's rows, and its options.
Table = tuple[int, dict[str, Any]]


def run(settings: Settings) -> Report:
    height = 50_000 if settings.quick else 1_000_000
    tables: dict[str, Table] = {
        IN_MEMORY: (height, {}),
        A_TENTH: (height, {"max_memory": height * (ROW_BYTES + BOOKKEEPING_BYTES) // 10 + height * BOOKKEEPING_BYTES}),
        "ten times max_memory": (height, {"max_memory": height * ROW_BYTES // 10}),
        "float16": (height, {"dtype": "float16"}),
    }
    pairs = {name: Versus(IN_MEMORY) for name in tables if name != IN_MEMORY}
    pairs[A_TENTH] = Versus(IN_MEMORY, most_time=MOST_SLOWDOWN)
    return compare(f"{height:,} rows of {COLUMNS} columns", tables, pairs, settings)


def with_storage(folder: str, commands: list[list[str]]) -> list[list[str]]:
    """Rows go under GRADWIRE_STORAGE, or else in the folder."""
    return [["env", f"GRADWIRE_STORAGE={os.environ.get('GRADWIRE_STORAGE') or folder}", *each] for each in commands]


def compare(work: str, tables: Mapping[str, Table], pairs: Mapping[str, Versus], settings: Settings) -> Report:
    counts, records = [["", "max_memory", "the server's peak", "rows fetched in a step", "stalls in all"]], []
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        commands = {}
        for name, (height, options) in tables.items():
            processes = job_commands(folder, settings, "benchmarks.tiers_worker", height, json.dumps(options))
            commands[name] = with_storage(folder, processes)
        with jobs.start_by_hand(commands, settings.workers) as started:
            steps = 2 if settings.quick else _WARM_STEPS
            for job in started.values():
                job.ask("steps", steps)
            timings = time_steps(started, settings)
            for name, job in started.items():
                before = job.ask("info")[0].get("fetched", 0)
                job.ask("steps", steps)
                info, limit = job.ask("info")[0], tables[name][1].get("max_memory")
                peak = jobs.proc_bytes(f"{job.pid}/status", "VmHWM") / MIB
                figures = [f"{(info.get('fetched', 0) - before) / steps:.0f}", str(info.get("stalls", 0))]
                counts.append([name, f"{limit / MIB:.0f} MiB" if limit else "", f"{peak:.0f} MiB", *figures])
                records.append({"name": name, "measure": "peak", "value": peak, "unit": "MiB"})
    scores = Scores(settings)
    scores.add(work, timings, pairs)
    speed = scores.report()
    title = f"A step pulls and pushes {BATCH_IDS:,} Zipf({ZIPF_EXPONENT}) ids, under Adagrad."
    return Report(f"{title}\n\n{speed.text}\n\n{format_table(counts)}", speed.records + records)
