"""A 4 KiB all-reduce through torch.distributed, beside backends written in Python that do nothing.

They show what torch's own layers cost. torch reaches a Backend through its dispatcher and a ProcessGroup directly, so
there is one of each. Both return no Work, which is the least that a backend can do. gradwire is a ProcessGroup by
itself, and a Backend beside another one.
"""

import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

import gradwire.torch  # noqa: F401 (registers the backend)
from benchmarks import jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import KIB, Workload, calls_per_batch, format_size

SIZE, TARGET = 4 * KIB, 1.6
ALONE, MIXED, IDLE_BACKEND, IDLE_GROUP = "gradwire", "cpu:gradwire,cuda:gloo", "idle Backend", "idle ProcessGroup"
PAIRS = {
    ALONE: Versus(IDLE_BACKEND, most_time=TARGET),
    MIXED: Versus(IDLE_BACKEND, most_time=TARGET),
    IDLE_GROUP: Versus(IDLE_BACKEND),
}


class IdleBackend(Backend):
    def allreduce(self, tensors: Any, opts: Any) -> None:
        pass

    def getBackendName(self) -> str:
        return IDLE_BACKEND


class IdleGroup(dist.ProcessGroup):
    def allreduce(self, tensors: Any, opts: Any) -> None:  # type: ignore[override]
        pass

    def getGroupName(self) -> str:
        return IDLE_GROUP


def run(settings: Settings) -> Report:
    scores, workers = Scores(settings), settings.workers
    with jobs.start({"torch": jobs.launched_module(workers, __name__)}, workers) as started:
        contenders = {name: partial(started["torch"].seconds, name) for name in (*PAIRS, IDLE_BACKEND)}
        timings = take_turns(contenders, calls_per_batch(SIZE, workers), settings)
    scores.add(format_size(SIZE), timings, PAIRS, bytes=SIZE)
    return scores.report()


def work() -> None:
    dist.init_process_group(ALONE)
    groups = {ALONE: dist.group.WORLD, MIXED: dist.new_group(backend=MIXED)}
    for name, kind in ((IDLE_BACKEND, IdleBackend), (IDLE_GROUP, IdleGroup)):
        backend = kind.__name__.lower()
        dist.Backend.register_backend(backend, partial(_create, kind), devices=["cpu"])
        groups[name] = dist.new_group(backend=backend)
    workload = Workload(SIZE, dist.get_rank(), dist.get_world_size())
    tensor = torch.from_numpy(workload.buffer)

    def answer(name: str, calls: int) -> float:
        add_up = partial(dist.all_reduce, tensor, group=groups[name])
        if name in (ALONE, MIXED):
            return workload.time(calls, add_up, dist.barrier)
        dist.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            add_up()
        return (time.perf_counter() - started) / calls

    jobs.serve(answer)
    dist.destroy_process_group()


def _create(kind: Any, store: object, rank: int, size: int, timeout: object) -> Any:
    return kind(rank, size)


if __name__ == "__main__":
    work()
