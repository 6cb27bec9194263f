"""One worker's share of training a 784-256-10 network on Fashion-MNIST, by any method of exchange."""

import contextlib
import functools
import gzip
import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import gradwire.torch
from benchmarks.jobs import BenchmarkError
from gradwire.torch import algorithms

DATA = Path("/usr/share/datasets/fashion-mnist")
WORKERS, BATCH_SIZE, WIDTH = 4, 128, 256
# The learning rate falls in a line over about two epochs, then stays at a tenth for methods that need longer.
SCHEDULE_STEPS, LEAST_RATE = 240, 0.1
PIXEL_MEAN, PIXEL_DEVIATION = 72.9, 90.0

Algorithm = algorithms.Downpour | algorithms.ElasticAveraging | algorithms.DiLoCo


@dataclass(frozen=True)
class Method:
    """The default rate and momentum are the best for plain DDP, of SGD from 0.05 to 0.3 and of Adam."""

    exchange: str
    options: dict[str, Any] = field(default_factory=dict)
    lr: float = 0.1
    momentum: float = 0.9
    schedule_steps: int = SCHEDULE_STEPS
    # For a codec whose values have a fixed size. The learning rate is divided by it.
    loss_scale: float = 1.0

    @property
    def period(self) -> int:
        return int(self.options.get("period", 1))

    @property
    def keeps_replicas_equal(self) -> bool:
        return self.exchange not in ("downpour", "elastic")


def missing_data() -> str | None:
    return None if DATA.is_dir() else f"it needs {DATA} (Debian: dataset-fashion-mnist)"


@functools.cache
def dataset(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header_bytes: int) -> torch.Tensor:
        content = gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))

    return read("images-idx3", 16).view(-1, 28 * 28), read("labels-idx1", 8).long()


def standardize(images: torch.Tensor) -> torch.Tensor:
    return images.float().sub_(PIXEL_MEAN).div_(PIXEL_DEVIATION)


@functools.cache
def test_set() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = dataset("t10k")
    return standardize(images), labels


def batches(samples: int) -> Iterator[torch.Tensor]:
    """This rank's indices, in an order that is the same for every method."""
    generator, used = torch.Generator().manual_seed(0), samples - samples % (WORKERS * BATCH_SIZE)
    while True:
        yield from torch.randperm(samples, generator=generator)[:used].view(-1, WORKERS, BATCH_SIZE)[:, dist.get_rank()]


def make_optimizer(model: nn.Module, method: Method) -> torch.optim.Optimizer:
    lr = method.lr / method.loss_scale
    if method.exchange == "downpour":
        return algorithms.Downpour(model.parameters(), lr, **method.options)
    if method.exchange == "elastic":
        return algorithms.ElasticAveraging(model.parameters(), lr, momentum=method.momentum, **method.options)
    sgd = torch.optim.SGD(model.parameters(), lr, momentum=method.momentum, nesterov=method.momentum > 0)
    return algorithms.DiLoCo(sgd, **method.options) if method.exchange == "diloco" else sgd


def wrap(model: nn.Module, method: Method) -> nn.Module:
    """The algorithms exchange in their optimizers, and the other methods in DistributedDataParallel."""
    if method.exchange in ("downpour", "elastic", "diloco"):
        return model
    ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if method.exchange == "fp16 hook":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif method.exchange == "powersgd hook":
        ddp.register_comm_hook(powerSGD_hook.PowerSGDState(None, **method.options), powerSGD_hook.powerSGD_hook)
    elif method.exchange == "codec":
        ddp.register_comm_hook(gradwire.torch.CompressionState(method.options), gradwire.torch.compression_hook)
    return ddp


class Trainer:
    def __init__(self, method: Method, width: int = WIDTH) -> None:
        torch.manual_seed(0)
        self._method = method
        self._images, self._labels = dataset("train")
        self._batches = batches(len(self._labels))
        self._model = nn.Sequential(nn.Linear(28 * 28, width), nn.ReLU(), nn.Linear(width, 10))
        self._wrapped = wrap(self._model, method)
        self._optimizer = make_optimizer(self._model, method)
        self._algorithm: Algorithm | None = self._optimizer if isinstance(self._optimizer, Algorithm) else None
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: max(LEAST_RATE, 1 - step / method.schedule_steps)
        )

    def step(self, pause_seconds: float = 0.0) -> None:
        """The pause stands for the work of a larger model."""
        batch = next(self._batches)
        self._optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self._wrapped(standardize(self._images[batch])), self._labels[batch])
        if pause_seconds:
            time.sleep(pause_seconds)
        torch.autograd.backward(loss * self._method.loss_scale)
        self._optimizer.step()
        self._schedule.step()

    def drain(self) -> None:
        """Waits for pushes that are still on their way, so that none travels off the clock."""
        if self._algorithm and not self._method.keeps_replicas_equal:
            self._algorithm.store.barrier()

    def inspect(self) -> dict[str, Any]:
        """A digest of this replica and, on rank 0, the accuracy of the shared model on the test images."""
        weights = nn.utils.parameters_to_vector(self._model.parameters()).detach()
        digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
        return {"digest": digest, "accuracy": self._accuracy() if dist.get_rank() == 0 else None}

    def _accuracy(self) -> float:
        images, labels = test_set()
        with torch.no_grad(), self._algorithm.shared_model() if self._algorithm else contextlib.nullcontext():
            return float((self._model(images).argmax(1) == labels).float().mean())

    def close(self) -> None:
        dist.barrier()
        if self._algorithm:
            self._algorithm.close()


def checked_accuracy(name: str, method: Method, inspections: list[dict[str, Any]]) -> float:
    if method.keeps_replicas_equal and len({each["digest"] for each in inspections}) > 1:
        raise BenchmarkError(f"with {name}, the workers' weights differ")
    return float(next(each["accuracy"] for each in inspections if each["accuracy"] is not None))
