"""All-reduce from C: one program, built once against gradwire and once against Open MPI."""

import os
import shlex
import shutil
import subprocess
import tempfile

from benchmarks import jobs
from benchmarks.compare import Versus, compare_allreduce
from benchmarks.report import Report, Settings
from gradwire.bench import KIB, MIB

SOURCE = jobs.ROOT / "benchmarks/allreduce.c"
LIBRARY_FOLDER = jobs.ROOT / "python/gradwire/lib"
PEER = "Open MPI"
TARGETS = {
    ("gradwire", 4 * KIB): Versus(PEER, most_time=5),
    ("gradwire", MIB): Versus(PEER, 1),
    ("gradwire", 16 * MIB): Versus(PEER, 1.5),
    ("gradwire", 100 * MIB): Versus(PEER, 2.5),
}


def build(compiler: list[str], program: str, *flags: str) -> str:
    command = [*compiler, "-std=c99", "-O2", "-Wall", "-Wextra", "-o", program, str(SOURCE), *flags, "-lm"]
    if subprocess.run(command).returncode != 0:
        raise jobs.BenchmarkError(f"could not build {SOURCE.name}: {shlex.join(command)}")
    return program


def mpirun(workers: int, program: str) -> list[str]:
    """Open MPI over shared memory, with its own choice of algorithm and of single-copy mechanism.

    Workers that fit are bound to a core each. --oversubscribe only allows more, and Open MPI then yields when idle.
    """
    binding = "core:overload-allowed" if workers <= len(os.sched_getaffinity(0)) else "none"
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", binding]
    options += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    return ["mpirun", *options, "-n", str(workers), program]


def run(settings: Settings) -> Report:
    if not (shutil.which("mpicc") and shutil.which("mpirun")):
        raise jobs.BenchmarkError(
            "it needs Open MPI's mpicc and mpirun (Debian: libopenmpi-dev and openmpi-bin); "
            "install them, or name the other sections"
        )
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        linking = [f"-I{jobs.ROOT}/include", f"-L{LIBRARY_FOLDER}", "-lgradwire", f"-Wl,-rpath,{LIBRARY_FOLDER}"]
        ours = build(shlex.split(os.environ.get("CC", "cc")), f"{folder}/gradwire", *linking)
        theirs = build(["mpicc"], f"{folder}/mpi", "-DWITH_MPI")
        commands = {"gradwire": jobs.launched(settings.workers, ours), PEER: mpirun(settings.workers, theirs)}
        with jobs.start(commands, settings.workers) as started:
            return compare_allreduce(started, PEER, TARGETS, settings)
