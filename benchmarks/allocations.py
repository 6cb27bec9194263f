"""Go allocations for each chunk in the steady state: what a larger tensor adds to a call's count. heap/ counts."""

import json
import os
import secrets
import shutil
import subprocess
import tempfile
from typing import Any

from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_size, format_table

# "Nothing" allows for the runtime's own timers and threads, of which a longer call sees more.
MOST_PER_CHUNK = 0.05


def count(go: str, transport: str, fewer: int, more: int, calls: int) -> Any:
    environment = {**os.environ, "GRADWIRE_TRANSPORT": transport, "GRADWIRE_TOKEN": secrets.token_hex(16)}
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        flags = [f"-rendezvous=file://{folder}/job", f"-fewer={fewer}", f"-more={more}", f"-calls={calls}"]
        try:
            output = subprocess.check_output([go, "run", "./benchmarks/heap", *flags], cwd=jobs.ROOT, env=environment)
        except subprocess.CalledProcessError as error:
            raise jobs.BenchmarkError(f"benchmarks/heap failed with the transport {transport!r}") from error
    return json.loads(output)


def run(settings: Settings) -> Report:
    if not (go := shutil.which("go")):
        raise jobs.BenchmarkError("it needs Go on PATH; put it there, or name the other sections")
    fewer, more, calls = (MIB, 4 * MIB, 1) if settings.quick else (16 * MIB, 100 * MIB, 7)
    rows = [["", "", *(f"a call of {format_size(size)}" for size in (fewer, more)), "per added chunk", "target"]]
    records: list[dict[str, Any]] = []
    for medium, transport in jobs.TRANSPORTS.items():
        found = count(go, transport, fewer, more, calls)
        for name, counts in found["counts"].items():
            value = (counts[1] - counts[0]) * found["chunk_bytes"] / (more - fewer)
            met = settings.judge(value < MOST_PER_CHUNK)
            rows.append(
                [medium, name, *map(str, counts), f"{value:.2f}", format_target(f"under {MOST_PER_CHUNK}", met)]
            )
            record = {"name": f"{name}, {medium}", "bytes": [fewer, more], "allocations": counts}
            records.append(record | {"per_chunk": value, "target": MOST_PER_CHUNK, "met": met})
    return Report(f"{format_table(rows)}\nCounts cover 2 workers and their embedded servers.", records)
