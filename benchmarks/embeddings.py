"""A training step of many embedding tables: beside TorchRec's table-wise sharding, and DDP with sparse gradients."""

import os
import sys
from functools import partial
from pathlib import Path

from benchmarks import jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.embeddings_worker import BATCH, BATCHES, COLUMNS, TABLES, ZIPF_EXPONENT
from benchmarks.report import Report, Settings

WORKER = "benchmarks.embeddings_worker"
TORCHREC_PYTHON = Path(os.environ.get("TORCHREC_VENV") or "~/.cache/gradwire/torchrec").expanduser() / "bin/python"
SKIPPED = "TorchRec is skipped: it has no environment. Make one with .ci/prepare_torchrec.sh."
OURS, TORCHREC, DDP, FLOOR = "gradwire", "TorchRec on Gloo", "DDP on Gloo, sparse=True", "the loss alone"
LEAST_SPEEDUPS = {TORCHREC: 1.8, DDP: 3.0}
# glibc would give freed tensors back to the kernel, and TorchRec would spend half of a step in page faults.
KEEP_MEMORY = f"MALLOC_TRIM_THRESHOLD_={1 << 30}", f"MALLOC_MMAP_THRESHOLD_={32 << 20}"


def run(settings: Settings) -> Report:
    workers, height = settings.workers, 1_000 if settings.quick else 100_000
    kinds = {OURS: "gradwire", DDP: "ddp"} | ({} if settings.quick else {FLOOR: "none"})

    def command(python: str, kind: str) -> list[str]:
        return jobs.launched(workers, *KEEP_MEMORY, python, "-m", WORKER, kind, str(height))

    commands = {name: command(sys.executable, kind) for name, kind in kinds.items()}
    if TORCHREC_PYTHON.exists():
        commands[TORCHREC] = command(str(TORCHREC_PYTHON), "torchrec")
    with jobs.start(commands, workers) as started:
        contenders = {name: partial(job.seconds, "steps") for name, job in started.items()}
        if not settings.quick:
            # Our tables make a row at its first push, and the peers have made all of theirs already.
            contenders[OURS](BATCHES)
        timings = take_turns(contenders, 2 if settings.quick else 8, settings)
        for name in started.keys() - {FLOOR}:
            started[name].ask("check", None)
    scores = Scores(settings)
    for peer, least in LEAST_SPEEDUPS.items():
        if peer in timings:
            shown = {name: timings[name] for name in (peer, OURS, FLOOR) if name in timings}
            scores.add("a step", shown, {OURS: Versus(peer, least), FLOOR: Versus(peer)})
    title = (
        f"{TABLES} tables of {height:,} x {COLUMNS} under SGD. "
        f"Each worker looks up {BATCH:,} Zipf({ZIPF_EXPONENT}) ids in each, with a linear loss."
    )
    report = scores.report()
    return Report("\n".join([title, report.text, *([] if TORCHREC in timings else [SKIPPED])]), report.records)
