"""A DistributedDataParallel step between hosts, with our fp16 codec beside Gloo with PyTorch's fp16 hook."""

import copy
import functools
import itertools
import os
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from benchmarks import hosts, jobs, training
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.ddp import movement
from benchmarks.network import NetworkError, private_network, unavailable
from benchmarks.report import Report, Settings
from benchmarks.training import WORKERS, Method

MEGABITS, BATCH_SIZE, TARGET = 400, 32, 1.0
OURS, PEER = "gradwire, fp16 codec", "Gloo, fp16 hook"
METHODS = {OURS: Method("codec", {"type": "fp16"}), PEER: Method("fp16 hook")}
# The widths of each network's layers, and the steps that are timed together.
MODELS = {"0.2M parameters": ([784, 256, 10], 10), "4.2M parameters": ([512] * 17, 1)}


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    scores = Scores(settings)
    try:
        with private_network(WORKERS, MEGABITS) as network:
            commands = hosts.commands(network, hosts.Layout("gloo"), hosts.FIRST_PORT, __name__)
            with jobs.start_by_hand({"fp16 hook": commands}, WORKERS) as started:
                job = started["fp16 hook"]
                for model, (widths, steps) in itertools.islice(MODELS.items(), 1 if settings.quick else None):
                    job.ask("start", widths)
                    contenders = {name: functools.partial(job.seconds, "train", name) for name in METHODS}
                    timings = take_turns(contenders, steps, settings)
                    check_weights(job.ask("movements"))
                    scores.add(f"{model}, {MEGABITS} Mbit/s", timings, {OURS: Versus(PEER, TARGET)})
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    return scores.report()


def check_weights(ranks: list[dict[str, list[float]]]) -> None:
    """Both copies have taken the same steps on the same data, and differ only in how they round."""
    if any(rank[OURS] != ranks[0][OURS] for rank in ranks):
        raise jobs.BenchmarkError("with our fp16 codec, the workers' weights differ")
    ours, theirs = (np.linalg.norm(ranks[0][name]) for name in (OURS, PEER))
    if not (theirs > 0 and abs(ours / theirs - 1) < 0.01):
        raise jobs.BenchmarkError(f"the weights moved by {ours} with our fp16 codec, but by {theirs} with Gloo")


class Worker:
    """The driver's requests name these methods."""

    def start(self, widths: list[int]) -> None:
        torch.manual_seed(0)
        layers = [(nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths)]
        self._initial = nn.Sequential(*itertools.chain.from_iterable(layers))[:-1]
        torch.manual_seed(1 + dist.get_rank())
        self._batch = torch.randn(BATCH_SIZE, widths[0]), torch.randint(widths[-1], (BATCH_SIZE,))
        self._models = {name: training.wrap(copy.deepcopy(self._initial), method) for name, method in METHODS.items()}

    def train(self, name: str, steps: int) -> float:
        model, (inputs, labels) = self._models[name], self._batch
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
        return (time.perf_counter() - started) / steps

    def movements(self) -> dict[str, list[float]]:
        return {name: movement(model, self._initial) for name, model in self._models.items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    worker = Worker()
    jobs.serve(lambda request, *arguments: getattr(worker, request)(*arguments))
    dist.destroy_process_group()
