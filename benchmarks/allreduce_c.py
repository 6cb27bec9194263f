"""All-reduce from C: one program, built once against gradwire and once against Open MPI."""

import os
import shlex
import shutil
import subprocess
import tempfile

from benchmarks import jobs
from benchmarks.compare import compare_allreduce
from benchmarks.report import Report, Settings

SOURCE = jobs.ROOT / "benchmarks/allreduce.c"
LIBRARY_FOLDER = jobs.ROOT / "python/gradwire/lib"


def build(compiler: list[str], program: str, *flags: str) -> str:
    command = [*compiler, "-std=c99", "-O2", "-Wall", "-Wextra", "-o", program, str(SOURCE), *flags, "-lm"]
    if subprocess.run(command).returncode != 0:
        raise jobs.BenchmarkError(f"could not build {SOURCE.name}: {shlex.join(command)}")
    return program


def mpirun(workers: int, program: str) -> list[str]:
    """Open MPI over shared memory, with its own choice of algorithm and of cores."""
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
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
        commands = {"gradwire": jobs.launched(settings.workers, ours), "Open MPI": mpirun(settings.workers, theirs)}
        with jobs.start(commands, settings.workers) as started:
            return compare_allreduce(started, "Open MPI", {}, settings)
