"""A DistributedDataParallel step of a 25M-parameter network: batch 32, SGD, gradients as views of the buckets."""

import itertools
import sys
import time
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire.torch  # noqa: F401 (registers the backend)
from benchmarks import jobs
from benchmarks.compare import take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import Timing, format_seconds, format_table

WIDTH, LAYERS, BATCH_SIZE = 2048, 6, 32
FLOOR = "no exchange"
BACKENDS = {"gradwire": "gradwire", "Gloo": "gloo", FLOOR: "none"}


def run(settings: Settings) -> Report:
    commands = {name: jobs.launched_module(settings.workers, __name__, backend) for name, backend in BACKENDS.items()}
    with jobs.start(commands, settings.workers) as started:
        timings = take_turns({name: partial(job.seconds, "train") for name, job in started.items()}, 1, settings)
        check_weights({name: job.ask("movement") for name, job in started.items()})

    rows = [["", *Timing.HEADINGS, "added by exchange", "speed vs Gloo"]]
    records: list[dict[str, Any]] = []
    for name, timing in timings.items():
        added, speedup = timing.median - timings[FLOOR].median, timings["Gloo"].median / timing.median
        added_cell = "" if name == FLOOR else format_seconds(added) if added > 0 else "within noise"
        rows.append([name, *timing.cells(), added_cell, "" if name == "Gloo" else f"{speedup:.2f}x"])
        records.append({"name": name, "seconds": asdict(timing), "added_seconds": added, "speedup": speedup})
    return Report(format_table(rows), records)


def check_weights(movements: dict[str, list[list[float]]]) -> None:
    """Every job has taken the same steps on the same data."""
    ours, reference = movements["gradwire"], movements["Gloo"][0]
    if any(replica != ours[0] for replica in ours):
        raise jobs.BenchmarkError(f"gradwire's replicas differ: their parameters moved by {ours}")
    if not np.allclose(ours[0], reference, rtol=1e-3, atol=0):
        raise jobs.BenchmarkError(f"the parameters moved by {ours[0]} with gradwire, but by {reference} with Gloo")
    if np.allclose(movements[FLOOR][0], reference, rtol=1e-3, atol=0):
        raise jobs.BenchmarkError("the check of the weights proves nothing: it passes with no exchange at all")


def keep_local(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


class Trainer:
    def __init__(self, exchange: bool) -> None:
        torch.manual_seed(0)
        layers = itertools.chain.from_iterable((nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS))
        self._model = DistributedDataParallel(nn.Sequential(*layers)[:-1], gradient_as_bucket_view=True)
        if not exchange:
            self._model.register_comm_hook(None, keep_local)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.1)
        self._initial = [parameter.detach().clone() for parameter in self._model.parameters()]
        torch.manual_seed(1 + dist.get_rank())

    def train(self, steps: int) -> float:
        """Returns the mean seconds of a step."""
        batches = [(torch.randn(BATCH_SIZE, WIDTH), torch.randint(WIDTH, (BATCH_SIZE,))) for _ in range(steps)]
        dist.barrier()
        started = time.perf_counter()
        for inputs, labels in batches:
            self._optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(self._model(inputs), labels))
            self._optimizer.step()
        return (time.perf_counter() - started) / steps

    def movement(self) -> list[float]:
        """How far each parameter is from where it began. The weights themselves would hide a wrong gradient."""
        pairs = zip(self._model.parameters(), self._initial, strict=True)
        return [float(torch.dist(now.detach().double(), then.double())) for now, then in pairs]


def work(backend: str) -> None:
    dist.init_process_group("gloo" if backend == "none" else backend)
    trainer = Trainer(exchange=backend != "none")
    jobs.serve(lambda method, *arguments: getattr(trainer, method)(*arguments))
    dist.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1])
