"""Trains a classifier with DistributedDataParallel, exchanging gradients through gradwire.

    gradwire launch -n 2 -- python examples/train_digits.py
    torchrun --nproc-per-node 2 examples/train_digits.py --data /usr/share/datasets/fashion-mnist

Only two lines are particular to gradwire: the import, and the backend's name.
"""

import argparse
import gzip
import os
import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradwire.torch  # noqa: F401 (registers the backend)

BATCH_SIZE = 32
CLASSES = 10


def as_dataset(images: NDArray[np.generic], labels: NDArray[np.generic], brightest: int) -> TensorDataset:
    pixels = torch.tensor(images, dtype=torch.float32).flatten(1).div_(brightest)
    return TensorDataset(pixels, torch.tensor(labels, dtype=torch.int64))


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = model_selection.train_test_split(
        images, labels, test_size=0.2, shuffle=True, stratify=labels, random_state=0
    )
    return as_dataset(train_images, train_labels, 16), as_dataset(test_images, test_labels, 16)


def read_idx(folder: Path, name: str, dimensions: int) -> NDArray[np.uint8]:
    """Reads an array of bytes in MNIST's format, compressed or not."""
    path = folder / name if (folder / name).exists() else folder / f"{name}.gz"
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content)
        if magic != 0x800 + dimensions:
            raise ValueError("it is not in the IDX format")
        return np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        sys.exit(f"Cannot read {path}: {error}. --data takes a folder that holds Fashion-MNIST's four files.")


def load_fashion_mnist(folder: Path, part: str) -> TensorDataset:
    images, labels = read_idx(folder, f"{part}-images-idx3-ubyte", 3), read_idx(folder, f"{part}-labels-idx1-ubyte", 1)
    if len(images) != len(labels):
        sys.exit(f"The {part} files in {folder} hold {len(images)} images but {len(labels)} labels.")
    return as_dataset(images, labels, 255)


class ExchangeClock:
    """Measures the time during which any gradients are in flight, some of which overlaps the backward pass."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []

    def seconds(self) -> float:
        total = counted_until = 0.0
        for start, end in sorted(self.spans):
            total += max(0.0, end - max(start, counted_until))
            counted_until = max(counted_until, end)
        return total


def timed_average(clock: ExchangeClock, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Does what DistributedDataParallel does with no hook, and times it."""
    gradients = bucket.buffer().div_(dist.get_world_size())
    start = time.perf_counter()

    def finish(done: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
        clock.spans.append((start, time.perf_counter()))
        return done.value()[0]

    averaged: torch.futures.Future[torch.Tensor] = dist.all_reduce(gradients, async_op=True).get_future().then(finish)
    return averaged


def accuracy(network: nn.Module, test: TensorDataset) -> float:
    images, labels = test.tensors
    with torch.no_grad():
        return float((network(images).argmax(1) == labels).double().mean())


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(training: TensorDataset, test: TensorDataset, epochs: int) -> float:
    """Returns the test accuracy."""
    torch.manual_seed(0)
    pixels = training.tensors[0].shape[1]
    network = nn.Sequential(nn.Linear(pixels, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    model = DistributedDataParallel(network)
    clock = ExchangeClock()
    model.register_comm_hook(clock, timed_average)

    sampler: DistributedSampler[int] = DistributedSampler(training)
    batches = DataLoader(training, BATCH_SIZE, sampler=sampler)
    steps = epochs * len(batches)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    started = time.perf_counter()
    for epoch in range(1, epochs + 1):
        sampler.set_epoch(epoch)
        total_loss = torch.zeros(())
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
            total_loss += loss.detach()
        dist.all_reduce(total_loss)
        mean_loss = float(total_loss) / len(batches) / dist.get_world_size()
        report(f"epoch {epoch:2}/{epochs}  loss {mean_loss:.4f}  accuracy {accuracy(network, test):.1%}")
    elapsed, exchanging = time.perf_counter() - started, clock.seconds()

    reached = accuracy(network, test)
    report(f"Test accuracy: {reached:.2%} on {len(test)} images")
    report(
        f"Time exchanging gradients: {exchanging:.2f} s of {elapsed:.2f} s, "
        f"{exchanging / steps * 1000:.2f} ms a step, waiting for the slowest worker included"
    )
    return reached


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR", help="Fashion-MNIST's folder (default: sklearn's digits)")
    parser.add_argument("--epochs", type=int, help="default: 20 for the digits, 5 for Fashion-MNIST")
    parser.add_argument("--require-accuracy", type=float, default=0, metavar="FRACTION", help="fail below this")
    parser.add_argument("--backend", default="gradwire", help="gloo, to compare (default: gradwire)")
    arguments = parser.parse_args()
    if arguments.epochs is not None and arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if not 0 <= arguments.require_accuracy <= 1:
        parser.error("--require-accuracy is a fraction from 0 to 1, such as 0.95")
    if "RANK" not in os.environ:
        parser.error(f"start this with a launcher: gradwire launch -n 2 -- python {sys.argv[0]}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.data:
        training, test = load_fashion_mnist(arguments.data, "train"), load_fashion_mnist(arguments.data, "t10k")
    else:
        training, test = load_digits()

    dist.init_process_group(arguments.backend)
    name = "Fashion-MNIST" if arguments.data else "digits"
    report(f"Training on {len(training)} images ({name}) with {dist.get_world_size()} workers over {arguments.backend}")
    reached = train(training, test, arguments.epochs or (5 if arguments.data else 20))
    dist.destroy_process_group()
    if reached < arguments.require_accuracy:
        sys.exit(f"The test accuracy, {reached:.2%}, is below the required {arguments.require_accuracy:.2%}.")


if __name__ == "__main__":
    main()
