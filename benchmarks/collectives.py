"""Broadcast, all-gather, reduce-scatter and all-to-all through torch.distributed, in ordinary memory, beside Gloo.

A size is that of the call's largest tensor: an all-gather's output, or a reduce-scatter's input.
"""

import functools
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import gradwire.torch  # noqa: F401 (registers the backend)
from benchmarks import jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, calls_per_batch, format_size

OURS, PEER = "gradwire", "Gloo"
KINDS = ("broadcast", "all-gather", "reduce-scatter", "all-to-all")
SIZES = (MIB, 16 * MIB)
LEAST_SPEED = 3
# A prime, so that a piece which lands in the wrong place does not hold the right values.
_PATTERN_PERIOD = 251


def run(settings: Settings) -> Report:
    workers, scores = settings.workers, Scores(settings)
    commands = {name: jobs.launched_module(workers, __name__, name.lower()) for name in (OURS, PEER)}
    with jobs.start(commands, workers) as started:
        for kind in KINDS:
            for size in settings.sizes or (SIZES[:1] if settings.quick else SIZES):
                contenders = {name: functools.partial(job.seconds, kind, size) for name, job in started.items()}
                timings = take_turns(contenders, calls_per_batch(size, workers), settings)
                versus = Versus(PEER, LEAST_SPEED if size in SIZES else None)
                scores.add(f"{kind}, {format_size(size)}", timings, {OURS: versus}, kind=kind, bytes=size)
    return scores.report()


@functools.lru_cache(maxsize=1)
def prepare(kind: str, size: int) -> tuple[Callable[[], object], torch.Tensor, torch.Tensor]:
    """The call, the tensor that it writes, and what that must then hold."""
    rank, workers = dist.get_rank(), dist.get_world_size()
    ranks, length = range(workers), max(1, size // 4 // workers)

    def part(source: int, destination: int) -> torch.Tensor:
        return (torch.arange(length) % _PATTERN_PERIOD + 1000 * source + 300 * destination + 1).float()

    given = torch.cat([part(rank, destination) for destination in ranks])
    if kind == "broadcast":
        out = torch.empty_like(given)
        tensor = given if rank == 0 else out
        expected = torch.cat([part(0, destination) for destination in ranks])
        return lambda: dist.broadcast(tensor, 0), out, expected if rank else torch.zeros_like(out)
    if kind == "all-gather":
        out, own = torch.empty_like(given), part(rank, 0)
        return lambda: dist.all_gather_single(out, own), out, torch.cat([part(source, 0) for source in ranks])
    received = [part(source, rank) for source in ranks]
    if kind == "reduce-scatter":
        out = torch.empty(length)
        return lambda: dist.reduce_scatter_single(out, given), out, torch.stack(received).sum(0)
    out = torch.empty_like(given)
    return lambda: dist.all_to_all_single(out, given), out, torch.cat(received)


def answer(kind: str, size: int, calls: int) -> float:
    call, out, expected = prepare(kind, size)
    out.zero_()
    dist.barrier()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = time.perf_counter() - started
    # A worker that began to check would take a core from one that is still being timed.
    dist.barrier()
    if not torch.equal(out, expected):
        raise jobs.BenchmarkError(f"rank {dist.get_rank()} got a wrong {kind} of {format_size(size)}")
    return seconds / calls


if __name__ == "__main__":
    dist.init_process_group(sys.argv[1])
    jobs.serve(answer)
    dist.destroy_process_group()
