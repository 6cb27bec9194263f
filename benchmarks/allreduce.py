"""All-reduce through torch.distributed: gradwire over shared memory and over TCP, beside Gloo."""

import functools
import sys

import torch
import torch.distributed as dist

import gradwire.torch  # noqa: F401 (registers the backend)
from benchmarks import jobs
from benchmarks.compare import compare_allreduce
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, Workload

TARGETS = {("gradwire", 16 * MIB): 4.0, ("gradwire", 100 * MIB): 4.0, ("gradwire, TCP", 100 * MIB): 1.0}


def run(settings: Settings) -> Report:
    commands = {
        "gradwire": jobs.launched_module(settings.workers, __name__, "gradwire"),
        "gradwire, TCP": jobs.launched_module(settings.workers, __name__, "gradwire", transport="tcp"),
        "Gloo": jobs.launched_module(settings.workers, __name__, "gloo"),
    }
    with jobs.start(commands, settings.workers) as started:
        return compare_allreduce(started, "Gloo", TARGETS, settings)


def work(backend: str) -> None:
    @functools.lru_cache(maxsize=1)
    def workload_of(size: int) -> Workload:
        return Workload(size, dist.get_rank(), dist.get_world_size())

    def answer(size: int, calls: int) -> float:
        workload = workload_of(size)
        tensor = torch.from_numpy(workload.buffer)
        return workload.time(calls, lambda: dist.all_reduce(tensor), dist.barrier)

    dist.init_process_group(backend)
    jobs.serve(answer)
    dist.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1])
