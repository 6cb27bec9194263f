"""A step on a table of 100 million rows, nine tenths of them on disk, beside one of 10 million."""

import os
import shutil
import tempfile

from benchmarks import tiers
from benchmarks.compare import Versus
from benchmarks.report import Report, Settings
from benchmarks.sparse import ROW_BYTES


def run(settings: Settings) -> Report:
    height = max(settings.sizes) // ROW_BYTES if settings.sizes else 100_000 if settings.quick else 100_000_000
    folder, needed = os.environ.get("GRADWIRE_STORAGE") or tempfile.gettempdir(), 2.3 * height * ROW_BYTES
    os.makedirs(folder, exist_ok=True)
    if shutil.disk_usage(folder).free < needed:
        return Report(f"Skipped: it needs {needed / 1e9:.0f} GB free in {folder}; set GRADWIRE_STORAGE or --sizes.", [])
    tables = {f"{rows:,} rows": tiers.tenth_of_the_rows(rows) for rows in (height // 10, height)}
    fewer, more = tables
    return tiers.compare("on disk", tables, {more: Versus(fewer, most_time=tiers.MOST_SLOWDOWN)}, settings)
