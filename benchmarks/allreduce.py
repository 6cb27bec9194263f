"""All-reduce through torch.distributed: gradwire over shared memory and over TCP, plain and encrypted, beside Gloo.

Gloo runs as torchrun would start it: with one OpenMP thread a worker, and otherwise its defaults. GLOO_SOCKET_IFNAME
keeps it to loopback. It is not encrypted, and has no shared-memory transport that PyTorch documents.
"""

import functools
import sys

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import torch
import torch.distributed as dist

import gradwire.torch  # noqa: F401 (registers the backend)
from benchmarks import jobs
from benchmarks.compare import Versus, compare_allreduce
from benchmarks.report import Report, Settings
from gradwire.bench import KIB, MIB, Workload

SHARED, TCP, SEALED, PEER = "gradwire", "gradwire, TCP", "gradwire, encrypted TCP", "Gloo"
TARGETS = {
    (SHARED, 4 * KIB): Versus(PEER, 5),
    (SHARED, MIB): Versus(PEER, 5),
    (SHARED, 16 * MIB): Versus(PEER, 6),
    (SHARED, 100 * MIB): Versus(PEER, 6),
    (TCP, 4 * KIB): Versus(PEER, 2),
    (TCP, 100 * MIB): Versus(PEER, 1.7),
    (SEALED, 100 * MIB): Versus(PEER, 1),
}


def launched(workers: int, backend: str = "gradwire", transport: str = "auto", encryption: str = "auto") -> list[str]:
    """A job that answers (bytes, calls) or (bytes, dtype, calls)."""
    return jobs.launched_module(workers, __name__, backend, transport=transport, encryption=encryption)


def run(settings: Settings) -> Report:
    workers = settings.workers
    commands = {
        SHARED: launched(workers),
        TCP: launched(workers, transport="tcp", encryption="off"),
        SEALED: launched(workers, transport="tcp", encryption="always"),
        PEER: launched(workers, "gloo"),
    }
    with jobs.start(commands, workers) as started:
        return compare_allreduce(started, PEER, TARGETS, settings)


def work(backend: str) -> None:
    # Two, since one job may take turns with itself.
    @functools.lru_cache(maxsize=2)
    def workload_of(size: int, dtype: str = "float32") -> tuple[Workload, torch.Tensor]:
        workload = Workload(size, dist.get_rank(), dist.get_world_size(), dtype)
        return workload, torch.from_numpy(workload.buffer.view(np.uint8)).view(getattr(torch, dtype))

    def answer(*request: int) -> float:
        workload, tensor = workload_of(*request[:-1])
        return workload.time(request[-1], lambda: dist.all_reduce(tensor), dist.barrier)

    dist.init_process_group(backend)
    jobs.serve(answer)
    dist.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1])
