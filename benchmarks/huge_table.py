"""A step on a table of 100 million rows beside one of 10 million. Each is ten times its max_memory."""

import os
import shutil
import tempfile

from benchmarks import tiers
from benchmarks.compare import Versus
from benchmarks.report import Report, Settings

COLUMNS = 8
ROW_BYTES = 2 * 4 * COLUMNS
# A row's id and age, and its part of the index.
DISK_BYTES = ROW_BYTES + 16 + 20
# The ids span int64, but are filled in order, which takes a fraction of the time.
SPREAD = 2**63 // 10**9


def run(settings: Settings) -> Report:
    height = max(settings.sizes) // ROW_BYTES if settings.sizes else 100_000 if settings.quick else 100_000_000
    folder, needed = os.environ.get("GRADWIRE_STORAGE") or tempfile.gettempdir(), 1.2 * height * DISK_BYTES
    os.makedirs(folder, exist_ok=True)
    if shutil.disk_usage(folder).free < needed:
        return Report(f"Skipped: it needs {needed / 1e9:.0f} GB free in {folder}; set GRADWIRE_STORAGE or --sizes.", [])
    tables = {
        f"{rows:,} rows": (rows, {"columns": COLUMNS, "spread": SPREAD, "max_memory": rows * ROW_BYTES // 10})
        for rows in (height // 10, height)
    }
    fewer, more = tables
    pairs = {more: Versus(fewer, most_time=tiers.MOST_SLOWDOWN)}
    return tiers.compare(f"{COLUMNS} columns on disk", tables, pairs, settings)
