"""A DistributedDataParallel step of a 25M-parameter network: batch 32, SGD, gradients as views of the buckets."""

import itertools
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import Timing
from gradwire.torch import Measurement, measure_ddp

WIDTH, LAYERS, BATCH_SIZE, BATCHES = 2048, 6, 32, 8
# The least share of Gloo's added time that gradwire must remove.
TARGET = 0.7


def run(settings: Settings) -> Report:
    with jobs.start({"ddp": jobs.launched_module(settings.workers, __name__)}, settings.workers) as started:
        answers = started["ddp"].ask(*((1, 2) if settings.quick else (8, 3)))
    check_weights([answer["movements"] for answer in answers])
    timings = answers[0]["timings"]
    measured = Measurement(**{name: Timing(**timing) for name, timing in timings.items()})
    met = settings.judge(measured.removed is not None and measured.removed >= TARGET)
    record = {"seconds": timings, "speedup": measured.speedup, "removed": measured.removed}
    target = format_target(f"Target, to remove {TARGET:.0%}", met)
    return Report(f"{measured}\n{target}", [{**record, "target": TARGET, "met": met}])


def check_weights(movements: list[list[list[float]]]) -> None:
    """On each rank, the three copies have taken the same steps on the same data."""
    reference, ours, alone = movements[0]
    if any(replica != ours for _, replica, _ in movements):
        raise jobs.BenchmarkError(f"gradwire's replicas differ: their parameters moved by {movements}")
    if not np.allclose(ours, reference, rtol=1e-3, atol=0):
        raise jobs.BenchmarkError(f"the parameters moved by {ours} with gradwire, but by {reference} with Gloo")
    if np.allclose(alone, reference, rtol=1e-3, atol=0):
        raise jobs.BenchmarkError("the check of the weights proves nothing: it passes with no exchange at all")


def movement(trained: nn.Module, initial: nn.Module) -> list[float]:
    """How far each parameter is from where it began. The weights themselves would hide a wrong gradient."""
    pairs = zip(trained.parameters(), initial.parameters(), strict=True)
    return [float(torch.dist(now.detach().double(), then.detach().double())) for now, then in pairs]


def measure(rounds: int, steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    layers = itertools.chain.from_iterable((nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(LAYERS))
    initial = nn.Sequential(*layers)[:-1]
    torch.manual_seed(1 + dist.get_rank())
    data = [(torch.randn(BATCH_SIZE, WIDTH), torch.randint(WIDTH, (BATCH_SIZE,))) for _ in range(BATCHES)]
    copies = []

    def make_step(model: nn.Module) -> Callable[[], None]:
        copies.append(model)
        optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1), itertools.cycle(data)

        def step() -> None:
            inputs, labels = next(batches)
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()

        return step

    measured = measure_ddp(initial, make_step, rounds=rounds, steps=steps, gradient_as_bucket_view=True)
    return {"timings": asdict(measured), "movements": [movement(model, initial) for model in copies]}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    jobs.serve(measure)
    dist.destroy_process_group()
