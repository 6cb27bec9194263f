"""All-reduce from C: one program, built against gradwire, Open MPI and MPICH. The peer is the faster MPI at each size.

MPICH is conda-forge's, in the folder that MPICH_PREFIX names or else in ~/.cache/gradwire/mpich.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import jobs
from benchmarks.compare import Versus, compare_allreduce
from benchmarks.report import Report, Settings
from gradwire.bench import KIB, MIB

SOURCE = jobs.ROOT / "benchmarks/allreduce.c"
LIBRARY_FOLDER = jobs.ROOT / "python/gradwire/lib"
ORDINARY, ALLOCATED, OPEN_MPI, MPICH = "gradwire", "gradwire, gw_alloc", "Open MPI", "MPICH"
LEAST_SPEEDS = {
    ORDINARY: {4 * KIB: 0.7, 64 * KIB: 1.5, MIB: 1.5, 16 * MIB: 2, 100 * MIB: 2.2},
    ALLOCATED: {64 * KIB: 2.5, MIB: 3, 16 * MIB: 4, 100 * MIB: 2.7},
}
TARGETS = {
    (name, size): Versus("MPI", speed) for name, speeds in LEAST_SPEEDS.items() for size, speed in speeds.items()
}


def build(compiler: list[str], program: str, *flags: str) -> str:
    command = [*compiler, "-std=c99", "-O2", "-Wall", "-Wextra", "-o", program, str(SOURCE), *flags, "-lm"]
    if subprocess.run(command).returncode != 0:
        raise jobs.BenchmarkError(f"could not build {SOURCE.name}: {shlex.join(command)}")
    return program


def fit_cores(workers: int) -> bool:
    return workers <= len(os.sched_getaffinity(0))


def mpirun(workers: int, program: str) -> list[str]:
    """Open MPI over shared memory, with its own choice of algorithm and of single-copy mechanism.

    Workers that fit are bound to a core each. --oversubscribe only allows more, and Open MPI then yields when idle.
    """
    binding = "core:overload-allowed" if fit_cores(workers) else "none"
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", binding]
    options += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    return ["mpirun", *options, "-n", str(workers), program]


def mpich_job(prefix: Path, compiler: list[str], workers: int, program: str) -> list[str]:
    """MPICH with its defaults, and bound as Open MPI is. Its own mpicc would need conda's compiler."""
    linking = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lmpi", f"-Wl,-rpath,{prefix}/lib"]
    build(compiler, program, "-DWITH_MPI", *linking)
    binding = "core" if fit_cores(workers) else "none"
    return [f"{prefix}/bin/mpiexec.hydra", "-bind-to", binding, "-n", str(workers), program]


def run(settings: Settings) -> Report:
    if not (shutil.which("mpicc") and shutil.which("mpirun")):
        raise jobs.BenchmarkError(
            "it needs Open MPI's mpicc and mpirun (Debian: libopenmpi-dev and openmpi-bin); "
            "install them, or name the other sections"
        )
    workers, compiler = settings.workers, shlex.split(os.environ.get("CC", "cc"))
    prefix = Path(os.environ.get("MPICH_PREFIX") or Path.home() / ".cache/gradwire/mpich").absolute()
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        linking = [f"-I{jobs.ROOT}/include", f"-L{LIBRARY_FOLDER}", "-lgradwire", f"-Wl,-rpath,{LIBRARY_FOLDER}"]
        ours = build(compiler, f"{folder}/gradwire", *linking)
        commands = {ORDINARY: jobs.launched(workers, ours), ALLOCATED: jobs.launched(workers, ours, "gw_alloc")}
        peers = {OPEN_MPI: mpirun(workers, build(["mpicc"], f"{folder}/open-mpi", "-DWITH_MPI"))}
        if (prefix / "bin/mpiexec.hydra").exists():
            peers[MPICH] = mpich_job(prefix, compiler, workers, f"{folder}/mpich")
        with jobs.start(commands | peers, workers) as started:
            report = compare_allreduce(started, list(peers), TARGETS, settings)
    if MPICH in peers:
        return report
    absence = f"MPICH is absent, so Open MPI is the only peer: micromamba create -p {prefix} -c conda-forge mpich"
    return replace(report, text=f"{report.text}\n{absence}")
