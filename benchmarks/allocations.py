"""Go allocations for each chunk in the steady state: what a larger tensor adds to a call's count. heap/ counts."""

import json
from typing import Any

from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_size, format_table

# "Nothing" allows for the runtime's own timers and threads, of which a longer call sees more.
MOST_PER_CHUNK = 0.05


def run(settings: Settings) -> Report:
    fewer, more, calls = (MIB, 4 * MIB, 1) if settings.quick else (16 * MIB, 100 * MIB, 7)
    rows = [["", "", *(f"a call of {format_size(size)}" for size in (fewer, more)), "per added chunk", "target"]]
    records: list[dict[str, Any]] = []
    for medium, transport in jobs.TRANSPORTS.items():
        flags = f"-fewer={fewer}", f"-more={more}", f"-calls={calls}"
        found = json.loads(jobs.run_go("heap", *flags, GRADWIRE_TRANSPORT=transport))
        for name, counts in found["counts"].items():
            value = (counts[1] - counts[0]) * found["chunk_bytes"] / (more - fewer)
            met = settings.judge(value < MOST_PER_CHUNK)
            rows.append(
                [medium, name, *map(str, counts), f"{value:.2f}", format_target(f"under {MOST_PER_CHUNK}", met)]
            )
            record = {"name": f"{name}, {medium}", "bytes": [fewer, more], "allocations": counts}
            records.append(record | {"per_chunk": value, "target": MOST_PER_CHUNK, "met": met})
    return Report(f"{format_table(rows)}\nCounts cover 2 workers and their embedded servers.", records)
