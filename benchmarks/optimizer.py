"""An Adam step on the servers, exchange included, beside Gloo's all-reduce plus fused torch.optim.Adam."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

import gradwire as gw
from benchmarks import jobs, server_memory
from benchmarks.adam import LEARNING_RATE, Array, check_weights, gradient_pattern
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, format_size

PEER = "Gloo + fused Adam"
TARGET = 2.0


def run(settings: Settings) -> Report:
    size = (16 if settings.quick else 100) * MIB
    speed, memory = compare_steps(size, settings), server_memory.run(size, settings)
    return Report(f"{speed.text}\n\n{memory.text}", speed.records + memory.records)


def compare_steps(size: int, settings: Settings) -> Report:
    commands = {
        "gradwire": jobs.launched_module(settings.workers, __name__, "gradwire", str(size)),
        "gradwire, 1 server": jobs.launched_module(settings.workers, __name__, "gradwire", str(size), servers=1),
        PEER: jobs.launched_module(settings.workers, __name__, "gloo", str(size)),
    }
    with jobs.start(commands, settings.workers) as started:
        timings = take_turns({name: job.seconds for name, job in started.items()}, 1, settings)

    scores = Scores(settings)
    pairs = {"gradwire": Versus(PEER, TARGET), "gradwire, 1 server": Versus(PEER)}
    scores.add(format_size(size), timings, pairs, bytes=size)
    return scores.report()


class Trainer:
    """One worker's arrays. Its gradient is rewritten before each step, as by a backward pass, and that is not timed."""

    def __init__(self, size: int) -> None:
        self.weights: Array = np.zeros(size // 4, np.float32)
        self.gradient: Array = np.zeros_like(self.weights)

    def serve(self, rank: int, workers: int, step: Callable[[], object], barrier: Callable[[], object]) -> None:
        mine = np.resize(gradient_pattern(rank), self.gradient.size)
        total = np.sum([gradient_pattern(other) for other in range(workers)], axis=0)
        sums: list[Array] = []

        def timed_step() -> float:
            scale = 1 + len(sums) % 3
            sums.append(scale * total)
            np.multiply(mine, scale, out=self.gradient)
            barrier()
            started = time.perf_counter()
            step()
            seconds = time.perf_counter() - started
            barrier()
            return seconds

        jobs.serve(lambda steps: sum(timed_step() for _ in range(steps)) / steps)
        check_weights(self.weights, sums)


def work_with_gradwire(trainer: Trainer) -> None:
    with gw.create("dist_sync") as kv:
        kv.init("weights", trainer.weights)
        kv.set_optimizer(gw.optim.Adam(LEARNING_RATE))
        trainer.serve(
            kv.rank, kv.num_workers, lambda: kv.pushpull("weights", trainer.gradient, trainer.weights), kv.barrier
        )


def work_with_gloo(trainer: Trainer) -> None:
    dist.init_process_group("gloo")
    weights = torch.from_numpy(trainer.weights)
    weights.grad = gradient = torch.from_numpy(trainer.gradient)
    optimizer = torch.optim.Adam([weights], LEARNING_RATE, fused=True)

    def step() -> None:
        dist.all_reduce(gradient)
        optimizer.step()

    trainer.serve(dist.get_rank(), dist.get_world_size(), step, dist.barrier)
    dist.destroy_process_group()


if __name__ == "__main__":
    {"gradwire": work_with_gradwire, "gloo": work_with_gloo}[sys.argv[1]](Trainer(int(sys.argv[2])))
